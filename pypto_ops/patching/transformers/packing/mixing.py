"""Decides how a model can keep the documents of a packed batch apart.

Documents can stay in one row only if every module is known not to mix them: it treats each token
separately, obeys the attention mask, or is a delta rule that is given the documents. For any other
model, the batch is unpacked to one document per row.
"""

from __future__ import annotations

import ast
import enum
import re
import sys
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import torch
from torch import nn

from pypto_ops.formulas import terms
from pypto_ops.formulas.terms import Term
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.formula_rules import is_attention
from pypto_ops.patching.reach import reaches
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.graph import GIVEN, Reader, patched
from pypto_ops.patching.rule import PLAN
from pypto_ops.patching.transformers.indexers import indexer
from pypto_ops.patching.transformers.linear_attention import delta_rule
from pypto_ops.patching.transformers.masks.mask_makers import MAKERS, MASKED
from pypto_ops.patching.transformers.packing import indexed_packing

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Way(enum.IntEnum):
    # Nothing to do: the model is not causal, or another library's attention is all that mixes.
    AS_STOCK = 0
    MASKS = 1
    MASKS_AND_DELTA_RULES = 2
    # Another library does attention, and finds its own boundaries if it can.
    DELTA_RULES = 3
    UNPACKED = 4
    # Attention has an indexer, which learns of the documents from a mask of counts.
    COUNTS = 5
    COUNTS_AND_DELTA_RULES = 6


# Name endings of transformers' classes that mix tokens only through attention, if at all.
_UNDERSTOOD = re.compile(
    r"(Model|Layer|Block|Decoder|Attention|MLP|Mlp|FeedForward|FFN|Intermediate|Output|Norm|NormGated"
    r"|Embeddings?|Experts?|Router|Gate|Gating|Mo[Ee]\w*|Activation|Tanh|Conv1D|Linear|Pooler"
    r"|Encoder|Stack|MLA|GLU|AltUp|Norm1P|GatedResidual)$"
)
_TOKENWISE = "linear", "activation", "dropout", "normalization", "sparse", "container"
_WRAPPERS = "peft.", "torch.distributed.", "torch._dynamo.", "torch.nn.utils.parametri"
_ATTENTION_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "linear_attention"}
# These generate text, but let a token see later ones, and their configs do not say so.
_BIDIRECTIONAL = "cpmant", "xlnet"
_BY_TOKEN = {
    GIVEN,
    "known",
    "through",
    "to",
    "add",
    "sub",
    "mul",
    "div",
    "pow",
    "neg",
    "abs",
    "exp",
}
_BY_TOKEN |= {"sqrt", "rsqrt", "erf", "tanh", "sigmoid", "clamp", "silu", "gelu", "relu", "F.relu"}
_BY_TOKEN |= {"softplus", "linear"}
_CROSS = re.compile("cross|encoder_attn|src_attn")


def is_decoder(module: PreTrainedModel) -> bool:
    """Tell whether `module` is the backbone of a text generator, which loops over layers."""
    cls = declared_class(type(module))
    if not hasattr(cls, "base_model_prefix") or module.can_generate():
        return False
    names = (name for base in cls.__mro__ for name in dir(sys.modules.get(base.__module__)))
    generates = any(
        name.endswith(("CausalLM", "HeadModel", "LMHead", "Generation")) for name in names
    )
    inner = (part for part in module.modules() if part is not module)
    is_innermost = not any(hasattr(type(part), "base_model_prefix") for part in inner)
    parameters = set(source.parameters(cls.forward))
    takes_tokens = bool(parameters & {"input_ids", "inputs_embeds"}) and "labels" not in parameters
    return generates and is_innermost and takes_tokens


def _is_causal(model: PreTrainedModel) -> bool:
    config = model.config
    if any(getattr(config, name, None) is False for name in ("is_causal", "causal", "is_decoder")):
        return False
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return False
    if getattr(config, "is_encoder_decoder", False) or config.model_type in _BIDIRECTIONAL:
        return False
    # These two implementations ignore a layer's `is_causal`, and always get a mask.
    if config._attn_implementation in ("eager", "flex_attention"):
        return True
    layers = (m for name, m in model.named_modules() if is_attention(m) and not _CROSS.search(name))
    return all(vars(layer).get("is_causal", True) for layer in layers)


def _is_by_token(term: Term) -> bool:
    """Tell whether a value was computed from each token's own features, as an activation's is."""
    if term.op in ("mean", "sum", "softmax"):
        return terms.is_number(term.args[1], -1) and _is_by_token(term.args[0])
    if term.op == "attribute":
        return term.value == "dtype" or bool(term.path)
    return term.op in _BY_TOKEN and all(map(_is_by_token, term.args))


def _is_understood(module: nn.Module) -> bool:
    cls = declared_class(type(module))
    if isinstance(module, (nn.Linear, nn.Embedding)) or cls.__module__.startswith(_WRAPPERS):
        return True
    if cls.__module__.startswith("torch."):
        place = cls.__module__.rpartition(".")[2]
        return place in _TOKENWISE and not isinstance(module, (nn.MultiheadAttention, nn.GroupNorm))
    if cls.__module__.startswith("transformers."):
        return bool(_UNDERSTOOD.search(cls.__name__)) or indexer.is_known(module)
    return _is_by_token(Reader(None, {}).call(patched(module), [Term(GIVEN)], {}))


def runs(module: nn.Module, mark: str) -> bool:
    """Tell whether the module has code with this label, and all of that code runs."""
    plan = vars(module).get(PLAN)
    reasons = plan.reasons(module, mark) if plan else []
    return bool(reasons) and not any(reasons)


def _is_unwrapped(module: nn.Module) -> bool:
    """Tell whether the forward has no wrapper that might drop our keyword or mix tokens."""
    has_own = "forward" in vars(module) and "_hf_hook" not in vars(module)
    layers = source.layers(declared_class(type(module)).forward)
    return not has_own and all(
        source.home(f).startswith(("transformers.", "kernels.")) for f in layers
    )


def _takes_documents(parent: nn.Module, name: str) -> bool:
    """Tell whether a child is a delta rule on both our ops, and gets its parent's keywords."""
    marks = map(delta_rule.with_documents, ("gated_delta_rule", "causal_conv1d"))
    module = parent.get_submodule(name)
    try:
        if not all(runs(module, mark) for mark in marks):
            return False
        if not (_is_unwrapped(parent) and _is_unwrapped(module)):
            return False
        tree = source.definition(source.layers(declared_class(type(parent)).forward)[-1])
    except source.Unreadable:
        return False
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    calls = [call for call in nodes if ast.unparse(call.func) == f"self.{name}"]
    has_keywords = bool(calls) and all(None in [k.arg for k in call.keywords] for call in calls)
    return has_keywords and not delta_rule.Convolution().obstacle(module)


def _delta_rules(module: nn.Module) -> int | None:
    """Count the delta rules below a module, or return None if some other part may mix tokens."""
    count = 0
    for name, part in module.named_children():
        if declared_class(type(part)).__name__.endswith("GatedDeltaNet"):
            inner = 1 if _takes_documents(module, name) else None
        else:
            inner = _delta_rules(part) if _is_understood(part) else None
        if inner is None:
            return None
        count += inner
    return count


def _is_transformers_attention(form: str | None) -> bool:
    table = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    if form in (None, "eager") and form not in table:
        return True
    return reaches(table.get(form), lambda f: source.home(f).startswith("transformers."))


def _way_of(model: PreTrainedModel, is_edited: bool) -> int:
    if not _is_causal(model):
        return Way.AS_STOCK
    form, kinds = (
        model.config._attn_implementation,
        getattr(model.config, "layer_types", None) or [],
    )
    has_indexers = indexed_packing.LAYER_TYPE in kinds
    usual = {indexed_packing.LAYER_TYPE, "linear_attention"} if has_indexers else _ATTENTION_TYPES
    count = _delta_rules(model) if set(kinds) <= usual else None
    # Another kind of linear attention might consist only of modules that look harmless.
    is_sure = count is not None and (count > 0) == ("linear_attention" in kinds)
    is_known = _is_transformers_attention(form)
    if has_indexers and not (is_known and form in MASKED):
        is_sure = False  # No other attention finds the documents of an indexer.
    if not (is_known and form in (*MASKED, None)):
        if is_sure:
            return Way.DELTA_RULES if count else Way.AS_STOCK
        return Way.UNPACKED if is_known else Way.AS_STOCK
    # A model that numbers positions itself would not restart them for each document.
    takes_positions = "position_ids" in source.parameters(declared_class(type(model)).forward)
    mark = indexed_packing.COUNTS if has_indexers else MAKERS
    if is_sure and is_edited and takes_positions and runs(model, mark):
        if has_indexers:
            return Way.COUNTS_AND_DELTA_RULES if count else Way.COUNTS
        return Way.MASKS_AND_DELTA_RULES if count else Way.MASKS
    return Way.UNPACKED


# The patched models by their ids. An older Dynamo cannot pass a module to a function that it calls.
_MODELS: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()


def note_model(model: nn.Module, is_on: bool) -> None:
    _MODELS[id(model)] = model


def _traced_way(identity: int, is_edited: bool, *flags: bool) -> int:
    return _way_of(_MODELS[identity], is_edited)


# Dynamo evaluates it once while tracing. It guards the layers' classes and code as it traces them.
_traced_way._dynamo_marked_constant = True  # type: ignore[attr-defined]


def way_of(model: PreTrainedModel, is_edited: bool) -> int:
    """`is_edited` tells whether our copy of the model's forward is about to run."""
    if not torch.compiler.is_dynamo_compiling():
        return _way_of(model, is_edited)
    # Attention does not read these flags once it has a mask, so read them here to add guards.
    flags = [bool(module.__dict__.get("is_causal", True)) for module in model.modules()]
    return _traced_way(id(model), is_edited, all(flags))

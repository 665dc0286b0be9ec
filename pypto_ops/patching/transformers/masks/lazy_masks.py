"""Replaces transformers' functions that make causal masks with ones that return lazy masks.

A private copy of each function still works out the sizes, from whatever cache the call has. It
returns them to us instead of building the mask, and we describe the mask as a `masks.Causal`. A
call with at most `FEW_QUERIES` tokens keeps the stock mask.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from pypto_ops import policy
from pypto_ops._extras import require
from pypto_ops.patching import guards
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.formula_rules import is_attention
from pypto_ops.patching.guards import Check, Fact
from pypto_ops.patching.reader import source, trees
from pypto_ops.patching.reader.followed import followed
from pypto_ops.patching.rule import Options, Rule, Wrapper
from pypto_ops.patching.transformers import upstream
from pypto_ops.patching.transformers.attention import eager
from pypto_ops.patching.transformers.masks import image_masks
from pypto_ops.patching.transformers.masks.masks import Causal, unread
from pypto_ops.patching.transformers.packing import documents
from pypto_ops.patching.transformers.packing.documents import Documents

if TYPE_CHECKING:
    from types import NotImplementedType

    from transformers import PreTrainedConfig

CAUSAL, SLIDING = "create_causal_mask", "create_sliding_window_causal_mask"
# These make a mask for each kind of layer.
OF_ALL_LAYERS = FOR_GENERATE, _FOR_VISION = (
    "create_masks_for_generate",
    "create_masks_for_vision_model",
)
CACHES = "cache", "past_key_values"
# A mask for this few queries is small, and `decoder_layers` needs its values.
FEW_QUERIES = 16

_TABLE = "ALL_MASK_ATTENTION_FUNCTIONS"
_FORMS = "sdpa", "eager"
_VISION_FORMS = f"{_FOR_VISION} of Gemma 3", f"{_FOR_VISION} of Gemma 4"
_BLOCKS = "block_sequence_ids"
_PREPARE = "prepare_inputs_for_generation"
_LOOKUP = f"getattr(self, {FOR_GENERATE!r}, {FOR_GENERATE})"
_INHERITED = f"super().{_PREPARE}"
# The arguments of a mask that is causal and no more.
_PLAIN = {"config", "inputs_embeds", "attention_mask", "position_ids", "layer_idx", *CACHES}
_PLAIN |= {"allow_is_causal_skip"}


def _utilities() -> ModuleType:
    return require("transformers.masking_utils")


def _maker_facts(maker: object) -> list[Fact]:
    """The facts that transformers' mask code is unchanged, so that our description matches it."""
    table, facts = getattr(_utilities(), _TABLE), followed(maker)
    for form in _FORMS:
        facts += [*guards.entry(table, form), *followed(table[form])]
    return facts


def _any_key(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return torch.ones_like(key, dtype=torch.bool)


def _arguments(**given: object) -> dict[str, object]:
    return given


def _probe(maker: object) -> FunctionType:
    """Return a copy of `maker` that returns the arguments for the function that builds its mask."""
    tree = trees.copied(source.definition(source.layers(maker)[-1]))
    return source.rebuild(maker, tree, {_TABLE: dict.fromkeys(_FORMS, _arguments)})


def _may_be_written(model: nn.Module) -> bool:
    """Tell whether compiled code has pre-hooks. It could not detect one that modifies the mask."""
    roots = [model]
    if not torch.compiler.is_compiling():
        parts = model.modules()
        roots = [x for x in parts if x._compiled_call_impl or "_orig_mod" in x._modules]
    hooks = [x._forward_pre_hooks for root in roots for x in root.modules() if x._modules]
    return any([bool(each) for each in hooks])


def _stocks_documents(named: dict[str, Any]) -> Documents | None:
    """Return the documents that transformers finds in a call without a padding mask or a cache."""
    like = named["inputs_embeds"]
    starts = named["position_ids"].expand(like.shape[0], -1).to(like.device).diff() != 1
    is_needed = torch.compiler.is_compiling() or starts.any()
    return Documents(starts, like.shape[1], True) if is_needed else None


class Maker(NamedTuple):
    """Makes a lazy mask where the function `stock` would build a real one."""

    stock: Callable[..., Tensor | None]
    is_sliding: bool
    probe: FunctionType
    check: Check
    # The function that builds SDPA's mask.
    sdpa: Callable[..., Tensor | None]
    is_named: bool
    # The attention implementations that run on our op, each with its name in the NPU's policy.
    forms: dict[str, str]

    def _knows(self, model: nn.Module, named: dict[str, Any]) -> bool:
        config = named["config"]
        if config._attn_implementation not in self.forms or not getattr(config, "is_causal", True):
            return False
        if self.is_sliding:
            window = getattr(config, "sliding_window", None)
            if not isinstance(window, int) or window < 1:
                return False
        is_plain = all([named[key] is None for key in named if key not in _PLAIN])
        return is_plain and not (self.check.fails(None) or _may_be_written(model))

    def _mask(
        self,
        named: dict[str, Any],
        kept: Tensor | None,
        found: Documents | None,
        past: int | Tensor,
        keys: int,
    ) -> Tensor:
        config, like = named["config"], named["inputs_embeds"]
        dtype = torch.bool if config._attn_implementation == "sdpa" else like.dtype
        window = config.sliding_window if self.is_sliding else None
        end = keys if isinstance(past, Tensor) else past + like.shape[1]
        if window is not None and policy.holds(end <= window):
            window = None
        return Causal(like, dtype, kept, window, found, past, keys).mask()

    def packed(
        self, model: nn.Module, named: dict[str, Any], found: Documents, kept: Tensor | None
    ) -> Tensor | None:
        """Return a lazy mask for these documents, or None if the stock mask is needed."""
        is_wanted = policy.uses_on_documents(named["inputs_embeds"], found.offsets, self.is_named)
        is_ours = is_wanted and self._knows(model, named)
        return self._mask(named, kept, found, 0, found.index.shape[1]) if is_ours else None

    def make(self, model: nn.Module, /, *args: object, **named: Any) -> Tensor | None:
        """Replace a call of `stock`."""
        ours = NotImplemented if args or not _is_wanted(named) else self._described(model, named)
        return self.stock(*args, **named) if ours is NotImplemented else ours

    def with_images(self, model: nn.Module, named: dict[str, Any]) -> Tensor | NotImplementedType:
        """Return Gemma's mask for a prompt with images, or else NotImplemented."""
        like, images = named["inputs_embeds"], named[_BLOCKS]
        if torch.compiler.is_compiling() or not documents.is_real(images):
            return NotImplemented
        has_past = any(named[x].get_seq_length() for x in CACHES if named.get(x) is not None)
        if has_past or images.shape != like.shape[:2] or images.device != like.device:
            return NotImplemented
        # Each image needs its own launches, which the NPU's default limits do not account for.
        if not policy.uses("attention", like, self.is_named):
            return NotImplemented
        text = unread(self._described(model, named | {_BLOCKS: None}, may_skip=False))
        if text is None or text.documents or text.dtype != torch.bool:
            return NotImplemented
        spans = image_masks.spans_of(images)
        return image_masks.WithImages(text, images, spans).mask() if spans else NotImplemented

    def _described(
        self, model: nn.Module, named: dict[str, Any], may_skip: bool = True
    ) -> Tensor | NotImplementedType | None:
        """Return our mask, None where stock has none, or else NotImplemented."""
        like, positions = named["inputs_embeds"], named.get("position_ids")
        may_skip = may_skip and named["config"]._attn_implementation == "sdpa"
        if _is_text(named):
            named, may_skip = named | {_BLOCKS: None}, False
        if positions is not None and all(
            [named.get(x) is None for x in (*CACHES, "attention_mask")]
        ):
            if not (documents.has_values(positions) and positions.shape[1:] == like.shape[1:2]):
                return NotImplemented
            if (found := _stocks_documents(named)) is not None:
                ours = self.packed(model, named, found, None)
                return NotImplemented if ours is None else ours
        if not self._knows(model, named):
            return NotImplemented
        sizes = self.probe(**named | {"position_ids": None})
        if not isinstance(sizes, dict):
            return sizes
        is_ours = self._wins(named["config"], like, sizes["kv_length"])
        return self._from_sizes(named, sizes, may_skip) if is_ours else NotImplemented

    def _wins(self, config: PreTrainedConfig, like: Tensor, keys: int) -> bool:
        if policy.uses("attention", like, self.is_named):
            return True
        form = self.forms[config._attn_implementation]
        head = getattr(config, "head_dim", None) or like.shape[2] // config.num_attention_heads
        window = config.sliding_window if self.is_sliding else None
        return policy.uses_on_prompt(form, like, keys, window, head)

    def _from_sizes(
        self, named: dict[str, Any], sizes: dict[str, Any], may_skip: bool
    ) -> Tensor | NotImplementedType | None:
        past, keys = sizes["q_offset"] - sizes["kv_offset"], sizes["kv_length"]
        # A static cache counts its tokens in a tensor.
        if isinstance(past, Tensor) and torch.compiler.is_compiling():
            if torch.is_grad_enabled() or torch.compiler.is_exporting():
                return NotImplemented
        else:
            past = int(past) if isinstance(past, Tensor) else past
            if past < 0 or past + sizes["q_length"] > keys:
                return NotImplemented
        # Build the mask without its causal part. That is a cheap view of the padding mask, or None
        # wherever the stock mask is None.
        may_skip = may_skip and sizes["allow_is_causal_skip"]
        rows = self.sdpa(**sizes | {"mask_function": _any_key, "allow_is_causal_skip": may_skip})
        if rows is None:
            return None
        kept = None if sizes["attention_mask"] is None else rows[:, 0, 0]
        return self._mask(named, kept, None, past, keys)


def _is_text(named: dict[str, Any]) -> bool:
    """Tell whether a call has image ids for its tokens, but all of them are text."""
    blocks = named.get(_BLOCKS)
    return (
        not torch.compiler.is_compiling() and documents.is_real(blocks) and not (blocks >= 0).any()
    )


def _is_wanted(named: dict[str, Any]) -> bool:
    """Tell whether a mask is long, and for a model with a window or with eager attention."""
    like = named.get("inputs_embeds")
    given = named.get("attention_mask")
    if not documents.is_real(like) or policy.holds(like.shape[1] <= FEW_QUERIES):
        return False
    if given is not None and not (documents.has_values(given) and given.dim() == 2):
        return False
    if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
        return False
    config = named["config"]
    return config._attn_implementation == "eager" or bool(getattr(config, "sliding_window", None))


def _for_all_layers(stock: object, route: Callable[..., object]) -> FunctionType:
    """Return a copy of `stock` that takes `_pypto_model`, and calls each mask function through
    `route`."""
    tree = trees.copied(source.definition(source.layers(stock)[-1]))
    for node in list(ast.walk(tree)):
        match node:
            case ast.Call(callee, [], [*_, ast.keyword(None)]):
                name = ast.unparse(callee)
                node.func = source.expression(f"_pypto_route(_pypto_model, {name})", node)
    tree.args.kwonlyargs.append(ast.arg("_pypto_model"))
    tree.args.kw_defaults.append(None)
    return source.rebuild(stock, tree, {"_pypto_route": route})


class Makers:
    """The replacements for transformers' mask functions, for models like this one."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        self.makers: list[Maker] = []
        # Functions that make all layers' masks: the stock one, its check, and our replacement,
        # which takes `_pypto_model`.
        self.others: list[tuple[object, Check, Callable[..., object]]] = []
        if "attention" not in options.ops:
            return
        functions = {eager.function_of(part) for part in model.modules() if is_attention(part)}
        known = next(filter(None, (eager.proof(each)[0] for each in functions if each)), None)
        forms = {"sdpa": policy.WINDOWED} | ({"eager": known.work} if known else {})
        sdpa = getattr(_utilities(), _TABLE)["sdpa"]
        for name in CAUSAL, SLIDING:
            check = guards.proven(_maker_facts, stock := getattr(_utilities(), name))
            if not check.why(None):
                parts = _probe(stock), check, sdpa, options.any_device, forms
                self.makers.append(Maker(stock, name == SLIDING, *parts))

    def add(self, name: str, stock: object) -> None:
        """Replace the function of this name too, if it makes the masks of all layers."""
        if len(self.makers) < 2 or name not in OF_ALL_LAYERS or not callable(stock):
            return
        if name == FOR_GENERATE:
            if not (check := guards.proven(guards.decorated, stock)).why(None):
                with contextlib.suppress(source.Unreadable):
                    self.others.append((stock, check, _for_all_layers(stock, self.instead_of)))
        elif not (check := guards.proven(_vision_facts, stock)).why(None):
            is_causal = _vision_form(stock) == _VISION_FORMS[1]
            ours = functools.partial(_for_vision, stock, self.makers, is_causal)
            self.others.append((stock, check, ours))

    def maker_of(self, stock: object) -> Maker | None:
        for maker in self.makers:
            if maker.stock is stock:
                return maker
        return None

    def instead_of(self, model: nn.Module, stock: object) -> object:
        """Return what `model` should call instead of `stock`."""
        if (maker := self.maker_of(stock)) is not None:
            return functools.partial(maker.make, model)
        for known, check, ours in self.others:
            if known is stock and not check.fails(None):
                return functools.partial(ours, _pypto_model=model)
        return stock


def _vision_form(function: object) -> str:
    return upstream.name_among(_VISION_FORMS, function) or _VISION_FORMS[0]


def _vision_facts(function: object) -> list[Fact]:
    return upstream.relied_on(_vision_form(function), function)


def _for_vision(
    stock: Callable[..., object],
    makers: list[Maker],
    is_causal: bool,
    /,
    *args: object,
    _pypto_model: nn.Module,
    **named: Any,
) -> object:
    """Replace Gemma's function for multimodal masks. A text-only prompt gets the usual masks. With
    `is_causal`, the full-attention layers ignore images."""
    if args or not _is_wanted(named):
        return stock(*args, **named)
    is_text = _is_text(named)

    def make(maker: Maker) -> Tensor | None:
        if is_causal and not maker.is_sliding:
            return maker.make(_pypto_model, **named | {_BLOCKS: None})
        return (
            maker.make(_pypto_model, **named) if is_text else maker.with_images(_pypto_model, named)
        )

    if (sliding := make(makers[1])) is NotImplemented or (
        full := make(makers[0])
    ) is NotImplemented:
        return stock(**named)
    return {"full_attention": full, "sliding_attention": sliding}


def _preparing(functions: list[object], route: Callable[..., object]) -> FunctionType:
    """Return a copy of `prepare_inputs_for_generation` that gets its mask function from `route`.
    `functions` lists that method along the MRO, and each is copied."""
    stock, *inherited = functions
    base = _preparing(inherited, route) if inherited else None

    def of_base(model: nn.Module, method: object) -> object:
        is_known = inherited and getattr(method, "__func__", None) is inherited[0]
        return functools.partial(base, model) if base and is_known else method

    def swap(node: ast.AST) -> ast.AST:
        is_part = isinstance(node, (ast.Call, ast.Attribute))
        if is_part and (code := ast.unparse(node)) in (_LOOKUP, _INHERITED):
            helper = "_pypto_route" if code == _LOOKUP else "_pypto_base"
            return source.expression(f"{helper}(self, {code})", node)
        return node

    tree = source.edited(trees.copied(source.definition(source.layers(stock)[-1])), swap)
    return source.rebuild(stock, tree, {"_pypto_route": route, "_pypto_base": of_base})


class MasksOfGenerate(Rule):
    """With a static cache, `generate` makes the masks before it calls the model. This rule makes
    those lazy too."""

    def is_chosen(self, options: Options) -> bool:
        return "attention" in options.ops

    def concerns(self, module: nn.Module) -> bool:
        config = getattr(module, "config", None)
        has_window = getattr(getattr(config, "text_config", config), "sliding_window", None)
        return hasattr(type(module), _PREPARE) and bool(has_window)

    def wrap(self, module: nn.Module, options: Options) -> Wrapper | None:
        bases = declared_class(type(module)).__mro__
        functions = [source.stock(vars(base)[_PREPARE]) for base in bases if _PREPARE in vars(base)]
        inners = [source.layers(each)[-1] for each in functions]
        is_stock = all(source.home(each).startswith("transformers.") for each in inners)
        stock, inner = functions[0], inners[-1]
        if not (is_stock and FOR_GENERATE in inner.__code__.co_names):
            return None
        makers = Makers(module, options)
        makers.add(FOR_GENERATE, inner.__globals__.get(FOR_GENERATE))
        # A multimodal model has a maker of its own, which calls those of its file.
        own = inspect.getattr_static(module, FOR_GENERATE, None)
        if isinstance(own, staticmethod):
            makers.add(FOR_GENERATE, own.__func__)
            names = source.layers(own.__func__)[-1].__globals__
            if _FOR_VISION in names:
                makers.add(_FOR_VISION, names[_FOR_VISION])
        check = Check(fact for each in functions for fact in guards.decorated(each))
        ours = _preparing(functions, makers.instead_of)

        def call(
            function: Callable[..., object], model: nn.Module, *args: object, **kwargs: object
        ) -> object:
            is_ours = function is stock and not (torch.compiler.is_compiling() or check.fails(None))
            return (ours if is_ours else function)(model, *args, **kwargs)

        return Wrapper(_PREPARE, call, check)

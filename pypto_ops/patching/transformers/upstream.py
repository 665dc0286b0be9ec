"""The table of transformers' functions that our rules replace, but cannot recognise by structure.

Each function is identified by a digest of its syntax, which ignores comments and variable names. A
function with an unknown digest keeps running as stock, and the report shows that digest. To add it,
compare the new code with the rule that the table's comment names. `python -m
scripts.upstream_digests` prints the table for any releases.
"""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Collection
from typing import NamedTuple

from pypto_ops.formulas.terms import Term
from pypto_ops.patching import guards
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.followed import followed


class UnknownCode(source.Unreadable):
    """transformers' code is not what a rule was written for."""


class Known(NamedTuple):
    """A function's file in transformers, and each digest with the first release seen to have it."""

    file: str
    digests: dict[str, str]


def _model(name: str) -> str:
    return f"models/{name}/modeling_{name}.py"


_RING = "generation/continuous_batching/cache_allocators/sliding_attention.py"

# Where models have different functions of one name, " of " and the model follow it.
KNOWN = {
    # growing.py appends in place where these concatenate.
    "Cache.update": Known(
        "cache_utils.py", {"4deed735d25b4b7a": "5.6", "c9e44fecef7557c8": "5.20"}
    ),
    "DynamicLayer.update": Known("cache_utils.py", {"2dd52dd14e709993": "5.6"}),
    "DynamicSlidingWindowLayer.update": Known(
        "cache_utils.py",
        {"3f48143dabf249dd": "5.6", "4f2e584fcafe2cc0": "5.15", "919d988b72d83bc5": "5.18"},
    ),
    # layer_runs.py runs a delta rule's step, and writes the state that these copy into.
    "Qwen3_5GatedDeltaNet.forward": Known(
        _model("qwen3_5"),
        {
            "a9cd8d61db68bf9b": "5.6",
            "17366b59e2614e19": "5.7",
            "e7ba390067f6818f": "5.9",
            "143066fe5d12c4e0": "5.14",
            "2a6e6b10614fa0e5": "5.15",
            "9936400d36a18209": "5.16",
            "9e553dc1c8fb701b": "5.21",
            "855776072ce1ec62": "5.23",
            "393e9fe802bedb05": "5.25",
            "28f8410c6178ac97": "5.26",
        },
    ),
    "apply_mask_to_padding_states": Known(
        _model("qwen3_5"), {"9a3b9583db3941f0": "5.6", "aef1308e0d755e78": "5.15"}
    ),
    "causal_conv1d_forward": Known(_model("qwen3_5"), {"99d629274c8edbbd": "5.25"}),
    "Cache.update_recurrent_state": Known(
        "cache_utils.py", {"4d8c5531aaafff7d": "5.6", "0644867136160657": "5.14"}
    ),
    "LinearAttentionLayer.update_recurrent_state": Known(
        "cache_utils.py",
        {"155989f5b264bf79": "5.6", "bf9226a3f10c0448": "5.14", "a1c8bcc82e4f65d7": "5.25"},
    ),
    # layer_states.py counts the token in all layers at once.
    "Cache.increase_count": Known("cache_utils.py", {"ceed2b186386e29c": "5.25"}),
    "LinearAttentionCacheLayerMixin.increase_count": Known(
        "cache_utils.py", {"d31602082503c213": "5.25"}
    ),
    # layer_proofs.py: these reshape, and one branches.
    "Qwen3MoeSparseMoeBlock.forward": Known(_model("qwen3_moe"), {"0c4a2088c099715c": "5.6"}),
    "Qwen2MoeSparseMoeBlock.forward": Known(_model("qwen2_moe"), {"6ead8cfd2a1094f6": "5.6"}),
    "MixtralSparseMoeBlock.forward": Known(_model("mixtral"), {"4a7ed4944f1882cc": "5.6"}),
    # eager.py: these branch, and are known as a whole since their weights are a second result.
    "eager_attention_forward of Gemma 2": Known(_model("gemma2"), {"61abf24f5b41fde8": "5.6"}),
    "eager_attention_forward of gpt-oss": Known(_model("gpt_oss"), {"643acd0f8269abcf": "5.6"}),
    "eager_attention_forward of Granite SWA": Known(
        _model("granite_swa"), {"1a9c18df44a19ab6": "5.15"}
    ),
    "eager_attention_forward of MiMo V2": Known(
        _model("mimo_v2_flash"), {"b702e20d488cf942": "5.15"}
    ),
    "eager_attention_forward of OpenAI's privacy filter": Known(
        _model("openai_privacy_filter"), {"65102f2ffcca610a": "5.6"}
    ),
    "eager_attention_forward of Flint": Known(_model("flint"), {"f6d12cef8d1bec95": "5.24"}),
    "eager_paged_attention_forward": Known(
        "integrations/eager_paged.py", {"16b996f718fe42de": "5.24"}
    ),
    "repeat_kv": Known(_model("gemma2"), {"3491b3e721af5612": "5.6"}),
    # lazy_masks.py describes the masks that these build.
    "create_masks_for_vision_model of Gemma 3": Known(
        _model("gemma3"), {"08a84138db47c542": "5.20", "d88a4fe2ae903e06": "5.24"}
    ),
    "create_masks_for_vision_model of Gemma 4": Known(
        _model("gemma4"), {"614c071c0518eb58": "5.20", "c2859d55a882cb57": "5.24"}
    ),
    # paged.py relies on where these put the keys in a sliding layer's ring buffer.
    "SlidingAttentionCacheAllocator.get_read_indices": Known(_RING, {"5dbf55e02efcc44a": "5.20"}),
    "SlidingAttentionCacheAllocator.get_write_indices": Known(_RING, {"69bab6162511362a": "5.20"}),
    "SlidingAttentionCacheAllocator._token_indices_to_physical_indices": Known(
        _RING, {"a0936597b1f208b2": "5.20"}
    ),
    # loss.py computes these without the logits.
    "ForCausalLMLoss": Known("loss/loss_utils.py", {"688c02c2debb09e2": "5.6"}),
    "fixed_cross_entropy": Known("loss/loss_utils.py", {"adc65db004fb32af": "5.6"}),
    # routers.py: these branch, and renormalise in place.
    "Qwen3MoeTopKRouter.forward": Known(_model("qwen3_moe"), {"e1cb66e4ba5aca68": "5.6"}),
    "Qwen3_5MoeTopKRouter.forward": Known(_model("qwen3_5_moe"), {"e7e6ab30613e4e9d": "5.6"}),
    "MixtralTopKRouter.forward": Known(_model("mixtral"), {"7a04ebe00575119d": "5.6"}),
    "DeepseekV3TopkRouter.forward": Known(_model("deepseek_v3"), {"2db8c91d002dc0b6": "5.13"}),
    "GptOssTopKRouter.forward": Known(_model("gpt_oss"), {"bb68770f9b622037": "5.27"}),
    "OpenAIPrivacyFilterTopKRouter.forward": Known(
        _model("openai_privacy_filter"), {"e9d8e84f4b5fd33d": "5.27"}
    ),
    "MiniCPM5MoeTopkRouter.forward": Known(_model("minicpm5_moe"), {"215a42d04a2a087a": "5.27"}),
    "BeamTopKRouter.forward": Known(_model("beam"), {"a7c95a74825fac60": "5.27"}),
    "DeepseekV2TopkRouter.forward": Known(_model("deepseek_v2"), {"cbbf2e16110741cb": "5.27"}),
    "Mistral4TopkRouter.forward": Known(_model("mistral4"), {"3d7bc1bfe49ed7f3": "5.27"}),
    "MistralLarge4TextTopkRouter.forward": Known(
        _model("mistral_large4"), {"60bb8437804dc74f": "5.27"}
    ),
    # latent.py: this writes in place.
    "DeepseekV3Attention.expand_kv": Known(_model("deepseek_v3"), {"ac7981afc8bc0ab9": "5.15"}),
    # sparse.py attends to the keys that these put into a mask.
    "build_attention_mask_from_topk": Known("masking_utils.py", {"bd795104964bdf36": "5.26"}),
    "build_selection_mask": Known(
        "masking_utils.py", {"16efd4affaf7c127": "5.26", "0e768db4bd27faab": "5.27"}
    ),
    # indexer.py replaces these from their scores on, with the functions in selection.py.
    "DeepseekV32Indexer.forward": Known(
        _model("deepseek_v32"), {"a95abc727ddac5dd": "5.26", "4aa5bc4013d9a1b3": "5.27"}
    ),
    "GlmMoeDsaIndexer.forward": Known(
        _model("glm_moe_dsa"), {"402dd75c96f6b8cd": "5.26", "ccbc95db68958ddf": "5.27"}
    ),
    "MistralLarge4TextIndexer.forward": Known(
        _model("mistral_large4"), {"4fcf043c48960ab2": "5.26", "1bd6d9354ef14a00": "5.27"}
    ),
    "Glm5NextTextIndexer.forward": Known(
        _model("glm5_next"), {"df56f7d12185b33e": "5.26", "006400aba93b1d0b": "5.27"}
    ),
    "Qwen4TextQSAIndexer.forward": Known(
        _model("qwen4"), {"0d0b09c0e7751b8d": "5.26", "011273db9860749d": "5.27"}
    ),
    "select_indexer_tokens": Known(_model("deepseek_v32"), {"7e9fa8a5408c9734": "5.26"}),
    "select_compression_indices": Known(_model("qwen4"), {"7bf76d10e2da341f": "5.26"}),
    "select_topk_indices": Known(_model("qwen4"), {"d9f8029d262049ef": "5.26"}),
    # indexer_steps.py adds one token to what these keep.
    "prepare_compression_groups": Known(_model("qwen4"), {"b97f536c22d86cfd": "5.26"}),
    "Cache.get_compression_tail": Known("cache_utils.py", {"e59a1e1db87586fe": "5.26"}),
    "Cache.update_compressed_states": Known("cache_utils.py", {"a428d24a214f57a3": "5.26"}),
    "DynamicCompressedLayer.update_compressed_states": Known(
        "cache_utils.py", {"75ab0998fc1f6de1": "5.26"}
    ),
    # indexed_packing.py: these keep a row's documents apart.
    "create_compression_mask": Known("masking_utils.py", {"a90bd0a9dda9ffac": "5.26"}),
    "_create_varlen_compression_mask": Known("masking_utils.py", {"272b95520b2b644c": "5.26"}),
    # stream_proofs.py: this raises.
    "Qwen4TextGatedResidual.forward": Known(_model("qwen4"), {"27a0b094ba5e45dd": "5.27"}),
    # hyper_connections.py: this has a loop.
    "DeepseekV4HyperConnection.forward": Known(
        _model("deepseek_v4"), {"06c949cb35981d03": "5.8", "ad58939fc84dfb32": "5.18"}
    ),
}


def digest(tree: ast.FunctionDef) -> str:
    """Identify a function by its syntax, apart from comments and the names of its variables."""
    nodes = list(ast.walk(tree))
    names = [node.arg for node in nodes if isinstance(node, ast.arg)]
    names += (n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    variables: dict[str, int] = {}

    def spelled(node: object) -> object:
        if isinstance(node, ast.Name):
            is_own = node.id in names
            return "Name", variables.setdefault(node.id, len(variables)) if is_own else node.id
        if isinstance(node, ast.AST):
            # Python adds fields from time to time, which are empty in older code.
            parts = [(k, spelled(v)) for k, v in ast.iter_fields(node) if v not in (None, [])]
            return type(node).__name__, sorted(parts)
        return list(map(spelled, node)) if isinstance(node, list) else node

    for each in tree.args.args:
        variables[each.arg] = len(variables)
    syntax = spelled(tree.body[ast.get_docstring(tree) is not None :])
    return hashlib.sha256(repr(syntax).encode()).hexdigest()[:16]


def digest_of(function: object) -> str:
    """Return the digest of what lies under a function's decorators."""
    return digest(source.definition(source.layers(source.plain(function))[-1]))


def name_among(names: Collection[str], function: object) -> str | None:
    """Return which of these known functions `function` is, if any."""
    try:
        found = digest_of(function)
    except source.Unreadable:
        return None
    return next((name for name in names if found in KNOWN[name].digests), None)


def relied_on(
    name: str,
    function: object,
    owner: Term | None = None,
    but: Collection[str] = (),
    since: tuple[int, ...] = (),
) -> list[Fact]:
    """Return the facts under which `function` is the known function `name`, or raise Unreadable.

    Versions from before the release `since` are not accepted. `owner` and `but` are passed to
    `followed`.
    """
    release = KNOWN[name].digests.get(found := digest_of(function))
    if release is None or tuple(map(int, release.split("."))) < since:
        raise UnknownCode(f"its code is not a known form of {name} (digest {found})")
    return followed(function, owner, but, is_known=True)


def called_by(function: object, name: str) -> list[Fact]:
    """Return the facts under which the global `name` that `function` calls is a known one."""
    caller = source.layers(function)[-1]
    return [guards.outer_name(caller, name), *relied_on(name, caller.__globals__[name])]

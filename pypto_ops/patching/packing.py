"""Has a model find the documents of a packed batch where it makes its masks, once in a pass.

What is found travels in the layers' arguments, so checkpointing gives a layer the same again.
"""

import ast
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pypto_ops.patching import documents, guards, masks, source
from pypto_ops.patching.documents import Documents
from pypto_ops.patching.patterns import Options

RECURRENT_OPS = {"gated_delta_rule", "causal_conv1d"}
_CAUSAL, _SLIDING = "create_causal_mask", "create_sliding_window_causal_mask"
_MAKERS = _CAUSAL, _SLIDING, "create_chunked_causal_mask"
# The forms of attention that learn of documents from their mask. Flash attention finds its own.
_MASKED = "sdpa", "eager", "flex_attention"
_CACHES = "cache", "past_key_values"
# The arguments of a mask that is causal and no more.
_PLAIN = {"config", "inputs_embeds", "attention_mask", "position_ids", "layer_idx", *_CACHES}


def _has_cache(named: dict[str, Any]) -> bool:
    return any([named.get(name) is not None for name in _CACHES])


def _window(config: Any, found: Documents) -> int | None:
    """Return the sliding window, unless no document is longer."""
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        is_covered = statically_known_true(found.index.shape[1] <= config.sliding_window)
    else:
        is_covered = found.offsets.diff().max() <= config.sliding_window
    return None if is_covered else config.sliding_window


def _stock_mask(stock: Any, named: dict[str, Any], found: Documents, kept: Any) -> Any:
    """Have transformers build a mask that keeps the documents apart."""
    if kept is None:
        caches = {name: None for name in _CACHES if name in named}
        return stock(**named | caches | {"attention_mask": None, "position_ids": found.positions()})
    index, more = found.index, named.get("and_mask_function")

    def is_together(row: Any, head: Any, query: Any, key: Any) -> Any:
        same = index[row, query] == index[row, key]
        return same if more is None else same & more(row, head, query, key)

    return stock(**named | {"and_mask_function": is_together})


class Pass:
    """A call of a model that may have a packed batch. It passes `keywords` on to its layers."""

    def __init__(
        self, options: Options, is_recurrent: bool, keywords: dict[str, Any], has_positions: bool
    ) -> None:
        self.options, self.is_recurrent = options, is_recurrent
        self.keywords, self.has_positions = keywords, has_positions
        self.has_looked = False
        self.found: Documents | None = None

    def _find(self, named: dict[str, Any]) -> Documents | None:
        like, positions = named["inputs_embeds"], named.get("position_ids")
        # Attention skips an empty document, but the delta rule has a state for each.
        most = None if self.is_recurrent else like.shape[1]
        if documents.are_declared(self.keywords):
            return documents.from_keywords(self.keywords, like, most)
        if not self.has_positions or positions is None or named["attention_mask"] is not None:
            return None
        if positions.dim() != 2 or positions.shape[1] != like.shape[1]:
            return None
        return documents.from_positions(positions, like, most, _has_cache(named))

    def _is_ours(self, stock: Any, named: dict[str, Any]) -> bool:
        """Tell whether `attention` can do without this mask."""
        config, like = named["config"], named["inputs_embeds"]
        if "attention" not in self.options.ops or config._attn_implementation != "sdpa":
            return False
        # Traced code cannot tell a packed batch from another, which on an NPU is the vendor's.
        if torch.compiler.is_compiling() and not (like.is_cpu or self.options.any_device):
            return False
        is_plain = all([named[name] is None for name in named if name not in _PLAIN])
        is_sliding = stock.__name__ == _SLIDING and getattr(config, "sliding_window", None)
        is_known = stock.__name__ == _CAUSAL or bool(is_sliding)
        return is_plain and is_known and getattr(config, "is_causal", True)

    def mask(self, stock: Any, /, *args: Any, **named: Any) -> Any:
        """Stand in for one of transformers' functions that make a mask."""
        if args or not _has_values(named.get("inputs_embeds")):
            return stock(*args, **named)
        like, given = named["inputs_embeds"], named["attention_mask"]
        has_mask = named["config"]._attn_implementation in _MASKED
        if not self.has_looked and (has_mask or self.is_recurrent):
            self.has_looked, self.found = True, self._find(named)
            if self.found is not None and self.is_recurrent:
                self.keywords[documents.KEYWORD] = self.found
        found = self.found
        if found is None or not has_mask or (given is not None and given.shape != like.shape[:2]):
            return stock(**named)
        kept = None if given is None else given.to(like.device, torch.bool)
        if self._is_ours(stock, named):
            window = _window(named["config"], found) if stock.__name__ == _SLIDING else None
            return masks.mask_of(masks.Packed(found, kept, window))
        if not _has_cache(named) and not documents.are_declared(self.keywords):
            return stock(**named)  # It finds the same documents in the positions.
        return _stock_mask(stock, named, found, kept)


def _has_values(like: Any) -> bool:
    """Tell whether these hidden states' documents can be found, now or in a compiled graph."""
    is_real = type(like) is Tensor and not torch.jit.is_tracing()
    is_usual = (is_real or torch.compiler.is_compiling()) and guards.is_ordinary(like)
    return is_usual and like.dim() >= 3 and like.numel() > 0


def _begin(
    options: Options, is_recurrent: bool, keywords: dict[str, Any], positions: Any, cache: Any
) -> Pass | None:
    """Return the pass of a call that may be packed.

    One with the caller's cache is not: that may have a past, or hold many requests.
    """
    if cache is not None or (positions is None and not documents.are_declared(keywords)):
        return None
    return Pass(options, is_recurrent, keywords, positions is not None)


def _maker(current: Pass | None, stock: Any) -> Any:
    return stock if current is None else functools.partial(current.mask, stock)


def wrap_mask_makers(
    tree: ast.FunctionDef, scope: dict[str, Any], options: Options, name_of: Callable[[Any], str]
) -> None:
    """Edit a forward that makes masks with transformers' functions."""
    is_recurrent = "torch_chunk_gated_delta_rule" in scope and bool(RECURRENT_OPS & {*options.ops})
    parameters = [each.arg for each in (*tree.args.args, *tree.args.kwonlyargs)]
    cache = next((name for name in _CACHES if name in parameters), None)
    if not (cache and tree.args.kwarg and "position_ids" in parameters):
        return
    makers = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Name) and node.id in _MAKERS
        if getattr(scope.get(node.id), "__module__", None) == "transformers.masking_utils"
    ]
    if not makers or not (is_recurrent or "attention" in options.ops):
        return

    def edit(node: Any) -> Any:
        if node not in makers:
            return node
        return source.statement(f"{name_of(_maker)}(_pypto_pass, {node.id})", node).value  # type: ignore[attr-defined]

    source.edited(tree, edit)
    begin = name_of(functools.partial(_begin, options, is_recurrent))
    line = f"_pypto_pass = {begin}({tree.args.kwarg.arg}, position_ids, {cache})"
    tree.body.insert(0, source.statement(line, tree.body[0]))

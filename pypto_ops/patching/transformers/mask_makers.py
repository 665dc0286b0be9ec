"""Has a model that was given a packed batch's documents make masks that keep them apart.

The documents travel in the layers' arguments, so checkpointing gives a layer the same again.
"""

import ast
import functools
from typing import Any

import torch

from pypto_ops import policy
from pypto_ops._extras import require
from pypto_ops.patching import guards
from pypto_ops.patching.guards import Fact
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.followed import followed
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.rule import Options
from pypto_ops.patching.transformers import masks
from pypto_ops.patching.transformers.documents import Documents

# Marks the code that was edited so. Under this key it notes whether it gives the makers positions.
MAKERS = "makers of masks"
# The forms of attention that learn of documents from their mask. Flash attention finds its own.
MASKED = "sdpa", "eager", "flex_attention"
# The keyword by which a forward that was edited gets the documents. It does not reach the layers.
PASS = "pypto_pass"

_CAUSAL, _SLIDING = "create_causal_mask", "create_sliding_window_causal_mask"
_NAMES = _CAUSAL, _SLIDING, "create_chunked_causal_mask"
_CACHES = "cache", "past_key_values"
# The arguments of a mask that is causal and no more.
_PLAIN = {"config", "inputs_embeds", "attention_mask", "position_ids", "layer_idx", *_CACHES}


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


def _is_ours(options: Options, name: str, named: dict[str, Any], found: Documents) -> bool:
    """Tell whether `attention` can do without this mask."""
    config, like = named["config"], named["inputs_embeds"]
    if "attention" not in options.ops or config._attn_implementation != "sdpa":
        return False
    if not policy.uses_on_documents(like, found.offsets, options.any_device):
        return False
    is_plain = all([named[key] is None for key in named if key not in _PLAIN])
    is_sliding = name == _SLIDING and getattr(config, "sliding_window", None)
    return is_plain and (name == _CAUSAL or bool(is_sliding))


def _mask(options: Options, is_changed: Any, found: Documents, stock: Any, /, **named: Any) -> Any:
    """Stand in for one of transformers' functions that make a mask."""
    like, given = named["inputs_embeds"], named["attention_mask"]
    is_ready = given is not None and getattr(given, "shape", None) != like.shape[:2]
    if is_ready or like.shape[:2] != found.index.shape:
        return stock(**named)
    kept = None if given is None else given.to(like.device, torch.bool)
    if _is_ours(options, stock.__name__, named, found) and not is_changed(None):
        window = _window(named["config"], found) if stock.__name__ == _SLIDING else None
        return masks.mask_of(masks.Packed(found, kept, window))
    return stock(**named) if found.are_stocks else _stock_mask(stock, named, found, kept)


def _maker(options: Options, is_changed: Any, found: Documents | None, stock: Any) -> Any:
    return stock if found is None else functools.partial(_mask, options, is_changed, found, stock)


def _maker_facts(maker: Any) -> list[Fact]:
    """Our mask means what transformers' own code builds for SDPA."""
    table = require("transformers.masking_utils").ALL_MASK_ATTENTION_FUNCTIONS
    return [*followed(maker), *guards.entry(table, "sdpa"), *followed(table["sdpa"])]


def _gives_positions(tree: ast.FunctionDef, makers: list[ast.Call]) -> bool:
    """Tell whether the makers get `position_ids`, by name or in a dict of their arguments."""
    keywords = [each for call in makers for each in call.keywords]
    if any(each.arg == "position_ids" for each in keywords):
        return True
    dicts = (node for node in ast.walk(tree) if isinstance(node, ast.Dict))
    has_key = any(getattr(key, "value", None) == "position_ids" for d in dicts for key in d.keys)
    return has_key and any(each.arg is None for each in keywords)


def edit(copy: Copy) -> None:
    """Edit a forward that makes masks with transformers' functions, and calls them by keyword."""
    tree = copy.tree
    if copy.module is None or tree.name != "forward" or not tree.args.kwarg:
        return
    nodes = list(ast.walk(tree))
    names = {n: copy.read(n) for n in nodes if isinstance(n, ast.Name) and n.id in _NAMES}
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    direct = [call for call in calls if call.func in names]
    homes = {source.home(source.layers(term.value)[-1]) for term in names.values() if term.value}
    if homes != {"transformers.masking_utils."} or any(call.args for call in direct):
        return
    copy.use([MAKERS], [fact for term in names.values() for fact in term.needs])
    if _gives_positions(tree, direct or calls):
        copy.notes[MAKERS] = {"position_ids"}

    def swap(node: Any) -> Any:
        if node not in names:
            return node
        is_changed = guards.proven(_maker_facts, names[node].value).fails
        maker = copy.refer(functools.partial(_maker, copy.choice.options, is_changed))
        return source.expression(f"{maker}(_pypto_found, {node.id})", node)

    source.edited(tree, swap)
    line = f"_pypto_found = {tree.args.kwarg.arg}.pop({PASS!r}, None)"
    tree.body.insert(0, source.statement(line, tree.body[0]))

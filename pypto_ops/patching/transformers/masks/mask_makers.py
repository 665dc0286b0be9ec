"""Edits a model's forward to make lazy masks, and masks that keep packed documents apart.

A "maker" is one of transformers' functions that make a mask. The documents are attached to the
mask, which is an argument of each layer, so checkpointing recomputes a layer with the same
documents.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pypto_ops.formulas.terms import Term
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.rewrite import Copy
from pypto_ops.patching.transformers.masks import lazy_masks, unbuilt
from pypto_ops.patching.transformers.masks.lazy_masks import Maker, Makers
from pypto_ops.patching.transformers.packing.documents import Documents

# Labels the edited code. It is also the key of the note that the makers get `position_ids`.
MAKERS = "makers of masks"
# The attention implementations that see documents through their mask. Flash attention finds them
# itself.
MASKED = "sdpa", "eager", "flex_attention"
# The keyword in which an edited forward gets the documents. It is not passed on to the layers.
PASS = "pypto_pass"

# Labels a forward whose masks are only made lazy. Unlike an op, it is not selected or reported.
_LAZY = "lazy masks"
# The method with which Gemma 4 drops queries before its layers with shared keys.
_SLICER = "_maybe_slice_kv_shared_inputs"
_NAMES = lazy_masks.CAUSAL, lazy_masks.SLIDING, "create_chunked_causal_mask"


def _stock_mask(
    stock: Callable[..., object], named: dict[str, Any], found: Documents, kept: Tensor | None
) -> object:
    """Have transformers build a mask that keeps the documents apart."""
    if kept is None:
        caches = {name: None for name in lazy_masks.CACHES if name in named}
        return stock(**named | caches | {"attention_mask": None, "position_ids": found.positions()})
    index, more = found.index, named.get("and_mask_function")

    def is_together(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        same = index[row, query] == index[row, key]
        return same if more is None else same & more(row, head, query, key)

    return stock(**named | {"and_mask_function": is_together})


def _mask(
    maker: Maker | None,
    model: nn.Module,
    found: Documents,
    stock: Callable[..., object],
    /,
    **named: Any,
) -> object:
    """Replace a call of a maker, for a packed batch."""
    like, given = named["inputs_embeds"], named["attention_mask"]
    is_ready = given is not None and getattr(given, "shape", None) != like.shape[:2]
    if is_ready or like.shape[:2] != found.index.shape:
        return stock(**named)
    kept = None if given is None else given.to(like.device, torch.bool)
    if maker is not None and (ours := maker.packed(model, named, found, kept)) is not None:
        return ours
    # A forward may supply a mask of ones, in which case the maker ignores the positions.
    is_stocks = found.are_stocks and given is None and named.get("position_ids") is not None
    return stock(**named) if is_stocks else _stock_mask(stock, named, found, kept)


def _maker(
    makers: Makers, model: nn.Module, found: Documents | None, stock: Callable[..., object]
) -> object:
    if found is None:
        return makers.instead_of(model, stock)
    return functools.partial(_mask, makers.maker_of(stock), model, found, stock)


def _gives_positions(tree: ast.FunctionDef, makers: list[ast.Call]) -> bool:
    """Tell whether the makers get `position_ids`, by name or in a dict of their arguments."""
    keywords = [each for call in makers for each in call.keywords]
    if any(each.arg == "position_ids" for each in keywords):
        return True
    dicts = (node for node in ast.walk(tree) if isinstance(node, ast.Dict))
    has_key = any(getattr(key, "value", None) == "position_ids" for d in dicts for key in d.keys)
    return has_key and any(each.arg is None for each in keywords)


def _takes_documents(copy: Copy, names: dict[ast.Name, Term]) -> bool:
    """Note that a forward can keep documents apart, if it calls transformers' makers by keyword."""
    calls = [node for node in ast.walk(copy.tree) if isinstance(node, ast.Call)]
    direct = [call for call in calls if call.func in names]
    aliases = {
        target
        for node in ast.walk(copy.tree)
        if isinstance(node, ast.Assign) and isinstance(choice := node.value, ast.IfExp)
        if choice.body in names or choice.orelse in names
        for target in source.targets(node)
    }
    direct += (call for call in calls if getattr(call.func, "id", None) in aliases)
    homes = {source.home(source.layers(term.value)[-1]) for term in names.values() if term.value}
    if homes != {"transformers.masking_utils."} or any(call.args for call in direct):
        return False
    copy.use([MAKERS], [fact for term in names.values() for fact in term.needs])
    if _gives_positions(copy.tree, direct or calls):
        copy.notes[MAKERS] = {"position_ids"}
    return True


def _keep_descriptions(copy: Copy) -> None:
    """Keep a mask lazy when compiled code slices its last rows."""

    def swap(node: ast.AST) -> ast.AST:
        match node:
            case ast.Subscript(
                ast.Name(mask), ast.Tuple([_, _, ast.Name(rows), _]), ast.Load()
            ) if ast.unparse(node) == f"{mask}[:, :, {rows}, :]":
                copy.use([_LAZY])
                index = f"(slice(None), slice(None), {rows}, slice(None))"
                return source.expression(f"{copy.refer(unbuilt.indexed)}({mask}, {index})", node)
        return node

    source.edited(copy.tree, swap)


def edit(copy: Copy, is_decoder: Callable[[nn.Module], bool]) -> None:
    """Edit a model's forward that makes masks with transformers' functions."""
    tree, options = copy.tree, copy.choice.options
    if tree.name == _SLICER and "attention" in options.ops:
        _keep_descriptions(copy)
    if copy.module is None or tree.name != "forward" or not (keywords := tree.args.kwarg):
        return
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    names = {node: copy.read(node) for node in nodes if node.id in _NAMES}
    if not (names and is_decoder(copy.module) and _takes_documents(copy, names)):
        names = {}
    others = [node for node in nodes if node.id in lazy_masks.OF_ALL_LAYERS]
    if not (names or (others and "attention" in options.ops)):
        return
    makers = Makers(copy.module, options)
    for node in others:
        makers.add(node.id, copy.read(node).value)
        copy.use([_LAZY])
    maker = copy.refer(functools.partial(_maker, makers))

    def swap(node: ast.AST) -> ast.AST:
        if not isinstance(node, ast.Name) or (node not in names and node not in others):
            return node
        found = "_pypto_found" if node in names else None
        return source.expression(f"{maker}(self, {found}, {node.id})", node)

    source.edited(tree, swap)
    if names:
        line = f"_pypto_found = {keywords.arg}.pop({PASS!r}, None)"
        tree.body.insert(0, source.statement(line, tree.body[0]))

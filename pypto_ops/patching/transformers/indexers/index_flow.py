"""Proves that no code depends on the order of an indexer's indices, so that it may use `top_keys`.

That holds if the indices reach only the mask builder, and SDPA, which ignores them. Some attention
layers also return them for later layers to reuse, so the proof then follows them through the
decoder layers and the model's loop. While no hook or wrapper lies on that path, the outermost of
these modules passes a keyword down to the indexer. It is an argument and not module state, so that
checkpointing recomputes a layer with the same value.
"""

import ast
import functools
import re
from collections.abc import Callable
from types import FunctionType

import torch
from torch import nn

from pypto_ops.formulas.terms import Term
from pypto_ops.patching import guards
from pypto_ops.patching.classes import declared_class
from pypto_ops.patching.guards import Check, Fact
from pypto_ops.patching.reader import source
from pypto_ops.patching.reader.graph import label_of
from pypto_ops.patching.reader.proofs import child
from pypto_ops.patching.reader.rewrite import Copy, Used
from pypto_ops.patching.reader.source import names_in
from pypto_ops.patching.rule import PLAN
from pypto_ops.patching.transformers import captures
from pypto_ops.patching.transformers.attention import attention_calls, sparse
from pypto_ops.patching.transformers.attention.attention_calls import ForwardRule
from pypto_ops.patching.transformers.attention.sparse import PREVIOUS, reuses
from pypto_ops.patching.transformers.indexers import indexer
from pypto_ops.patching.transformers.indexers.selection import OP
from pypto_ops.patching.transformers.upstream import UnknownCode

_DECORATORS = "transformers.", "torch.utils._contextlib."
_LAYERS = re.compile(r"(enumerate\()?self\.layers(\[:[\w.]*\])?\)?")
_SEEN = "other code may see the order of its indices"


def _forward(module: nn.Module) -> FunctionType:
    return source.layers(declared_class(type(module)).forward)[-1]


def _calls(tree: ast.AST, is_wanted: Callable[[ast.Call], bool]) -> list[ast.Call]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call) and is_wanted(node)]


def _handing_on(tree: ast.AST) -> list[ast.Call]:
    return _calls(tree, lambda call: PREVIOUS in [each.arg for each in call.keywords])


def _of_indexer(tree: ast.AST) -> list[ast.Call]:
    return _calls(tree, lambda call: ast.unparse(call.func) == "self.indexer")


def _returned(tree: ast.FunctionDef, sources: list[ast.Call], takers: list[ast.Call]) -> int | None:
    """Return the position of the indices in a function's result, or None if it does not return
    them.

    They come from its argument and from the `sources` calls. They may be passed to `takers` by
    keyword, or returned last. Raises UnknownCode if they go anywhere else.
    """
    nodes, names, kept = list(ast.walk(tree)), {PREVIOUS}, 0
    for line in (n for n in nodes if isinstance(n, ast.Assign) and n.value in sources):
        # An indexer returns the indices alone, and a layer returns them last.
        if source.targets(line) and source.unpacks(line) == bool(_handing_on(line)):
            names.add(source.targets(line)[-1])
            kept += 1
    words = PREVIOUS, "topk_indices", "indices"
    blind: list[ast.expr] = [k.value for call in takers for k in call.keywords if k.arg in words]
    for node in nodes:
        match node:
            case ast.Compare(value, [ast.Is() | ast.IsNot()]):
                blind.append(value)
            case ast.Assign([ast.Name(name)], value) if name in names:
                blind.append(value)
    place = None
    match tree.body[-1]:
        case ast.Return(ast.Tuple([*others, ast.IfExp(_, last) | last])) if (
            getattr(last, "id", None) in names
        ):
            blind.append(last)
            place = len(others)
    reads = (n for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load))
    if kept < len(sources) or any(n.id in names and n not in blind for n in reads):
        raise UnknownCode(_SEEN)
    return place


def _captures_before(place: int, hook: object) -> bool:
    """Tell whether `hook` is transformers' own, and collects a result before the one at `place`."""
    if (
        torch.compiler.is_compiling()
        or not isinstance(hook, FunctionType)
        or not captures.is_capturing(hook)
    ):
        return False
    return getattr(source.cells(hook).get("index"), "cell_contents", None) in range(place)


def _unwatched(part: Term, place: int) -> list[Fact]:
    """Return the facts under which only the caller sees item `place` of a child's result."""
    cls, label = declared_class(type(part.value)), f"its {label_of(str(part.path))}"
    if not all(source.home(f).startswith(_DECORATORS) for f in source.layers(cls.forward)[:-1]):
        raise source.Unreadable(f"{label} has another forward")
    # In older releases transformers' layers checkpoint themselves in a `__call__` of their own.
    owner = next(base for base in cls.__mro__ if "__call__" in vars(base))
    past = owner if source.home(owner.__call__) == "transformers.modeling_layers." else None
    is_idle = functools.partial(_captures_before, place)
    return [*part.needs, *guards.bypassed(part.value, part.path, label, is_idle, past)]


def _of_attention(owner: Term, function: FunctionType) -> tuple[list[Fact], int | None]:
    """Return the facts under which an attention layer keeps its indices private, and their position
    in its result if it returns them."""
    tree = source.definition(function)
    site = attention_calls.find(function, tree.body, owner)
    build, facts = sparse.builder(function, tree.body, site)
    place = _returned(tree, _of_indexer(tree), [build, site.call])
    if isinstance((part := child(owner, "indexer")).value, nn.Module):
        indexer.facts_of(declared_class(type(part.value)).forward)
        facts += _unwatched(part, 0)
    else:
        facts.append(Fact(f"{owner.path}.indexer is not None", (), "it has a new indexer"))
    return [*site.facts, *facts], place


def _of_layer(layer: Term) -> list[Fact]:
    tree, mixer = source.definition(_forward(layer.value)), child(layer, "self_attn")
    calls = _handing_on(tree)
    if not reuses(layer.value) or any(ast.unparse(c.func) != "self.self_attn" for c in calls):
        raise UnknownCode(_SEEN)
    facts = _unwatched(layer, _returned(tree, calls, calls) or 0)
    if not isinstance(mixer.value, nn.Module):
        raise UnknownCode(_SEEN)
    if reuses(mixer.value):
        more, place = _of_attention(mixer, _forward(mixer.value))
        return [*facts, *more, *_unwatched(mixer, place or 0)]
    # Another kind of layer in the same stack, such as a delta rule, gets no indices.
    cls, label = declared_class(type(mixer.value)), label_of(str(mixer.path))
    if not cls.__module__.startswith("transformers.") or sparse.is_sparse(mixer.value):
        raise source.Unreadable(_SEEN)
    same = f"{{0}}(type({mixer.path})) is not {{1}}"
    return [*facts, *mixer.needs, Fact(same, (declared_class, cls), f"its {label} was replaced")]


def _of_stack(owner: Term, tree: ast.FunctionDef) -> list[Fact]:
    calls, layers = _handing_on(tree), child(owner, "layers")
    loops = [n for n in tree.body if isinstance(n, ast.For) and _handing_on(n) == calls]
    if not (len(calls) == len(loops) == 1 and _LAYERS.fullmatch(ast.unparse(loops[0].iter))):
        raise UnknownCode(_SEEN)
    layer = names_in([loops[0].target])[-1]
    is_called = ast.unparse(calls[0].func) == layer and names_in(loops[0].body).count(layer) == 1
    if not is_called or _returned(tree, calls, calls) is not None:
        raise UnknownCode(_SEEN)
    count = f"len({layers.path}._modules) != {len(layers.value)}"
    facts = [*layers.needs, Fact(count, (), "its layers have changed")]
    return facts + [f for name in layers.value._modules for f in _of_layer(child(layers, name))]


def _why_not_edited(module: nn.Module) -> str | None:
    for part in (each.indexer for each in module.modules() if "indexer" in each._modules):
        plan = vars(part).get(PLAN)
        if why := ((plan and plan.reasons(part, indexer.MARK)) or ["it is not patched"])[0]:
            return f"in its indexer, {why}"
    return None


class TopKeys(ForwardRule):
    op = OP

    def concerns(self, module: nn.Module) -> bool:
        if "indexer" in module._modules:
            return sparse.is_sparse(module) and not reuses(module)
        layers = module._modules.get("layers")
        mixers = (getattr(each, "self_attn", None) for each in getattr(layers, "children", list)())
        modules = (each for each in mixers if isinstance(each, nn.Module))
        return any(sparse.is_sparse(each) and reuses(each) for each in modules)

    def edit_forward(self, copy: Copy, owner: Term) -> None:
        if len(copy.callers) > 1:
            raise source.Unreadable(_SEEN)
        if "indexer" in owner.value._modules:
            (facts, place), calls = _of_attention(owner, copy.inner), _of_indexer(copy.tree)
            if place is not None:
                raise UnknownCode(_SEEN)
        else:
            facts, calls = _of_stack(owner, source.definition(copy.inner)), _handing_on(copy.tree)
        is_seen = copy.use([Used(OP, (Check([guards.asks(_why_not_edited)]),))], facts)
        word = f"_pypto_order = {{}} if {is_seen} else {{{indexer.KEYWORD!r}: True}}"
        copy.tree.body.insert(0, source.statement(word, copy.tree.body[0]))
        for call in calls:
            call.keywords.append(ast.keyword(None, source.expression("_pypto_order", call)))

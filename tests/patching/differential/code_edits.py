"""Edits that replace a method, a function, a function's insides or an entry of a table."""

import ast
import inspect
import sys
import tempfile
import textwrap
from pathlib import Path
from types import CodeType, FunctionType
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.activations import ACT2FN
from transformers.integrations import moe, sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from pypto_ops.patching.classes import declared_class

from . import handwritten
from .scene import Void, bending, bent, edit, is_float


def _stock(module):
    return declared_class(type(module))


def _bend(scene, owner, name):
    scene.replace(owner, name, bending(getattr(owner, name), scene.flip()))


def _tanh(self, x, *rest):
    return torch.tanh(x)


@edit()
def wrapper_through_type(scene):
    _bend(scene, type(scene.part()), "forward")


@edit(tags="stock_class")
def wrapper_on_the_stock_class(scene):
    _bend(scene, _stock(scene.part()), "forward")


@edit()
def new_forward_through_type(scene):
    scene.replace(type(scene.part("norm", "mlp", "activation")), "forward", _tanh)


@edit(tags="stock_class")
def new_forward_on_the_stock_class(scene):
    scene.replace(_stock(scene.part("norm", "mlp", "activation")), "forward", _tanh)


@edit(tags="stock_class")
def kept_method_wrapped_on_the_stock_class(scene):
    part = scene.part()
    scene.replace(_stock(part), "forward", bending(type(part).forward, scene.flip()))


@edit()
def call_of_a_class(scene):
    _bend(scene, type(scene.part()), "__call__")


@edit()
def call_of_every_module(scene):
    def call(self, *args, **kwargs):
        out = inner(self, *args, **kwargs)
        return bent(out) if type(self).__name__ == name else out

    name, method = type(scene.part()).__name__, scene.choose(["__call__", "_call_impl"])
    inner = getattr(nn.Module, method)
    scene.replace(nn.Module, method, call)


def _bent_subclass(base):
    class Child(base):
        def forward(self, *args, **kwargs):
            return bent(super().forward(*args, **kwargs))

    return Child


@edit()
def subclass_of_its_type(scene):
    part = scene.part()
    part.__class__ = _bent_subclass(type(part))


@edit()
def subclass_of_the_stock_class(scene):
    part = scene.part()
    part.__class__ = _bent_subclass(_stock(part))


@edit()
def weight_as_a_property(scene):
    cls = type(scene.part("norm", "linear"))
    weight = property(lambda self: bent(nn.Module.__getattr__(self, "weight")))
    scene.undo.enter_context(mock.patch.object(cls, "weight", weight, create=True))


def _helper_method(scene):
    names = "_norm", "_apply_gate", "torch_forward", "feed_forward_chunk"
    found = [(m, name) for m in scene.base.modules() for name in names if hasattr(type(m), name)]
    return scene.choose(found)


@edit()
def helper_method_through_type(scene):
    part, name = _helper_method(scene)
    _bend(scene, type(part), name)


@edit(tags="stock_class")
def helper_method_on_the_stock_class(scene):
    part, name = _helper_method(scene)
    _bend(scene, _stock(part), name)


@edit(tags="keeps")
def helper_method_on_an_instance(scene):
    _bend(scene, *_helper_method(scene))


def _helpers(scene):
    """Return the names of the functions in the model's file that compute with tensors."""
    file = scene.modelling()
    words = "rot", "norm", "conv1d", "delta_rule", "gated", "padding_states", "segment_sum"
    return [
        name
        for name, value in vars(file).items()
        if isinstance(value, FunctionType) and any(word in name for word in words)
        if "vision" not in name and name != "closure_norm"
    ]


@edit()
def global_function(scene):
    _bend(scene, scene.modelling(), scene.choose(_helpers(scene)))


@edit("helpers")
def global_constant(scene):
    scene.replace(handwritten, "EPS", 0.3)


class _Library:
    """Stands for a module such as `torch`, with one function bent."""

    def __init__(self, library, name):
        self.library = library
        setattr(self, name, bending(getattr(library, name)))

    def __getattr__(self, name):
        return getattr(self.library, name)


@edit()
def global_library(scene):
    name = scene.choose(["rsqrt", "cat", "sigmoid"])
    scene.replace(scene.modelling(), "torch", _Library(torch, name))


@edit()
def defaults(scene):
    def changed(value):
        return value + 0.3 if type(value) is float else value

    functions = [inspect.unwrap(getattr(scene.modelling(), name)) for name in _helpers(scene)]
    function = scene.choose(
        f
        for f in functions
        if float in map(type, (*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values()))
    )
    if function.__kwdefaults__:
        for key, value in function.__kwdefaults__.items():
            scene.enter(function.__kwdefaults__, key, changed(value))
    else:
        scene.replace(function, "__defaults__", tuple(map(changed, function.__defaults__)))


@edit("helpers")
def closure_cell(scene):
    cell = scene.choose(
        inspect.unwrap(vars(handwritten.ClosureRMSNorm)["forward"]).__closure__ or ()
    )
    old = cell.cell_contents
    scene.undo.callback(setattr, cell, "cell_contents", old)
    cell.cell_contents = bending(old) if callable(old) else 0.3


@edit("transformers")
def cell_of_a_decorator(scene):
    function = _stock(scene.part("layer", "attention", "mixer", "experts", "rotary")).forward
    inner = getattr(function, "__wrapped__", None)
    cell = scene.choose(c for c in function.__closure__ or () if inner and c.cell_contents is inner)
    scene.undo.callback(setattr, cell, "cell_contents", inner)
    cell.cell_contents = bending(inner, scene.flip())


def _reload(scene, change, function=None):
    """Give a function the code of its changed source, as `%autoreload` does."""
    if function is None and scene.random.random() < 0.25:
        function = getattr(scene.modelling(), scene.choose(_helpers(scene)))
    elif function is None:
        roles = "norm", "mlp", "layer", "attention", "mixer", "router", "experts"
        function = _stock(scene.part(*roles)).forward
    function = inspect.unwrap(function)
    if function.__module__.startswith("torch.") or function.__name__ == "wrapper":
        raise Void
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    tree.body[0].decorator_list = []
    change(tree.body[0], function)
    folder = scene.undo.enter_context(tempfile.TemporaryDirectory())
    (file := Path(folder, "reloaded.py")).write_text(ast.unparse(tree) + "\n")
    constants = compile(file.read_text(), str(file), "exec").co_consts
    code = next(each for each in constants if isinstance(each, CodeType))
    scene.replace(function, "__code__", code)


def _arithmetic(scene, tree):
    indices = {n for s in ast.walk(tree) if isinstance(s, ast.Subscript) for n in ast.walk(s.slice)}
    nodes = (n for n in ast.walk(tree) if isinstance(n, ast.BinOp) and n not in indices)
    node = scene.choose(n for n in nodes if isinstance(n.op, (ast.Add, ast.Mult)))
    scene.log.append(ast.unparse(node))
    return node


def _insert(scene, tree, template):
    """Add statements about a variable, somewhere after a line that assigns it."""
    assigned = [
        (index, target.id)
        for index, line in enumerate(tree.body)
        if isinstance(line, ast.Assign)
        for target in ast.walk(line.targets[0])
        if isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store)
    ]
    index, name = scene.choose(assigned)
    keep, use = template.format(name).split("|")
    later = scene.choose(range(index + 1, min(index + 5, len(tree.body))))
    scene.log.append(f"{keep} after line {index}, and {use} before line {later}")
    tree.body[later:later] = ast.parse(use).body
    tree.body[index + 1 : index + 1] = ast.parse(keep).body


def _provide(scene, function, **names):
    scene.undo.enter_context(mock.patch.dict(function.__globals__, names))


@edit()
def reloaded_with_a_factor(scene):
    def change(tree, function):
        node, side = _arithmetic(scene, tree), scene.choose(["left", "right"])
        setattr(node, side, ast.BinOp(getattr(node, side), ast.Mult(), ast.Constant(0.75)))

    _reload(scene, change)


@edit()
def reloaded_with_another_operator(scene):
    def change(tree, function):
        node = _arithmetic(scene, tree)
        node.op = ast.Sub() if isinstance(node.op, ast.Add) else ast.Add()

    _reload(scene, change)


@edit()
def reloaded_to_show_a_value(scene):
    def change(tree, function):
        _provide(scene, function, watch=scene.watch)
        _insert(scene, tree, scene.choose(["shown = {0}|watch(shown)", "watch({0})|pass"]))

    _reload(scene, change)


@edit(tags="rows")
def reloaded_to_keep_a_value_on_self(scene):
    def change(tree, function):
        _insert(scene, tree, "self.kept = {0}|pass")

    def hook(module, *_):
        scene.watch(vars(module).pop("kept", None))

    part = scene.part("norm", "mlp", "layer", "attention", "mixer")
    _reload(scene, change, _stock(part).forward)
    part.register_forward_hook(hook)


def _halve(x):
    if is_float(x):
        x.mul_(0.5)


@edit(tags="rows")
def reloaded_to_write_in_place(scene):
    def change(tree, function):
        _provide(scene, function, halve=_halve)
        ways = "alias = {0}|halve(alias)", "alias = {0}|alias.mul_(0.5)", "pass|{0} *= 0.5"
        _insert(scene, tree, scene.choose([*ways, "alias = {0}[..., :2]|alias[...] = 0.5"]))

    _reload(scene, change)


@edit()
def reloaded_to_detach(scene):
    _reload(scene, lambda tree, function: _insert(scene, tree, "pass|{0} = {0}.detach()"))


@edit("helpers")
def act2fn_entry(scene):
    scene.enter(ACT2FN, "silu", nn.Tanh)


@edit("helpers")
def entry_of_a_dict(scene):
    scene.enter(handwritten.ACTIVATIONS, "silu", torch.tanh)


def _bend_entry(scene, table, key):
    function = bending(table[key], scene.flip())
    if scene.flip():
        scene.enter(table._global_mapping, key, function)
    else:
        scene.undo.enter_context(mock.patch.dict(table._local_mapping, {key: function}))


@edit("transformers attention")
def attention_entry(scene):
    _bend_entry(scene, ALL_ATTENTION_FUNCTIONS, "sdpa")


@edit("pages")
def every_attention_entry(scene):
    for key in [key for key in ALL_ATTENTION_FUNCTIONS if "sdpa" in key]:
        _bend_entry(scene, ALL_ATTENTION_FUNCTIONS, key)


@edit("transformers attention")
def attention_function_reloaded(scene):
    def change(tree, function):
        tree.body.insert(0, ast.parse("query = query * 0.5").body[0])

    _reload(scene, change, sdpa_attention.sdpa_attention_forward)


@edit("keys", "rows")
def helper_of_the_attention_function(scene):
    scene.replace(sdpa_attention, "use_gqa_in_sdpa", lambda *args, **kwargs: False)
    _bend(scene, sdpa_attention, "repeat_kv")


@edit("keys", "rows")
def mask_maker(scene):
    def make(*args, **kwargs):
        mask = inner(*args, **kwargs | {"allow_is_causal_skip": False}).clone()
        mask[..., 2:, 1] = False
        return mask

    table = transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping
    inner = table["sdpa"]
    scene.enter(table, "sdpa", make)


@edit("experts")
def experts_entry(scene):
    for key in list(moe.ALL_EXPERTS_FUNCTIONS):
        _bend_entry(scene, moe.ALL_EXPERTS_FUNCTIONS, key)


@edit("decoder")
def loss_function(scene):
    scene.base.loss_function = bending(scene.base.loss_function, scene.flip())


@edit("decoder")
def helper_of_the_loss(scene):
    _bend(scene, transformers.loss.loss_utils, "fixed_cross_entropy")


_FUNCTIONAL = "linear", "silu", "scaled_dot_product_attention", "softmax", "cross_entropy"
_FUNCTIONAL += "rms_norm", "conv1d", "softplus", "gelu"
_TORCH = "rsqrt", "sigmoid", "cat", "topk", "matmul", "exp"
_METHODS = "pow", "mean", "__mul__", "__add__", "__neg__", "float", "to", "sigmoid", "contiguous"
_METHODS += "transpose", "view", "type_as", "__matmul__", "unsqueeze", "softmax", "chunk", "reshape"


def _scaled(value):
    return torch.mul(value, 0.9) if is_float(value) else value


def _scaling(function):
    """Like any library's, our ops' own Python needs torch's functions to keep their meaning."""

    def scaling(*args, **kwargs):
        result = function(*args, **kwargs)
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("pypto_ops.")
        return result if is_ours else _scaled(result)

    return scaling


@edit()
def functional(scene):
    _bend(scene, F, scene.choose(_FUNCTIONAL))


@edit(tags="rows")
def torch_function(scene):
    name = scene.choose(_TORCH)
    scene.replace(torch, name, _scaling(getattr(torch, name)))


@edit(tags="rows")
def tensor_method(scene):
    name = scene.choose(_METHODS)
    scene.replace(torch.Tensor, name, _scaling(getattr(torch.Tensor, name)))


@edit()
def function_mode(scene):
    name = scene.choose(["linear", "silu", "rsqrt", "scaled_dot_product_attention", "mean"])
    scene.log.append(name)

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            return _scaled(out) if getattr(func, "__name__", "") == name else out

    scene.undo.enter_context(Mode())

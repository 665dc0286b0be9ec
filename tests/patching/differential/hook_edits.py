"""Edits that put hooks or wrappers round a module."""

import functools
import types

import torch
from accelerate import hooks
from torch import nn
from torch.nn.modules import module as everywhere

from .scene import bending, bent, edit, first, is_float


def _hook(scene, handle):
    scene.undo.callback(handle.remove)


@edit()
def forward_hook(scene):
    _hook(scene, scene.part().register_forward_hook(lambda m, args, out: bent(out)))


@edit()
def pre_hook(scene):
    _hook(scene, scene.part().register_forward_pre_hook(lambda m, args: bent(args)))


@edit()
def pre_hook_with_keywords(scene):
    def hook(module, args, kwargs):
        changed = {k: bent(v) for k, v in kwargs.items() if k != "attention_mask"}
        return bent(args[:1]) + args[1:], kwargs | changed

    part = scene.part("attention", "layer", "mixer")
    _hook(scene, part.register_forward_pre_hook(hook, with_kwargs=True))


@edit()
def hook_that_writes_its_output(scene):
    def hook(module, args, out):
        first(out).mul_(0.75)

    _hook(scene, scene.part().register_forward_hook(hook))


@edit(tags="rows")
def hook_that_writes_its_input(scene):
    def hook(module, args, *out):
        if (x := first(args)) is not None:
            x.mul_(0.75)

    part = scene.part()
    _hook(
        scene,
        (part.register_forward_hook if scene.flip() else part.register_forward_pre_hook)(hook),
    )


@edit(tags="rows")
def hook_that_writes_what_another_kept(scene):
    parent, kept = scene.part("layer", "mlp", "attention", "mixer"), []
    family = dict(parent.named_modules())
    names, keeps_input = [scene.choose(family), scene.choose(family)], scene.flip()
    scene.log += [*names, "input" if keeps_input else "output"]

    def write(*_):
        if kept and (x := kept.pop()) is not None:
            x.mul_(0.5)

    def keep(module, args, out=None):
        kept[:] = [first(args if keeps_input else out)]

    keeper, writer = (family[name] for name in names)
    register = keeper.register_forward_pre_hook if keeps_input else keeper.register_forward_hook
    _hook(scene, register(keep))
    _hook(scene, writer.register_forward_hook(write))


@edit()
def hook_that_keeps_its_output(scene):
    _hook(scene, scene.part().register_forward_hook(lambda m, args, out: scene.watch(first(out))))


@edit()
def hook_that_keeps_its_input(scene):
    _hook(scene, scene.part().register_forward_pre_hook(lambda m, args: scene.watch(first(args))))


@edit()
def hooks_that_keep_all_of_a_role(scene):
    for part in scene.every(scene.choose(["linear", "norm", "layer", "activation"])):
        _hook(scene, part.register_forward_hook(lambda m, args, out: scene.watch(first(out))))


@edit()
def hook_on_a_gradient(scene):
    def hook(module, args, out):
        if (x := first(args if on_input else out)) is not None and x.requires_grad:
            x.register_hook(lambda grad: grad * 0.5)

    on_input = scene.flip()
    _hook(scene, scene.part().register_forward_hook(hook))


@edit()
def backward_hook(scene):
    def hook(module, grads, *_):
        return tuple(None if grad is None else grad * 0.5 for grad in grads)

    part = scene.part("linear", "norm", "mlp", "activation", "experts")
    is_pre = scene.flip()
    register = part.register_full_backward_pre_hook if is_pre else part.register_full_backward_hook
    _hook(scene, register(hook))


@edit()
def hook_on_a_weight(scene):
    weight = scene.choose(p for p in scene.part().parameters() if p.requires_grad)
    _hook(scene, weight.register_hook(lambda grad: grad * 0.5))


@edit()
def global_hook(scene):
    name = type(scene.part()).__name__

    def hook(module, args, out):
        return bent(out) if type(module).__name__ == name else None

    _hook(scene, everywhere.register_module_forward_hook(hook))


@edit()
def global_pre_hook(scene):
    name = type(scene.part("linear", "norm", "mlp", "activation")).__name__

    def hook(module, args):
        return bent(args) if type(module).__name__ == name else None

    _hook(scene, everywhere.register_module_forward_pre_hook(hook))


@edit(tags="rows passing")
def hook_that_removes_itself(scene):
    def hook(module, args, out):
        handle.remove()
        return bent(out)

    handle = scene.part().register_forward_hook(hook)


@edit(tags="rows passing")
def hook_that_adds_a_hook(scene):
    layer, added = scene.part("layer"), []
    family = dict(layer.named_modules())
    names = [scene.choose(family), scene.choose(family)]
    scene.log += names

    def hook(module, args):
        if not added:
            added.append(family[names[1]].register_forward_hook(lambda m, args, out: bent(out)))

    family[names[0]].register_forward_pre_hook(hook)


@edit()
def hook_that_calls_another_product(scene):
    def hook(module, args, out):
        return out + nn.functional.linear(args[0], other.to(out.dtype))

    part = scene.part("linear")
    other = 0.1 * torch.randn(part.out_features, part.in_features)
    _hook(scene, part.register_forward_hook(hook))


@edit(tags="keeps")
def instance_wrapper(scene):
    part = scene.part()
    scene.replace(part, "forward", bending(part.forward, scene.flip()))


def _call_bent(forward, *args, **kwargs):
    return bent(forward(*args, **kwargs))


@edit(tags="keeps")
def partial_wrapper(scene):
    part = scene.part()
    part.forward = functools.partial(_call_bent, part.forward)


@edit()
def bound_method_that_calls_the_class(scene):
    def forward(self, *args, **kwargs):
        return bent(type(self).forward(self, *args, **kwargs))

    part = scene.part()
    part.forward = types.MethodType(forward, part)


@edit()
def instance_forward_that_calls_nothing(scene):
    scene.part("norm", "mlp", "activation").forward = lambda x, *rest: torch.tanh(x)


@edit(tags="keeps")
def forward_of_a_sibling(scene):
    part = scene.part("norm", "mlp", "linear")
    alike = (m for m in scene.base.modules() if m is not part and repr(m) == repr(part))
    part.forward = scene.choose(alike).forward


@edit(tags="keeps")
def wrapper_without_gradients(scene):
    part = scene.part()
    part.forward = torch.no_grad()(part.forward)


@edit(tags="keeps coarse")
def wrapper_with_autocast(scene):
    def forward(*args, **kwargs):
        with torch.autocast("cpu", torch.bfloat16):
            return inner(*args, **kwargs).to(args[0].dtype)

    part = scene.part("mlp", "linear")
    inner, part.forward = part.forward, forward


class Wrapped(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return bent(self.inner(*args, **kwargs))

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(self.inner, name)


@edit()
def wrapping_module(scene):
    name, part = scene.named()
    scene.swap(name, Wrapped(part))


@edit(tags="neutral")
def checkpoint_wrapper(scene):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    name, part = scene.named("mlp", "norm", "linear")
    scene.swap(name, checkpoint_wrapper(part))


class Bend(hooks.ModelHook):
    def post_forward(self, module, output):
        return bent(output)


@edit(tags="keeps")
def accelerate_hook(scene):
    hooks.add_hook_to_module(scene.part(), Bend(), append=scene.flip())


@edit(tags="keeps")
def accelerate_hook_after_a_device_hook(scene):
    part = scene.part()
    hooks.add_hook_to_module(part, hooks.AlignDevicesHook("cpu"))
    hooks.add_hook_to_module(part, Bend(), append=True)


@edit(tags="keeps neutral")
def accelerate_hook_removed(scene):
    hooks.remove_hook_from_module(hooks.add_hook_to_module(scene.part(), Bend()))


@edit(tags="keeps neutral")
def device_hooks(scene):
    hooks.attach_align_device_hook(scene.base, execution_device="cpu")


@edit(tags="keeps neutral")
def offloading(scene):
    part = scene.part("layer", "mlp", "norm", "linear", "attention")
    weights = {name: x.clone() for name, x in part.state_dict().items() if is_float(x)}
    hooks.attach_align_device_hook(part, "cpu", offload=True, weights_map=weights)

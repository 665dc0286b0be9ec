"""Draws a model, some edits and a call from a seed, and runs them on a stock or a patched twin."""

import contextlib
import random
from collections import Counter
from typing import NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

import pypto_ops
from pypto_ops.patching.rules import OPS

from ..conftest import Calls
from . import code_edits, generation_edits, hook_edits, model_edits  # noqa: F401
from .calls import CALLS
from .models import MODELS, fresh, traits
from .scene import EDITS, Scene

# When an edit is made, with its weight. One that is "around" `patch` is undone after it, as far as
# it can be. A "warm" one follows a first call, and one that is "midway" comes between two steps.
TIMES = {"before": 4, "around": 1, "after": 4, "warm": 2, "midway": 2}


class Step(NamedTuple):
    time: str
    edit: str
    seed: int


class Draw(NamedTuple):
    seed: int
    model: str
    ops: list | None
    fused_loss: bool
    steps: list
    call: str
    patches_again: bool = False
    # A dispatch mode may itself change which code runs, so some draws go without.
    counts: bool = False

    def tags(self):
        return CALLS[self.call].tags.union(*(EDITS[step.edit].tags for step in self.steps))


def _keeps_a_method_that_is_then_replaced(steps):
    """A patched method that someone kept follows the stock class, which is a known difference."""
    return any(
        "keeps" in EDITS[kept.edit].tags and "stock_class" in EDITS[later.edit].tags
        for index, kept in enumerate(steps)
        if kept.time not in ("before", "around")
        for later in steps[index + 1 :]
    )


def draw(seed):
    chance = random.Random(seed)
    model = chance.choice(list(MODELS))
    calls = {name: call.weight for name, call in CALLS.items() if call.needs <= traits(model)}
    (call,) = chance.choices(list(calls), list(calls.values()))
    tags = CALLS[call].tags
    edits = [
        name
        for name, edit in EDITS.items()
        if edit.needs <= traits(model) | tags and not ("packed" in tags and "rows" in edit.tags)
    ]
    # An edit that suits few draws gets more of those.
    weights = [1 + len(EDITS[name].needs) for name in edits]
    times = {k: v for k, v in TIMES.items() if k != "midway" or call in ("decoding", "two_steps")}
    while True:
        steps = [
            Step(*chance.choices(list(times), list(times.values())), name, chance.randrange(10**6))
            for name in chance.choices(edits, weights, k=chance.randint(1, 3))
        ]
        steps.sort(key=lambda step: list(TIMES).index(step.time))
        if not _keeps_a_method_that_is_then_replaced(steps):
            break
    some = chance.sample(OPS, chance.randint(1, len(OPS) - 1))
    ops = chance.choice([None, None, None, some])
    fused_loss, again, counts = (chance.random() < share for share in (0.4, 0.1, 0.7))
    return Draw(seed, model, ops, fused_loss, steps, call, again, counts and "unseen" not in tags)


class Run(NamedTuple):
    values: dict
    # What each step chose, and the methods that undoing did not put back.
    log: list
    leftovers: list
    # The ops that ran and the report, for the patched twin; the modules called, for the stock one.
    ops: Counter
    report: object
    reached: set
    is_training: bool
    has_gradients: bool


def _plain(x):
    with torch._C.DisableTorchFunctionSubclass():
        return x.detach().clone().as_subclass(torch.Tensor)


@torch.no_grad()
def _warm_up(scene):
    tokens = torch.tensor([[3, 4, 5]])
    if "decoder" in scene.traits:
        scene.model.generate(input_ids=tokens, max_new_tokens=2, do_sample=False)
    else:
        scene.model(input_ids=tokens)


def run(draw, is_patched, nudge=None):
    """Run one twin. `nudge` may change its weights first."""
    scene = Scene(fresh(draw.model), draw.model, is_patched, "coarse" in draw.tags())
    if nudge:
        nudge(scene.model)

    def apply(time):
        for step in (step for step in draw.steps if step.time == time):
            outer, scene.random = scene.random, random.Random(step.seed)
            torch.manual_seed(step.seed)
            scene.log.append(f"<{step.edit}>")
            EDITS[step.edit].apply(scene)
            scene.random = outer

    def patch():
        if is_patched:
            pypto_ops.patch(scene.model, draw.ops, fused_loss=draw.fused_loss)

    counter, called, report = Calls(), {}, None

    def note(module, args):
        called[module] = torch.is_grad_enabled()

    scene.midway = lambda: apply("midway")
    with scene.undo as lasting:
        apply("before")
        with contextlib.ExitStack() as scene.undo:
            apply("around")
            patch()
        scene.undo = lasting
        apply("after")
        if any(step.time == "warm" for step in draw.steps):
            _warm_up(scene)
            apply("warm")
        if draw.patches_again:
            patch()
        scene.random = random.Random(draw.seed)
        torch.manual_seed(draw.seed)
        # With a global hook, torch also runs the hooks that a module gains during its own call.
        if draw.counts and not is_patched and "passing" not in draw.tags():
            lasting.enter_context(register_module_forward_pre_hook(note))
        with counter if draw.counts and is_patched else contextlib.nullcontext():
            values = CALLS[draw.call].run(scene)
        if is_patched and draw.counts:
            report = pypto_ops.report(scene.model)
    state = scene.model.training, any(called.values())
    for index, x in enumerate(scene.seen):
        values[f"kept value {index}"] = x
        if x.retains_grad and x.grad is not None:
            values[f"gradient of kept value {index}"] = x.grad
    values = {name: _plain(x) for name, x in values.items()}
    reached = {name for name, module in scene.model.named_modules() if module in called}
    return Run(values, scene.log, scene.leftovers, counter.counts, report, reached, *state)

"""Runs the rewrites without Inductor, which takes seconds a graph."""

import torch
from torch._dynamo.backends.debugging import aot_eager
from torch.fx import Node

from pypto_ops.compile.rewrite import rewrite
from pypto_ops.compile.rules import RULES


class Rewriting:
    """A backend that applies every rule whatever its speed, and keeps what it did."""

    def __init__(self, *, autograd=False):
        self.autograd = autograd
        self.modules = []
        self.outcomes = []

    def __call__(self, module, example_inputs):
        outcomes = rewrite(module, RULES)
        # AOTAutograd may ask Dynamo to trace again, and then this attempt does not count.
        compiled = aot_eager(module, example_inputs) if self.autograd else module.forward
        self.modules.append(module)
        self.outcomes += outcomes
        return compiled

    def compile(self, fn, **options):
        return torch.compile(fn, backend=self, fullgraph=True, **options)

    @property
    def applied(self):
        return [outcome.rule for outcome in self.outcomes if outcome.reason is None]

    @property
    def reasons(self):
        return {outcome.rule: outcome.reason for outcome in self.outcomes if outcome.reason}

    def listing(self):
        """The last graph's calls, under names that do not vary between torch releases."""
        names, lines = {}, []
        for node in self.modules[-1].graph.nodes:
            if node.op == "placeholder":
                names[node] = node.name.removeprefix("l_").rstrip("_")
            elif node.op != "output":
                names[node] = f"t{len(lines)}"
                target = node.target
                if not isinstance(target, str | torch._ops.OpOverload):
                    target = target.__name__
                args = [names[arg] if isinstance(arg, Node) else repr(arg) for arg in node.args]
                lines.append(f"{names[node]} = {target}({', '.join(args)})")
        return "\n".join(lines)

"""Ways to see whether a model builds a mask of tokens by tokens."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# No size of the tiny models is 83, so a tensor with two such axes is a square mask.
TOKENS = 83


class Watch(TorchDispatchMode):
    """Notes the arguments that our ops get, and whether anything makes a tensor of `shapes`."""

    def __init__(self, *shapes):
        super().__init__()
        self.shapes, self.calls, self.has_square = shapes or [(TOKENS, TOKENS)], [], False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for x in filter(torch.is_tensor, tree_leaves(result)):
            self.has_square |= x.shape[-2:] in self.shapes and 0 not in x.stride()[-2:]
        if func.namespace == "pypto":
            given = zip((each.name for each in func._schema.arguments), args, strict=False)
            self.calls.append((func.__name__, {name for name, x in given if x is not None}))
        return result

    def has_run(self, op, argument="offsets"):
        return any(op in name and argument in given for name, given in self.calls)


def has_square(graph, keys=TOKENS):
    values = tree_leaves([node.meta.get("example_value") for node in graph.nodes if node.users])
    held = (x for x in filter(torch.is_tensor, values) if "0" not in map(str, x.stride()[-2:]))
    shapes = (list(map(str, x.shape[-2:])) for x in held)
    return [str(TOKENS), str(keys)] in shapes

"""Lets traced code ask whether Dynamo allows a graph break."""

import torch


def may_break_graph() -> bool:
    """Whether Dynamo is tracing this code and would allow a graph break here."""
    return torch.compiler.is_dynamo_compiling() and not _wants_one_graph()


def _wants_one_graph() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return bool(tracer.one_graph or tracer.error_on_graph_break)


# Makes Dynamo call it instead of tracing it. `torch.compiler.assume_constant_result` does the same,
# but would import Dynamo now.
_wants_one_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]

"""What traced code may ask about the compiler that traces it."""

import torch


def may_break_graph() -> bool:
    """Tell whether code that cannot be traced may run between two graphs."""
    return torch.compiler.is_dynamo_compiling() and not _wants_one_graph()


def _wants_one_graph() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return bool(tracer.one_graph or getattr(tracer, "error_on_graph_break", False))


# Dynamo calls it as it traces. `torch.compiler.assume_constant_result` would import Dynamo now.
_wants_one_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]

"""What a preflight finds. `--json` writes these fields."""

from dataclasses import dataclass, field


@dataclass
class OpUse:
    """One op in one phase, over all of the model's layers."""

    op: str
    calls: int
    launches: int
    variants: int
    # None if a launch has a fault, the cost model cannot run it, or the phase is not timed.
    modelled_cycles: int | None
    # The count of calls that ran ATen instead, by reason.
    fallbacks: dict[str, int]


@dataclass
class Phase:
    name: str
    ops: list[OpUse]


@dataclass
class Work:
    """The work that a model gives an NPU in one phase. The times are modelled, not measured."""

    # Launches of our kernels.
    launches: int
    aten_ops: int
    modelled_aten_microseconds: float
    # Scheduler steps. This and the total time are None if a launch has no modelled cycles.
    steps: int | None
    modelled_microseconds: float | None


@dataclass
class Comparison:
    phase: str
    patched: Work
    # None if the unpatched model raised an error in this phase.
    stock: Work | None


@dataclass
class Fault:
    op: str
    kernel: str
    # The hardware rule that is broken, or the compiler's error.
    message: str
    phases: list[str]
    # The tensors of the first launch that has the fault.
    arguments: str


@dataclass
class Skip:
    """An op that `patch` left out of some modules."""

    op: str
    reason: str
    modules: int


@dataclass
class Findings:
    model: str
    architecture: str
    layers: int
    dtype: str
    quantization: str | None
    all_ops: bool
    skipped: list[Skip]
    # Reasons by workload: `not_run` if the model does not support it, and `errors` if it raised.
    not_run: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    phases: list[Phase] = field(default_factory=list)
    times: list[Comparison] = field(default_factory=list)
    variants: int = 0
    faults: list[Fault] = field(default_factory=list)
    # Why the cost model gave no cycles, by op.
    untimed: dict[str, str] = field(default_factory=dict)

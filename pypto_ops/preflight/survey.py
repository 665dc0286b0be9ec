"""The entry point of a preflight: takes a model's name and returns the findings."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from pypto_ops._extras import require
from pypto_ops.core.op import Op
from pypto_ops.patching.engine import patch
from pypto_ops.preflight import checking, own_ops, timing
from pypto_ops.preflight.checking import Verdict
from pypto_ops.preflight.model import BadModel, build, read_config, read_sampling
from pypto_ops.preflight.results import Fault, Findings, OpUse, Phase, Skip
from pypto_ops.preflight.tracing import Launch, Trace, Tracer
from pypto_ops.preflight.workloads import OTHER_DECODING, OTHER_SIZES, Workload, workloads
from pypto_ops.sim._hollow import hollow

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# Called with the number of steps done, the total for the stage, and the current step's name.
Progress = Callable[[int, int, str], None]


def survey(
    name: str,
    *,
    train: bool = False,
    all_ops: bool = False,
    own: Sequence[Op] = (),
    progress: Progress = lambda *_: None,
) -> Findings:
    """Checks a model's kernels and models its times. Raises `BadModel` if it cannot be built.

    `own` lists a user's ops from `define_op`, which are checked along with the library's.
    """
    config = read_config(name)
    with hollow(), _quiet():
        try:
            model = build(config)
        except Exception as error:  # A bad config can make the model raise anything.
            raise BadModel(f"cannot build {name}: {error}") from error
        not_run: dict[str, str] = {}
        ops = ["all" if all_ops else "default", *own_ops.for_patch(own, not_run)]
        report = patch(model, ops, fused_loss=train)
        parts = {op.name for op in own if not own_ops.has_arguments(op)}
        skips = Counter((e.op, str(e.reason)) for e in report.skipped if e.op not in parts)
        findings = Findings(
            model=name,
            architecture=type(model).__name__,
            layers=config.num_hidden_layers,
            dtype=str(config.dtype).removeprefix("torch."),
            quantization=(getattr(config, "quantization_config", None) or {}).get("quant_method"),
            all_ops=all_ops,
            skipped=[Skip(*key, count) for key, count in skips.items()],
            not_run=not_run,
        )
        chosen = workloads(read_sampling(name), train) + own_ops.workloads(own, train)
        phases = _trace(model, config, chosen, findings, progress)
        progress(0, 1, "the stock model")
        stock = timing.trace_stock(config, chosen, findings.not_run)
    variants = checking.by_variant(_to_check(phases))
    untimed = OTHER_DECODING, OTHER_SIZES
    timed = {each for key in phases if key not in untimed for each in phases[key].launches}
    verdicts: dict[Launch, Verdict] = {}
    progress(0, len(variants), "compiling")
    for done, found in enumerate(checking.check(variants, timed), start=1):
        verdicts |= found
        progress(done, len(variants), f"checked {next(iter(found)).op}")
    findings.variants = len(variants)
    findings.faults = _faults(phases, verdicts)
    findings.untimed = {each.op: v.untimed for each, v in verdicts.items() if v.untimed}
    findings.phases = [
        Phase(key, _uses(phases[key], {} if key in untimed else verdicts))
        for key in sorted(phases, key=untimed.__contains__)
    ]
    findings.times = timing.compare(chosen, phases, stock, verdicts)
    return findings


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences transformers. Its warnings concern our dummy inputs, and we report its errors."""
    logging = require("transformers").logging
    level = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        yield
    finally:
        logging.set_verbosity(level)


def _trace(
    model: PreTrainedModel,
    config: PreTrainedConfig,
    chosen: list[Workload],
    findings: Findings,
    progress: Progress,
) -> dict[str, Trace]:
    tracer = Tracer()
    with tracer.watching():
        for done, workload in enumerate(chosen):
            progress(done, len(chosen), workload.name)
            try:
                with tracer.counting_aten() if workload.compared else contextlib.nullcontext():
                    workload.run(model, tracer.end_phase)
            except Exception as error:  # The other workloads may still show faults.
                if tracer.is_in_phase:
                    tracer.end_phase(f"{workload.name}, up to its error")
                is_refused = workload.is_optional and _fails_unpatched(workload, config)
                reasons = findings.not_run if is_refused else findings.errors
                reasons[workload.name] = f"{type(error).__name__}: {error}"
    return tracer.phases


def _fails_unpatched(workload: Workload, config: PreTrainedConfig) -> bool:
    try:
        workload.run(build(config, is_stock=True), lambda _: None)
    except Exception:
        return True
    return False


def _to_check(phases: Mapping[str, Trace]) -> list[Launch]:
    """The launches to check. Long prompts are slow, so they add only one for each new variant."""
    chosen = {each: None for key in phases if key != OTHER_SIZES for each in phases[key].launches}
    others = checking.by_variant(phases.get(OTHER_SIZES, Trace()).launches)
    met = {launch.call.variant for launch in chosen}
    return [*chosen, *(first for first, *_ in others if first.call.variant not in met)]


def _uses(trace: Trace, verdicts: Mapping[Launch, Verdict]) -> list[OpUse]:
    uses = []
    for op, calls in sorted(Counter(call.op for call in trace.calls).items()):
        launches = {launch: count for launch, count in trace.launches.items() if launch.op == op}
        bill = timing.bill_of_launches(Counter(launches), verdicts)
        reasons = Counter(call.fallback for call in trace.calls if call.op == op and call.fallback)
        uses.append(
            OpUse(
                op,
                calls,
                launches=sum(launches.values()),
                variants=len(checking.by_variant(launches)),
                modelled_cycles=bill.cycles if bill else None,
                fallbacks=dict(reasons),
            )
        )
    return uses


def _faults(phases: Mapping[str, Trace], verdicts: Mapping[Launch, Verdict]) -> list[Fault]:
    """One entry for each variant and broken rule, even if the messages give different addresses."""
    faults: dict[Hashable, Fault] = {}
    for phase, trace in phases.items():
        for launch in trace.launches:
            if message := verdicts.get(launch, Verdict()).fault:
                kernel = launch.call.kernel.__name__
                message = message.removeprefix(f"kernel '{kernel}': ")
                key = launch.op, launch.call.variant, message.partition(":")[0]
                fault = faults.setdefault(
                    key, Fault(launch.op, kernel, message, [], launch.tensors)
                )
                fault.phases += [phase] * (phase not in fault.phases)
    return list(faults.values())

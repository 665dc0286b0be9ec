"""A model's modelled time in each phase, patched and stock."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from pypto_ops.charges import Bill
from pypto_ops.preflight.checking import Verdict
from pypto_ops.preflight.model import build
from pypto_ops.preflight.results import Comparison, Work
from pypto_ops.preflight.tracing import Launch, Trace, Tracer
from pypto_ops.preflight.workloads import Workload

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def trace_stock(
    config: "PreTrainedConfig", chosen: list[Workload], not_run: dict[str, str]
) -> dict[str, Trace]:
    """Traces the unpatched model. Call it inside `hollow()`. Errors are added to `not_run`."""
    model, tracer = build(config, is_stock=True), Tracer()
    for workload in (workload for workload in chosen if workload.compared):
        try:
            if not tracer.phases:  # compressed-tensors dequantises during the first call.
                workload.run(model, lambda _: None)
            with tracer.counting_aten():
                workload.run(model, tracer.end_phase)
        except Exception as error:  # The patched model's kernels can still be checked.
            not_run[f"{workload.name}, without patch"] = f"{type(error).__name__}: {error}"
    return tracer.phases


def bill_of_launches(launches: Counter[Launch], verdicts: Mapping[Launch, Verdict]) -> Bill | None:
    """The total cost, or None if a launch has a fault or the cost model cannot run it."""
    bills = [verdicts.get(launch, Verdict()).bill for launch in launches.elements()]
    return None if None in bills else sum(filter(None, bills), Bill())


def _work(trace: Trace, verdicts: Mapping[Launch, Verdict]) -> Work:
    aten, ours = Bill(aten=trace.aten), bill_of_launches(trace.launches, verdicts)
    return Work(
        launches=trace.launches.total(),
        aten_ops=trace.aten.total(),
        modelled_aten_microseconds=aten.microseconds,
        steps=ours.steps if ours else None,
        modelled_microseconds=(ours + aten).microseconds if ours else None,
    )


def compare(
    chosen: list[Workload],
    patched: Mapping[str, Trace],
    stock: Mapping[str, Trace],
    verdicts: Mapping[Launch, Verdict],
) -> list[Comparison]:
    return [
        Comparison(
            name, _work(patched[name], verdicts), _work(stock[name], {}) if name in stock else None
        )
        for workload in chosen
        for name in workload.compared
        if name in patched
    ]

"""Compile and check every kernel that a model would launch on an NPU."""

import argparse
import dataclasses
import json
import textwrap
from collections.abc import Iterator
from pathlib import Path

from pypto_ops import charges
from pypto_ops.cli import progress, startup, user_ops
from pypto_ops.preflight.results import Comparison, Findings, Phase, Work

DETAILS = """\
It needs the `sim` and `models` extras, but no NPU and no weights. If torch_npu
is installed, set TORCH_DEVICE_BACKEND_AUTOLOAD=0.

The model is built on the simulated NPU, patched and run. Each kernel variant
that it launches is compiled and checked against the hardware's rules. Values
are not checked; `selftest` does that. A multimodal model is checked through
its text model. A config may be quantised with compressed-tensors, torchao or
fp8. With an empty kernel cache, a run can take several minutes.

phases:
  prefill, decoding    generate() with sampling, on one prompt of 301 tokens
                       and on 16 left-padded prompts of 7 to 37
  continuous batching  generate_batch() on those 16 prompts
  training             with --train: documents of 157, 1, 43 and 100 tokens
                       packed into one row
  other sizes          1, 2 and 33 prompts of 3 to 8,301 tokens, and with
                       --train a longer step and one with frozen weights
  NAME by itself       each op from --import, on its workload or largest sample

Each phase prints its ops' calls, launches, variants and modelled cycles. Then
come the modelled times of the patched and the stock model. A decoded token
includes the LM head and sampling, a training step excludes the optimiser, and
MoE tokens are routed at random. No figure is measured. A kernel that PyPTO's
cost model cannot run is still checked, but has no cycles.

keys of the JSON report:
  passed    whether the exit status is 0; an unfinished run writes only this
  phases    for each: name, and ops with the printed counts
  times     for each: phase, and patched and stock with the printed figures
  faults    for each: op, kernel, message, phases, arguments
  skipped   the ops that patch skipped, with reasons
  untimed   why an op has no cycles
  not_run   why a workload was left out
  errors    the error of each workload that raised one
  model, architecture, layers, dtype, quantization, all_ops, variants

exit status:
  0 if every kernel passes, 1 if one has a fault, and 2 if the model cannot be
  built, raises an error or launches none of our kernels
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a Hugging Face Hub name or a folder; only its config and sampling settings are read, "
        "and its own code is never run",
    )
    parser.add_argument(
        "--train",
        action="store_true",
        help="also check training steps, with and without the fused loss (default: inference only)",
    )
    parser.add_argument(
        "--all-ops",
        action="store_true",
        help="patch with every op (default: only the NPU's default ops)",
    )
    user_ops.add_flag(parser, "also check")
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="write a JSON report (default: none)"
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        # Fail early on a bad path, and do not leave an old report behind if this run is cut short.
        _save(arguments.json, passed=False)
        startup.load_library()
        from pypto_ops.preflight.survey import survey

        try:
            found = survey(
                arguments.model,
                train=arguments.train,
                all_ops=arguments.all_ops,
                own=user_ops.load(arguments.modules),
                progress=progress.show,
            )
        finally:
            progress.clear()
    except startup.REFUSALS as error:
        return startup.refuse("preflight", error)
    except KeyboardInterrupt:
        return startup.refuse("preflight", "interrupted")
    print(*_lines(found), sep="\n")
    status, verdict = _verdict(found)
    print(f"\n{verdict}")
    _save(arguments.json, passed=status == 0, **dataclasses.asdict(found))
    return status


def _save(file: Path | None, **report: object) -> None:
    if file:
        file.write_text(json.dumps(report, indent=2) + "\n")


def _verdict(found: Findings) -> tuple[int, str]:
    variants = f"{found.variants} kernel variant{'s' * (found.variants != 1)}"
    if found.faults:
        return 1, f"FAILED: {len(found.faults)} fault{'s' * (len(found.faults) > 1)} in {variants}"
    if found.errors:
        return 2, f"INCOMPLETE: no fault in {variants}, but the model raised an error"
    if not found.variants:
        hint = "" if found.all_ops else " with the default ops; --all-ops tries the others"
        return 2, f"NOTHING CHECKED: this model launches none of our kernels{hint}"
    return 0, f"Passed: {variants} compiled, and broke no hardware rule"


def _lines(found: Findings) -> Iterator[str]:
    facts = [found.architecture, f"{found.layers} layers", found.dtype, found.quantization]
    facts.append("all ops" if found.all_ops else "an NPU's default ops")
    yield f"{found.model}: {', '.join(filter(None, facts))}"
    yield "Counts are for all layers. Cycles are modelled, not measured, and leave out ATen's ops."
    for phase in found.phases:
        yield from _table(phase)
    yield from _times(found.times) if found.times else ()
    notes = [
        f"patch skipped {s.op} in {s.modules} of the modules: {s.reason}" for s in found.skipped
    ]
    notes += [f"no cycles for {op}: {reason}" for op, reason in sorted(found.untimed.items())]
    notes += [f"not run: {name}: {reason}" for name, reason in found.not_run.items()]
    notes += [f"error: {name}: {reason}" for name, reason in found.errors.items()]
    yield from ["", *notes] if notes else []
    for fault in found.faults:
        yield f"\nfault: op {fault.op}, kernel {fault.kernel}"
        details = [fault.message, f"in: {'; '.join(fault.phases)}", f"on: {fault.arguments}"]
        yield textwrap.indent("\n".join(details), "  ")


def _table(phase: Phase) -> Iterator[str]:
    if not phase.ops:
        yield f"\n{phase.name}: none of our ops is called"
        return
    yield "\n" + _row(phase.name, "calls", "launches", "variants", "modelled cycles")
    for use in phase.ops:
        yield _row(f"  {use.op}", use.calls, use.launches, use.variants, use.modelled_cycles)
        yield from (f"    {count:,} ran ATen: {why}" for why, count in use.fallbacks.items())
    columns = zip(
        *[(use.calls, use.launches, use.variants, use.modelled_cycles) for use in phase.ops],
        strict=True,
    )
    yield _row("  total", *(None if None in column else sum(column) for column in columns))


def _times(times: list[Comparison]) -> Iterator[str]:
    yield "\n" + _row("modelled time, not measured", "steps", "launches", "ATen ops", "modelled µs")
    for each in times:
        yield f"  {each.phase}"
        yield _work("stock", each.stock)
        ours, stock = (work and work.modelled_microseconds for work in (each.patched, each.stock))
        yield _work("patched", each.patched) + (
            f"  {ours / stock:.2f} of stock" if ours and stock else ""
        )
    yield textwrap.fill(
        f"A launch costs {charges.LAUNCH_US:.0f} µs, plus {charges.STEP_US} µs for each scheduler "
        "step, plus its modelled cycles. An ATen op costs the longest of "
        f"{charges.SMALLEST_ATEN_US:.0f} µs, its memory traffic at "
        f"{charges.BYTES_PER_US / 1e6:.2f} TB/s, and its FLOPs at "
        f"{charges.FLOPS_PER_US / 1e6:.0f} TFLOP/s. These figures are assumed; selftest measures "
        "them on a real NPU.",
        width=100,
    )


def _work(name: str, work: Work | None) -> str:
    if work is None:
        return _row(f"    {name}", *[None] * 4)
    total = None if work.modelled_microseconds is None else round(work.modelled_microseconds)
    return _row(f"    {name}", work.steps, work.launches, work.aten_ops, total)


def _row(name: str, *cells: int | str | None) -> str:
    texts = [f"{cell:,}" if isinstance(cell, int) else cell or "-" for cell in cells]
    return "{:<34}{:>8}{:>10}{:>10}{:>18}".format(name, *texts)

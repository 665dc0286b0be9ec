"""Compile every kernel that a model would launch on an NPU, and hold it to a card's rules."""

import argparse
import dataclasses
import json
import textwrap
from collections.abc import Iterator
from pathlib import Path

from pypto_ops import charges
from pypto_ops.cli import progress, startup, user_ops
from pypto_ops.preflight.results import Comparison, Findings, Phase, Work


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a Hub name or a folder, of which only the config is read"
    )
    parser.add_argument(
        "--train", action="store_true", help="also check a packed training step with a fused loss"
    )
    parser.add_argument(
        "--all-ops", action="store_true", help="patch with every op, not only an NPU's defaults"
    )
    user_ops.add_flag(parser, "also check")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write a report to this file")


def run(arguments: argparse.Namespace) -> int:
    try:
        # This also tries the path, and no earlier report outlives a run that does not finish.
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
    return 0, f"Passed: {variants} compiled, and broke none of a card's rules"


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
        f"A launch is charged {charges.LAUNCH_US:.0f} µs, {charges.STEP_US} µs for each step of "
        "its scheduler, and its cycles. Each of ATen's ops "
        f"takes the longest of {charges.SMALLEST_ATEN_US:.0f} µs, its bytes at "
        f"{charges.BYTES_PER_US / 1e6:.2f} TB/s and its products at "
        f"{charges.FLOPS_PER_US / 1e6:.0f} TFLOP/s. These figures are assumed; on a card, selftest "
        "measures them.",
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

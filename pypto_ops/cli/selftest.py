"""Check every op against its reference on a device, and time it against PyTorch."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING

from pypto_ops.cli import progress, startup, user_ops
from pypto_ops.cli.machine import survey

if TYPE_CHECKING:
    from pypto_ops.cli.measured_charges import Charge
    from pypto_ops.cli.trial import OpReport

DETAILS = """\
Each op runs its value, gradient and error checks and prints a row. A failure
does not stop the run. On an NPU, each launch runs between guard bands, so a
kernel that writes outside a tensor fails even if its values are right. An op
from --import runs all the checks of pypto_ops.testing.check_op.

columns:
  ours    the median of five rounds at a small model's sizes, after a warm-up
  stock   torch's own op if there is one, or else the reference, in eager mode
  fused   torch_npu's fused op, on an NPU; the op passes even if that fails
A row ends in "ran ATen" if the NPU kernel did not support the call. The
simulated NPU is never timed; an op from --import shows modelled cycles there.

On an NPU the run ends with the costs ("charges") from which the default ops
were chosen, as assumed and as measured. If they differ much, use
pypto_ops.tune instead of the defaults.
  SMALLEST_LAUNCH_US  a PyPTO kernel that copies 64 numbers, host time included
  STEP_US             each further loop step of that kernel, less its cycles
  SMALLEST_ATEN_US    torch.add on 64 numbers
  BYTES_PER_US        torch.neg on 512 MiB
  FLOPS_PER_US        a bf16 GEMM of size 8,192

keys of the JSON report:
  machine    what `doctor` shows, including the paths of the compiler and CANN
  device     where the ops ran
  simulated  whether that is the simulated NPU
  complete   false if the run was interrupted
  ops        for each: op, passed, failures (with tracebacks), timing, modelled
  charges    on an NPU, for each: name, assumed, and measured or else why_not

exit status:
  0 if every op passes, 1 if one fails, and 2 if the run cannot start
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        help="cpu, npu, npu:N, or sim for the simulated NPU "
        "(default: npu:0 if there is one, or else cpu)",
    )
    parser.add_argument(
        "--ops",
        nargs="+",
        metavar="NAME",
        help="test only these ops; the namespace of an op from --import is optional "
        "(default: the ops from --import, or else all of the library's)",
    )
    user_ops.add_flag(parser, "test")
    parser.add_argument(
        "--json",
        type=Path,
        metavar="FILE",
        help="write a JSON report, even if the run fails or is interrupted (default: none)",
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        startup.load_library()
        from pypto_ops.cli import measured_charges, trial

        own = user_ops.load(arguments.modules)
        ops = trial.choose_ops(arguments.ops, own)
        target = trial.choose_device(arguments.device)
        if arguments.json:
            arguments.json.open("a").close()  # Fail on a bad path now, not after the run.
    except startup.REFUSALS as error:
        return startup.refuse("selftest", error)

    print(target.description)
    timings = _TIMING_HEADER + (_FUSED_HEADER if target.device.type == "npu" else "")
    if target.simulated:
        timings = _MODEL_HEADER if own else ""
    print(f"{'op':<24}{'checks':>8}{timings}")
    plans = [trial.plan(op, target, op in own) for op in ops]
    total, done = sum(map(len, plans)), 0
    results: list[OpReport] = []
    charges: list[Charge] = []
    try:
        for op, steps in zip(ops, plans, strict=True):
            results.append(trial.OpReport(trial.label(op)))
            for name, step in steps:
                progress.show(done, total, f"{results[-1].op} {name}")
                results[-1].run(name, step)
                done += 1
            progress.clear()
            print(_row(results[-1]), flush=True)
        if target.device.type == "npu":
            charges = measured_charges.measure(target)
            print(f"\n{'charge':<24}{'assumed':>11}{'measured':>11}")
            print(*map(_charge_row, charges), sep="\n")
    finally:  # An interrupted run still reports what it saw.
        if arguments.json:
            report = {
                "machine": dataclasses.asdict(survey()),
                "device": str(target.device),
                "simulated": target.simulated,
                "complete": done == total,
                "ops": [dataclasses.asdict(result) for result in results],
                "charges": [dataclasses.asdict(charge) for charge in charges],
            }
            arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    failed = [result for result in results if result.failures]
    for result in failed:
        for name, trace in result.failures.items():
            print(f"\n{result.op} {name}: {trace['error']}")
    print(f"\n{len(results) - len(failed)} of {len(results)} ops passed")
    return 1 if failed else 0


_TIMING_HEADER = f"{'ours, ms':>11}{'stock, ms':>11}{'speed-up':>10}"
_MODEL_HEADER = f"{'launches':>10}{'modelled cycles':>17}"
_FUSED_HEADER = f"{'fused, ms':>11}{'speed-up':>10}"


def _charge_row(charge: "Charge") -> str:
    row = f"{charge.name:<24}{charge.assumed:>11.3g}"
    if charge.measured is None:
        return f"{row}  not measured: {charge.why_not}"
    return f"{row}{charge.measured:>11.3g}"


def _row(result: "OpReport") -> str:
    row = f"{result.op:<24}{f'{result.passed}/{result.passed + len(result.failures)}':>8}"
    if result.failures:
        return f"{row}  FAILED"
    if modelled := result.modelled:
        if modelled.why_not:
            return f"{row}  no cycles: {modelled.why_not}"
        return f"{row}{modelled.launches:>10}{modelled.cycles:>17,}"
    if timing := result.timing:
        ratio = timing.stock_ms / timing.ours_ms
        row += f"{timing.ours_ms:>11.3f}{timing.stock_ms:>11.3f}{ratio:>9.1f}x"
        if timing.fused_ms is not None:
            ratio = timing.fused_ms / timing.ours_ms
            row += f"{timing.fused_ms:>11.3f}{ratio:>9.1f}x  {timing.fused_op}"
        elif timing.fused_op:
            row += f"  {timing.fused_op} not timed: {timing.fused_error}"
        row += f"  ran ATen: {timing.fallback}" if timing.fallback else ""
    return row

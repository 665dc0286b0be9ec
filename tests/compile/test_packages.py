"""Our ops in a package of AOTInductor."""

import contextlib
import itertools
import math
import os
import subprocess
import sys

import pytest
import torch

from pypto_ops.core.op import tensors_in, with_tensors
from pypto_ops.core.text_scalars import scalar_names
from pypto_ops.testing.contract import library_ops
from pypto_ops.testing.maker import copy_to, samples


def calls_with_inf_or_nan():
    """Each op with each such value in each scalar argument, unless the op refuses it."""
    for op in library_ops():
        sample = op.with_defaults(samples(op, op.dtypes[0])[0])
        for name, value in itertools.product(scalar_names(op), (math.inf, -math.inf, math.nan)):
            args = [
                value if a == name else b for a, b in zip(op.argument_names, sample, strict=True)
            ]
            with contextlib.suppress(RuntimeError):
                op(*copy_to(args, "cpu"))
                yield op, args


class Calls(torch.nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def forward(self, operands, scores, mask):
        results = []
        for (op, args), tensors in zip(self.calls, operands, strict=True):
            returned = tensors_in(op(*with_tensors(args, tensors)))
            results += () if op.in_place else returned
        return results, torch.ops.pypto.masked_fill(scores, mask, -math.inf)


RUN_PACKAGE = """
import sys, torch
package, inputs, outputs, imports = sys.argv[1:]
exec(imports)
import torch._inductor.codecache  # torch 2.10's loader forgets to.
args = torch.load(inputs)
torch.save((torch._inductor.aoti_load_package(package)(*args), args), outputs)
"""
# PyPTO's libraries have their own std::regex, which a package must not pick up.
IMPORTS = ["import pypto_ops; pypto_ops.sim.enable()", "import pypto, pypto_ops"]


@pytest.mark.slow
def test_inf_and_nan_in_every_scalar_argument(tmp_path):
    calls = list(calls_with_inf_or_nan())
    assert {"masked_fill_gt_", "axpy", "attention"} <= {op.name for op, _ in calls}
    scores = torch.randn(256, 256)

    def inputs():
        return [list(tensors_in(copy_to(args, "cpu"))) for _, args in calls], scores, scores > 0

    module, args = Calls(calls), inputs()
    package, given, returned = (tmp_path / name for name in ("calls.pt2", "in.pt", "out.pt"))
    torch._inductor.aoti_compile_and_package(
        torch.export.export(module, inputs()),
        package_path=str(package),
        inductor_configs={"aot_inductor.compile_wrapper_opt_level": "O0"},
    )
    torch.save(args, given)
    expected = module(*args), args
    for imports in IMPORTS:
        command = [sys.executable, "-c", RUN_PACKAGE, package, given, returned, imports]
        subprocess.run(
            command, check=True, env={**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        )
        torch.testing.assert_close(torch.load(returned), expected, rtol=0, atol=0, equal_nan=True)
        returned.unlink()

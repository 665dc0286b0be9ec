"""Driving PyPTO's compiler. It runs in a worker, on its copy of a kernel."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pypto_ops._extras import require
from pypto_ops.npu.call import Kernel
from pypto_ops.sim._call import Buffer


@contextlib.contextmanager
def compiled(
    kernel: Kernel, buffers: list[Buffer], constants: dict[str, Any], stage: str
) -> Iterator[tuple[list[Any], Path]]:
    """Compile up to a `pypto.CompStage`. At TENSOR_GRAPH, the interpreter evaluates the graph.

    Yields the arguments as PyPTO's runtime takes them, and the folder that PyPTO writes to.
    """
    pypto = require("pypto")
    native = pypto.pypto_impl
    parameters = kernel._cached_signature[0]
    memory = [buffer.tensor() for buffer in buffers]  # PyPTO keeps only the addresses.
    tensors = kernel._convert_tensors_with_metadata(memory, parameters)
    data = pypto.runtime._pto_to_tensor_data(tensors)

    interpret = stage == "TENSOR_GRAPH"
    kernel.kwargs = constants
    kernel._host_options = {"compile_stage": getattr(pypto.CompStage, stage)}
    kernel._runtime_options = {**kernel._runtime_options, "run_mode": pypto.RunMode.SIM.value}
    kernel._debug_options = None
    kernel._verify_options = {
        "enable_pass_verify": interpret,
        "pass_verify_pass_filter": [],
        # Nobody reads the comparison with the goldens, and each mismatch would take memory.
        "pass_verify_error_tol": [1e30, 1e30],
    }
    # PyPTO's own version fetches the arguments from a device. The interpreter saves the final
    # value only of an argument that has a golden (an expected result), so each is its own golden.
    kernel._setup_verify_data = lambda _: interpret and native.SetVerifyData(data, [], data)

    native.Reset()
    pypto.set_global_config("codegen.parallel_compile", 1)  # Not 128 new threads for each loop.
    with pypto.options("jit_scope"):
        kernel._set_config_option()
        native.DeviceInit()
        kernel.compile(tensors)
        folder = Path(native.LogTopFolder())
        yield data, folder
    shutil.rmtree(folder)

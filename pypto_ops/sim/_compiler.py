"""Drives PyPTO's compiler. Runs only in a worker process, on that process's copy of the kernel."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from pypto_ops._extras import require
from pypto_ops.npu.call import Kernel
from pypto_ops.sim._call import Buffer


@contextlib.contextmanager
def compiled(
    kernel: Kernel, buffers: list[Buffer], constants: dict[str, object], stage: str
) -> Iterator[tuple[list[object], Path]]:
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
        # The comparison with expected results is unused, and each mismatch would take memory.
        "pass_verify_error_tol": [1e30, 1e30],
    }
    # The stock method would fetch the arguments from a device. The interpreter saves an argument's
    # final value only if it has an expected result, so pass each argument as its own.
    kernel._setup_verify_data = lambda _: interpret and native.SetVerifyData(data, [], data)

    native.Reset()
    # By default PyPTO starts 128 threads for each loop.
    pypto.set_global_config("codegen.parallel_compile", 1)
    with pypto.options("jit_scope"):
        kernel._set_config_option()
        native.DeviceInit()
        kernel.compile(tensors)
        folder = Path(native.LogTopFolder())
        yield data, folder
    shutil.rmtree(folder)

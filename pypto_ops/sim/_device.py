"""Installing the simulated ``npu`` device."""

import threading
from pathlib import Path
from typing import Any

import torch

from pypto_ops._extras import require
from pypto_ops._versions import check_simulated_pypto
from pypto_ops.npu.call import Kernel, KernelCall
from pypto_ops.npu.launch import is_simulated, simulate_with
from pypto_ops.sim import _autocast, _torch_npu, _trainers, _unwritten
from pypto_ops.sim._engines import Engine, check_engine, device_queue

_LIBRARY = Path(__file__).parent.parent / "libpypto_sim.so"
_lock = threading.Lock()
_aten = torch.library.Library("aten", "IMPL")


def enable(engine: Engine | None = None) -> None:
    """Give this process ``npu:0`` and ``npu:1``, in host memory, for the rest of its life.

    There ``torch.ops.pypto.*`` runs its PyPTO kernels on ``engine``, as `run` does, and ATen's ops
    run their CPU kernels. A later call only changes the engine, if it names one.
    """
    check_engine(engine)
    with _lock:
        device_queue.engine = engine or device_queue.engine
        if is_simulated():
            return
        require("pypto")
        check_simulated_pypto()
        owner = torch._C._get_privateuse1_backend_name()
        if owner != "privateuseone":
            raise RuntimeError(
                f"cannot simulate an NPU: this process already has the '{owner}' backend. Set "
                "TORCH_DEVICE_BACKEND_AUTOLOAD=0 and do not import torch_npu."
            )
        torch.ops.load_library(str(_LIBRARY))
        torch.utils.rename_privateuse1_backend("npu")
        torch._register_device_module("npu", _torch_npu)
        torch.get_device_module.cache_clear()  # It may remember that there was only the CPU.
        torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
        _autocast.register()
        _aten.impl("histc", _histc, "PrivateUse1")
        simulate_with(device_queue.launch, _unwritten.call_watched)
        _serve_direct_calls()
        _serve_backward()
        _trainers.register()


def _histc(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Unlike the CPU's, CANN's takes integers, and transformers counts an MoE's tokens with it."""
    values = x.cpu() if x.is_floating_point() else x.cpu().double()
    return torch.histc(values, *args, **kwargs).to(x)


def _serve_direct_calls() -> None:
    """Sends a kernel that is called directly on the device's tensors to the simulator.

    PyPTO's own call would ask for a stream, or model the cycles and compute nothing.
    """
    wrapper = require("pypto").frontend.parser.entry.JitCallableWrapper
    stock = wrapper.__call__

    def call(kernel: Kernel, *args: Any, **kwargs: Any) -> None:
        tensors, constants, _ = kernel._parse_call_args(args, kwargs)
        if is_simulated() and any(torch.is_tensor(t) and t.device.type == "npu" for t in tensors):
            device_queue.launch(KernelCall.bind(kernel, (*tensors, *constants.values())))
        else:
            stock(kernel, *args, **kwargs)

    wrapper.__call__ = call


def _serve_backward() -> None:
    """Makes backward work on the device, by running one now.

    Autograd starts its threads at a process's first backward, and has none for a device that is
    added later. If that has happened, backward is made to run on the calling thread.
    """
    try:
        with torch.inference_mode(False), torch.enable_grad():
            torch.zeros((), device="npu", requires_grad=True).neg().backward()
    except RuntimeError:
        torch.autograd.set_multithreading_enabled(False)

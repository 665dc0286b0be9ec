"""Installing the simulated ``npu`` device."""

import threading
from pathlib import Path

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
    """Add the simulated devices ``npu:0`` and ``npu:1`` to this process, until it exits.

    Their tensors are in host memory. On them, ``torch.ops.pypto.*`` ops run their PyPTO kernels and
    ATen ops run their CPU kernels. A ``@pypto.frontend.jit`` kernel can also be called directly on
    their tensors.

    - Call this before the process's first backward pass. Otherwise only the calling thread can run
      backward on the device.
    - Call it before creating ``TrainingArguments`` or an ``Accelerator``, which then choose the
      device as they would a real NPU.
    - The first 16 MB of a new tensor read as NaN. An op whose kernel leaves part of a result
      unwritten raises RuntimeError.
    - Random ops use the CPU's default generator.
    - ``torch.compile`` works with the ``"pypto"`` and ``"aot_eager"`` backends, but not Inductor.

    Args:
        engine: ``"code"`` or ``"graph"``, as for `run`. The default, None, keeps the engine that an
            earlier call chose, or else behaves like `run`'s default.

    Raises:
        RuntimeError: If ``torch_npu`` is loaded. Set ``TORCH_DEVICE_BACKEND_AUTOLOAD=0``.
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
        torch.get_device_module.cache_clear()  # It may have cached the CPU as the only device.
        torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
        _autocast.register()
        _aten.impl("histc", _histc, "PrivateUse1")
        simulate_with(device_queue.launch, _unwritten.call_watched)
        _serve_direct_calls()
        _serve_backward()
        _trainers.register()


def _histc(x: torch.Tensor, bins: int = 100, min: float = 0, max: float = 0) -> torch.Tensor:
    """Accepts integers, as CANN's `histc` does. transformers needs that for MoE layers."""
    values = x.cpu() if x.is_floating_point() else x.cpu().double()
    return torch.histc(values, bins, min, max).to(x)


def _serve_direct_calls() -> None:
    """Routes direct calls of a kernel on the device's tensors to the simulator.

    PyPTO's own `__call__` would either ask for an NPU stream, or run only the cost model.
    """
    wrapper = require("pypto").frontend.parser.entry.JitCallableWrapper
    stock = wrapper.__call__

    def call(kernel: Kernel, *args: object, **kwargs: object) -> None:
        tensors, constants, _ = kernel._parse_call_args(args, kwargs)
        if is_simulated() and any(torch.is_tensor(t) and t.device.type == "npu" for t in tensors):
            device_queue.launch(KernelCall.bind(kernel, (*tensors, *constants.values())))
        else:
            stock(kernel, *args, **kwargs)

    wrapper.__call__ = call


def _serve_backward() -> None:
    """Makes backward work on the device, by running a backward pass now.

    Autograd starts one thread for each device at the process's first backward pass, so a device
    that is added later has none. In that case, backward runs on the calling thread instead.
    """
    try:
        with torch.inference_mode(False), torch.enable_grad():
            torch.zeros((), device="npu", requires_grad=True).neg().backward()
    except RuntimeError:
        torch.autograd.set_multithreading_enabled(False)

"""What stands in for a card: torch_npu's queue, formats and graphs, on the simulated device."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pypto_ops._extras import require
from pypto_ops.core.op import OPS, tensors_in
from pypto_ops.npu import launch
from pypto_ops.npu.call import KernelCall
from pypto_ops.npu.dispatch import run_on_npu

ND, NZ = 2, 29


class Hardware:
    launches = 1000

    def enqueue(self, work):
        work()

    def to_nz(self, tensor):
        torch.npu.config.allow_internal_format = True
        return require("torch_npu").npu_format_cast(tensor, NZ)

    @contextmanager
    def graph(self):
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            yield graph


class StandIn:
    """The launcher and PyPTO's Python side run as on hardware, up to PyPTO's native launch."""

    launches = 10  # The queue holds everything back, so a fault shows at once.

    def __init__(self, simulator):
        self.simulator = simulator
        self.queue = []
        self.formats = {}
        self.device = None
        self.capturing = None

    def enqueue(self, work):
        self.queue.append(work)

    def to_nz(self, tensor):
        self.formats[tensor.data_ptr()] = NZ
        return tensor

    def get_npu_format(self, tensor):
        return self.formats.get(tensor.data_ptr(), ND)

    @property
    def npu_stream(self):
        while self.queue:
            self.queue.pop(0)()
        return 100 + torch.npu.current_device()

    @contextmanager
    def graph(self):
        self.capturing = Graph()
        try:
            with self.capturing:
                yield self.capturing
        finally:
            self.capturing = None

    def native_launch(self, kernel, stream, tensors, parameters):
        self.device = self.device or tensors[0].device
        assert tensors[0].device == self.device, "the runtime holds another device's streams"
        assert stream == 100 + self.device.index, "launched on another device's stream"
        assert NZ not in map(self.get_npu_format, tensors)
        workspace = kernel.alloc(4096)
        others = [torch.empty(4096, dtype=torch.int8, device="npu") for _ in range(64)]
        assert workspace not in map(torch.Tensor.data_ptr, others), "the workspace was freed"
        call = KernelCall(kernel, tensors, kernel.kwargs)
        if self.capturing:
            self.capturing.tasks.append(lambda: self.run(call))
        else:
            self.run(call)

    def run(self, call):
        with mock.patch.object(launch, "_simulator", self.simulator):
            self.simulator(call)


class Graph(TorchDispatchMode):
    """Like a capturing stream, it keeps the device's work for later and refuses to wait for any."""

    WAITING = ("item", "_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select")

    def __init__(self):
        super().__init__()
        self.tasks = []
        self.ops = {op.inner: op for op in OPS.values()}

    def replay(self):
        for task in self.tasks:
            task()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in self.ops:
            with self:
                return run_on_npu(self.ops[func], *args)
        name = func.overloadpacket.__name__
        operands = tensors_in(tree_leaves(args))
        results = args[0] if func._schema.is_mutable else func(*args, **kwargs)
        places = {t.device.type for t in (*operands, *tensors_in(results))}
        if "npu" not in places or "empty" in name:
            return results
        assert name not in self.WAITING, f"{func} waits for the device during a capture"
        crosses = name in ("to", "_to_copy", "copy_") and "cpu" in places
        assert not crosses, f"{func} copies between host and device during a capture"
        if func._schema.is_mutable:
            self.tasks.append(lambda: func(*args, **kwargs))
            return results
        for i, result in enumerate(tensors_in(results)):
            if not any(torch._C._is_alias_of(result, operand) for operand in operands):
                result.fill_(1)  # Nothing is computed yet.
                self.tasks.append(
                    lambda i=i, out=result: out.copy_(tensors_in(func(*args, **kwargs))[i])
                )
        return results

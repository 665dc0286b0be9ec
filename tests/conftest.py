import importlib.util

import pytest
import torch

import pypto_ops
from pypto_ops.core.native import build, native


def has_hardware():
    return importlib.util.find_spec("torch_npu") is not None and torch.npu.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("hardware") and not has_hardware():
        pytest.skip("needs an Ascend NPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def npu():
    """A real NPU if there is one, and otherwise the simulated one."""
    if not has_hardware():
        pypto_ops.sim.enable(engine="code")
    return "npu"


@pytest.fixture(params=["cpu", "npu"])
def device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("npu")


@pytest.fixture(params=build.instruction_sets[: build.instruction_sets.index(native.isa()) + 1])
def isa(request):
    """Runs the CPU kernels with each instruction set that this processor has."""
    best = native.isa()
    native.set_isa(request.param)
    yield request.param
    native.set_isa(best)


@pytest.fixture(params=[False, True], ids=["emulated", "native"])
def half_products(request):
    """Takes the routes of a processor without bf16 and fp16 products, and of one with them."""
    native.assume_half_products(request.param)
    yield request.param
    native.assume_half_products(None)


@pytest.fixture
def largest_allocation():
    """A function that runs its argument, and returns the bytes of the largest tensor it made."""

    def measure(run):
        with torch.profiler.profile(profile_memory=True) as profiler:
            run()
        events = profiler.profiler.kineto_results.events()
        return max((event.nbytes() for event in events if event.name() == "[memory]"), default=0)

    return measure

import gc
import importlib.util
import logging
import os

import pytest
import torch

import pypto_ops
from pypto_ops.core.native import build, native
from pypto_ops.testing.values import KERNEL_DTYPES


def has_hardware():
    return importlib.util.find_spec("torch_npu") is not None and torch.npu.is_available()


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="add the tests that are too slow for CI")


def runs_all(config):
    return config.getoption("--all") or has_hardware()


def is_slow(item):
    def has_values_of(mark):
        return all(
            item.callspec.params[name] in (values if isinstance(values, list) else [values])
            for name, values in mark.kwargs.items()
        )

    return (
        any(item.iter_markers("slow"))
        or any(map(has_values_of, item.iter_markers("slow_when")))
        or not all(map(has_values_of, item.iter_markers("slow_unless")))
    )


def pytest_collection_modifyitems(config, items):
    if not runs_all(config):
        slow = set(filter(is_slow, items))
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


def pytest_configure():
    # With torch and transformers loaded, the default spends a sixth of the run collecting.
    gc.set_threshold(50_000)
    # pytest gives a handler to each logger that does not propagate. With one on this logger,
    # torch.compile renders every graph for its trace, which takes a third of its time.
    logging.getLogger("torch.__trace").propagate = True
    # Inductor would try each instruction set that the processor lists, in a new Python each.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """What is alive between two files is mostly modules and caches, which stay to the end.

    Trainers and `generate_batch` call `gc.collect`, which would take a second to walk them.
    """
    gc.collect()
    gc.freeze()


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


@pytest.fixture(scope="session")
def is_thorough(request):
    """Whether the tests marked `slow` run too."""
    return runs_all(request.config)


@pytest.fixture(scope="session")
def npu_dtypes(is_thorough):
    """For the tests that launch every op. Each dtype compiles every kernel again."""
    return KERNEL_DTYPES if is_thorough else (torch.float32,)


@pytest.fixture(params=["cpu", "npu"])
def device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("npu")


INSTRUCTION_SETS = build.instruction_sets[: build.instruction_sets.index(native.isa()) + 1]


@pytest.fixture(params=INSTRUCTION_SETS)
def isa(request):
    """Runs the CPU kernels with each instruction set that this processor has."""
    native.set_isa(request.param)
    yield request.param
    native.set_isa(INSTRUCTION_SETS[-1])


def product_paths():
    for name in INSTRUCTION_SETS:  # The last is the best, and stays set.
        native.set_isa(name)
        yield pytest.param((name, False), id=name)
        if extensions := native.extensions():
            yield pytest.param((name, True), id="+".join([name, *extensions]))


@pytest.fixture(params=list(product_paths()))
def product_path(request):
    """Runs our own matrix products with each instruction set, with and without its extensions."""
    native.set_isa(*request.param)
    native.assume_matrix_units(False)
    yield request.param
    native.assume_matrix_units(None)
    native.set_isa(INSTRUCTION_SETS[-1])


@pytest.fixture(params=[False, True], ids=["ours", "aten"])
def matrix_units(request):
    """Takes the routes of a processor without matrix units such as AMX, and of one with them."""
    native.assume_matrix_units(request.param)
    yield request.param
    native.assume_matrix_units(None)


@pytest.fixture
def with_threads():
    """A function that runs its second argument on as many threads as its first."""
    threads = torch.get_num_threads()

    def run(count, function):
        torch.set_num_threads(count)
        return function()

    yield run
    torch.set_num_threads(threads)


@pytest.fixture
def largest_allocation():
    """A function that runs its argument, and returns the bytes of the largest tensor it made."""

    def measure(run):
        with torch.profiler.profile(profile_memory=True) as profiler:
            run()
        events = profiler.profiler.kineto_results.events()
        return max((event.nbytes() for event in events if event.name() == "[memory]"), default=0)

    return measure


@pytest.fixture
def fits_a_card():
    """A function that holds launches to a card's rules, without computing their values."""
    from pypto_ops.sim._code import rehearse

    def check(*calls):
        assert calls
        for call in calls:
            rehearse(call)

    return check

"""`sim.run`, `sim.profile` and the full compile, on kernels such as a user writes."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pypto_ops
from pypto_ops import sim
from pypto_ops._extras import require
from pypto_ops.npu.call import KernelCall
from pypto_ops.sim import _calculator
from pypto_ops.sim._code import runner
from pypto_ops.sim._engines import device_queue
from pypto_ops.testing import check_op

pypto = require("pypto")
WIDTH = 64


def make_kernel(body=pypto.mul, rows=8, **options):
    @pypto.frontend.jit(**options)
    def scale(
        x: pypto.Tensor([pypto.DYNAMIC, WIDTH], pypto.DT_FP32),
        out: pypto.Tensor([pypto.DYNAMIC, WIDTH], pypto.DT_FP32),
        factor: float = 2.0,
    ):
        pypto.set_vec_tile_shapes(rows, WIDTH)
        for row in pypto.loop(0, x.shape[0], rows):
            valid = [(x.shape[0] - row).min(rows), WIDTH]
            part = pypto.view(x, [rows, WIDTH], [row, 0], valid_shape=valid)
            pypto.assemble(body(part, factor), [row, 0], out)

    return scale


@pytest.fixture
def x():
    return torch.randn(11, WIDTH)


@pytest.mark.parametrize("mode", [None, pypto.RunMode.NPU, pypto.RunMode.SIM])
def test_run_writes_outputs_whatever_the_run_mode(mode, x):
    kernel, out = make_kernel(runtime_options={"run_mode": mode}), torch.empty_like(x)
    sim.run(kernel, x, out, 3.0)
    assert torch.equal(out, 3 * x)
    assert (x._version, out._version) == (0, 1)


@pytest.mark.slow_when(engine="graph")
@pytest.mark.parametrize("engine", ["code", "graph"])
def test_run_in_place_at_an_offset(engine, x):
    expected = torch.cat([x[:2], 2 * x[2:9], x[9:]])
    sim.run(make_kernel(), x[2:9], x[2:9], engine=engine)
    assert torch.equal(x, expected)


@pytest.mark.slow_when(engine="graph")
@pytest.mark.parametrize("engine", ["code", "graph"])
def test_run_takes_dtypes_and_shapes_from_its_arguments_and_ignores_autocast(engine):
    @pypto.frontend.jit
    def product(a: pypto.Tensor(), b: pypto.Tensor(), out: pypto.Tensor()):
        pypto.set_cube_tile_shapes([16, 16], [16, 16], [16, 16])
        out[:] = pypto.matmul(a, b, pypto.DT_FP32)

    a, b, out = torch.randn(3, 16, 16)
    with torch.autocast("cpu", torch.bfloat16):
        sim.run(product, a, b, out, engine=engine)
    torch.testing.assert_close(out, a @ b)


@pytest.mark.parametrize("function", [sim.run, sim.profile])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x.t().contiguous().t(), "'out' must be contiguous"),
        (lambda x: x[:0], "'out' must have at least one axis and 1 to"),
        (lambda x: x[0], r"'out' must have shape \[DYNAMIC, 64\], got \[64\]"),
        (lambda x: x.view(-1, 32), "'out' must have shape"),
        (lambda x: x.half(), "'out' must have dtype DT_FP32"),
        (lambda x: x.to("meta"), "'out' is on meta"),
        (lambda x: 1.0, "'out' must be a tensor"),
        (torch._subclasses.FakeTensorMode().from_tensor, "'out' must be a tensor with memory"),
    ],
)
def test_arguments_that_hardware_would_misread_are_refused(function, spoil, message, x):
    with pytest.raises((TypeError, ValueError), match=message):
        function(make_kernel(), x, spoil(x))


def test_a_constant_need_not_be_picklable(x):
    out = torch.empty_like(x)
    sim.run(make_kernel(lambda part, body: body(part)), x, out, lambda part: part + 1.0)
    assert torch.equal(out, x + 1)


def test_only_a_kernel_is_run(x):
    with pytest.raises(TypeError, match="kernel must be"):
        sim.run(torch.add, x, x)


def mismatched(part, factor):
    return part + pypto.view(part, [3, 5], [0, 0])


def crashing(part, factor):
    os.kill(os.getpid(), signal.SIGKILL)


def launch_directly(kernel, *args):
    device_queue.launch(KernelCall.bind(kernel, args))


@pytest.mark.parametrize("run", [sim.run, launch_directly])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (mismatched, r"(?s)test_run.py:\d+: return part \+ pypto.view.*shape not support"),
        (crashing, "PyPTO crashed"),
    ],
)
def test_a_failure_gives_its_reason_and_the_next_call_works(run, body, message, x, capfd):
    good, out = make_kernel(), torch.zeros_like(x)
    run(good, x, torch.empty_like(x))
    with pytest.raises(RuntimeError, match=message):
        run(make_kernel(body), x, out)
    assert not out.any()
    run(good, x, out)
    assert torch.equal(out, 2 * x)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("run", [sim.run, launch_directly])
def test_threads_get_their_own_results(run, x):
    kernel, outs = make_kernel(), torch.empty(8, *x.shape)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: run(kernel, i * x, outs[i]), range(8)))
    assert torch.equal(outs, torch.arange(8.0).view(8, 1, 1) * x * 2)


@pytest.mark.slow
def test_the_interpreter_takes_a_refused_kernel_only_when_it_is_chosen(x):
    kernel, out = make_kernel(rows=2048), torch.zeros_like(x)
    for engine in "code", None:
        with pytest.raises(RuntimeError, match="exceeds MEM_UB size"):
            sim.run(kernel, x, out, engine=engine)
    assert not out.any()
    sim.run(kernel, x, out, engine="graph")
    assert torch.equal(out, 2 * x)


def in_tf32(part, factor):
    """The code engine lacks the cube's TF32 mode."""
    pypto.set_cube_tile_shapes([16, 16], [WIDTH, WIDTH], [WIDTH, WIDTH])
    ones = pypto.full([WIDTH, WIDTH], 1.0, pypto.DT_FP32)
    mode = {"trans_mode": pypto.TransMode.CAST_RINT}
    return pypto.matmul(part * factor, ones, pypto.DT_FP32, extend_params=mode)


@pytest.mark.slow
def test_the_interpreter_takes_an_instruction_that_the_code_engine_lacks_and_says_so():
    kernel, x, out = make_kernel(in_tf32, rows=16), torch.ones(16, WIDTH), torch.zeros(16, WIDTH)
    with pytest.raises(RuntimeError, match="SetMadTF32Mode"):
        sim.run(kernel, x, out, engine="code")
    with pytest.warns(RuntimeWarning, match="(?s)'scale' runs on .* interpreter.*SetMadTF32Mode"):
        sim.run(kernel, x, out)
    assert (out == 2 * WIDTH).all()


@pytest.mark.slow_when(engine="graph")
@pytest.mark.parametrize(
    ("body", "rows", "engine", "outcome"),
    [
        (pypto.mul, 2048, None, pytest.raises(RuntimeError, match="exceeds MEM_UB size")),
        (pypto.mul, 2048, "graph", pytest.raises(RuntimeError, match="exceeds MEM_UB size")),
        (in_tf32, 16, None, pytest.raises(RuntimeError, match="SetMadTF32Mode")),
        (in_tf32, 16, "graph", pytest.warns(RuntimeWarning, match="checks no hardware rules")),
    ],
)
def test_check_op_lets_the_interpreter_hide_nothing(body, rows, engine, outcome, npu, monkeypatch):
    kernel = make_kernel(body, rows, runtime_options={"run_mode": pypto.RunMode.NPU})

    def on_npu(x):
        out = torch.empty(x.shape, device=x.device)
        pypto_ops.launch(kernel, x.contiguous(), out)
        return out

    op = pypto_ops.define_op(
        f"hidden::scale_{rows}_{engine}(Tensor x) -> Tensor",
        reference=lambda x: 2 * x if body is pypto.mul else 2 * x @ x.new_ones(WIDTH, WIDTH),
        npu=on_npu,
        samples=lambda make: [(make(16, WIDTH).round(),)],
        dtypes=[torch.float32],
    )
    monkeypatch.setattr(device_queue, "engine", engine)
    with outcome:
        check_op(op, npu)


@pytest.mark.parametrize("engine", ["code", None])
def test_an_instruction_that_the_chip_lacks_is_refused(engine, x):
    def through_int8(part, factor):
        return pypto.cast(pypto.cast(part, pypto.DT_INT8), pypto.DT_FP32)

    with pytest.raises(RuntimeError, match="cannot cast fp32 to int8"):
        sim.run(make_kernel(through_int8), x, x, engine=engine)


@pytest.mark.parametrize("call", [sim.enable, lambda engine: sim.run(None, engine=engine)])
def test_an_unknown_engine_is_refused(call):
    with pytest.raises(ValueError, match="engine must be"):
        call(engine="fast")


def test_the_interpreter_refuses_what_it_cannot_hold():
    x = torch.ones(2**20, WIDTH)
    with pytest.raises(RuntimeError, match=r"would need about \d+ GB for 131072 loop steps"):
        sim.run(make_kernel(), x, x, engine="graph")


@pytest.mark.slow_when(engine="graph")
@pytest.mark.parametrize("engine", ["code", "graph"])
def test_a_process_that_died_while_idle_is_started_again(engine, x, monkeypatch):
    monkeypatch.setattr(device_queue, "engine", engine)
    kernel, out = make_kernel(), torch.empty_like(x)
    launch_directly(kernel, x, out)
    pid = (
        runner._runner._process.pid if engine == "code" else device_queue._interpreter._worker._pid
    )
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    launch_directly(kernel, -x, out)
    assert torch.equal(out, -2 * x)


@pytest.mark.parametrize("mode", [None, pypto.RunMode.NPU])
def test_a_kernel_called_directly_on_the_device_runs(mode, x, npu):
    out = torch.empty_like(x, device=npu)
    make_kernel(runtime_options={"run_mode": mode})(x.to(npu), out, factor=3.0)
    assert torch.equal(out.cpu(), 3 * x)


def test_profile(tmp_path, capfd):
    kernel, x, out = make_kernel(), torch.ones(800, WIDTH), torch.zeros(800, WIDTH)
    trace, picture = tmp_path / "trace.json", tmp_path / "timeline.png"
    large = sim.profile(kernel, x, out, trace=trace, timeline=picture)
    assert large == sim.profile(kernel, x, out)
    assert large.cycles > sim.profile(kernel, x[:8], out[:8]).cycles > 0
    assert (large.tasks, large.cube_utilisation) == (100, 0)
    assert (large.largest_task, large.workspace, large.steps) == (3, 0, 100)
    assert 0 < large.vector_utilisation < 1
    assert json.loads(trace.read_text())["traceEvents"]
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert not out.any()
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-c++", "Install g"), ("false", "could not build")]
)
def test_a_failed_build_of_the_calculator_is_not_cached(compiler, message, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(RuntimeError, match=message):
        _calculator.build()
    assert [path.suffix for path in tmp_path.rglob("*") if path.is_file()] in ([], [".lock"])

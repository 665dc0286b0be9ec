"""A variant is compiled once, and again whenever anything that it reads has changed."""

import ctypes
import dataclasses
import errno
import functools
import os
import re
import shutil
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
import torch

from pypto_ops import sim
from pypto_ops._extras import require
from pypto_ops.npu.call import KernelCall
from pypto_ops.sim import _cache, _control_headers, _program
from pypto_ops.sim._code import runner
from pypto_ops.sim._fingerprint import fingerprint

pypto = require("pypto")
OFFSET = 1.0
settings = types.ModuleType("settings")
settings.rows = 8


@dataclasses.dataclass
class Scale:
    factor: float

    def apply(self, part):
        return part * self.factor


@functools.cache
def shifted():
    return lambda part: part + OFFSET


def make_kernel(scale=None, dtype=pypto.DT_FP32, **options):
    scale = scale or Scale(2.0)

    @pypto.frontend.jit(**options)
    def kernel(
        x: pypto.Tensor([pypto.DYNAMIC, ...], dtype), out: pypto.Tensor(), last: float = 1.0
    ):
        pypto.set_vec_tile_shapes(settings.rows, 64)
        for _ in pypto.loop(1):
            part = pypto.view(x, [8, 64], [0, 0])
            out[:] = scale.apply(shifted()(part)) * last

    return kernel


def name_of(kernel, rows=8, out_rows=8, *constants, dtype=torch.float32):
    tensors = torch.ones(rows, 64, dtype=dtype), torch.ones(out_rows, 64)
    return fingerprint(KernelCall.bind(kernel, (*tensors, *constants)))


def test_what_does_not_reach_the_compiler_keeps_the_name():
    assert name_of(make_kernel()) == name_of(make_kernel(), rows=9) is not None


def test_all_that_reaches_the_compiler_changes_the_name(monkeypatch):
    names = [
        name_of(make_kernel()),
        name_of(make_kernel(), 8, 9),
        name_of(make_kernel(), 8, 8, 2.0),
        name_of(make_kernel(), 8, 8, 2),
        name_of(make_kernel(Scale(3.0))),
        name_of(make_kernel(dtype=pypto.DT_FP16), dtype=torch.float16),
        name_of(make_kernel(runtime_options={"stitch_function_max_num": 3})),
    ]
    for owner, name, value in [
        (sys.modules[__name__], "OFFSET", 2.0),
        (settings, "rows", 4),
        (Scale, "apply", lambda self, part: part / self.factor),
        (pypto, "view", lambda *args: None),
    ]:
        monkeypatch.setattr(owner, name, value)
        names.append(name_of(make_kernel()))
    with pypto.options(pass_options={"cube_l1_reuse_setting": {-1: 2}}):
        names.append(name_of(make_kernel()))
    assert None not in names
    assert len(set(names)) == len(names)


def test_a_kernel_that_holds_an_opaque_value_is_compiled_each_time():
    scale = Scale(2.0)
    scale.lock = threading.Lock()
    kernel, x, out = make_kernel(scale), torch.ones(8, 64), torch.empty(8, 64)
    assert name_of(kernel) is None
    for scale.factor in 2.0, 3.0:
        sim.run(kernel, x, out, engine="code")
        assert (out == 2 * scale.factor).all()


def test_a_warm_run_compiles_nothing(monkeypatch):
    x, out = torch.ones(8, 64), torch.empty(8, 64)
    sim.run(make_kernel(), x, out, engine="code")
    monkeypatch.setattr(_program, "run_once", lambda *_, **__: pytest.fail("PyPTO compiled"))
    monkeypatch.setenv("CXX", "false")
    sim.run(make_kernel(), 2 * x, out, engine="code")
    assert (out == 6).all()


def test_our_kernels_have_the_same_names_in_another_process():
    code = """if True:
        import torch, pypto_ops
        from pypto_ops.npu.launch import capture
        from pypto_ops.sim._fingerprint import fingerprint
        from pypto_ops.testing.contract import library_ops
        from pypto_ops.testing.maker import copy_to, samples
        pypto_ops.sim.enable()
        with capture() as calls:
            for op in library_ops():
                op(*copy_to(samples(op, op.dtypes[0])[0], "npu"))
        print(*map(fingerprint, calls))
    """
    env = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env={**env, "PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second
    assert len(first.split()) > 10
    assert b"None" not in first


def test_kernels_made_in_a_loop_keep_their_own_values():
    kernels = []
    for factor in 2.0, 3.0:

        @pypto.frontend.jit()
        def kernel(x: pypto.Tensor(), out: pypto.Tensor()):
            pypto.set_vec_tile_shapes(8, 64)
            for _ in pypto.loop(1):
                out[:] = x * factor  # noqa: B023 (`jit(...)` copies the locals)

        kernels.append(kernel)
    x, outs = torch.ones(8, 64), torch.empty(2, 8, 64)
    for kernel, out in zip(kernels, outs, strict=True):
        sim.run(kernel, x, out, engine="code")
    assert outs[:, 0, 0].tolist() == [2, 3]


def imported():
    from lazy_tuning import factor

    return factor


def attributed():
    return attributed.factor


FACTORS = {}
tuning = types.ModuleType("tuning")


@pytest.mark.parametrize(
    "read",
    [
        imported,
        attributed,
        lambda: float(os.getenv("FACTOR")),
        lambda name="factor": getattr(tuning, name),
        lambda get=FACTORS.get: get("factor"),
    ],
    ids=["import", "function attribute", "getenv", "getattr", "bound method"],
)
def test_a_value_that_is_read_indirectly_is_never_stale(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "lazy_tuning", tuning)
    kernel = make_kernel(types.SimpleNamespace(apply=lambda part: part * read()))
    names = []
    for value in 2.0, 3.0:
        monkeypatch.setattr(tuning, "factor", value, raising=False)
        monkeypatch.setattr(attributed, "factor", value, raising=False)
        monkeypatch.setitem(FACTORS, "factor", value)
        monkeypatch.setenv("FACTOR", str(value))
        names.append(name_of(kernel))
    assert names[0] is None or names[0] != names[1]


def test_a_value_that_refuses_to_be_pickled_is_opaque():
    scale = Scale(2.0)
    scale.pointer = ctypes.pointer(ctypes.c_int())
    assert name_of(make_kernel(scale)) is None


def test_what_a_killed_process_left_half_written_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr(_cache, "_folder", lambda: tmp_path)
    (tmp_path / "entry.partial" / "entry").mkdir(parents=True)
    assert _cache.cached("entry", Path.mkdir).is_dir()


DAMAGE = {
    "emptied": lambda file: file.write_bytes(b""),
    "changed": lambda file: file.write_bytes(file.read_bytes()[::-1]),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(damage):
    # No other test has this kernel, so none reads the files while they are damaged.
    factor = 100.0 + list(DAMAGE).index(damage)
    kernel, x = make_kernel(Scale(factor)), torch.ones(8, 64)
    program = _program.program_for(KernelCall.bind(kernel, (x, x)))
    for file in program.control, program.folder / "tasks.cpp", program.tasks:
        runner._reset()  # As between two runs.
        DAMAGE[damage](file)
        out = torch.zeros(8, 64)
        sim.run(kernel, x, out, engine="code")
        assert (out == 2 * factor).all()


def test_a_program_that_can_no_longer_be_run_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setattr(_cache, "_folder", lambda: tmp_path)
    _cache.cached("program", lambda path: path.touch(0o755)).chmod(0o644)
    assert os.access(_cache.cached("program", lambda path: path.touch(0o755)), os.X_OK)


def test_a_read_only_cache_is_read_and_new_entries_go_elsewhere(monkeypatch):
    x, out, folder = torch.ones(8, 64), torch.empty(8, 64), _cache._folder()
    sim.run(make_kernel(), x, out, engine="code")
    touch = Path.touch

    def read_only(path):  # Permissions do not stop root.
        if path.is_relative_to(folder):
            raise OSError(errno.EROFS, "Read-only file system")
        touch(path)

    monkeypatch.setattr(Path, "touch", read_only)
    known, new = (KernelCall.bind(make_kernel(Scale(f)), (x, out)) for f in (2.0, 99.0))
    assert _program.program_for(known).tasks.is_relative_to(folder)
    assert not _program.program_for(new).tasks.is_relative_to(folder)
    sim.run(new.kernel, x, out, engine="code")
    assert (out == 198).all()


def test_a_compile_on_a_full_disk_is_not_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(_program.shutil, "disk_usage", lambda _: types.SimpleNamespace(free=0))
    call = KernelCall.bind(make_kernel(), (torch.ones(8, 64), torch.ones(8, 64)))
    with pytest.raises(RuntimeError, match="could not write its files"):
        _program.program_for(call)
    assert not list(tmp_path.rglob("program.bin"))


def test_precompiled_headers_are_used_and_leave_the_control_program_as_it_is(tmp_path, monkeypatch):
    spy = tmp_path / "g++"  # With -H, g++ marks a precompiled header that it uses with "!".
    spy.write_text(f'#!/bin/sh\nexec {shutil.which("g++")} -H "$@" 2>> "$0.log"\n')
    spy.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    call = KernelCall.bind(make_kernel(), (torch.ones(8, 64), torch.ones(8, 64)))
    control, _ = _program.run_once(_program._generate, call, values=False)
    assert re.search(r"(?m)^! .*stdint.h.gch$", Path(f"{spy}.log").read_text())
    monkeypatch.setattr(_control_headers, "include_path", lambda: "")
    assert _program.run_once(_program._generate, call, values=False)[0] == control

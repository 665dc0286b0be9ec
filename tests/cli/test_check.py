"""A line below is marked `# ! rule` for a fault and `# ? rule` for a note. Others get neither."""

import re
import textwrap
from pathlib import Path

import pytest

from pypto_ops.checker import check_file
from pypto_ops.checker.findings import Rule
from pypto_ops.cli import main

ROOT = Path(__file__).parents[2]
HEADER = """\
import functools, math
import pypto, torch
ROWS = pypto.Tensor[[pypto.DYNAMIC, 64], pypto.DT_FP32]
TILE = pypto.Tensor[[16, 64], pypto.DT_FP32]
"""
COPY = """
@pypto.frontend.jit
def copy(x: TILE, out: TILE):
    out[:] = x
"""

HOST = {
    "launch in a loop": """
        def wrapper(x):
            out = torch.empty_like(x)
            for i in range(len(x)):  # ? one-launch
                copy(x[i], out[i])
        def through_launch(x, out):
            from pypto_ops import launch
            for a, b in zip(x.split(16), out.split(16)):  # ? one-launch
                launch(copy, a, b)
        def comprehension(x, out):
            [copy(x[i], out[i]) for i in range(4)]  # ? one-launch
    """,
    "second launch": """
        def wrapper(x, out):
            copy(x, out)
            copy(out, x)  # ? one-launch
    """,
    "one launch on each path": """
        def wrapper(x, out, flip):
            if flip:
                copy(out, x)
                return
            for size in (16, 32):
                if len(x) == size:
                    return copy(x, out)
            if len(x):
                copy(x, out)
            else:
                copy(out, x)
    """,
    "a demo's own loop": """
        def main(device):
            for seed in range(3):
                x, out = torch.randn(16, 64, device=device), torch.empty(16, 64, device=device)
                copy(x, out)
    """,
    "a model is no wrapper": """
        class Network(torch.nn.Module):
            def forward(self, x, hidden, out):
                copy(x, hidden)
                copy(hidden.relu(), out)
        class Wrapper(torch.autograd.Function):
            def forward(ctx, x, hidden, out):
                copy(x, hidden)
                copy(hidden, out)  # ? one-launch
    """,
    "graph constructor on the host": """
        def wrapper(x):
            out = pypto.zeros([16, 64])  # ! host-allocation
            copy(x, out)
        def factory():
            @pypto.frontend.jit
            def kernel(out: TILE):
                out[:] = pypto.zeros([16, 64])
            return kernel
        def from_factory(x):
            factory()(pypto.full([16, 64], 1.0, pypto.DT_FP32))  # ! host-allocation
    """,
}

KERNELS = {
    "valid_shape on chip": """
        @pypto.frontend.jit
        def kernel(x: ROWS, weight: TILE, out: ROWS):
            for row in pypto.loop(0, x.shape[0], 16):
                rows = (x.shape[0] - row).min(16)
                tile = pypto.view(x, [16, 64], [row, 0], valid_shape=[rows, 64])
                again = pypto.view(tile, [16, 32], [0, 0], valid_shape=[rows - 3, 32])
                wide = pypto.exp(tile) * 2.0
                lost = wide.view([8, 64], [0, 0], valid_shape=[rows - 3, 64])  # ? computed-view
                repeated = wide.view([16, 32], [0, 32], valid_shape=[rows, 32])
                static = wide.view([8, 64], [3, 0], valid_shape=[5, 64])
                inherited = wide.view([8, 64], [3, 0])
                product = pypto.matmul(wide, weight, pypto.DT_FP32, b_trans=True)
                loaded = product.view([16, 16], [0, 0], valid_shape=[rows - 3, 16])
                for _ in pypto.loop(2):
                    out[row:, :] = wide.view([16, 64], [0, 0], valid_shape=[rows - 3, 64])
    """,
    "concat of ragged pieces": """
        @pypto.frontend.jit
        def kernel(x: ROWS, whole: TILE, out: ROWS):
            for row in pypto.loop(0, x.shape[0], 16):
                valid = [(x.shape[0] - row).min(16), 64]
                tile = pypto.view(x, [16, 64], [row, 0], valid_shape=valid)
                halves = [tile.view([16, 32], [0, 32]) * -1.0, tile.view([16, 32], [0, 0])]
                turned = pypto.concat(halves, 1)  # ! ragged-concat
                pypto.assemble(pypto.cast(turned * tile, pypto.DT_BF16), [row, 0], out)
                pypto.assemble(tile * pypto.concat(halves, 1), [row, 0], out)
                pypto.assemble(pypto.concat([whole, whole], 0), [row, 0], out)
    """,
    "a cast column under combine_axis": """
        COLUMN = pypto.Tensor[[pypto.DYNAMIC, 1], pypto.DT_BF16]
        def load(x, rows, columns, row):
            tile = pypto.view(x, [rows, columns], [row, 0])
            return pypto.cast(tile, pypto.DT_FP32)  # ? combined-cast
        @pypto.frontend.jit
        def kernel(k: COLUMN, x: ROWS, out: ROWS):
            for row in pypto.loop(0, x.shape[0], 16):
                pypto.experimental.set_operation_options(combine_axis=True)
                one = pypto.cast(pypto.view(k, [1, 1], [row, 0]), pypto.DT_FP32)
                tile = pypto.cast(pypto.view(x, [16, 64], [row, 0]), pypto.DT_FP32)
                pypto.assemble(pypto.sum(tile * load(k, 16, 1, row), 0, True), [row, 0], out)
            for row in pypto.loop(0, x.shape[0], 16):
                out[row:, :] = pypto.cast(pypto.view(k, [16, 1], [row, 0]), pypto.DT_FP32)
    """,
    "annotations": """
        @pypto.frontend.jit
        def kernel(
            a: pypto.Tensor,  # ! annotation
            b: pypto.Tensor(),  # ? annotation
            c: pypto.Tensor([16, 64]),  # ? annotation
            d: pypto.Tensor([-1, 64], pypto.DT_FP32),  # ! annotation
            no_dtype: pypto.Tensor([-1, 64]),  # ! annotation
            e: "pypto.Tensor([4], pypto.DT_FP32)",  # ! postponed-annotations
            f: pypto.Tensor[[16, 64], pypto.DT_FP32],
            g: pypto.Tensor(dtype=pypto.DT_FP32, shape=[pypto.STATIC, ...]),
            out,  # ! annotation
            scale,
        ):
            out[:] = f * scale
    """,
    "one annotation object for two parameters": """
        ONE = pypto.Tensor([16, 64], pypto.DT_FP32)
        @pypto.frontend.jit
        def kernel(x: ONE, out: ONE):  # ! shared-annotation
            out[:] = x
        @pypto.frontend.jit
        def once(x: TILE, out: ONE):
            out[:] = x
    """,
    "order": """
        @pypto.frontend.jit
        def kernel(x: TILE, scale: float, out: TILE):  # ! parameter-order
            out[:] = x * scale
    """,
    "returns": """
        @pypto.frontend.function
        def double(x):
            return x * 2  # ! no-return
        @pypto.frontend.jit
        def kernel(x: TILE, out: TILE) -> None:  # ! no-return
            out[:] = x
            return out  # ! no-return
    """,
    "syntax": """
        @pypto.frontend.jit
        def kernel(x: TILE, out: TILE, *, mode: str):  # ! syntax
            if mode != "copy":
                raise ValueError(mode)
            rounds: int = 3  # ! syntax
            while rounds:  # ! syntax
                rounds -= 1
            out[:] = x
    """,
    "rebound output": """
        def body(x, y):
            y = x + 1  # ! write-output
        @pypto.frontend.jit
        def kernel(x: TILE, a: TILE, b: TILE, c: TILE, d: TILE):
            a = x + 1  # ! write-output
            a[:] = a * 2
            body(x, b)
            c += x  # ! write-output
            d.move(x)
        @pypto.frontend.jit
        def forgetful(x: TILE, out: TILE):  # ! write-output
            y = x + 1
    """,
    "rebound input": """
        def body(x, bias, has_bias):
            if not has_bias:
                bias = pypto.zeros([16, 64])
            x = x + bias
            return x
        @pypto.frontend.jit
        def kernel(x: TILE, bias: TILE, out: TILE):
            x = pypto.cast(x, pypto.DT_FP32)
            for _ in range(3):
                x = x * 2
            pypto.assemble([(body(x, bias, False), [0, 0])], out)
    """,
    "dynamic axis": """
        @pypto.frontend.jit
        def with_range(x: ROWS, out: ROWS):
            rows, columns = x.shape
            for _ in range(columns // 16):
                for i in range((rows + 15) // 16):  # ! dynamic-loop
                    out[i : i + 1] = x[i : i + 1]
        @pypto.frontend.jit
        def without_loop(x: ROWS, out: ROWS):  # ! dynamic-loop
            for _ in pypto.loop(1):
                out[:] = x + 1
    """,
    "single loop": """
        @pypto.frontend.jit
        def wrapped(x: ROWS, out: ROWS):
            for _ in pypto.loop(1):  # ? single-loop
                for i in pypto.loop(x.shape[0]):
                    out[i : i + 1] = x[i : i + 1]
        @pypto.frontend.jit
        def alone(x: TILE, out: TILE):
            for _ in pypto.loop(1):
                out[:] = x
        @pypto.frontend.jit
        def beside(x: ROWS, first: TILE, out: ROWS):
            for _ in pypto.loop(1):  # ? single-loop
                first[:] = x[:16]
            for i in pypto.loop(x.shape[0]):
                out[i : i + 1] = x[i : i + 1]
        @pypto.frontend.jit
        def stages(x: TILE, scratch: TILE, out: TILE):
            for _ in pypto.loop(1):
                scratch[:8] = x[8:]
            for _ in pypto.loop(1):
                scratch[8:] = x[:8]
            for i in pypto.loop(16):
                out[i : i + 1] = scratch[i : i + 1]
        @pypto.frontend.jit
        def for_a_reshape(x: ROWS, out: ROWS):
            for _ in pypto.loop(1):
                flat = pypto.reshape(x, [x.shape[0] * 2, 32], inplace=True)
            for i in pypto.loop(x.shape[0]):
                out[i : i + 1] = flat[2 * i : 2 * i + 2].reshape([1, 64])
    """,
    "static shapes": """
        def load(x, height, start):
            return x.view([height, 64], [start, 0])  # ! static-shape
        @pypto.frontend.jit
        def kernel(x: ROWS, lengths: pypto.Tensor([4], pypto.DT_INT32), out: ROWS):
            for start in pypto.loop(0, x.shape[0], 16):
                valid = (x.shape[0] - start).min(16)
                pypto.set_vec_tile_shapes(valid, 64)  # ! static-shape
                pypto.set_cube_tile_shapes([lengths[0], 16], [16, 16], [16, 16])  # ! static-shape
                pypto.set_vec_tile_shapes(16, x.shape[-1])
                tile = pypto.view(x, [16, x.shape[1]], [start, 0], valid_shape=[valid, 64])
                pypto.assemble(tile + load(x, valid, start), [start, 0], out)
    """,
    "loop index": """
        @pypto.frontend.jit
        def kernel(x: ROWS, out: TILE):
            for i, _ in pypto.loop_unroll(x.shape[0]):
                same = i
                if pypto.is_loop_begin(same):
                    out[:] = x[:16]
                if pypto.is_loop_end(i + 1):  # ! loop-index
                    out[:] = x[:16]
                for j in range(2):
                    if pypto.is_loop_end(j):  # ! loop-index
                        out[:] = x[:16]
    """,
    "condition in a helper": """
        def plain(i, x, out):
            if pypto.is_loop_begin(i):  # ! runtime-condition
                out[:] = x
            if pypto.cond(pypto.is_loop_end(i)):
                out[:] = x
        @pypto.frontend.function
        def parsed(i, x, out):
            if pypto.is_loop_begin(i):
                out[:] = x
        @pypto.frontend.jit
        def kernel(x: TILE, out: TILE):
            for i in pypto.loop(4):
                plain(i, x, out)
                parsed(i, x, out)
    """,
    "read and assemble": """
        @pypto.frontend.jit
        def in_place(y: ROWS):
            for i in pypto.loop(y.shape[0]):
                row = pypto.view(y, [1, 64], [i, 0])
                pypto.assemble(row.exp() * 2, [i, 0], y)  # ! read-and-assemble
                y[i : i + 1] += 1  # ! read-and-assemble
        @pypto.frontend.jit
        def two_graphs(y: TILE):
            top = y[:1] * 2
            for i in pypto.loop(16):
                y[i : i + 1] = top
        @pypto.frontend.jit
        def accumulate(x: TILE, out: TILE):
            for _ in pypto.loop(4):
                out[:] = out + x
    """,
    "uninitialised": """
        @pypto.frontend.jit
        def kernel(x: TILE, out: TILE):
            total = pypto.tensor([16, 64], pypto.DT_FP32)
            good = pypto.tensor(total.shape, total.dtype)
            never = pypto.tensor([16, 64], pypto.DT_FP32)
            for i in pypto.loop(4):
                total[:] = total + x  # ! uninitialised
                if i > 0:
                    good[:] = good + x
                    out[:] = never  # ! uninitialised
                else:
                    good[:] = x
            out[:] = total + good
    """,
    "in-place reshape": """
        @pypto.frontend.jit
        def kernel(x: TILE, a: TILE, b: TILE):
            a[:] = pypto.reshape(x + 1, [16, 64], inplace=True)  # ? inplace-output
            flat = b.reshape([32, 32], inplace=True)
            flat[:16] = x.reshape([32, 32], inplace=True)[:16]  # ? inplace-output
    """,
    "special scalars": """
        LOWEST = -math.inf
        @pypto.frontend.jit
        def kernel(x: TILE, out: TILE):
            a = x + LOWEST  # ! finite-scalar
            b = pypto.mul(x, float("nan"))  # ! finite-scalar
            out[:] = pypto.where(a > b, LOWEST, x) * 1e30
    """,
    "unrolling": """
        @pypto.frontend.jit
        def kernel(x: TILE, out: TILE):
            for _ in pypto.loop(8, unroll_list=[4, 1]):  # ? inner-unroll
                for _ in pypto.loop(8, unroll_list=[1]):
                    for _ in pypto.loop(8, unroll_list=[2, 1]):
                        out[:] = x
    """,
    "every way to make an entry": """
        import pypto as pto
        from pypto import frontend as fe
        from pypto.frontend import jit as compile_it
        tuned = pypto.frontend.jit(runtime_options={})
        partly = functools.partial(fe.jit, use_cache=False)
        def our_jit(function):
            return pto.frontend.jit(debug_options={})(function)
        @compile_it()
        def a(x: TILE): pass  # ! write-output
        @tuned
        def b(x: TILE): pass  # ! write-output
        @partly
        def c(x: TILE): pass  # ! write-output
        @our_jit
        def d(x: TILE): pass  # ! write-output
        def e(x: TILE): pass  # ! write-output
        def make():
            return fe.jit(e)
        class Kernels:
            def make(self):
                @pto.frontend.jit
                def f(x: TILE): pass  # ! write-output
    """,
    "arguments of pypto.function": """
        def build():
            x, out = pypto.tensor([16, 64], pypto.DT_FP32), pypto.tensor([16, 64], pypto.DT_FP32)
            scratch = pypto.tensor([16, 64], pypto.DT_FP32)
            with pypto.function("main", x, out):
                y = x * 2
                out[:] = y + scratch  # ! uninitialised
    """,
    "another library's jit": """
        import numba
        from triton import jit
        @jit
        def a(x):
            return x
        @numba.jit
        def b(x):
            while x:
                return x
    """,
    "factory with helpers": """
        def rows_of(width, dtype):
            return pypto.Tensor([pypto.DYNAMIC, width], dtype)
        def tiles(rows, step):
            for start in pypto.loop(0, rows, step):
                yield start, pypto.min(rows - start, step)
        def count(n):
            return range(n) if isinstance(n, int) else pypto.loop(n)
        @functools.cache
        def make(width, dtype, step=16):
            @pypto.frontend.jit
            def kernel(x: rows_of(width, dtype), out: rows_of(width, dtype)):
                for start, valid in tiles(x.shape[0], step):
                    tile = pypto.view(x, [step, width], [start, 0], valid_shape=[valid, width])
                    pypto.set_vec_tile_shapes(valid, width)  # ! static-shape
                    for _ in count(x.shape[0]):
                        out.assemble(tile, [start, 0])
            return kernel
    """,
    "code that cannot be followed": """
        from elsewhere import SPEC, fill, walk
        def recurse(x, n):
            return recurse(x * 2, n - 1) if n else x
        @pypto.frontend.jit
        def opaque_helpers(x: ROWS, out: ROWS):
            scratch = pypto.tensor([16, 64], pypto.DT_FP32)
            fill(scratch)
            walk(recurse(scratch, 3), lambda tile, at: pypto.assemble(tile, at, out))
        @pypto.frontend.jit
        def opaque_annotation(x: TILE, out: SPEC):
            out[:] = x
        @pypto.frontend.jit
        def containers(x: TILE, a: TILE, b: TILE):
            parts = [pypto.tensor([16, 64], pypto.DT_FP32) for _ in range(2)]
            for target in (a, b, *parts):
                target[:] = x
            {"a": a}["a"][:] = parts[0]
    """,
    "ignored": """
        @pypto.frontend.jit
        def kernel(
            x: pypto.Tensor(),  # pypto: ignore[syntax, annotation]
            out: pypto.Tensor(),  # pypto: ignore[syntax]  # ? annotation
        ):
            out[:] = x
    """,
}

CASES = {
    **{name: HEADER + COPY + textwrap.dedent(body) for name, body in HOST.items()},
    **{name: HEADER + textwrap.dedent(body) for name, body in KERNELS.items()},
    "postponed": "from __future__ import annotations\n"
    + HEADER
    + COPY.replace("):", "):  # ! postponed-annotations"),
    "star import": textwrap.dedent("""
        from pypto import *
        @frontend.jit
        def kernel(x: Tensor([DYNAMIC], DT_FP32)):  # ! write-output
            for i in loop(x.shape[0]):
                set_vec_tile_shapes(i)  # ! static-shape
    """),
}


def marked(text):
    lines = enumerate(text.splitlines(), 1)
    return [(n, *mark) for n, line in lines for mark in re.findall(r"# ([!?]) (\S+)", line)]


@pytest.mark.parametrize("name", CASES)
def test_finds_exactly_the_marked_faults(name, tmp_path):
    path = tmp_path / "kernel.py"
    path.write_text(CASES[name])
    found = [(f.line, "?" if f.is_note else "!", f.rule.label) for f in check_file(path)]
    assert found == marked(CASES[name])


def test_every_rule_has_a_case_and_is_documented():
    labels = {rule.label for rule in Rule}
    assert {rule for text in CASES.values() for *_, rule in marked(text)} == labels
    page = (ROOT / "docs" / "kernel-rules.md").read_text()
    page = page.partition("## Checked rules")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `([a-z-]+)` \|", page, re.MULTILINE)) == labels


@pytest.mark.parametrize(
    "statement",
    [
        "from tiles import load",
        "from .tiles import load",
        "from project.ops.tiles import *",
        "from . import tiles; load = tiles.load",
    ],
)
def test_follows_a_helper_in_the_same_folder(statement, tmp_path):
    folder = tmp_path / "ops"
    folder.mkdir()
    (folder / "tiles.py").write_text("def load(x):\n    return x.view([x.shape[0], 64], [0, 0])\n")
    kernel = COPY.replace("TILE", "ROWS").replace("out[:]", "for _ in pypto.loop(2): out[:]")
    (folder / "copy.py").write_text(HEADER + statement + kernel.replace("= x", "= load(x)"))
    (finding,) = check_file(folder / "copy.py")
    assert (finding.path, finding.line, finding.rule) == (folder / "tiles.py", 2, Rule.STATIC_SHAPE)


@pytest.mark.parametrize("module", ["..shared.tiles", "project.ops.shared.tiles"])
def test_follows_a_helper_in_another_folder_of_the_package(module, tmp_path, monkeypatch):
    helper, entry = tmp_path / "ops/shared/tiles.py", tmp_path / "ops/copies/copy.py"
    for file in helper, entry:
        file.parent.mkdir(parents=True)
    helper.write_text("def load(x):\n    return x.view([x.shape[0], 64], [0, 0])\n")
    kernel = COPY.replace("TILE", "ROWS").replace("out[:]", "for _ in pypto.loop(2): out[:]")
    entry.write_text(f"{HEADER}from {module} import load{kernel.replace('= x', '= load(x)')}")
    assert [(found.path, found.rule) for found in check_file(entry)] == [
        (helper, Rule.STATIC_SHAPE)
    ]
    monkeypatch.chdir(entry.parent)
    assert [found.path for found in check_file(Path("copy.py"))] == [Path("../shared/tiles.py")]


def test_prints_place_rule_and_fix_and_never_runs_the_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("bad.py").write_text(HEADER + "open('ran', 'w')" + COPY.replace("out[:]", "out"))
    assert main(["check", "bad.py"]) == 1
    assert capsys.readouterr().out == (
        "bad.py:8: write-output: assigning to 'out' leaves the caller's tensor as it was\n"
        "    fix: write it with out[:] = ..., out.move(...) or pypto.assemble(..., out)\n"
        "1 finding in 1 file\n"
    )
    assert not Path("ran").exists()


@pytest.mark.parametrize("content", [None, b"def broken(:\n", b"\n\n\xff\xfe", b"a\0"])
def test_an_unreadable_file_is_named_and_the_rest_are_checked(content, tmp_path, capsys):
    bad, good = tmp_path / "bad.py", tmp_path / "good.py"
    good.write_text(HEADER + COPY)
    if content is not None:
        bad.write_bytes(content)
    assert main(["check", str(bad), str(good)]) == 2
    printed = capsys.readouterr()
    assert printed.err.startswith(str(bad))
    assert printed.out == "0 findings in 1 file\n"


def test_an_empty_folder_is_not_a_pass(tmp_path, capsys):
    assert main(["check", str(tmp_path)]) == 2
    assert "holds no Python file" in capsys.readouterr().err


def test_a_note_fails_nothing_and_hides_no_fault_on_its_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    loose = HEADER + COPY.replace("x: TILE", "x: pypto.Tensor()")
    Path("loose.py").write_text(loose)
    assert main(["check", "loose.py"]) == 0
    first, _, last = capsys.readouterr().out.splitlines()
    assert first == "loose.py:7: note: annotation: 'x' has no shape and dtype"
    assert last == "0 findings and 1 note in 1 file"
    Path("bad.py").write_text(loose.replace("out: TILE", "out: torch.Tensor"))
    assert main(["check", "bad.py"]) == 1
    assert capsys.readouterr().out.endswith("1 finding and 1 note in 1 file\n")


def test_ignored_rules_are_neither_shown_nor_counted(tmp_path, capsys):
    path = tmp_path / "bad.py"
    path.write_text(HEADER + COPY.replace("x: TILE", "x: pypto.Tensor()").replace("out[:]", "out"))
    assert main(["check", "--ignore", "annotation", str(path)]) == 1
    assert "annotation" not in capsys.readouterr().out
    assert main(["check", "--ignore", "annotation", str(path), "--ignore", "write-output"]) == 0
    assert capsys.readouterr().out == "0 findings in 1 file\n"
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--ignore", "anotation", str(path)])
    assert "--ignore: invalid choice" in capsys.readouterr().err


@pytest.mark.slow
def test_our_kernels_pass_without_a_note(capsys):
    main(["check", str(ROOT / "kernels")])
    assert re.fullmatch(r"0 findings in \d+ files\n", capsys.readouterr().out)

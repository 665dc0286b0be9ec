"""Each formula is found however it is spelt, and each near miss keeps its meaning."""

import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch.utils.checkpoint import checkpoint

from .programs import normed, rms_norm, rope, sinkhorn, swiglu
from .tracing import Rewriting, assert_trains_like_eager, cases, check

BF16 = torch.bfloat16


def test_sinkhorn_graph():
    backend = check(lambda x: sinkhorn(x * 2, rounds=20, eps=1e-4), torch.randn(5, 4, 4))
    assert_expected_inline(
        backend.listing(),
        """\
t0 = mul(x, 2)
t1 = pypto.sinkhorn.default(t0, 20, 0.0001)""",
    )


def sinkhorn_in_place(x):
    c = F.softmax(x, 2)
    c += 1e-3
    c /= 1e-3 + torch.sum(c, (1,), True)
    for _ in range(2):
        c /= c.sum(2, keepdim=True) + 1e-3
        c = torch.div(c, c.sum(-2, keepdim=True).add(1e-3))
    return c


def sinkhorn_without_eps(x):
    c = x.softmax(-1)
    for axis in (-2, -1, -2):
        c = c / c.sum(axis, keepdim=True)
    return c


def rounds(x, *steps, keep=None):
    values = [x.softmax(-1) + 1e-2]
    for axis, eps in steps:
        values.append(values[-1] / (values[-1].sum(axis, keepdim=True) + eps))
    return values[-1] if keep is None else (values[-1], values[keep])


COLUMNS, ROWS = (-2, 1e-2), (-1, 1e-2)


@cases(
    {
        "one round": (lambda x: sinkhorn(x, 1), [1]),
        "in place, other spellings": (sinkhorn_in_place, [3]),
        "no eps": (sinkhorn_without_eps, [2]),
        "ends on rows": (lambda x: rounds(x, COLUMNS, ROWS, COLUMNS, ROWS), [2]),
        "other eps later": (lambda x: rounds(x, COLUMNS, ROWS, COLUMNS, ROWS, (-2, 0.5)), [2]),
        "other eps first": (lambda x: rounds(x, (-2, 0.5), ROWS, COLUMNS), []),
        "rows first": (lambda x: rounds(x, ROWS, COLUMNS), []),
        "batch axis": (lambda x: rounds(x, COLUMNS, (0, 1e-2), COLUMNS), [1]),
        "a round is kept": (lambda x: rounds(x, COLUMNS, *[ROWS, COLUMNS] * 2, keep=3), [2]),
        "half a round is kept": (lambda x: rounds(x, COLUMNS, ROWS, COLUMNS, keep=2), [1]),
        "the softmax is kept": (lambda x: rounds(x, COLUMNS, ROWS, COLUMNS, keep=0), []),
        "not square": (lambda x: sinkhorn(x[:, :3]), []),
        "negative eps": (lambda x: sinkhorn(x, eps=-1e-4), []),
    }
)
def test_sinkhorn(fn, expected):
    nodes = check(fn, torch.randn(4, 4, 4)).modules[0].graph.nodes
    assert [n.args[1] for n in nodes if n.target is torch.ops.pypto.sinkhorn.default] == expected


def test_norm_graph():
    def block(x, residual, weight):
        total = x + residual
        return total + rms_norm(total, weight)

    backend = check(block, torch.randn(3, 8).to(BF16), torch.randn(3, 8).to(BF16), torch.randn(8))
    assert_expected_inline(
        backend.listing(),
        """\
t0 = pypto.add_rms_norm.default(x, residual, weight, 1e-06, 'cast_first')
t1 = getitem(t0, 0)
t2 = getitem(t0, 1)
t3 = add(t2, t1)""",
    )


def commuted_norm(x, w):
    wide = x.float()
    return (torch.rsqrt(1e-6 + torch.mean(wide * wide, 1, True)) * wide).type_as(x) * w


def norm_over(x, axis, power=2):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(power).mean(axis, keepdim=True) + 1e-6)).to(x.dtype)


def norm_and_variance(x, w):
    wide = x.float()
    variance = wide.pow(2).mean(-1, keepdim=True)
    return w * (wide * torch.rsqrt(variance + 1e-6)).to(x.dtype), variance


def norm_with_write(x, w):
    wide = x.float()
    variance = wide.pow(2).mean(-1, keepdim=True)
    x[0] = 3
    return w * (wide * torch.rsqrt(variance + 1e-6)).to(x.dtype)


def scale_of(x):
    return torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)


@cases(
    {
        "llama": (rms_norm, ["bfloat16 weighted cast_first"]),
        "commuted": (commuted_norm, ["bfloat16 weighted cast_first"]),
        "cast last": (lambda x, w: (w * normed(x)).to(x.dtype), ["bfloat16 weighted cast_last"]),
        "one plus": (
            lambda x, w: (normed(x) * (1.0 + w.float())).type_as(x),
            ["bfloat16 weighted one_plus"],
        ),
        "one plus, rounded": (
            lambda x, w: (normed(x) * (1 + w)).type_as(x),
            ["bfloat16 weighted cast_last"],
        ),
        "built in": (lambda x, w: F.rms_norm(x, (8,), w, 1e-3), ["bfloat16 weighted cast_last"]),
        "built in, default eps": (
            lambda x, w: F.rms_norm(x * 1e-3, (8,)),
            ["bfloat16 bare cast_last"],
        ),
        "built in, two axes": (lambda x, w: F.rms_norm(x, (8, 8)), []),
        "promoted": (lambda x, w: (x * scale_of(x)).to(x.dtype), ["bfloat16 bare cast_first"]),
        "stays wide": (lambda x, w: w * normed(x), ["float32 weighted cast_first"]),
        "another dtype": (lambda x, w: w.half() * normed(x).half(), ["float32 bare cast_first"]),
        "weight per row": (lambda x, w: rms_norm(x, w[:, None]), ["bfloat16 bare cast_first"]),
        "one weight": (lambda x, w: rms_norm(x, w[:1]), ["bfloat16 bare cast_first"]),
        "scale is rounded": (
            lambda x, w: x * scale_of(x).to(x.dtype),
            ["bfloat16 bare cast_first"],
        ),
        "scale of another": (lambda x, w: x * scale_of(x + 1), []),
        "narrow mean": (
            lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
            ["bfloat16 bare cast_first"],
        ),
        "another axis": (lambda x, w: norm_over(x, 0), []),
        "another power": (lambda x, w: norm_over(x, -1, power=4), []),
        "variance is kept": (norm_and_variance, []),
        "x is written to": (norm_with_write, []),
    }
)
def test_rms_norm(fn, expected):
    backend = check(fn, torch.randn(8, 8).to(BF16), torch.randn(8).to(BF16))
    op = torch.ops.pypto.rms_norm.default
    found = [
        f"{str(x.meta['example_value'].dtype)[6:]} {'weighted' if weight else 'bare'} {style}"
        for node in backend.modules[0].graph.find_nodes(op="call_function", target=op)
        for x, weight, _, style in [node.args]
    ]
    assert found == expected


def test_sum_that_is_read_before_its_norm_stays():
    def fn(x, y, w):
        total = x + y
        return total.sin(), rms_norm(total, w)

    assert check(fn, torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)).applied == ["rms_norm"]


def test_attention_block_graph():
    def block(x, weight, cos, sin, cache):
        query = rope(F.linear(x, weight).view(1, 1, 2, 8).transpose(1, 2), cos, sin)
        mixed = F.scaled_dot_product_attention(query, cache, cache, enable_gqa=True)
        return swiglu(mixed, query)

    shapes = (1, 1, 8), (16, 8), (8,), (8,), (1, 1, 5, 8)
    backend = check(block, *map(torch.randn, shapes))
    assert_expected_inline(
        backend.listing(),
        """\
t0 = pypto.linear.default(x, weight, None)
t1 = view(t0, 1, 1, 2, 8)
t2 = transpose(t1, 1, 2)
t3 = pypto.rope.default(t2, cos, sin, False)
t4 = pypto.attention.default(t3, cache, cache, None, False, None)
t5 = pypto.swiglu.default(t4, t3, None)""",
    )


def chunked_rope(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return sin * torch.cat([-second, first], 3) + cos * x


def rotated_pairs(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)


def rope_with(x, cos, sin, *parts, axis=-1):
    return x * cos + torch.cat(parts, axis) * sin


@cases(
    {
        "sliced": (rope, ["rope"]),
        "heads transposed": (lambda x, c, s: rope(x.transpose(1, 2), c, s), ["rope"]),
        "chunked and commuted": (chunked_rope, ["rope"]),
        "interleaved": (lambda x, c, s: x * c + rotated_pairs(x) * s, ["rope"]),
        "widened": (
            lambda x, c, s: (h := x.to(BF16)).float() * c + rotated_pairs(h).float() * s,
            ["rope"],
        ),
        "narrowed": (lambda x, c, s: x.to(BF16) * c + rotated_pairs(x).to(BF16) * s, []),
        "partial": (lambda x, c, s: rope(x[..., :4], c[..., :4], s[..., :4]), ["rope"]),
        "table broadcasts": (lambda x, c, s: rope(x, c[..., :1], s[..., :1]), []),
        "other sign": (lambda x, c, s: rope_with(x, c, s, x[..., 4:], -x[..., :4]), []),
        "halves not swapped": (lambda x, c, s: rope_with(x, c, s, -x[..., :4], x[..., 4:]), []),
        "uneven": (lambda x, c, s: rope_with(x, c, s, -x[..., 3:], x[..., :3]), []),
        "other axis": (lambda x, c, s: rope_with(x, c, s, -x[:, :, 4:], x[:, :, :4], axis=2), []),
        "odd width": (lambda x, c, s: rope(x[..., :7], c[..., :7], s[..., :7]), []),
    }
)
def test_rope(fn, expected):
    assert (
        check(fn, torch.randn(2, 8, 8, 8), torch.randn(8, 8), torch.randn(8, 8)).applied == expected
    )


def test_pointwise_graph():
    def fn(x, y, mask):
        y -= x * 0.5
        z = (y + 2 * x).masked_fill(mask, 1)
        return z.masked_fill(z > 0.25, -1)

    backend = check(fn, torch.randn(3, 8), torch.randn(3, 8), torch.randn(8) > 0)
    assert_expected_inline(
        backend.listing(),
        """\
t0 = pypto.axpy_.default(y, x, -0.5)
t1 = pypto.axpy.default(t0, x, 2)
t2 = pypto.masked_fill.default(t1, mask, 1)
t3 = clone(t2)
t4 = pypto.masked_fill_gt_.default(t3, 0.25, -1)""",
    )


def activation_is_kept(x, y):
    active = F.silu(x)
    return active * y, active


def transposed_afterwards(x, y):
    z = y[:1].clone()
    total = z + 2 * x
    z.t_()
    return total, z


@cases(
    {
        "swiglu": (lambda x, y: y * (x * x.sigmoid()), ["swiglu"]),
        "swiglu of halves": (lambda x, y: swiglu(*x.chunk(2, -1)), ["swiglu"]),
        "swiglu, clamped": (lambda x, y: swiglu(x.clamp(max=0.5), y.clamp(-0.5, 0.5)), ["swiglu"]),
        "swiglu, lopsided": (lambda x, y: swiglu(x.clamp(max=0.5), y.clamp(-1, 0.5)), ["swiglu"]),
        "swiglu, promoted": (lambda x, y: swiglu(x.bfloat16(), y), []),
        "geglu": (lambda x, y: F.gelu(x) * y, ["geglu"]),
        "geglu, tanh": (lambda x, y: y[0] * F.gelu(x, approximate="tanh"), ["geglu"]),
        "geglu, gate broadcasts": (lambda x, y: F.gelu(x[0]) * y, []),
        "silu in place": (lambda x, y: F.silu(x, True) * y, []),
        "silu is kept": (activation_is_kept, []),
        "fill above": (lambda x, y: x.masked_fill_(0.5 < x, 2), ["masked_fill_gt"]),  # noqa: SIM300
        "fill below": (lambda x, y: x.masked_fill(x < 0.5, 2), ["masked_fill"]),
        "fill by another": (lambda x, y: x.masked_fill(y > 0.5, 2), ["masked_fill"]),
        "fill, transposed": (lambda x, y: (t := x.t()).masked_fill(t > 0, 2), ["masked_fill_gt"]),
        "fill, mask is kept": (lambda x, y: (x.masked_fill(m := x > 0, 2), m), ["masked_fill"]),
        "fill with a tensor": (lambda x, y: x[1:].masked_fill_(y[0] > 0, y[0, 0]), ["masked_fill"]),
        "axpy": (lambda x, y: x[0] * 3 + y, ["axpy"]),
        "axpy, overlapping": (lambda x, y: x.add_(2 * x.t()), ["axpy"]),
        "axpy, integers": (lambda x, y: (y * 9).long() - 3 * (x * 9).long(), ["axpy"]),
        "axpy, promoted": (lambda x, y: y.long() + 0.5 * x.long(), []),
        "axpy, mixed": (lambda x, y: y + 0.3 * x.bfloat16(), []),
        "axpy, wrapping": (lambda x, y: y.to(torch.int8) + 300 * x.to(torch.int8), []),
        "axpy, with alpha": (lambda x, y: torch.add(y, 2 * x, alpha=3), []),
        "axpy, reversed": (lambda x, y: 2 * x - y, []),
        "axpy, x's strides": (lambda x, y: 2 * x.t() + y, []),
        "reshaped in place": (transposed_afterwards, []),
    }
)
def test_pointwise(fn, expected):
    assert check(fn, torch.randn(8, 8), torch.randn(8, 8)).applied == expected


def test_autocast_keeps_its_dtypes():
    def fn(x, weight):
        with torch.autocast("cpu", BF16):
            narrow = F.linear(x, weight)
            return narrow, swiglu(narrow, narrow), rms_norm(narrow, weight[0])

    assert check(fn, torch.randn(1, 8), torch.randn(8, 8)).applied == [
        "rms_norm",
        "swiglu",
        "linear",
    ]


def test_attention_with_dropout_stays():
    backend, x = Rewriting(), torch.randn(1, 2, 1, 8)
    backend.compile(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5))(x)
    assert backend.applied == []


def test_data_dependent_sizes_and_transforms_stay():
    def fn(x, y):
        chosen = x[x > 0]
        return swiglu(chosen, chosen), torch.vmap(swiglu)(x, y)

    assert check(fn, torch.randn(3, 8), torch.randn(3, 8)).applied == []


def layer(x, weight, cos, sin, eps):
    x = rope(rms_norm(x + x.cos(), weight, eps), cos, sin)
    x = swiglu(x, x.masked_fill(x > 1, 0))
    return sinkhorn((x.sin() + 0.5 * x).unflatten(-1, (4, 4)), eps=eps)


LAYER_OPS = ["sinkhorn", "add_rms_norm", "rope", "swiglu", "masked_fill_gt", "axpy"]


def test_training_with_dynamic_shapes_compiles_once():
    backend = Rewriting(autograd=True)
    compiled = backend.compile(layer, dynamic=True)
    for tokens in (3, 5, 40):
        shapes = (2, tokens, 16), (16,), (tokens, 16), (tokens, 16)
        assert_trains_like_eager(compiled, layer, *map(torch.randn, shapes), 1e-3)
    assert backend.applied == LAYER_OPS
    assert_trains_like_eager(compiled, layer, *map(torch.randn, shapes), 0.25)


def test_varying_alpha_costs_no_compile():
    backend = Rewriting(autograd=True)
    compiled = backend.compile(lambda y, x, rate: y + rate * x, dynamic=True)
    for rate in (0.5, 0.25, 3.0):
        assert compiled(torch.ones(2), torch.ones(2), rate).tolist() == [1 + rate] * 2
    assert len(backend.modules) == 1


def test_checkpointed_region_is_rewritten():
    def fn(x, weight):
        return checkpoint(rms_norm, x, weight, use_reentrant=False)

    backend = Rewriting(autograd=True)
    assert_trains_like_eager(backend.compile(fn), fn, torch.randn(3, 8), torch.randn(8))
    assert backend.applied == ["rms_norm"]


def overwrites_x(x, weight):
    x = x.bfloat16()
    result = rms_norm(x, weight)
    x += 1
    return result + x


def stops_gradient_halfway(x, weight):
    with torch.no_grad():
        scale = scale_of(x)
    return weight * (x * scale)


@cases(
    {
        "overwritten": (overwrites_x, "an operand that backward may need is overwritten later"),
        "no_grad": (
            stops_gradient_halfway,
            "an in-place write or a grad or autocast mode switch comes between its steps",
        ),
    }
)
def test_gradients_keep_their_meaning(fn, expected):
    backend = Rewriting(autograd=True)
    assert_trains_like_eager(backend.compile(fn), fn, torch.randn(3, 8), torch.randn(8))
    assert backend.reasons == {"rms_norm": expected}


def overwrites_attention(x, weight):
    heads = (x * weight)[None, None]
    return F.scaled_dot_product_attention(heads, heads, heads[..., :4]).mul_(2)


def test_attentions_result_may_be_overwritten():
    backend, fn = Rewriting(), overwrites_attention
    assert_trains_like_eager(backend.compile(fn), fn, torch.randn(3, 8), torch.randn(8))
    assert backend.applied == ["attention"]


def test_a_sum_may_be_overwritten_after_its_norm():
    def fn(x, y, weight):
        total = x + y
        return total.add_(rms_norm(total, weight))

    def grads(function):
        args = [arg.bfloat16().requires_grad_() for arg in (x, y, weight)]
        return torch.autograd.grad(function(*args).sum(), args)

    backend, (x, y), weight = Rewriting(), torch.randn(2, 3, 8), torch.randn(8)
    actual = grads(backend.compile(fn))
    torch.testing.assert_close(
        actual, grads(lambda *args: sum(torch.ops.pypto.add_rms_norm(*args)))
    )
    assert backend.applied == ["add_rms_norm"]

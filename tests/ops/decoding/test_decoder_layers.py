"""What the contract's samples leave out: each form of layer, and how calls relate to each other."""

import itertools

import pytest
import torch

from pypto_ops.core.maker import Maker
from pypto_ops.core.op import OPS
from pypto_ops.ops.decoding import _blocks as blocks
from pypto_ops.ops.decoding import _layer_samples as parts
from pypto_ops.ops.decoding._layers import MLP, QKV, Layer, flattened, layers_of
from pypto_ops.testing.maker import copy_to
from pypto_ops.testing.values import assert_matches_reference, check_call, effects

ops = torch.ops.pypto
OP = OPS[ops.decoder_layers.default]
HIDDEN, SIZE = 64, 16
DTYPES = [torch.float32, torch.bfloat16]
FORMATS = {
    "plain": blocks.make_plain,
    "bias": parts.with_bias,
    "int8": blocks.make_int8,
    "int4": blocks.make_int4,
    "fp8": blocks.make_fp8,
}
SECOND_HALVES = {
    "none": lambda make: {},
    "mlp": lambda make: parts.mlp(make, HIDDEN, 96),
    "experts": lambda make: parts.experts(make, HIDDEN, 32, 4),
    "shared expert": lambda make: parts.experts(make, HIDDEN, 32, 4, 48),
    "int4 experts": lambda make: parts.experts(make, HIDDEN, 32, 4, projection=blocks.make_int4),
    "fp8 experts": lambda make: parts.experts(make, HIDDEN, 32, 4, projection=blocks.make_fp8),
}
ROWS = [(1, 1), (16, 1), (1, 16), (3, 5)]


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def attention(make, x, keys=20, **options):
    weights = parts.attention(make, HIDDEN, (4, 2), SIZE, **options)
    return parts.cached(make, weights, len(x), 2, keys, SIZE)


def delta(make, x):
    return parts.delta(make, x, (1, 2), (16, 16))


def joined(layer, more):
    return Layer({**layer.weights, **more}, layer.caches)


def arguments(make, x, layers, **settings):
    return parts.arguments(x, layers, **parts.tables(make, *x.shape[:2], SIZE) | settings)


def hybrid(make, batch=2, tokens=3, keys=20):
    """The arguments for every form of layer at once."""
    x = make(batch, tokens, HIDDEN)
    firsts = (lambda: attention(make, x, keys, normed=True)), (lambda: delta(make, x))
    forms = itertools.product(SECOND_HALVES.values(), firsts)
    return arguments(make, x, [joined(first(), second(make)) for second, first in forms], top_k=2)


def run(args):
    """The result and the caches of a call on a copy of these arguments."""
    return effects(OP, OP, copy_to(args, "cpu"))


@pytest.mark.parametrize("second", SECOND_HALVES.values(), ids=SECOND_HALVES)
@pytest.mark.parametrize("first", [attention, delta])
def test_each_form_for_up_to_16_rows(first, second):
    make = Maker(torch.float32)
    for (batch, tokens), renormalize in zip(ROWS, itertools.cycle((True, False))):
        x = make(batch, tokens, HIDDEN)
        layers = [joined(first(make, x), second(make))]
        check_call(OP, arguments(make, x, layers, top_k=3, renormalize=renormalize), "cpu")


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16, torch.float64])
@pytest.mark.parametrize("projection", FORMATS.values(), ids=FORMATS)
def test_each_format_of_weight(projection, dtype):
    make = Maker(dtype)
    for (batch, tokens), gated in zip(ROWS, itertools.cycle((False, True))):
        x = make(batch, tokens, HIDDEN)
        layer = attention(make, x, gated=gated, normed=gated, projection=projection)
        layers = [joined(layer, parts.mlp(make, HIDDEN, 96, projection))]
        check_call(OP, arguments(make, x, layers, gated=gated), "cpu")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("quantize_input", [False, True])
def test_a_layer_has_the_bits_of_its_blocks(quantize_input, dtype):
    make, int8 = Maker(dtype), {"quantize_input": quantize_input}
    x, tables = make(3, 1, HIDDEN), parts.tables(make, 3, 1, SIZE)
    layer = attention(make, x, projection=blocks.make_int8)
    layer = joined(layer, parts.mlp(make, HIDDEN, 96, blocks.make_int8))
    ours = run(parts.arguments(x, [layer], **tables, **int8))

    inputs = x, layer.weights["norm_weight"], *layer.operands(*QKV), *tables.values()
    query, _ = ops.qkv_block(*inputs, *layer.caches, 19, **int8)
    mixed = ops.attention(query, *layer.caches).transpose(1, 2).flatten(2)
    x = ops.output_block(mixed, x, *layer.projection("out_"), **int8)
    x = ops.mlp_block(x, layer.weights["mlp_norm_weight"], *layer.operands(*MLP), **int8)
    same(ours, (x, *layer.caches))


def test_each_product_rounds_its_input_by_its_own_static_scale():
    """In fp64 only the rounding itself is in fp32, so that both sides find the same levels."""
    make, static = Maker(torch.float64), blocks.make_static_int8
    x = make(3, 2, HIDDEN)
    experts = parts.experts(make, HIDDEN, 32, 4, projection=static)
    layers = [
        joined(attention(make, x, projection=static), parts.mlp(make, HIDDEN, 96, static)),
        joined(parts.delta(make, x, (1, 2), (16, 16), static), experts),
    ]
    args = arguments(make, x, layers, top_k=2, quantize_input=True)
    expected = effects(OP, OP.reference, copy_to(args, "cpu"))
    # int8 sums are scaled in fp32.
    torch.testing.assert_close(run(args), expected, rtol=1.3e-6, atol=1e-5)


@pytest.mark.parametrize("projection", [blocks.make_int8, blocks.make_fp8])
def test_one_scale_stands_for_a_whole_weight(projection):
    make = Maker(torch.float32)
    x, scale = make(2, 1, HIDDEN), make() / 100
    layer, tables = attention(make, x, projection=projection), parts.tables(make, 2, 1, SIZE)
    short, full = (
        parts.arguments(x, [joined(layer, {"out_scale": each})], **tables)
        for each in (scale, scale.repeat(HIDDEN, 1))
    )
    same(run(short), run(full))
    check_call(OP, short, "cpu")


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_run_may_be_cut_anywhere(dtype):
    x, weights, names, caches, *rest = args = hybrid(Maker(dtype))
    whole = run(args)
    for layer in layers_of(weights, names, caches):
        x = OP(x, *flattened([layer]), *rest)
    same((x, *caches), whole)


@pytest.mark.parametrize(("batch", "tokens", "keys"), [(1, 1, 2000), (4, 4, 300)])
def test_threads_do_not_change_a_bit(batch, tokens, keys, with_threads):
    args = hybrid(Maker(torch.bfloat16), batch, tokens, keys)
    alone = with_threads(1, lambda: run(args))
    for count in (2, 3):
        same(with_threads(count, lambda: run(args)), alone)


def test_names_come_in_any_order_and_spacing():
    x, weights, names, caches, *rest = args = hybrid(Maker(torch.float32))
    layers = layers_of(weights, names, caches)
    weights, names, _ = flattened([Layer(dict(reversed(w.items())), c) for w, c in layers])
    same(run((x, weights, names.replace(" ", "\n\t "), caches, *rest)), run(args))


def test_only_the_last_rows_of_a_slice_are_written():
    make = Maker(torch.float32)
    x = make(2, 3, HIDDEN)
    weights, buffers = attention(make, x)
    before = [buffer.clone() for buffer in buffers]
    args = arguments(make, x, [Layer(weights, [buffer[:, :, 2:11] for buffer in buffers])])
    expected = run(args)
    same(OP(*args), expected[0])
    for buffer, old, written in zip(buffers, before, expected[1:], strict=True):
        old[:, :, 8:11] = written[:, :, -3:]
        same(buffer, old)


def test_a_mask_replaces_the_causal_rule():
    make = Maker(torch.float32)
    x = make(2, 3, HIDDEN)
    layers, tables = [attention(make, x)], parts.tables(make, 1, 3, SIZE)
    everything = torch.ones(1, 1, 3, 20, dtype=torch.bool)
    causal, ahead = (parts.arguments(x, layers, **tables, mask=m) for m in (None, everything))
    masked = parts.arguments(x, layers, **tables, mask=everything.tril(17))
    assert_matches_reference(OP, causal, run(masked))
    assert_matches_reference(OP, ahead, run(ahead))
    assert not torch.allclose(run(ahead)[0][:, 0], run(causal)[0][:, 0])


def test_pages_hold_what_rows_do():
    """Three sequences of 20 keys, in two blocks each."""
    make = Maker(torch.float32)
    x, tables = make(3, 2, HIDDEN), parts.tables(make, 3, 2, SIZE)
    layer = joined(attention(make, x), parts.mlp(make, HIDDEN, 96))
    table = torch.tensor([[5, 0], [2, 6], [1, 3]], dtype=torch.int32)
    slots = (16 * table[:, :, None] + torch.arange(16, dtype=torch.int32)).flatten(1)[:, :20]
    pages = [torch.full((7, 16, 2, SIZE), torch.nan) for _ in range(2)]
    for page, rows in zip(pages, layer.caches, strict=True):
        page.flatten(0, 1)[slots[:, :-2]] = rows.transpose(1, 2)[:, :-2]
    paging = {"slots": slots[:, -2:].flatten(), "block_table": table}
    paging |= {"lengths": torch.full((3,), 20).int(), "query_starts": torch.arange(0, 7, 2).int()}
    out = OP(*parts.arguments(x, [Layer(layer.weights, pages)], **tables, **paging))
    rows = (page.flatten(0, 1)[slots].transpose(1, 2) for page in pages)
    assert_matches_reference(OP, parts.arguments(x, [layer], **tables), (out, *rows))


def test_a_delta_rule_keeps_what_taking_tokens_back_needs():
    make = Maker(torch.float64)
    x = make(2, 3, HIDDEN)
    weights, (conv_state, state) = delta(make, x)
    taps = conv_state.shape[2]
    inputs, states = torch.nn.functional.pad(conv_state, (3, 0)), state.repeat(4, 1, 1, 1, 1)
    out = OP(*parts.arguments(x, [Layer(weights, [inputs, states])]))
    same(states[0], state)
    for token in range(3):
        step = OP(*parts.arguments(x[:, token, None], [Layer(weights, [conv_state, state])]))
        kept = out[:, token, None], inputs[..., token + 1 :][..., :taps], states[token + 1]
        torch.testing.assert_close(kept, (step, conv_state, state))


@pytest.mark.parametrize("name", ["x", "cos", "mlp_norm_weight"])
def test_an_input_may_lie_in_the_rows_that_are_written(name):
    make = Maker(torch.float32)
    x = make(1, 4, HIDDEN)
    layer = joined(attention(make, x), parts.mlp(make, HIDDEN, 96))
    inputs = {"x": x, **parts.tables(make, 1, 4, SIZE), **layer.weights}
    shape = inputs[name].shape
    inputs[name] = layer.caches[0].view(-1)[-shape.numel() :].view(shape)
    x, cos, sin = map(inputs.pop, ("x", "cos", "sin"))
    args = parts.arguments(x, [Layer(inputs, layer.caches), attention(make, x)], cos=cos, sin=sin)
    apart = run(args)
    same(effects(OP, OP, args), apart)


def gemma(make, x, projection=blocks.make_plain, leave_out=()):
    """A layer with all that Gemma's may have."""
    weights, caches = attention(make, x, normed=True, projection=projection)
    weights |= parts.mlp(make, HIDDEN, 96, projection) | parts.post_norms(make, HIDDEN)
    weights |= parts.layer_input(make, x, 32, projection) | {"layer_scalar": make(1)}
    return Layer(parts.without(weights | {"sinks": make(4)}, *leave_out), caches)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16, torch.float64])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_gemmas_parts(activation, dtype):
    make = Maker(dtype)
    lacking = (), ("v_", "sinks"), ("layer_input", "input_"), ("post_", "layer_scalar")
    for index, (rows, projection) in enumerate(zip(itertools.cycle(ROWS), FORMATS.values())):
        x = make(*rows, HIDDEN)
        layer = gemma(make, x, projection, lacking[index % len(lacking)])
        settings = {"windows": [3 * index], "softcap": 1.5, "value_norm": index % 2 == 1}
        for each in layer, parts.borrowing(layer):
            check_call(OP, arguments(make, x, [each], activation=activation, **settings), "cpu")


def test_threads_do_not_change_a_bit_of_gemmas_layers(with_threads):
    make = Maker(torch.bfloat16)
    x = make(4, 4, HIDDEN)
    layers = [gemma(make, x, leave_out=["v_"]), parts.borrowing(gemma(make, x))] * 8
    layers = [Layer(weights, [*map(torch.clone, caches)]) for weights, caches in layers]
    args = arguments(make, x, layers, value_norm=True, windows=[5, 0] * 8)
    same(with_threads(2, lambda: run(args)), with_threads(1, lambda: run(args)))


@pytest.mark.parametrize("window", [1, 4, 19, 20, 2**62])
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_window_is_causal_and_combines_with_a_mask(tokens, window):
    make = Maker(torch.float32)
    x = make(2, tokens, HIDDEN)
    layers, tables = [attention(make, x)], parts.tables(make, 1, tokens, SIZE)
    ages = torch.arange(20 - tokens, 20)[:, None] - torch.arange(20)
    band = ((ages >= 0) & (ages < window))[None, None]
    for mask in None, make.mask(2, 1, tokens, 20):
        seen = band if mask is None else band & mask
        ours = run(parts.arguments(x, layers, **tables, mask=mask, windows=[window]))
        assert_matches_reference(OP, parts.arguments(x, layers, **tables, mask=seen), ours)


def test_a_layers_own_entries_replace_the_arguments():
    """A paged layer with a window, beside a dense one with an additive mask."""
    make = Maker(torch.float32)
    x = make(1, 4, HIDDEN)
    weights = parts.attention(make, HIDDEN, (4, 2), SIZE) | {"sinks": make(4)}
    layers = [parts.cached(make, weights, 3, 16, 2, SIZE), attention(make, x)]
    owns = [parts.paging(), {"mask": make(1, 1, 4, 20)}]
    owns = [own | parts.tables(make, 1, 4, SIZE) for own in owns]
    args = arguments(make, x, [*map(joined, layers, owns)], windows=[3, 0])
    check_call(OP, copy_to(args, "cpu"), "cpu")
    whole = run(args)
    for layer, own, window in zip(layers, owns, (3, 0), strict=True):
        x = OP(*parts.arguments(x, [layer], **own, windows=[window]))
    same((x, *args[3]), whole)


def refuses(args, message):
    before = [cache.clone() for cache in args[3]]
    with pytest.raises((RuntimeError, IndexError), match=message):
        OP(*args)
    same(args[3], before)


def test_a_bad_weight_is_named_with_its_layer_before_anything_is_written():
    x, weights, names, caches, *rest = hybrid(Maker(torch.float32))
    places = [(i, name) for i, text in enumerate(names.split(";")) for name in text.split()]
    for place, (index, name) in enumerate(places):
        spoilt = [*weights[:place], weights[place].short(), *weights[place + 1 :]]
        refuses((x, spoilt, names, caches, *rest), f"in layer {index}, {name}")


@pytest.mark.parametrize(
    ("name", "values"),
    [("slots", [47, 0, 48, -1]), ("block_table", [[2, 0], [3, 1]]), ("lengths", [17, 33]),
     ("query_starts", [0, 3, 2])],
)  # fmt: skip
def test_a_bad_number_of_a_paged_batch_is_named_before_anything_is_written(name, values):
    make = Maker(torch.float32)
    weights = parts.attention(make, HIDDEN, (4, 2), SIZE)
    layers = [parts.cached(make, weights, 3, 16, 2, SIZE) for _ in range(2)]
    paging = {"slots": [47, 0, 19, -1], "block_table": [[2, 0], [1, 1]], "lengths": [17, 4]}
    paging |= {"query_starts": [0, 2, 3], name: values}
    paging = {key: torch.tensor(each, dtype=torch.int32) for key, each in paging.items()}
    refuses(arguments(make, make(1, 4, HIDDEN), layers, **paging), name)

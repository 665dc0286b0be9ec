"""`filter_logits` keeps exactly the tokens that transformers' three warpers keep."""

import math

import pytest
import torch
import transformers

import pypto_ops
from pypto_ops.npu.launch import capture
from pypto_ops.sim._code import demands

filter_logits = torch.ops.pypto.filter_logits
QWEN, QWEN_3_5, GEMMA_3 = 151_936, 248_320, 262_208


def stock(scores, temperature, top_k, top_p, min_keep=1):
    scores = transformers.TemperatureLogitsWarper(temperature)(None, scores)
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k, min_tokens_to_keep=min_keep)(None, scores)
    if top_p < 1:
        scores = transformers.TopPLogitsWarper(top_p, min_tokens_to_keep=min_keep)(None, scores)
    return scores


def rows(width):
    """Flat and peaked, with few ties and with many, and with tokens already ruled out."""
    x = torch.randn(width)
    banned = (4 * x).masked_fill(torch.rand(width) < 0.5, -math.inf).index_fill(0, x.argmax(), 1)
    few = x.masked_fill(x < x.topk(min(3, width)).values[-1], -math.inf)
    return torch.stack([x, 5 * x, (5 * x).bfloat16().float(), x.round(), 0 * x, banned, few])


@pytest.mark.parametrize("width", [1, 7, 100, 5003, QWEN])
@pytest.mark.parametrize(
    "settings",
    [(0.7, 20, 0.95), (1.0, 0, 0.9), (1.3, 3000, 0.5, 40), (1.0, 50, 1.0), (1.0, 0, 0.0)],
)
def test_the_same_bits_as_transformers(width, settings):
    logits = rows(width)
    assert torch.equal(filter_logits(logits, *settings), stock(logits, *settings))


@pytest.mark.parametrize("top_k", [0, 37])
def test_a_cut_that_rounding_decides(top_k):
    logits = 4 * torch.randn(1, 6007)
    sums = stock(logits, 1.0, top_k, 1.0).sort().values.softmax(-1).cumsum(-1)[0, -30:-1]
    for limit in torch.cat([sums, sums.nextafter(0 * sums)]).tolist():
        settings = 1.0, top_k, 1 - limit
        assert torch.equal(filter_logits(logits, *settings), stock(logits, *settings))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [2, 16, 17, 33, 255, 256, 1000, 20_011])
def test_the_same_ones_of_equal_scores_go_in_any_arrangement(width, dtype):
    x = (2 * torch.randn(width, dtype=dtype)).round()
    rising = x.sort().values
    # A quicksort that takes the median of three goes deep on a row that rises and then falls.
    ridge = torch.cat([rising[::2], rising[1::2].flip(0)])
    logits = torch.stack([x, rising, rising.flip(0), ridge, -ridge, 0 * x, x.sign()])
    for top_p in torch.rand(8).tolist():
        assert torch.equal(filter_logits(logits, 1.0, 0, top_p), stock(logits, 1.0, 0, top_p))


def test_a_cut_between_equal_scores_needs_no_sort_of_the_row():
    logits = torch.randn(QWEN).bfloat16()
    filter_logits(logits, 1.0, 0, 0.9)
    with torch.profiler.profile() as profile:
        kept = filter_logits(logits, 1.0, 0, 0.9).isfinite()
    assert logits[kept].min() == logits[~kept].max()
    assert "aten::sort" not in {event.name for event in profile.events()}


def test_ties(device):
    logits = torch.full((2, 300), -5.0)
    logits[0, 100:130], logits[0, 7] = 0.0, 1.0  # 30 tie for the second place.
    logits[1] = 0.0
    with pypto_ops.record() as calls:
        top = filter_logits(logits.to(device), 1.0, 20).isfinite().cpu()
        likely = filter_logits(logits.to(device), 1.0, 20, 0.505).isfinite().cpu()
    assert top[0].nonzero().flatten().tolist() == [7, *range(100, 130)]
    assert top[1].all()
    # 16 of the 30 go, of a weight of e + 30, and 148 of the 300.
    assert likely.sum(-1).tolist() == [15, 152]
    assert likely[0, 7]
    assert not (likely & ~top).any()
    assert not any(call.fallback for call in calls)


@pytest.mark.slow_unless(width=8256)
@pytest.mark.parametrize("width", [8192, 8256, 16_384, 16_500, 24_600, 33_000])
def test_ties_are_counted_across_tiles(npu, width):
    """Ties lie all along the row. ``min_keep`` decides the first cut, and ``top_p`` the second."""
    logits = torch.full((1, width), -50.0)
    logits[0, ::97] = 0.0
    for top_p in 0.001, 0.503:
        settings = 1.0, 20, top_p, 3
        with pypto_ops.record() as calls:
            result = filter_logits(logits.to(npu), *settings).cpu()
        assert calls[0].fallback is None
        assert torch.equal(result.sort().values, stock(logits, *settings).sort().values)


@pytest.mark.slow_unless(width=QWEN)
@pytest.mark.parametrize("width", [QWEN, pytest.param(QWEN_3_5, marks=pytest.mark.slow), GEMMA_3])
def test_a_whole_vocabulary_on_the_npu(npu, width):
    logits = rows(width)[1:4]
    with pypto_ops.record() as calls:
        result = filter_logits(logits.to(npu), 0.7, 20, 0.95)
    assert calls[0].fallback is None
    assert torch.equal(result.cpu().sort().values, stock(logits, 0.7, 20, 0.95).sort().values)
    with capture() as launches:
        filter_logits(logits.to(npu), 0.7, 20, 0.95)
    assert demands(launches[0]).largest_task <= 250
    assert demands(launches[0]).workspace <= 256 << 20


@pytest.mark.slow
def test_the_widest_row_fits_a_card_and_a_wider_one_is_declined(npu, fits_a_card):
    from pypto_ops.kernels.decoding import filter_logits as kernel

    widest, wider = (torch.empty(1, kernel.MAX_WIDTH + more, device=npu) for more in (0, 1))
    with capture() as launches:
        kernel.filter_logits(widest, 0.7, kernel.MAX_TOP_K, 0.95, 1)
    fits_a_card(*launches)
    with pytest.raises(pypto_ops.Unsupported, match="at most 327680 logits"):
        kernel.filter_logits(wider, 0.7, 20, 0.95, 1)

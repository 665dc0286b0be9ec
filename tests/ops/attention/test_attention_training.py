"""Packed sequences, and what attention's forward keeps for its backward."""

import math
from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import pypto_ops
from pypto_ops.npu.launch import capture
from pypto_ops.ops.attention._attention_reference import reference
from pypto_ops.testing.compare import assert_computes

ops = torch.ops.pypto
NAMES = ["out", "dq", "dk", "dv"]


def offsets_of(*rows):
    return torch.tensor([[0, *accumulate(lengths)] for lengths in rows])


def inputs(batch, tokens, heads=4, key_heads=2, size=16, dtype=torch.float32):
    """Query, key, value and the result's gradient."""
    counts = heads, key_heads, key_heads, heads
    return [torch.randn(batch, count, tokens, size).to(dtype) for count in counts]


def step(function, query, key, value, grad, *options):
    leaves = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
    out = function(*leaves, *options)
    return out, *torch.autograd.grad(out, leaves, grad)


def sdpa_with_a_block_mask(query, key, value, mask, is_causal, scale, offsets):
    tokens = torch.arange(query.shape[2])
    documents = (tokens[:, None] >= offsets[:, None]).sum(-1)
    seen = documents[:, None, :, None] == documents[:, None, None]
    seen = seen.tril() if is_causal else seen
    if mask is not None:
        seen = mask & seen if mask.dtype == torch.bool else mask.where(seen, -math.inf)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, value, seen, scale=scale, enable_gqa=True)


def assert_as_sdpa(*args, device="cpu"):
    moved = [arg.to(device) if torch.is_tensor(arg) else arg for arg in args]
    with pypto_ops.record() as calls:
        ours = step(ops.attention, *moved)
    assert not any(call.fallback for call in calls)
    assert_computes(ours, partial(step, sdpa_with_a_block_mask), args, NAMES)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_documents_across_tiles(product_path, dtype, is_causal):
    offsets = offsets_of([0, 1, 131, 0, 3, 25], [97, 1, 1, 61, 0, 0])
    assert_as_sdpa(*inputs(2, 160, dtype=dtype), None, is_causal, None, offsets)


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("shape", [(60,), (60, 1), (2, 1, 60, 60), (4, 60, 60)])
def test_a_mask_applies_inside_each_document(matrix_units, shape, additive):
    mask = torch.rand(shape) < 0.7
    mask = torch.randn(shape).where(mask, -math.inf) if additive else mask
    offsets = offsets_of([3, 40, 17], [20, 0, 40])
    assert_as_sdpa(*inputs(2, 60, dtype=torch.bfloat16), mask, True, 0.2, offsets)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("mean", "sharpness"), [(30, 1), (0, 30)])
def test_gradients_do_not_come_from_the_rounded_result(matrix_units, dtype, mean, sharpness):
    """As a flash kernel's do, which ruins them if the values have a large mean."""
    query, key, value, grad = inputs(1, 64, dtype=dtype)
    assert_as_sdpa(query * sharpness, key, value + mean, grad, None, True, None, offsets_of([64]))


def test_each_document_has_the_bits_of_a_call_of_its_own(matrix_units, with_threads):
    tensors, offsets = inputs(1, 340, dtype=torch.bfloat16), offsets_of([2, 300, 1, 37])
    run = partial(step, ops.attention, *tensors, None, True, None, offsets)
    for packed in with_threads(1, run), with_threads(3, run):
        for begin, end in pairwise(offsets[0].tolist()):
            alone = step(ops.attention, *(t[:, :, begin:end] for t in tensors), None, True)
            for whole, part in zip(packed, alone, strict=True):
                torch.testing.assert_close(whole[:, :, begin:end], part, rtol=0, atol=0)


def assert_documents_stay_apart(function, device, dtype):
    tensors, offsets = inputs(1, 60, dtype=dtype), offsets_of([21, 1, 17, 21])
    others = [*range(22), *range(39, 60)]

    def run(tensors):
        results = step(function, *(t.to(device) for t in tensors), None, True, None, offsets)
        return [result.cpu()[:, :, others] for result in results]

    clean = run(tensors)
    for special in math.nan, math.inf:
        poisoned = [t.index_fill(2, torch.arange(22, 39), special) for t in tensors]
        assert all(map(torch.equal, run(poisoned), clean))


def test_a_special_value_stays_in_its_document(matrix_units):
    for function in ops.attention, reference:
        assert_documents_stay_apart(function, "cpu", torch.bfloat16)


def test_nothing_grows_with_the_square_of_the_tokens(matrix_units, largest_allocation):
    tensors, offsets = inputs(1, 2048, dtype=torch.bfloat16), offsets_of([32] * 64)
    padding = torch.ones(1, 2048, dtype=torch.bool).expand(2048, -1)
    bias = torch.zeros(2048, requires_grad=True)

    def run():
        for function in ops.attention, reference:
            step(function, *tensors, padding, True, None, offsets)
        ops.attention(*tensors[:3], bias, True, None, offsets).backward(tensors[3])

    assert largest_allocation(run) <= 2 * tensors[0].nbytes


def test_the_mask_has_a_gradient_when_compiled():
    *tensors, grad = inputs(2, 9)
    bias, offsets = torch.randn(4, 9, 9, requires_grad=True), offsets_of([4, 5], [1, 8])
    compiled = torch.compile(ops.attention, backend="aot_eager", fullgraph=True)
    ours, expected = (
        torch.autograd.grad(function(*tensors, bias, True, None, offsets), bias, grad)
        for function in (compiled, sdpa_with_a_block_mask)
    )
    torch.testing.assert_close(ours, expected)


def test_one_compile_serves_all_lengths_and_documents():
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ops.attention, backend=backend, dynamic=True, fullgraph=True)
    for lengths in [3, 2, 2, 2], [30], [1, 0, 1, 1, 18]:
        args = *inputs(3, sum(lengths)), None, True, None, offsets_of(lengths)
        torch.testing.assert_close(step(compiled, *args), step(sdpa_with_a_block_mask, *args))
    assert backend.frame_count == 1


def test_per_sample_gradients_with_offsets_of_their_own():
    *tensors, grad = inputs(2, 9)
    offsets = offsets_of([4, 5], [1, 8])

    def loss(query, key, value, grad, offsets):
        return (ops.attention(query[None], key[None], value[None], offsets=offsets) * grad).sum()

    found = torch.vmap(torch.func.grad(loss))(*tensors, grad, offsets)
    expected = step(sdpa_with_a_block_mask, *tensors, grad, None, False, None, offsets)
    torch.testing.assert_close(found, expected[1])


@pytest.mark.parametrize("name", ["top", "total"])
def test_backward_uses_what_the_forward_kept(matrix_units, name):
    """Given twice the softmax's divisor, it must find half the values' gradient."""
    *tensors, grad = inputs(1, 40, dtype=torch.bfloat16)
    args = *tensors, None, True, None
    out, top, total = ops._attention_forward(*args, None)
    plain = ops._attention_backward(grad, *args, out, top, total)
    assert all(map(torch.equal, plain, ops._attention_backward(grad, *args)))
    kept = (top + math.log(2), total) if name == "top" else (top, 2 * total)
    halved = ops._attention_backward(grad, *args, out, *kept)
    torch.testing.assert_close(2 * halved[2], plain[2], rtol=0.02, atol=0.02)


def test_only_training_runs_the_inner_op():
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "pypto":
                seen.append((function.__name__, len(args)))
            return function(*args, **kwargs or {})

    seen, tensors = [], inputs(1, 5)
    with Names():
        ops.attention(*tensors[:3])
        step(ops.attention, *tensors)
    assert seen == [
        ("attention.default", 3),
        ("_attention_forward.default", 7),
        ("_attention_backward.default", 10),
    ]


def test_an_exported_program_names_the_public_op():
    class Layer(torch.nn.Linear):
        def forward(self, x, offsets):
            return ops.attention(super().forward(x), x, x, offsets=offsets)

    args = torch.randn(1, 2, 5, 8), offsets_of([2, 3])
    program = torch.export.export(Layer(8, 8), args).run_decompositions({})
    assert ops.attention.default in [node.target for node in program.graph.nodes]


def test_values_of_no_elements_give_zero_gradients(device):
    query, key, _, _ = (each.to(device) for each in inputs(1, 3))
    _, _, value, grad = (each.to(device) for each in inputs(1, 3, size=0))
    _, *grads = step(ops.attention, query, key, value, grad)
    assert [each.shape for each in grads] == [query.shape, key.shape, value.shape]
    assert not any(each.any() for each in grads)


@pytest.mark.parametrize("queries", [2, 40])
def test_sharp_rows_and_a_large_mean_keep_their_gradients(product_path, queries):
    """A gradient that leans on the rounded result loses both."""
    query, key, value, grad = inputs(1, 40, dtype=torch.bfloat16)
    query, grad = query[:, :, :queries], grad[:, :, :queries]
    for tensors in (query * 1e4, key, value), (query, key, value + 100):
        args = *tensors, grad, None, False, None
        assert_computes(step(ops.attention, *args), partial(step, reference), args, NAMES)


# The NPU's cases keep to the kernels that the op's samples compile.


def test_npu_documents_across_blocks(npu):
    offsets = offsets_of([0, 1, 513, 46], [257, 1, 302, 0])
    tensors = inputs(2, 560)
    assert_as_sdpa(*tensors, None, True, None, offsets, device=npu)
    query, key, _, _ = inputs(2, 560, size=5)
    _, _, value, grad = inputs(2, 560, size=7)
    bias = torch.randn(2, 1, 560, 560)
    assert_as_sdpa(query, key, value, grad, bias, False, 0.3, offsets, device=npu)
    assert_documents_stay_apart(ops.attention, npu, torch.bfloat16)


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "sharpness", "mean"),
    [
        (torch.float32, 780, 20, 1, 0),
        (torch.float32, 1030, 1030, 1, 0),
        (torch.float32, 20, 530, 1, 0),
        (torch.float32, 780, 520, 1, 0),
        pytest.param(torch.float16, 530, 530, 1, 0, marks=pytest.mark.slow),
        (torch.bfloat16, 600, 600, 1, 100),
        (torch.bfloat16, 530, 530, 1e4, 0),
    ],
)
def test_npu_gradients_of_near_and_far_queries(npu, dtype, queries, keys, sharpness, mean):
    query, _, _, grad = inputs(1, queries, dtype=dtype)
    _, key, value, _ = inputs(1, keys, dtype=dtype)
    args = query * sharpness, key, value + mean, grad
    ours = step(ops.attention, *(each.to(npu) for each in args), None, True)
    assert_computes(ours, partial(step, reference), (*args, None, True, None), NAMES)


def test_npu_backward_is_one_kernel_unless_it_is_given_no_results(npu):
    *tensors, grad = (each.to(npu) for each in inputs(1, 9))
    with capture() as calls, pypto_ops.record() as records:
        step(ops.attention, *tensors, grad, None, True)
    assert [call.kernel.__name__ for call in calls] == [
        "attention_kernel",
        "attention_backward_kernel",
    ]
    assert [call.op for call in records] == ["attention", "_attention_backward"]
    alone = ops._attention_backward(grad, *tensors, None, True, None)
    assert all(map(torch.equal, alone, step(ops.attention, *tensors, grad, None, True)[1:]))


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.bfloat16, 128), pytest.param(torch.float32, 1024, marks=pytest.mark.slow)],
)
def test_npu_backward_fits_a_card(npu, fits_a_card, dtype, size):
    tensors = (each.to(npu) for each in inputs(1, 3, size=size, dtype=dtype))
    with capture() as calls:
        step(ops.attention, *tensors, None, True)
    fits_a_card(calls[1])


@pytest.mark.parametrize("how", ["eager", "checkpointed", "compiled", "after compiled"])
def test_the_result_may_be_changed_in_place(how, device):
    def changed(attend, *tensors):
        return attend(*tensors, None, True).mul_(3).add_(1)

    def compiled(function):
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    ours = partial(changed, ops.attention)
    function = {
        "eager": ours,
        "checkpointed": partial(checkpoint, ours, use_reentrant=False),
        "compiled": compiled(ours),
        "after compiled": partial(changed, compiled(lambda *args: ops.attention(*args))),
    }[how]
    tensors = [tensor.to(device) for tensor in inputs(1, 9)]
    expected = step(lambda *args: ops.attention(*args, None, True) * 3 + 1, *tensors)
    torch.testing.assert_close(step(function, *tensors), expected)


def test_checkpointing_frees_the_result():
    memory = []

    def block(*tensors):
        out = ops.attention(*tensors)
        memory.append(StorageWeakRef(out.untyped_storage()))
        return out.sum()

    leaves = [tensor.requires_grad_() for tensor in inputs(1, 9)[:3]]
    loss = checkpoint(block, *leaves, use_reentrant=False)
    assert memory[0].expired()
    loss.backward()

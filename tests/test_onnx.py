"""Every op exports to ONNX, and onnxruntime gives the kernel's results."""

import functools

import pytest
import torch
from torch.export import Dim

import pypto_ops
from pypto_ops.core.op import map_tensors, tensors_in
from pypto_ops.testing.contract import library_ops
from pypto_ops.testing.maker import samples

ops = torch.ops.pypto
close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=2e-5, equal_nan=True)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *tensors):
        return self.function(*tensors)


def export(function, *tensors, axes=None):
    shapes = axes and (tuple(axes),)
    return torch.onnx.export(Calling(function), tensors, dynamic_shapes=shapes, verbose=False)


def run(program, *tensors):
    return tuple(program(*(tensor.contiguous() for tensor in tensors)))


def results_and_writes(calls, *tensors):
    given, outputs = iter(tensors), {}
    for number, (op, args) in enumerate(calls):
        args = map_tensors(lambda _: next(given).clone(), args)
        effects = *tensors_in(op.overload(*args)), *op.written(args)
        outputs |= {f"{op.name} {number}.{i}": tensor for i, tensor in enumerate(effects)}
    return outputs


@pytest.mark.slow
def test_every_op():
    """In one graph, since each export starts with a second's work."""
    calls = [(op, samples(op, torch.float32)[0]) for op in library_ops()]
    # The third sample of these has packed integers, or experts.
    again = [op for op, _ in calls if op.name in ("quantized_linear", "decoder_layers")]
    calls += [(op, samples(op, torch.float32)[2]) for op in again]
    (experts,) = (op for op, _ in calls if op.name == "moe_experts")
    packed = [args for args in samples(experts, torch.float32) if args[3].dtype == torch.int32]
    calls.append((experts, packed[0]))
    tensors = [tensor.clone() for _, args in calls for tensor in tensors_in(args)]
    function = functools.partial(results_and_writes, calls)
    expected, actual = function(*tensors), run(export(function, *tensors), *tensors)
    close(dict(zip(expected, actual, strict=True)), expected)


@pytest.mark.slow
def test_packed_sequences_take_any_length_and_any_offsets():
    def function(x, offsets):
        heads = ops.causal_conv1d(x.flatten(2).mT, x.new_ones(16, 3), None, True, offsets)
        heads = heads.mT.unflatten(2, (2, 8))
        gates = x[..., 0].sigmoid()
        out, states = ops.gated_delta_rule(heads, x, x, -gates, gates, None, True, offsets)
        out = out.transpose(1, 2)
        return ops.attention(out, out, out, None, True, None, offsets), states

    example = torch.randn(2, 7, 2, 8), torch.tensor([0, 3, 3, 7])
    program = export(function, *example, axes=[{1: Dim.DYNAMIC}, {}])
    for offsets in [0, 0, 1, 1], [0, 2, 69, 70]:
        inputs = torch.randn(2, offsets[-1], 2, 8), torch.tensor(offsets)
        close(run(program, *inputs), function(*inputs))
    x, offsets = torch.randn(2, 7, 2, 8), torch.tensor([0, 2, 4, 7])
    clean, _ = function(x, offsets)
    for poison in torch.nan, torch.inf:
        x[:, 2] = poison
        out, _ = run(program, x, offsets)
        assert not out[:, :, 2].isfinite().any()
        close(out[:, :, [0, 1, 4, 5, 6]], clean[:, :, [0, 1, 4, 5, 6]])


def test_packed_attention_keeps_a_nan_in_its_document_under_a_bias():
    def function(query, key, value, bias, offsets):
        return (ops.attention(query, key, value, bias, False, None, offsets),)

    tensors = [torch.randn(2, 4, 5, 3), *torch.randn(2, 2, 2, 5, 3), torch.randn(5, 5)]
    offsets = torch.tensor([[0, 2, 5], [0, 4, 5]])
    program = export(function, *tensors, offsets)
    for poisoned in range(3):
        inputs = [*(tensor.clone() for tensor in tensors), offsets]
        inputs[poisoned][:, 0, 1, 0] = torch.nan
        close(run(program, *inputs), function(*inputs))


def bad_indices(name, good):
    """Values of an op's integer argument that its CPU kernel refuses."""
    wrong = {"indices": [10**6], "query_starts": [-1, 10**6], "slots": [-2, 10**6]}
    for value in wrong.get(name, [-1, 10**6]):
        for place in (0, -1) if name in ("offsets", "query_starts") else (0,):
            bad = good.clone()
            bad.view(-1)[place] = value
            yield bad


def test_every_bad_index_is_an_error():
    names = {"offsets", "indices", "block_table", "lengths", "query_starts", "slots"}
    names |= {"experts", "target"}
    calls = []
    for op in library_ops():
        at = [i for i, name in enumerate(op.argument_names) if name in names]
        given = (a for a in samples(op, torch.float32) if all(a[i] is not None for i in at))
        calls += [(op, next(given))] if at else []
    tensors = [tensor.clone() for _, args in calls for tensor in tensors_in(args)]
    labels = [(op.name, name) for op, args in calls for _, name, _ in op.named_tensors(args)]
    function = functools.partial(results_and_writes, calls)
    program, accepted = export(function, *tensors), []
    close(run(program, *tensors), tuple(function(*tensors).values()))
    for i, (op_name, name) in enumerate(labels):
        for bad in bad_indices(name, tensors[i]) if name in names else ():
            inputs = *tensors[:i], bad, *tensors[i + 1 :]
            with pytest.raises(RuntimeError, match=name):
                function(*inputs)
            try:
                run(program, *inputs)
                accepted.append((op_name, name, bad))
            except Exception as error:
                assert "out of data bounds" in str(error)  # noqa: PT017
    assert not accepted


def test_experts_take_any_routing_and_ties_go_to_the_first():
    gate_up, down = torch.randn(4, 12, 8) / 3, torch.randn(4, 8, 6) / 3

    def function(x, logits):
        weights, experts = ops.moe_route(logits, 2)
        return ops.moe_experts(x, experts, weights, gate_up, down), experts

    program = export(function, torch.randn(5, 8), torch.randn(5, 4), axes=[{0: Dim.DYNAMIC}] * 2)
    for logits in torch.zeros(3, 4), torch.randn(1, 4), torch.randn(40, 4):
        x = torch.randn(len(logits), 8)
        close(run(program, x, logits), function(x, logits))


def test_an_exported_program_converts_with_writes_through_views():
    def function(y, x):
        y = y.clone()
        ops.axpy_(ops.axpy_(y[:, ::2], x), x)
        return y

    inputs = torch.ones(2, 4), torch.ones(2, 2)
    exported = torch.export.export(Calling(function), inputs)
    (result,) = run(torch.onnx.export(exported, verbose=False), *inputs)
    assert result.tolist() == [[3, 1, 3, 1]] * 2
    assert "pypto" in str(exported.run_decompositions().graph)  # Other exports keep the op.


def test_a_users_op_exports_unless_it_would_fix_a_dynamic_axis():
    op = pypto_ops.define_op(
        "exported::total(Tensor x) -> Tensor",
        reference=lambda x: sum(x.unbind(0)),
        fake=lambda x: x.new_empty(x.shape[1:]),
    )
    program = export(op, torch.ones(3, 4), axes=[{1: Dim.DYNAMIC}])
    assert run(program, torch.ones(3, 2))[0].tolist() == [3, 3]
    with pytest.raises(torch.onnx.OnnxExporterError, match="axis 0 of x cannot be dynamic"):
        export(op, torch.ones(3, 4), axes=[{0: Dim.DYNAMIC}])

"""The simulated device carries ordinary PyTorch programs. A real one must pass these too."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


def small_model():
    return torch.nn.Sequential(
        torch.nn.Conv1d(4, 4, 3, groups=4), torch.nn.LayerNorm(6), torch.nn.Linear(6, 6)
    )


def train_step(model, x):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    heads = model(x).unsqueeze(1)
    F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).sin().mean().backward()
    optimiser.step()
    return [parameter.detach().cpu() for parameter in model.parameters()]


@pytest.mark.parametrize("index", [0, 1])
def test_training_matches_the_cpu(npu, index):
    model, x, device = small_model(), torch.randn(2, 4, 8), torch.device(npu, index)
    moved = copy.deepcopy(model).to(device)
    assert_close(train_step(moved, x.to(device)), train_step(model, x))
    assert moved[0].weight.grad.device == device


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_histc_takes_integers_too(npu, dtype):
    counts = torch.tensor([3, 0, 3, 1, 4], dtype=dtype).to(npu).histc(4, 0, 3)
    assert_close(counts, torch.tensor([1, 1, 0, 2], dtype=dtype).to(npu))


def test_views_share_memory(npu):
    x = torch.zeros(2, 4, device=npu)
    x.t()[1:3].unfold(0, 1, 1).fill_(1)
    torch.view_as_complex(x.view(4, 2))[0].conj().imag.sub_(2)
    assert x.tolist() == [[0, 3, 1, 0], [0, 1, 1, 0]]


def test_moving_a_model_keeps_tied_weights(npu):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    model[1].weight = model[0].weight
    model.to(npu)
    assert model[1].weight is model[0].weight


def test_copies_and_files_keep_device_and_values(npu):
    x = torch.arange(6.0, device="npu:1").view(2, 3).t()
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    for other in (copy.deepcopy(x), torch.load(file)):
        assert_close(other, x, check_stride=True)
        assert other.data_ptr() != x.data_ptr()


def test_generators_repeat(npu):
    def draw():
        return torch.randn(4, device=npu, generator=torch.Generator(npu).manual_seed(3))

    assert torch.equal(draw(), draw())


def test_checkpointing_replays_dropout(npu):
    x = torch.ones(64, device=npu, requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_autocast(npu):
    model, x = small_model().to(npu), torch.randn(2, 4, 8, device=npu)
    with torch.autocast(npu, torch.bfloat16):
        dtypes = [model[:depth](x).dtype for depth in (1, 2, 3)]
    assert dtypes == [torch.bfloat16, torch.float32, torch.bfloat16]


def test_aot_eager(npu):
    model, x = small_model().to(npu), torch.randn(2, 4, 8, device=npu)
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))


def test_an_op_with_only_a_cpu_kernel_is_not_run(npu):
    with torch.library._scoped_library("cpu_only", "DEF") as library:
        library.define("double(Tensor x) -> Tensor")
        library.impl("double", lambda x: 2 * x, "CPU")
        with pytest.raises(NotImplementedError, match="cpu_only::double"):
            torch.ops.cpu_only.double(torch.ones(1, device=npu))

"""Under transformers' expert parallelism, each rank loads and runs its own quantised experts."""

import runpy
import tempfile
import unittest.mock
from pathlib import Path

import pytest
import torch

import pypto_ops

TOKENS = torch.randint(1, 90, (2, 6), generator=torch.Generator().manual_seed(1))
BY_TENSOR = {"num_bits": 8, "type": "int", "strategy": "tensor"}


@pytest.mark.parametrize("name", [pytest.param("static", marks=pytest.mark.slow), "fp8"])
def test_each_rank_has_its_own_experts(mesh, name):
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    from benchmarks.quantized import save_compressed, save_fp8

    shared = runpy.run_path(str(Path(__file__).parents[1] / "patching" / "conftest.py"))
    dense, folder = shared["build"]("qwen3_moe"), [None]
    with tempfile.TemporaryDirectory() as folder[0], pypto_ops.patch_on_load():
        torch.distributed.broadcast_object_list(folder)  # Only rank 0 saves.
        given, saved = Path(folder[0], "given"), Path(folder[0], "saved")
        if name == "fp8":
            save_fp8(dense, given)
        else:
            scheme = {"weights": BY_TENSOR, "input_activations": BY_TENSOR}
            # Among ranks, compressed-tensors would want an offloaded model to share the work.
            with unittest.mock.patch("torch.distributed.is_initialized", return_value=False):
                save_compressed(dense, {"re:.*experts": scheme}, given / str(mesh.get_rank()))
            given /= "0"
        torch.distributed.barrier()
        whole = AutoModelForCausalLM.from_pretrained(given)
        config = DistributedConfig(tp_size=2, ep_size=2, tp_plan={})
        model = AutoModelForCausalLM.from_pretrained(given, distributed_config=config)
        if name != "fp8":  # gloo cannot gather FP8 tensors.
            model.save_pretrained(saved)
            files = (load_file(each / "model.safetensors") for each in (saved, given))
            torch.testing.assert_close(*files, rtol=0, atol=0)
        torch.distributed.barrier()
    assert len(model.model.layers[1].mlp.experts.down_proj_weight.to_local()) == 2
    with torch.no_grad():
        with shared["Calls"]() as calls:
            logits = model(TOKENS).logits
        torch.testing.assert_close(logits, whole(TOKENS).logits, rtol=1e-4, atol=2e-5)
    assert calls.counts["moe_experts"] == 1

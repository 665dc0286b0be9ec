"""Patched models export to ONNX, and onnxruntime gives the stock model's logits."""

import onnxruntime
import pytest
import torch
import transformers

import pypto_ops


@pytest.mark.slow_unless(family="qwen3")
@pytest.mark.parametrize(
    ("family", "settings", "op"),
    [
        pytest.param("llama", {"num_hidden_layers": 1}, "attention", marks=pytest.mark.slow),
        ("qwen3", {"num_hidden_layers": 1}, "qk_norm_rope"),
        ("qwen3_moe", {"num_hidden_layers": 1, "mlp_only_layers": []}, "moe_experts"),
        ("mistral", {"num_hidden_layers": 1, "sliding_window": 4}, "attention"),
        ("qwen3_5", {}, "gated_delta_rule"),
    ],
)
def test_any_batch_and_length(family, settings, op, tiny, padded, close, tmp_path):
    stock = tiny(family, **settings)
    stock.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_cache=False)
    pypto_ops.patch(model)
    path, shapes = tmp_path / "model.onnx", {name: {0: "batch", 1: "tokens"} for name in padded}
    program = torch.onnx.export(model, (), path, kwargs=padded, dynamic_shapes=shapes)
    origins = [node.meta.get("from_node", ()) for node in program.exported_program.graph.nodes]
    assert f"pypto.{op}.default" in {source.target for each in origins for source in each}
    session = onnxruntime.InferenceSession(path)
    for shape in (1, 1), (3, 70):
        inputs = {
            "input_ids": torch.randint(1, 90, shape),
            "attention_mask": torch.ones(shape).long(),
        }
        inputs["attention_mask"][1:, :3] = 0
        (logits,) = session.run(None, {name: x.numpy() for name, x in inputs.items()})
        kept = inputs["attention_mask"].bool()
        close(torch.from_numpy(logits)[kept], stock(**inputs).logits[kept])

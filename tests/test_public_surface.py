"""What programs and exported graphs are written against. A line here may be added, never changed,
except to append an argument with a default."""
# ruff: noqa: E501

import inspect
import os
import re
from pathlib import Path

from expecttest import assert_expected_inline

import pypto_ops
import pypto_ops.testing
from pypto_ops.core.op import OPS
from pypto_ops.testing.contract import library_ops

DOCS = Path(__file__).parents[1] / "docs"
MODULES = (pypto_ops, pypto_ops.nn, pypto_ops.sim, pypto_ops.testing)


def schemas(private):
    overloads = {overload for op in OPS.values() for overload in (op.overload, op.inner)}
    lines = sorted(str(overload._schema) for overload in overloads if overload.namespace == "pypto")
    return "\n".join(line for line in lines if line.startswith("pypto::_") == private)


def test_public_schemas():
    assert_expected_inline(
        schemas(private=False),
        """\
pypto::add_rms_norm(Tensor x, Tensor residual, Tensor? weight=None, float eps=9.9999999999999995e-07, str style="cast_first") -> (Tensor, Tensor)
pypto::attention(Tensor query, Tensor key, Tensor value, Tensor? mask=None, bool is_causal=False, float? scale=None, Tensor? offsets=None, int? window=None, Tensor? sinks=None, float? softcap=None) -> Tensor
pypto::axpy(Tensor y, Tensor x, Scalar alpha=1, Tensor? mask=None) -> Tensor
pypto::axpy_(Tensor(a!) y, Tensor x, Scalar alpha=1, Tensor? mask=None) -> Tensor(a!)
pypto::causal_conv1d(Tensor x, Tensor weight, Tensor? bias=None, bool silu=True, Tensor? offsets=None) -> Tensor
pypto::causal_conv1d_update(Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias=None, bool silu=True) -> Tensor
pypto::decoder_layers(Tensor x, Tensor[] weights, str names, Tensor(a!)[] caches, Tensor? cos=None, Tensor? sin=None, Tensor? mask=None, Tensor? slots=None, Tensor? block_table=None, Tensor? lengths=None, Tensor? query_starts=None, float? scale=None, bool gated=False, float eps=9.9999999999999995e-07, str style="cast_first", bool quantize_input=False, int top_k=1, bool renormalize=True, int[]? windows=None, float? softcap=None, bool value_norm=False, str activation="silu", str head_activation="silu") -> Tensor
pypto::delta_block(Tensor x, Tensor norm_weight, Tensor qkv_weight, Tensor? qkv_scale, Tensor? qkv_zero_point, Tensor? qkv_bias, Tensor z_weight, Tensor? z_scale, Tensor? z_zero_point, Tensor? z_bias, Tensor b_weight, Tensor? b_scale, Tensor? b_zero_point, Tensor? b_bias, Tensor a_weight, Tensor? a_scale, Tensor? a_zero_point, Tensor? a_bias, Tensor conv_weight, Tensor a_log, Tensor dt_bias, Tensor head_norm_weight, Tensor(a!) conv_state, Tensor(b!) state, float eps=9.9999999999999995e-07, str style="cast_first", bool quantize_input=False) -> Tensor
pypto::filter_logits(Tensor logits, float temperature=1., int top_k=0, float top_p=1., int min_keep=1) -> Tensor
pypto::gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state=None, bool l2norm=False, Tensor? offsets=None) -> (Tensor, Tensor)
pypto::gated_residual(Tensor x, Tensor norm_weight, int count, Tensor down_weight, Tensor? down_scale, Tensor? down_zero_point, Tensor? down_bias, Tensor up_weight, Tensor? up_scale, Tensor? up_zero_point, Tensor? up_bias, Tensor? inject_weight=None, Tensor? inject_scale=None, Tensor? inject_zero_point=None, Tensor? inject_bias=None, float eps=9.9999999999999995e-07, str style="one_plus", bool quantize_input=False) -> (Tensor, Tensor)
pypto::gated_rms_norm(Tensor x, Tensor gate, Tensor weight, float eps=9.9999999999999995e-07, str activation="silu") -> Tensor
pypto::geglu(Tensor gate, Tensor up, str approximate="none") -> Tensor
pypto::inject_streams(Tensor x, Tensor streams, Tensor weights) -> Tensor
pypto::latent_attention(Tensor query, Tensor latents, Tensor rotary_keys, Tensor weight, Tensor? mask=None, float? scale=None, Tensor? indices=None) -> Tensor
pypto::linear(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor
pypto::linear_cross_entropy(Tensor input, Tensor weight, Tensor target, Tensor? bias=None, str reduction="mean", int ignore_index=-100, float label_smoothing=0., float? softcap=None) -> Tensor
pypto::linear_log_probs(Tensor input, Tensor weight, Tensor target, Tensor? bias=None, int ignore_index=-100, float temperature=1., float scale=1., float? softcap=None, bool details=False) -> (Tensor log_probs, Tensor entropy, Tensor is_argmax, Tensor mean_logit)
pypto::lora_linear(Tensor x, Tensor weight, Tensor lora_a, Tensor lora_b, Tensor? bias=None, float scaling=1., Tensor? keep=None, Tensor? scale=None, Tensor? zero_point=None, int bits=8, bool quantize_input=False) -> Tensor
pypto::masked_fill(Tensor self, Tensor mask, Scalar value) -> Tensor
pypto::masked_fill.Tensor(Tensor self, Tensor mask, Tensor value) -> Tensor
pypto::masked_fill_(Tensor(a!) self, Tensor mask, Scalar value) -> Tensor(a!)
pypto::masked_fill_.Tensor(Tensor(a!) self, Tensor mask, Tensor value) -> Tensor(a!)
pypto::masked_fill_gt_(Tensor(a!) self, Scalar threshold, Scalar value) -> Tensor(a!)
pypto::mhc_post(Tensor x, Tensor streams, Tensor post, Tensor comb) -> Tensor
pypto::mhc_pre(Tensor streams, Tensor weight, Tensor bias, Tensor scale, int num_iters=20, float eps=9.9999999999999995e-07, float norm_eps=9.9999999999999995e-07) -> (Tensor, Tensor, Tensor)
pypto::mix_streams(Tensor streams, Tensor logits, int count) -> Tensor
pypto::mlp_block(Tensor x, Tensor norm_weight, Tensor gate_weight, Tensor? gate_scale, Tensor? gate_zero_point, Tensor? gate_bias, Tensor up_weight, Tensor? up_scale, Tensor? up_zero_point, Tensor? up_bias, Tensor down_weight, Tensor? down_scale, Tensor? down_zero_point, Tensor? down_bias, float eps=9.9999999999999995e-07, str style="cast_first", bool quantize_input=False) -> Tensor
pypto::moe_experts(Tensor x, Tensor experts, Tensor weights, Tensor gate_up, Tensor down, float? limit=None, str activation="silu", Tensor? gate_up_scale=None, Tensor? gate_up_zero_point=None, Tensor? gate_up_bias=None, Tensor? gate_up_input_scale=None, Tensor? down_scale=None, Tensor? down_zero_point=None, Tensor? down_bias=None, Tensor? down_input_scale=None, bool quantize_input=False, bool interleaved=False, float alpha=1.702, bool expert_parallel=False) -> Tensor
pypto::moe_route(Tensor logits, int top_k, str scoring="softmax", bool renormalize=True, Tensor? bias=None, int groups=1, int top_groups=1, int group_top=2) -> (Tensor, Tensor)
pypto::output_block(Tensor x, Tensor residual, Tensor weight, Tensor? scale=None, Tensor? zero_point=None, Tensor? bias=None, Tensor? gate=None, bool quantize_input=False) -> Tensor
pypto::paged_attention(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor lengths, Tensor? query_starts=None, float? scale=None, int? window=None, Tensor? sinks=None, float? softcap=None) -> Tensor
pypto::paged_latent_attention(Tensor query, Tensor latent_cache, Tensor rotary_cache, Tensor weight, Tensor block_table, Tensor lengths, Tensor? query_starts=None, float? scale=None) -> Tensor
pypto::qk_norm_rope(Tensor q, Tensor k, Tensor q_weight, Tensor k_weight, Tensor cos, Tensor sin, float eps=9.9999999999999995e-07, str style="cast_first") -> (Tensor, Tensor)
pypto::qkv_block(Tensor x, Tensor norm_weight, Tensor q_weight, Tensor? q_scale, Tensor? q_zero_point, Tensor? q_bias, Tensor k_weight, Tensor? k_scale, Tensor? k_zero_point, Tensor? k_bias, Tensor v_weight, Tensor? v_scale, Tensor? v_zero_point, Tensor? v_bias, Tensor cos, Tensor sin, Tensor(a!) key_cache, Tensor(b!) value_cache, SymInt position, Tensor? q_norm_weight=None, Tensor? k_norm_weight=None, bool gated=False, float eps=9.9999999999999995e-07, str style="cast_first", bool quantize_input=False) -> (Tensor, Tensor)
pypto::quantized_linear(Tensor x, Tensor weight, Tensor scale, Tensor? zero_point=None, Tensor? bias=None, int bits=8, bool quantize_input=False, Tensor? input_scale=None) -> Tensor
pypto::rms_norm(Tensor x, Tensor? weight=None, float eps=9.9999999999999995e-07, str style="cast_first", int? group_size=None) -> Tensor
pypto::rope(Tensor x, Tensor cos, Tensor sin, bool interleaved=False, int offset=0) -> Tensor
pypto::sinkhorn(Tensor x, int num_iters=20, float eps=9.9999999999999995e-07) -> Tensor
pypto::sparse_attention(Tensor query, Tensor key, Tensor value, Tensor indices, float? scale=None) -> Tensor
pypto::swiglu(Tensor gate, Tensor up, float? limit=None) -> Tensor
pypto::top_keys(Tensor query, Tensor key, Tensor? weights, Tensor? starts, Tensor? ends, int count) -> Tensor
pypto::write_paged_cache(Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor key, Tensor value, Tensor slots) -> ()""",
    )


def test_schemas_that_exported_programs_name():
    assert_expected_inline(
        schemas(private=True),
        """\
pypto::_add_rms_norm_backward(Tensor grad, Tensor grad_sum, Tensor x, Tensor residual, Tensor? weight, float eps, str style) -> (Tensor, Tensor)
pypto::_attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale, Tensor? out=None, Tensor? top=None, Tensor? total=None, Tensor? offsets=None, int? window=None, Tensor? sinks=None, float? softcap=None) -> (Tensor, Tensor, Tensor)
pypto::_attention_forward(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale, Tensor? offsets, int? window=None, Tensor? sinks=None, float? softcap=None) -> (Tensor, Tensor, Tensor)
pypto::_attention_mask_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor mask, bool is_causal, float? scale, Tensor offsets, int? window=None, Tensor? sinks=None, float? softcap=None) -> Tensor
pypto::_attention_sinks_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale, Tensor? out=None, Tensor? top=None, Tensor? total=None, Tensor? offsets=None, int? window=None, Tensor? sinks=None, float? softcap=None) -> (Tensor, Tensor, Tensor, Tensor)
pypto::_axpy_inplace(Tensor(a!) y, Tensor x, Scalar alpha=1, Tensor? mask=None) -> ()
pypto::_causal_conv1d_backward(Tensor grad, Tensor x, Tensor weight, Tensor? bias, bool silu, Tensor? offsets=None) -> (Tensor, Tensor, Tensor)
pypto::_gated_delta_rule_backward(Tensor grad_out, Tensor grad_state, Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state, bool l2norm, Tensor? offsets=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)
pypto::_gated_rms_norm_backward(Tensor grad, Tensor x, Tensor gate, Tensor weight, float eps, str activation="silu") -> (Tensor, Tensor, Tensor)
pypto::_geglu_backward(Tensor grad, Tensor gate, Tensor up, str approximate) -> (Tensor, Tensor)
pypto::_inject_streams_backward(Tensor grad, Tensor x, Tensor weights) -> (Tensor, Tensor)
pypto::_linear_cross_entropy(Tensor input, Tensor weight, Tensor target, Tensor? bias, int ignore_index, float label_smoothing, float? softcap, bool with_slope, float scale=1., bool with_details=False, bool keeps_logits=False) -> (Tensor, Tensor, Tensor)
pypto::_linear_cross_entropy_backward(Tensor grad, Tensor statistics, Tensor input, Tensor weight, Tensor target, Tensor? bias, int ignore_index, float label_smoothing, float? softcap, bool frozen, float scale=1., Tensor? grad_details=None, Tensor? logit_slope=None) -> (Tensor, Tensor)
pypto::_linear_log_probs_backward(Tensor grad_details, Tensor statistics, Tensor input, Tensor weight, Tensor target, Tensor? bias, int ignore_index, float label_smoothing, float? softcap, float scale) -> Tensor
pypto::_lora_linear_backward(Tensor grad, Tensor x, Tensor weight, Tensor lora_a, Tensor lora_b, Tensor? bias, float scaling, Tensor? keep, Tensor? scale, Tensor? zero_point, int bits, bool quantize_input, bool with_input) -> (Tensor, Tensor, Tensor)
pypto::_masked_fill_gt_inplace(Tensor(a!) self, Scalar threshold, Scalar value) -> ()
pypto::_masked_fill_inplace(Tensor(a!) self, Tensor mask, Scalar value) -> ()
pypto::_masked_fill_inplace.Tensor(Tensor(a!) self, Tensor mask, Tensor value) -> ()
pypto::_mhc_post_backward(Tensor grad, Tensor x, Tensor streams, Tensor post, Tensor comb) -> (Tensor, Tensor, Tensor, Tensor)
pypto::_mhc_pre_backward(Tensor grad_post, Tensor grad_comb, Tensor grad_collapsed, Tensor streams, Tensor weight, Tensor bias, Tensor scale, int num_iters, float eps, float norm_eps) -> (Tensor, Tensor, Tensor, Tensor)
pypto::_mix_streams_backward(Tensor grad, Tensor streams, Tensor logits, int count) -> (Tensor, Tensor)
pypto::_moe_experts_backward(Tensor grad, Tensor x, Tensor experts, Tensor weights, Tensor gate_up, Tensor down, bool frozen, float? limit, str activation, Tensor? gate_up_scale=None, Tensor? gate_up_zero_point=None, Tensor? gate_up_bias=None, Tensor? gate_up_input_scale=None, Tensor? down_scale=None, Tensor? down_zero_point=None, Tensor? down_bias=None, Tensor? down_input_scale=None, bool quantize_input=False, bool interleaved=False, float alpha=1.702, bool expert_parallel=False) -> (Tensor, Tensor, Tensor, Tensor)
pypto::_moe_experts_bias_backward(Tensor grad, Tensor x, Tensor experts, Tensor weights, Tensor gate_up, Tensor down, bool frozen, float? limit, str activation, Tensor? gate_up_scale=None, Tensor? gate_up_zero_point=None, Tensor? gate_up_bias=None, Tensor? gate_up_input_scale=None, Tensor? down_scale=None, Tensor? down_zero_point=None, Tensor? down_bias=None, Tensor? down_input_scale=None, bool quantize_input=False, bool interleaved=False, float alpha=1.702, bool expert_parallel=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)
pypto::_moe_route_backward(Tensor grad, Tensor logits, Tensor experts, str scoring, bool renormalize) -> Tensor
pypto::_qk_norm_rope_backward(Tensor grad_q, Tensor grad_k, Tensor q, Tensor k, Tensor q_weight, Tensor k_weight, Tensor cos, Tensor sin, float eps, str style) -> (Tensor, Tensor, Tensor, Tensor)
pypto::_quantized_linear_backward(Tensor grad, Tensor weight, Tensor scale, Tensor? zero_point, int bits) -> Tensor
pypto::_quantized_linear_scale_backward(Tensor grad, Tensor x, Tensor weight, Tensor scale, Tensor? zero_point, int bits, bool quantize_input, Tensor? input_scale=None) -> Tensor
pypto::_rms_norm_backward(Tensor grad, Tensor x, Tensor? weight, float eps, str style, int? group_size=None) -> (Tensor, Tensor)
pypto::_rope_backward(Tensor grad, Tensor cos, Tensor sin, bool interleaved, int offset) -> Tensor
pypto::_sinkhorn_backward(Tensor grad, Tensor x, int num_iters, float eps) -> Tensor
pypto::_sparse_attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor indices, float? scale, Tensor? out=None, Tensor? top=None, Tensor? total=None) -> (Tensor, Tensor, Tensor)
pypto::_sparse_attention_forward(Tensor query, Tensor key, Tensor value, Tensor indices, float? scale) -> (Tensor, Tensor, Tensor)
pypto::_swiglu_backward(Tensor grad, Tensor gate, Tensor up, float? limit) -> (Tensor, Tensor)""",
    )


def signature(value):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return ""
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def test_functions():
    lines = [
        f"{module.__name__}.{name}{signature(getattr(module, name))}"
        for module in MODULES
        for name in module.__all__
    ]
    assert_expected_inline(
        re.sub(r"\(torch\.[^)]*\)", "...", "\n".join(lines)),
        """\
pypto_ops.Unsupported
pypto_ops.define_op(schema, *, reference, npu=None, fake=None, save=None, backward=None, samples=None, bad_samples=None, dtypes=..., exact=False, save_results=(), axes=None, autocast=(), flops=None, workload=None, differentiable=True, materialize_grads=True, training_op=None, decomposition=None, read_on_host=())
pypto_ops.explain(fn, /, *args, **kwargs)
pypto_ops.launch(kernel, *args)
pypto_ops.list_kernel(body, annotations)
pypto_ops.override_aten()
pypto_ops.patch(model, ops=None, strict=False, fused_loss=False)
pypto_ops.patch_on_load(ops=None, strict=False, fused_loss=False)
pypto_ops.record()
pypto_ops.report(model)
pypto_ops.tune(model, /, **inputs)
pypto_ops.unpatch(model)
pypto_ops.nn.HyperConnection(block, hidden_size, num_streams=4, *, num_iters=20, eps=1e-06, norm_eps=1e-06, device=None, dtype=None)
pypto_ops.sim.Profile(cycles, tasks, cube_utilisation, vector_utilisation, largest_task=0, workspace=0, steps=0, launches=1)
pypto_ops.sim.enable(engine=None)
pypto_ops.sim.profile(kernel, *args, trace=None, timeline=None)
pypto_ops.sim.run(kernel, *args, engine=None, outputs=None)
pypto_ops.sim.saved_tiles()
pypto_ops.testing.check_op(op, device='cpu')""",
    )


def test_the_manual_names_every_public_function():
    manual = "".join(page.read_text() for page in DOCS.rglob("*.md"))
    for module in MODULES:
        for name in module.__all__:
            assert re.search(rf"[`.]{name}\b", manual), name


def documented_signature(schema):
    """As the op pages write it, with `*p` for the four arguments of a linear layer `p`."""
    arguments = ", ".join(
        f"{argument.name}={argument.default_value!r}"
        if argument.has_default_value()
        else argument.name
        for argument in schema.arguments
    )
    layer = r"(\w+)_weight(=None)?, \1_scale(=None)?, \1_zero_point(=None)?, \1_bias(=None)?"
    arguments = re.sub(layer, r"*\1", arguments).replace("'", '"').replace("1e-06", "1e-6")
    return f"{schema.name.removeprefix('pypto::')}({arguments})"


def test_the_op_table_is_current():
    """The table lists the ops of each family's page, and those pages give every op's signature."""
    readme = DOCS / "ops" / "README.md"
    wanted = {documented_signature(op.overload._schema) for op in library_ops()}
    table, given = "| Family | Ops |\n|---|---|\n", []
    for path in sorted(set(readme.parent.glob("*.md")) - {readme}):
        page = path.read_text()
        blocks = "".join(re.findall(r"^## `\w+`\n\n```\n(.*?)```", page, re.M | re.S))
        signatures = [" ".join(s.split()) for s in re.findall(r"^\w+\([^)]*\)", blocks, re.M)]
        names = ", ".join(f"`{each.partition('(')[0]}`" for each in signatures)
        table += f"| [{page.splitlines()[0][2:]}]({path.name}) | {names} |\n"
        given += signatures
    assert sorted(given) == sorted(wanted)
    current = re.sub(r"(?<=<!-- ops -->\n).*(?=<!-- /ops)", table, readme.read_text(), flags=re.S)
    if os.environ.get("EXPECTTEST_ACCEPT"):
        readme.write_text(current)
    assert readme.read_text() == current

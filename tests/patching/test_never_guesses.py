"""Whatever was done to a model, before patching or after, keeps its meaning."""

import copy
import functools
import importlib.util
import linecache
import sys
from pathlib import Path
from types import MethodType

import peft
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from transformers.models.qwen3 import modeling_qwen3

import pypto_ops


def hook_output(module):
    module.register_forward_hook(lambda _, __, output: output * 1.5)


def hook_input(module):
    module.register_forward_pre_hook(lambda _, args: (args[0] + 0.5,))


def hook_gradient(module):
    module.register_full_backward_hook(lambda _, gradients, __: (gradients[0] * 3,))


def wrap_forward(module):
    inner = module.forward
    module.forward = lambda x: inner(x) * 1.5


def subclass(module):
    class Scaled(type(module)):
        def forward(self, x):
            return super().forward(x) * 1.5

    module.__class__ = Scaled


def parametrise(module):
    parametrize.register_parametrization(module, "weight", nn.Tanh())


BYPASSED = [
    ("qwen3", "post_attention_layernorm", "add_rms_norm"),
    ("qwen3", "self_attn.k_norm", "qk_norm_rope"),
    ("qwen3", "mlp.act_fn", "swiglu"),
    ("qwen3", "mlp.up_proj", "linear"),
    ("qwen3_moe", "mlp.experts.act_fn", "swiglu"),
    ("deepseek_v4", "attn_hc.input_norm", "mhc_pre"),
]
CHANGES = [hook_output, hook_input, hook_gradient, wrap_forward, subclass]


@pytest.mark.slow_when(
    op=["swiglu", "qk_norm_rope", "linear"], change=[hook_input, hook_gradient, wrap_forward]
)
@pytest.mark.slow_when(patched_first=False, op=["swiglu", "qk_norm_rope", "linear"])
@pytest.mark.slow_when(family="deepseek_v4")
@pytest.mark.parametrize("patched_first", [False, True], ids=["before", "after"])
@pytest.mark.parametrize(
    ("family", "path", "op", "change"),
    [(*case, change) for case in BYPASSED for change in CHANGES] + [(*BYPASSED[0], parametrise)],
)
def test_a_changed_module(
    family, path, op, change, patched_first, tiny, tokens, step, close, calls
):
    stock, model = tiny(family), tiny(family)
    change(stock.model.layers[1].get_submodule(path))
    if patched_first:
        pypto_ops.patch(model)
    change(model.model.layers[1].get_submodule(path))
    report = pypto_ops.report(model) if patched_first else pypto_ops.patch(model)
    # A linear layer is still called, so its hooks and wrappers run round our op.
    assert (op in {entry.op for entry in report.skipped}) == (op != "linear")
    if op == "linear":
        assert calls(model.model.layers[1].mlp, torch.ones(32))["linear"] == 3
    close(step(model, tokens), step(stock, tokens))


def test_a_fusion_returns_when_the_hook_is_removed(pair, logits, calls):
    model = pair()[1]
    with model.model.layers[0].post_attention_layernorm.register_forward_hook(lambda *_: None):
        assert calls(logits, model)["add_rms_norm"] == 1
    assert calls(logits, model)["add_rms_norm"] == 2


def test_global_hooks_see_every_module(pair, logits):
    def called(model):
        names, seen = {module: name for name, module in model.named_modules()}, []
        with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
            logits(model)
        return [names[module] for module in seen if module in names]

    stock, patched = pair()
    assert called(patched) == called(stock)
    assert "model.layers.0.self_attn.k_norm" in called(patched)


def test_settings_are_read_on_every_call(pair, logits, close):
    stock, patched = pair()
    for model in (stock, patched):
        layer = model.model.layers[0]
        layer.self_attn.k_norm.variance_epsilon = 0.5
        layer.post_attention_layernorm.variance_epsilon = 0.25
        layer.self_attn.scaling = 1.0
        layer.mlp.act_fn = nn.Tanh()
    close(logits(patched), logits(stock))
    assert {"qk_norm_rope", "swiglu"} == {entry.op for entry in pypto_ops.report(patched).skipped}
    assert "eps" in pypto_ops.patch(patched, "blocks").skipped[0].reason


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5", "deepseek_v4"])
def test_another_activation(family, tiny, tokens, calls, close):
    stock, model = tiny(family, hidden_act="relu"), tiny(family, hidden_act="relu")
    assert "swiglu" in {entry.op for entry in pypto_ops.patch(model).skipped}
    close(model(tokens).logits, stock(tokens).logits)
    assert not {"swiglu", "causal_conv1d"} & set(calls(model, tokens))


def test_attention_dropout(pair, tokens, step, logits, calls, close):
    results = []
    for model in pair(attention_dropout=0.5):
        torch.manual_seed(3)
        results.append(step(model, tokens))
    close(*results)
    assert calls(logits, model.eval())["attention"] == 2


def test_recorded_outputs(pair, tokens, close):
    results = []
    for model in pair():
        model.set_attn_implementation("eager")
        output = model(tokens, output_attentions=True, output_hidden_states=True)
        results.append((*output.attentions, *output.hidden_states))
    assert len(results[1]) == 5
    close(*results)
    reasons = {entry.reason for entry in pypto_ops.patch(model).skipped}
    assert reasons == {"the model uses 'eager' attention, not 'sdpa'"}


def test_a_delta_layer_called_by_itself_leaves_packed_sequences_to_stock(pair):
    def outcome(model):
        layer = model.model.layers[0].linear_attn
        try:
            return layer(torch.ones(1, 9, 32), cu_seq_lens_q=torch.tensor([0, 4, 9])).shape
        except ValueError as error:
            return str(error)

    stock, patched = pair("qwen3_5")
    assert outcome(patched) == outcome(stock)


@pytest.mark.parametrize("patched_first", [False, True], ids=["before", "after"])
def test_lora_with_saved_modules(patched_first, tiny, tokens, logits, step, close):
    def wrap(model):
        torch.manual_seed(4)
        config = peft.LoraConfig(
            r=2,
            target_modules=["q_proj", "up_proj"],
            modules_to_save=["norm"],
            init_lora_weights=False,
        )
        wrapped = peft.get_peft_model(model, config)
        for name, weight in wrapped.named_parameters():
            if "modules_to_save" in name:
                weight.data.mul_(1.5)
        return wrapped

    base, stock, model = logits(tiny()), wrap(tiny()), tiny()
    if patched_first:
        pypto_ops.patch(model)
    model = wrap(model)
    if not patched_first:
        pypto_ops.patch(model)
    adapted = [
        e.module for e in pypto_ops.report(model).patched if "0.self_attn.q_proj" in e.module
    ]
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    assert adapted == [f"{layer}.base_layer", layer]
    gradients = step(model, tokens)
    assert any("modules_to_save" in name for name in gradients)
    close(gradients, step(stock, tokens))
    with model.disable_adapter():
        close(logits(model), base)
    close(logits(model.merge_and_unload()), logits(stock))


class Halved(torch.Tensor):
    """Like a quantised weight, it gives `linear` a meaning of its own."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result.as_subclass(torch.Tensor) / 2 if func is nn.functional.linear else result


@pytest.mark.parametrize(
    "convert", [lambda w: w.as_subclass(Halved), torch.Tensor.to_sparse], ids=["subclass", "sparse"]
)
def test_special_weights(convert):
    layer, x = nn.Linear(4, 3, bias=False), torch.randn(1, 4)
    pypto_ops.patch(layer)
    layer.weight = nn.Parameter(convert(layer.weight.detach()))
    assert torch.equal(layer(x), nn.Linear.forward(layer, x))
    assert "its weight is" in pypto_ops.patch(layer).skipped[0].reason


def scaled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return tuple(x * 1.5 for x in result) if isinstance(result, tuple) else result * 1.5

    return wrapper


@pytest.mark.parametrize(
    ("owner", "name", "op"),
    [
        (modeling_qwen3.Qwen3RMSNorm, "forward", "add_rms_norm"),
        (modeling_qwen3.Qwen3MLP, "forward", "swiglu"),
        (modeling_qwen3, "apply_rotary_pos_emb", "qk_norm_rope"),
        (nn.Linear, "forward", "linear"),
        (nn.functional, "linear", "linear"),
        (nn.functional, "scaled_dot_product_attention", "attention"),
    ],
)
def test_another_library_replaces_a_global(owner, name, op, pair, logits, close, monkeypatch):
    stock, patched = pair()
    monkeypatch.setattr(owner, name, scaled(getattr(owner, name)))
    close(logits(patched), logits(stock))
    assert op in {entry.op for entry in pypto_ops.report(patched).skipped}
    pypto_ops.patch(patched)
    close(logits(patched), logits(stock))


def test_a_function_that_kernelize_replaced(pair, logits, calls):
    model = pair()[1]
    (rotary,) = model.model.layers[0].self_attn._kernel_funcs.values()
    rotary.forward = MethodType(lambda self, q, k, cos, sin: (q, k), rotary)
    assert calls(logits, model)["qk_norm_rope"] == 1
    assert {entry.module for entry in pypto_ops.patch(model).skipped} == {
        "model.layers.0.self_attn"
    }


@pytest.fixture
def release(tmp_path, monkeypatch):
    """A function that imports a family's modelling file with some of its text changed."""

    def load(family, old, new):
        stock = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        text = Path(stock.__file__).read_text()
        assert old in text
        path = tmp_path / f"modeling_{family}.py"
        path.write_text(text.replace(old, new))
        spec = importlib.util.spec_from_file_location(stock.__name__, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, stock.__name__, module)
        # The docstring generator looks for its files in transformers' own folder.
        monkeypatch.setattr(
            "transformers.utils.auto_docstring", lambda x=None, **_: x or (lambda y: y)
        )
        spec.loader.exec_module(module)
        return module

    return load


@pytest.mark.slow_when(family="deepseek_v4")
@pytest.mark.parametrize(
    ("family", "old", "new", "skipped"),
    [
        ("qwen3", ".pow(2).mean(", ".pow(2).sum(", {"rms_norm", "add_rms_norm", "qk_norm_rope"}),
        ("qwen3", "torch.cat((-x2, x1)", "torch.cat((x2, -x1)", {"rope", "qk_norm_rope"}),
        (
            "qwen3",
            "= residual + hidden_states",
            "= residual - hidden_states",
            {"add_rms_norm", "blocks"},
        ),
        ("qwen3", ") * self.up_proj(x)", ") + self.up_proj(x)", {"swiglu"}),
        (
            "qwen3_5",
            "x.pow(2).mean(",
            "x.abs().mean(",
            {"rms_norm", "add_rms_norm", "qk_norm_rope"},
        ),
        ("qwen3_5", "(x * x).sum(", "(x * x).mean(", {"gated_delta_rule"}),
        ("deepseek_v4", "post = 2 * torch", "post = 3 * torch", {"mhc_pre"}),
        (
            "deepseek_v4",
            "comb.to(dtype).transpose(-1, -2)",
            "comb.to(dtype)",
            {"mhc_post", "add_rms_norm"},
        ),
        # Changes around the lines that an op replaces are kept.
        ("qwen3", "self.o_proj(attn_output)", "self.o_proj(attn_output.tanh())", {"blocks"}),
        ("qwen3_5", "beta = b.sigmoid()", "beta = 2 * b.sigmoid()", {"blocks"}),
        ("qwen3_moe", "self.top_k, dim=-1)", "self.top_k, dim=-1, largest=False)", {"moe_route"}),
        # These cost nothing.
        ("qwen3", "query_states", "queries", set()),
        ("qwen3", "scaling=self.scaling,", "scaling=self.scaling, next_year=1,", set()),
        ("qwen3", ".view(hidden_shape)", ".reshape(*input_shape, -1, self.head_dim)", set()),
        ("qwen3", "        input_dtype =", "        # A comment.\n\n        input_dtype =", set()),
    ],
)
def test_a_release_whose_code_differs(family, old, new, skipped, release, tiny, logits, close):
    always = {entry.op for entry in pypto_ops.patch(tiny(family)).skipped}
    stock = tiny(family, modelling=release(family, old, new))
    model = copy.deepcopy(stock)
    assert {entry.op for entry in pypto_ops.patch(model).skipped} - always == skipped
    close(logits(model), logits(stock))


def test_source_that_changed_since_its_import(release, tiny, logits, close):
    changed = release("qwen3", ".pow(2).mean(", ".pow(2).sum(")
    stock, model = tiny(modelling=changed), tiny(modelling=changed)
    Path(changed.__file__).write_text(Path(modeling_qwen3.__file__).read_text())
    linecache.checkcache(changed.__file__)
    reasons = {entry.op: entry.reason for entry in pypto_ops.patch(model).skipped}
    assert reasons["rms_norm"] == "the source of Qwen3RMSNorm.forward is missing or out of date"
    close(logits(model), logits(stock))

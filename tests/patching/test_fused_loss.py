"""`fused_loss=True` gives stock's loss and gradients without the logits, or says why it cannot."""

import copy

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

import pypto_ops

OP = "linear_cross_entropy"


def reason(report):
    (entry,) = (entry for entry in (*report.patched, *report.skipped) if entry.op == OP)
    return entry.reason


@pytest.fixture
def labels(tokens):
    return tokens.where(torch.arange(9) >= torch.tensor([[2], [5]]), -100)


@pytest.fixture
def is_fused(tokens, calls):
    """A function that tells whether a model's next call with labels does without the logits."""

    def run(model, **inputs):
        outputs, inputs = [], {"labels": tokens} | inputs
        has_run = OP in calls(lambda: outputs.append(model(input_ids=tokens, **inputs)))
        assert has_run == (outputs[0].logits is None)
        return has_run

    return run


@pytest.mark.slow_when(family=["llama", "qwen3_5", "qwen3_5_multimodal"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("qwen3", {"tie_word_embeddings": True}),
        ("qwen3_moe", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
        ("qwen3_5", {}),
        ("qwen3_5_multimodal", {}),
        ("gemma3", {}),
        ("gemma3", {"final_logit_softcapping": 0.7}),
        ("granite", {}),
        ("cohere", {}),
        ("phi", {}),
    ],
)
def test_has_stocks_loss_and_gradients(
    family, settings, pair, tokens, labels, step, is_fused, close
):
    stock, model = pair(family, fused_loss=True, **settings)
    actual, expected = (step(each, tokens, labels=labels) for each in (model, stock))
    # Rounding errors grow with a tensor's largest element. Qwen3.5's embedding has gradients up to
    # 5, and stock's own are 2e-5 from fp64's, which is all that `close` allows near zero.
    scales = {name: x.abs().max().clamp(min=1) for name, x in expected.items()}
    close(*({name: x / scales[name] for name, x in each.items()} for each in (actual, expected)))
    assert is_fused(model)
    assert reason(pypto_ops.report(model)) is None


def test_takes_the_arguments_of_transformers_loss(pair, tokens, labels, step, is_fused, close):
    stock, model = pair(fused_loss=True)
    for inputs in (
        {"labels": labels, "num_items_in_batch": 40},
        {"labels": labels, "num_items_in_batch": torch.tensor(7)},
        {"shift_labels": labels.flip(1)},
        {"labels": labels.clamp(min=3), "ignore_index": 3},
        {"labels": labels[:, -4:], "logits_to_keep": 4},
        {"labels": torch.full_like(tokens, -100), "num_items_in_batch": 3},
    ):
        close(step(model, tokens, **inputs), step(stock, tokens, **inputs))
        assert is_fused(model, **inputs)
    assert model(tokens, labels=torch.full_like(tokens, -100)).loss.isnan()
    close(model(tokens, labels=tokens, return_dict=False)[0], stock(tokens, labels=tokens).loss)
    with pytest.raises(RuntimeError, match="target"):
        model(tokens, labels=tokens + 96)


def test_logits_go_only_when_asked_and_training_with_labels(tiny, is_fused):
    model = tiny().train()
    for ops in (None, "all"):
        assert OP not in str(pypto_ops.patch(model, ops))
        assert not is_fused(model)
    assert pypto_ops.patch(model, [], strict=True, fused_loss=True).patched == (("", OP, None),)
    assert is_fused(model)
    assert not is_fused(model, labels=None)
    assert not is_fused(model.eval())
    for undo in (pypto_ops.patch, pypto_ops.unpatch):
        pypto_ops.patch(model.train(), fused_loss=True)
        undo(model)
        assert not is_fused(model)
    with pytest.raises(ValueError, match="fused_loss=True"):
        pypto_ops.patch(model, [OP])


def test_tune_keeps_it(pair, tokens, is_fused, monkeypatch):
    monkeypatch.setattr("pypto_ops.patching.tuning._speed_up", lambda *_: 0.5)
    model = pair(fused_loss=True)[1].train()
    assert pypto_ops.tune(model, input_ids=tokens, labels=tokens).patched == (("", OP, None),)
    assert is_fused(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_in_bf16_it_is_as_close_to_fp32_as_stock(dtype, pair, tokens, step, is_fused):
    stock, model = (m.to(dtype) for m in pair("granite", [], True, tie_word_embeddings=True))
    exact = step(copy.deepcopy(stock).float(), tokens)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.float32):
        ours, theirs = step(model, tokens), step(stock, tokens)
        assert is_fused(model)
    for name, value in exact.items():
        assert ours[name].dtype == theirs[name].dtype
        # Either's error is a sum of roundings to 8 bits, of which stock has more.
        bound = 2 * (theirs[name] - value).norm() + 2**-9 * value.norm()
        assert (ours[name] - value).norm() <= bound


@pytest.mark.slow_when(patched_first=False)
@pytest.mark.parametrize("patched_first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"target_modules": "all-linear"}, None),
        ({"target_modules": ["q_proj", "lm_head"]}, "its lm_head has an adapter"),
        ({"modules_to_save": ["lm_head"]}, "its lm_head has an adapter"),
    ],
)
def test_lora_with_checkpointing(options, why, patched_first, tiny, tokens, step, is_fused, close):
    def adapt(model):
        model.gradient_checkpointing_enable()
        torch.manual_seed(4)
        return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))

    model = tiny()
    if patched_first:
        pypto_ops.patch(model, fused_loss=True)
    model = adapt(model)
    if not patched_first:
        pypto_ops.patch(model, fused_loss=True)
    close(step(model, tokens), step(adapt(tiny()), tokens))
    assert (reason(pypto_ops.report(model)), is_fused(model)) == (why, why is None)


@pytest.mark.parametrize("patched_first", [True, False], ids=["before", "after"])
def test_the_report_is_true_under_accelerates_mixed_precision(patched_first, pair, is_fused):
    model = pair(fused_loss=patched_first)[1].train()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    try:
        accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    pypto_ops.patch(model, fused_loss=True)
    assert (reason(pypto_ops.report(model)) is None) == is_fused(model)
    assert is_fused(model) or not patched_first


def doubled_loss(*args, **kwargs):
    return 2 * transformers.loss.loss_utils.ForCausalLMLoss(*args, **kwargs)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda m: m.lm_head.register_forward_hook(lambda _, x, y: 2 * y), "lm_head has hooks"),
        (lambda m: setattr(m, "loss_function", doubled_loss), "its loss_function is not"),
        (lambda m: setattr(m, "lm_head", nn.Sequential(m.lm_head, nn.Tanh())), "not an nn.Linear"),
        (lambda m: nn.utils.parametrizations.weight_norm(m.lm_head), "not a plain nn.Linear"),
    ],
)
def test_a_later_change_keeps_its_meaning(change, why, pair, tokens, step, is_fused, close):
    stock, model = pair(fused_loss=True)
    for each in (stock, model):
        change(each)
    close(step(model, tokens), step(stock, tokens))
    assert not is_fused(model)
    assert why in reason(pypto_ops.report(model))
    with pytest.raises(RuntimeError, match=why):
        pypto_ops.patch(model, [], strict=True, fused_loss=True)


@pytest.mark.parametrize(
    "name",
    ["torch.nn.functional.cross_entropy", "transformers.loss.loss_utils.fixed_cross_entropy"],
)
def test_another_librarys_cross_entropy_is_called(name, pair, tokens, monkeypatch):
    model = pair(fused_loss=True)[1].train()
    monkeypatch.setattr(name, lambda *_, **__: torch.tensor(7.0))
    assert model(tokens, labels=tokens).loss == 7
    assert reason(pypto_ops.report(model))


class Scaled(transformers.PhiForCausalLM):
    first, second = 0.5, 3.0

    def forward(self, input_ids, labels=None, **kwargs):
        scores = self.first * self.lm_head(self.model(input_ids)[0]).float()
        scores = torch.tanh(scores / 4) * 2
        scores *= self.second
        loss = None
        if labels is not None:
            loss = self.loss_function(scores, labels, self.vocab_size)
        return CausalLMOutput(loss=loss, logits=scores)


class Penalised(transformers.PhiForCausalLM):
    def forward(self, input_ids, labels=None, **kwargs):
        logits = self.lm_head(self.model(input_ids)[0])
        if labels is not None:
            loss = self.loss_function(logits, labels, self.vocab_size)
            loss += logits.logsumexp(-1).square().mean()
        return CausalLMOutput(loss=loss, logits=logits)


class Shifted(transformers.PhiForCausalLM):
    def forward(self, input_ids, labels=None, **kwargs):
        logits = self.lm_head(self.model(input_ids)[0])
        logits += torch.arange(self.vocab_size)
        if labels is not None:
            loss = self.loss_function(logits, labels, self.vocab_size)
        return CausalLMOutput(loss=loss, logits=logits)


class Wrapping(transformers.PhiForCausalLM):
    def forward(self, input_ids, labels=None, **kwargs):
        output = super().forward(input_ids, labels=labels)
        return CausalLMOutput(loss=output.loss + output.logits.mean(), logits=output.logits)


@pytest.mark.parametrize(
    ("cls", "factors", "why", "fuses"),
    [
        (Scaled, {}, None, True),
        (Scaled, {"second": -2.0}, None, False),
        (Scaled, {"first": torch.linspace(1, 2, 96)}, None, False),
        (Penalised, {}, "of its forward reads the logits", False),
        (Shifted, {}, "of its forward reads the logits", False),
        (Wrapping, {}, "does not pass its logits to self.loss_function", False),
    ],
)
def test_a_class_of_ones_own(cls, factors, why, fuses, tiny, tokens, step, is_fused, close):
    stock = tiny("phi")
    stock.__class__ = cls
    vars(stock).update(factors)
    model = copy.deepcopy(stock)
    found = reason(pypto_ops.patch(model, fused_loss=True))
    assert why in found if why else found is None
    close(step(model, tokens), step(stock, tokens))
    assert is_fused(model) == fuses


def test_a_model_without_a_loss_is_reported(tiny):
    assert "no transformers model" in reason(pypto_ops.patch(tiny().model, fused_loss=True))


def test_compiles_to_one_graph(pair, tokens, step, is_fused, close):
    stock, model = pair("gemma3", fused_loss=True, final_logit_softcapping=0.7)
    torch.compiler.reset()
    model.compile(backend="aot_eager", fullgraph=True)
    close(step(model, tokens), step(stock, tokens))
    assert model(input_ids=tokens, labels=tokens, use_cache=False).logits is None
    torch.compiler.reset()

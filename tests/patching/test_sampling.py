"""A seed gives stock's text, with one op in place of transformers' three warpers."""

import pytest
import torch
import transformers

import pypto_ops


def generate(model, tokens, **settings):
    torch.manual_seed(3)
    options = {"do_sample": True, "output_scores": True, "return_dict_in_generate": True}
    output = model.generate(tokens[:1], max_new_tokens=5, **options, **settings)
    return output.sequences, torch.stack(output.scores)


@pytest.mark.parametrize(
    ("settings", "uses_the_op"),
    [
        ({"temperature": 0.7, "top_k": 20, "top_p": 0.9}, True),
        ({"top_k": 0, "top_p": 0.5, "repetition_penalty": 1.3, "min_p": 0.05}, True),
        ({"temperature": 1.5, "top_h": 0.9, "top_k": 9, "renormalize_logits": True}, True),
        ({"num_beams": 2, "top_k": 1, "top_p": 0.1, "eos_token_id": 5}, True),
        ({"prompt_lookup_num_tokens": 2, "top_k": 4, "eos_token_id": 5}, True),
        ({"temperature": 0.7, "top_k": 0}, False),
    ],
)
def test_the_text_and_scores_are_stocks(settings, uses_the_op, pair, tokens, calls):
    stock, model = pair("qwen3")
    pypto_ops.patch(model, ops="filter_logits")
    results = []
    used = calls(lambda: results.extend(generate(model, tokens, **settings)))
    assert all(map(torch.equal, results, generate(stock, tokens, **settings)))
    assert ("filter_logits" in used) == uses_the_op


def test_a_warper_with_another_meaning_is_left_alone(pair, tokens, calls):
    stock, model = pair("qwen3")
    pypto_ops.patch(model, ops="filter_logits")
    own = [transformers.TopKLogitsWarper(3, filter_value=-9.0)]
    settings = {"top_k": 0, "logits_processor": transformers.LogitsProcessorList(own)}
    results = []
    assert not calls(lambda: results.extend(generate(model, tokens, **settings)))
    assert all(map(torch.equal, results, generate(stock, tokens, **settings)))

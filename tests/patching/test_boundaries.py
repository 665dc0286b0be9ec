"""Which rows count as packed, and models that must unpack them."""

import copy

import pytest
import torch
import transformers

import pypto_ops

LENGTHS = 3, 2, 3
POSITIONS = torch.tensor([[0, 1, 2, 0, 1, 0, 1, 2]])
INDEX = torch.tensor([[0, 0, 0, 1, 1, 2, 2, 2]])
SOURCES = {"position_ids": POSITIONS, "seq_idx": INDEX, "cu_seq_lens_q": torch.tensor([0, 3, 5, 8])}
BLOCKS = ((INDEX.T == INDEX) & torch.ones(8, 8, dtype=torch.bool).tril())[None, None]


def row(count=8):
    return torch.randint(1, 90, (1, count), generator=torch.Generator().manual_seed(2))


def alone(model, lengths=LENGTHS):
    parts = row(sum(lengths)).split(lengths, 1)
    return torch.cat([model(part, use_cache=False).logits for part in parts], 1)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize(
    "positions", [[0, 1, 2, 3, 4, 5, 3, 4, 5, 6], [i // 4 for i in range(12)], [1, 1, 1, 0, 1, 2]]
)
def test_a_row_that_is_not_plainly_packed_is_one_document(
    positions, is_training, family, pair, close
):
    inputs = {"input_ids": row(len(positions)), "position_ids": torch.tensor([positions])}
    close(*(model.train(is_training)(**inputs).logits for model in pair(family)))


def test_outside_training_a_row_must_fall_and_have_no_mask(pair, close):
    stock, model = pair("qwen3_5")
    for inputs in (
        {"position_ids": torch.tensor([[0, 0, 0, 1, 2, 3, 4, 5]])},
        {"position_ids": POSITIONS, "attention_mask": torch.ones_like(POSITIONS)},
    ):
        close(model(row(), **inputs).logits, stock(row(), **inputs).logits)
    close(model(row(), position_ids=POSITIONS).logits, alone(stock))


@pytest.mark.parametrize("ops", [None, []])
@pytest.mark.parametrize("mask", [torch.ones_like(POSITIONS), BLOCKS], ids=["ones", "blocks"])
def test_in_training_a_mask_may_come_with_the_positions(mask, ops, pair, close):
    stock, model = (each.train() for each in pair("qwen3_5", ops))
    close(model(row(), position_ids=POSITIONS, attention_mask=mask).logits, alone(stock))


def test_masks_that_say_otherwise(pair, close):
    stock, model = (each.train() for each in pair("qwen3_5"))
    causal, padding = torch.ones_like(BLOCKS).tril(), torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1]])
    for mask, positions in ((causal, POSITIONS), (padding, (padding.cumsum(1) - 1).clamp(min=0))):
        inputs = {"position_ids": positions, "attention_mask": mask}
        close(model(row(), **inputs).logits, stock(row(), **inputs).logits)
    # Boundaries that the call declares count all the same.
    close(model(row(), seq_idx=INDEX, attention_mask=causal).logits, alone(stock))


def test_the_tail_after_the_last_boundary_is_a_document(pair, close):
    stock, model = pair("qwen3_5")
    logits = model(row(16), cu_seq_lens_q=torch.tensor([0, 6, 11])).logits
    close(logits, alone(stock, (6, 5, 5)))


@pytest.mark.slow_when(device="npu")
@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_padding_at_position_zero_takes_no_state_a_token(
    device, request, pair, largest_allocation, close
):
    stock, model = (each.train() for each in pair("qwen3_5"))
    positions = torch.cat([torch.arange(24), torch.zeros(100, dtype=torch.long)])[None]

    def gradients(model, logits):
        return logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    expected = gradients(stock, alone(stock, (24, *[1] * 100)))
    if device == "cpu":
        counted = torch.arange(124)[None] % 100
        ours, usual = (
            largest_allocation(lambda x=x: model(row(124), position_ids=x))
            for x in (positions, counted)
        )
        assert ours <= usual
    else:
        model.to(request.getfixturevalue("npu"))
    logits = model(row(124).to(device), position_ids=positions.to(device)).logits
    close(gradients(model, logits), expected, check_device=False)


def mamba2():
    sizes = {"hidden_size": 16, "num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4}
    config = transformers.Mamba2Config(vocab_size=96, num_hidden_layers=1, chunk_size=4, **sizes)
    return transformers.Mamba2ForCausalLM(config).eval()


def mamba():
    config = transformers.MambaConfig(vocab_size=96, num_hidden_layers=1, hidden_size=16)
    return transformers.MambaForCausalLM(config).eval()


def wrap_delta_rule(model):
    layer = model.model.layers[0].linear_attn
    inner = layer.forward
    layer.forward = lambda hidden_states, cache, attention_mask, **_: inner(
        hidden_states, cache=cache, attention_mask=attention_mask
    )


@pytest.mark.parametrize("case", ["mamba", "mamba2", "wrapped", "no attention", "no source"])
def test_what_cannot_take_boundaries_is_unpacked(case, tiny, close, monkeypatch):
    stock = {"mamba": mamba, "mamba2": mamba2}.get(case, lambda: tiny("qwen3_5"))()
    model = copy.deepcopy(stock)
    if case == "no source":
        cls, scope = type(model.model), {}
        code = "def forward(self, input_ids=None, **more): return old(self, input_ids, **more)"
        exec(code, {"old": cls.forward}, scope)
        monkeypatch.setattr(cls, "forward", scope["forward"])
    pypto_ops.patch(model, "rms_norm" if case == "no attention" else None)
    if case == "wrapped":
        wrap_delta_rule(model)
    expected = alone(stock)
    for name, value in SOURCES.items():
        logits = model(row(), **{name: value}).logits
        close(logits, expected)
    weights = [next(each.parameters()) for each in (model, stock)]
    close(*map(torch.autograd.grad, (logits.square().mean(), expected.square().mean()), weights))


def test_every_output_is_packed_again(pair, close):
    settings = {"attn_implementation": "eager", "output_router_logits": True}
    outputs = []
    for ops in ([], None):  # Without our delta rule, the row is unpacked.
        model = pair("qwen3_5_moe", ops, **settings)[1]
        inputs = {"position_ids": POSITIONS, "labels": row(), "use_cache": False}
        outputs.append(
            dict(model(row(), **inputs, output_attentions=True, output_hidden_states=True))
        )
    assert outputs[0].keys() >= {"attentions", "hidden_states", "router_logits", "aux_loss"}
    close(*outputs)


def test_short_documents_are_not_padded_to_the_longest_nor_run_twice(pair, close):
    (stock, model), shapes = pair("qwen3_5", []), []
    model.model.layers[0].register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    lengths = 100, 7, 9, *[1] * 200
    tokens = torch.cat([row(116), torch.arange(200)[None] % 3], 1)
    logits = model(tokens, position_ids=torch.cat(list(map(torch.arange, lengths)))[None]).logits
    parts = (stock(part).logits for part in tokens[:, :119].split(lengths[:6], 1))
    expected = torch.cat(list(parts), 1)
    close(logits, expected[:, [*range(116), *(116 + i % 3 for i in range(200))]])
    assert sum(shape[0] for shape in shapes) == 6
    assert sum(shape[0] * shape[1] for shape in shapes) <= 256


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
@torch.no_grad()
def test_a_compiled_model_unpacks_between_graphs_or_raises(fullgraph, pair, close):
    stock, model = pair("qwen3_5", [], layer_types=["linear_attention", "full_attention"])
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=fullgraph)
    close(
        compiled(row(), position_ids=torch.arange(8)[None], use_cache=False).logits,
        stock(row()).logits,
    )
    if fullgraph:
        with pytest.raises(RuntimeError, match="must unpack a packed batch"):
            compiled(row(), position_ids=POSITIONS, use_cache=False)
    else:
        close(compiled(row(), position_ids=POSITIONS, use_cache=False).logits, alone(stock))
    torch.compiler.reset()


@pytest.mark.slow_when(by_config=False)
@pytest.mark.parametrize("by_config", [True, False])
@torch.no_grad()
def test_attention_that_is_not_causal_stays_so(by_config, pair, close):
    stock, model = pair("gemma3", use_bidirectional_attention=by_config)
    for layer in (*stock.model.layers, *model.model.layers):
        layer.self_attn.is_causal = False
    declared = {"cu_seq_lens_q": torch.tensor([0, 8])}
    close(model(row(), **declared).logits, stock(row(), **declared).logits)
    torch.compiler.reset()
    compiled = [torch.compile(each, backend="eager") for each in (model, stock)]
    for is_causal in (True, False):
        for layer in (*stock.model.layers, *model.model.layers):
            layer.self_attn.is_causal = is_causal
        close(*(each(row(), position_ids=torch.arange(8)[None]).logits for each in compiled))
    torch.compiler.reset()


def test_another_librarys_attention_gets_the_mask_that_stock_makes(pair, monkeypatch):
    seen, table = [], transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS

    def attend(module, query, key, value, mask, **_):
        seen.append(mask)
        return query.transpose(1, 2), None

    monkeypatch.setitem(table._global_mapping, "sdpa", attend)
    pair()[1](row(), seq_idx=INDEX)
    assert seen == [None, None]


class Squared(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.relu(x) ** 2


class Summed(torch.nn.Module):
    def forward(self, x):
        return x + x.cumsum(1) / 8


@pytest.mark.parametrize(("activation", "rows"), [(Squared, 1), (Summed, 3)])
def test_a_users_module_is_unpacked_only_if_it_may_mix_tokens(activation, rows, pair, close):
    (stock, model), seen = pair("llama"), []
    for each in (stock, model):
        each.model.layers[0].mlp.act_fn = activation()
    model.model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    close(model(row(), position_ids=POSITIONS).logits, alone(stock))
    assert seen == [rows]


@pytest.mark.parametrize("source", ["position_ids", "seq_idx"])
def test_a_forward_that_chooses_its_maker_and_makes_up_a_mask(source):
    """RemBERT gives its maker no positions, and its head passes on no other boundaries."""
    sizes = {"hidden_size": 16, "input_embedding_size": 8, "output_embedding_size": 8}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.RemBertConfig(**sizes, vocab_size=400, is_decoder=True)
    model = transformers.RemBertForCausalLM(config).eval()
    tokens, owners = torch.randint(1, 90, (1, 7)), torch.tensor([[0, 0, 0, 0, 1, 1, 1]])
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2] if source == "position_ids" else [*range(7)]])
    parts = zip(tokens.split(4, 1), positions.split(4, 1), strict=True)
    alone = torch.cat([model(part, position_ids=own).logits for part, own in parts], 1)
    pypto_ops.patch(model)
    declared = {"seq_idx": owners.int()} if source == "seq_idx" else {}
    packed = model(tokens, position_ids=positions, use_cache=False, **declared).logits
    torch.testing.assert_close(packed, alone)

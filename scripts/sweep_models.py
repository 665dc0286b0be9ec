"""Compare every causal language model of transformers, patched and stock, at a tiny size.

python scripts/sweep_models.py [MODEL_TYPE...] [--publish]
"""

import argparse
import copy
import math
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.auto import modeling_auto

import pypto_ops
from pypto_ops.patching.rules import OPS

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
MULTIMODAL = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
CLASSES = dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) | {
    name: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[name] for name in MULTIMODAL
}
WORDS, LAYERS, MOST_WEIGHTS = 128, 4, 30e6
# In fp32, sums in another order move a result by about 1e-6 of its norm, and a gradient by 1e-5.
TOLERANCE = 2e-4
# The first is longer than a sliding window.
DOCUMENTS = [[9, 4, 70, 23, 5, 88, 41, 12], [31, 6], [17, 99, 3, 54]]
# The table groups the models by which of these ran.
MAIN_OPS = "attention", "sparse_attention", "latent_attention", "gated_delta_rule", "moe_experts"
APART, RAISES, NOT_CAUSAL = "packs", "refuses a packed batch", "is not causal"

# A setting gets the size of the first pattern that its name matches, if that is smaller.
SIZES = {
    r"vocab_size.*": WORDS,
    r"(num_|n_)(hidden_|decoder_|encoder_)?layers?|(de|en)coder_layers|num_blocks": LAYERS,
    r"depth": 1,
    r"(n_|num_)groups?|topk_group|.*_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"num_experts_per_tok.*|moe_(top_?)?k|top_k.*|.*(key_value|kv|key)_heads|o_groups": 2,
    r"(n_|num_|moe_num_)(local_|routed_)?experts|zero_expert_num": 4,
    r"mamba_n_heads|(mamba|ssm)_num_heads": 8,
    # With few heads an indexer gives many keys a score of zero, and a tie may fall either way.
    r"index(er)?_n_heads": 32,
    r".*heads|n_head": 4,
    r"(qk_(no|ro)pe_head|rotary)_dim|.*(state_size|d_state|chunk_size)": 8,
    r".*head_(dim|size)|.*d_head|kv_channels|.*_rank|hidden_size_per_layer_input": 16,
    r"mamba_d_ssm": 128,
    r".*(hidden_size|intermediate_size.*|ffn_dim|_inner)|d_model|d_ff|dff|n_embd|.*(emb|embed|embedding)_(dim|size)|lru_width": 64,  # noqa: E501
    r"sliding_window|attention_chunk_size|index_topk": 6,
    r"indexer_budget": 4,
}  # fmt: skip
# What the patterns get wrong.
SETTINGS: dict[str, dict[str, Any]] = {
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "musicgen": {"num_codebooks": 1},
    "musicgen_melody": {"num_codebooks": 1},
    "nemotron": {"num_key_value_heads": 2, "head_dim": 16},
    "reformer": {"axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32},
}


def shrunk(config: Any, keep: str) -> dict[str, Any]:
    """Return the settings that make `config` tiny, except those whose names match `keep`."""
    given, settings = vars(config), dict[str, Any]()
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in given.items():
        size = next((size for key, size in SIZES.items() if re.fullmatch(key, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = shrunk(value, keep) | {"model_type": value.model_type}
        elif re.fullmatch(keep, name):
            continue
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int):
            settings[name] = value if value < 3 else 0 if "pad" in name else WORDS - 1
        elif size and type(value) is int:
            settings[name] = min(value, size)
        elif isinstance(value, list) and len(value) == layers:
            # Every kind of layer stays, as far as there is room.
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            settings[name] = [min(k, size) if size else k for k in (kinds * LAYERS)[:LAYERS]]
        elif name == "is_decoder":
            settings[name] = True
    if "qk_rope_head_dim" in given:
        settings |= {
            k: v for k, v in {"num_key_value_heads": 4, "head_dim": 8}.items() if k in given
        }
        settings.pop("qk_head_dim", None)
    if "text" in config.model_type and "vl" in config.model_type:
        settings["rope_parameters"] = config.rope_parameters | {"mrope_section": [2, 3, 3]}
    return settings


def candidates(model_type: str) -> Iterator[Any]:
    """Yield ways to shrink a model. Some settings follow from others, and must then be left out."""
    cls = getattr(transformers, CLASSES[model_type])
    default = cls.config_class()
    for keep in (
        "",
        r".*_types|.*block_type|.*_layers_.*",
        r".*head_dim",
        r".*(key_value|kv)_heads",
    ):
        settings = shrunk(default, keep) | SETTINGS.get(model_type, {})
        yield cls, copy.deepcopy(settings)


def build(model_type: str) -> Any:
    """Return a tiny model whose stock code runs, or raise the first error on the way to one."""
    errors = []
    for cls, settings in candidates(model_type):
        try:
            with torch.device("meta"):
                weights = cls(cls.config_class(**copy.deepcopy(settings))).num_parameters()
            if weights > MOST_WEIGHTS:
                raise ValueError(f"it still has {weights} weights")
            torch.manual_seed(0)
            model = cls(cls.config_class(**settings)).float().eval()
            for weight in model.parameters():
                # Ones and zeros would hide a wrong formula, and small weights a wrong activation.
                weight.data.add_(torch.randn_like(weight), alpha=0.1 if weight.dim() == 1 else 0.05)
            return model, results(model)
        except Exception as error:
            errors.append(error)
    raise errors[0]


def results(model: Any) -> dict[str, Any]:
    """Run a padded batch forward and backward; then try generation, and bf16."""
    tokens = torch.randint(3, WORDS - 1, (2, 9), generator=torch.Generator().manual_seed(1))
    inputs = {
        "input_ids": tokens,
        "attention_mask": (torch.arange(9) >= torch.tensor([[0], [2]])).long(),
    }
    logits = model(**inputs, use_cache=False).logits[:, 2:]
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def gradients() -> torch.Tensor:
        found = torch.autograd.grad(logits.logsumexp(-1).sum(), weights, allow_unused=True)
        return torch.cat([each.flatten() for each in found if each is not None])

    def generation() -> torch.Tensor:
        options = {
            "min_new_tokens": 3,
            "max_new_tokens": 3,
            "do_sample": False,
            "output_logits": True,
        }
        return torch.stack(model.generate(**inputs, **options, return_dict_in_generate=True).logits)

    def bf16() -> torch.dtype:
        with torch.no_grad():
            return copy.deepcopy(model).bfloat16()(**inputs, use_cache=False).logits.dtype

    found = {"logits": logits.detach()}
    for check in (gradients, generation, bf16):
        try:
            found[check.__name__] = check()
        except Exception as error:
            found[check.__name__] = error
    return found


def _inputs(batch: Any, *more: str) -> dict[str, Any]:
    return {name: batch[name] for name in ("input_ids", "position_ids", *more)} | {
        "use_cache": False
    }


def packed_logits(model: Any, source: str) -> Any:
    """Return the logits of `DOCUMENTS` in a row, or the error. `source` gives the boundaries."""
    options = {"return_seq_idx": True, "return_flash_attn_kwargs": True}
    collate = transformers.DataCollatorWithFlattening(**options)
    batch = collate([{"input_ids": document} for document in DOCUMENTS])
    try:
        with torch.no_grad():
            if source == "alone":
                rows = (model(**_inputs(collate([{"input_ids": x}]))) for x in DOCUMENTS)
                return torch.cat([row.logits for row in rows], 1)
            return model(**_inputs(batch, source)).logits
    except Exception as error:
        return error


def is_causal(model: Any) -> bool:
    tokens = torch.tensor(DOCUMENTS[:1])
    with torch.no_grad():
        whole, part = (model(input_ids=x, use_cache=False).logits for x in (tokens, tokens[:, :3]))
    return distance(whole[:, :3], part) <= TOLERANCE


def packing(model: Any, stock: Any) -> tuple[str, list[str]]:
    """Tell what becomes of packed documents, and for which form of the boundaries they leak."""
    alone, outcome, leaks = packed_logits(stock, "alone"), APART, []
    for source in ("position_ids", "seq_idx", "cu_seq_lens_q"):
        ours, theirs = packed_logits(model, source), packed_logits(stock, source)
        if torch.is_tensor(alone) and distance(ours, alone) <= TOLERANCE:
            continue
        if isinstance(ours, ValueError) and "cannot take a packed batch" in str(ours):
            outcome = RAISES
        elif not is_causal(stock) and distance(ours, theirs) <= TOLERANCE:
            outcome = NOT_CAUSAL
        else:
            leaks.append(f"packing by {source}: {ours if isinstance(ours, Exception) else 'leaks'}")
    return outcome, leaks


def fusing(model: Any) -> tuple[bool, list[str]]:
    """Tell whether the loss is fused, and whether that changes it or the head's gradient."""
    tokens, outputs = torch.tensor(DOCUMENTS[:1]), []
    if pypto_ops.patch(model, [], fused_loss=True).skipped:
        return False, []
    for fused_loss in (False, True):
        pypto_ops.patch(model, [], fused_loss=fused_loss)
        torch.manual_seed(0)
        output = model.train()(input_ids=tokens, labels=tokens, use_cache=False)
        (gradient,) = torch.autograd.grad(output.loss, model.get_output_embeddings().weight)
        outputs.append((output.loss.detach(), gradient))
    is_same = output.logits is None and max(map(distance, *outputs)) <= TOLERANCE
    return True, [] if is_same else ["the fused loss"]


def distance(ours: Any, stock: Any) -> float:
    """Return the relative difference of two results. What stock itself fails is not compared."""
    if not (torch.is_tensor(ours) and torch.is_tensor(stock)):
        return 0 if isinstance(stock, Exception) or ours is stock else math.inf
    if not torch.equal(ours.isfinite(), stock.isfinite()):
        return math.inf
    ours, stock = ours.nan_to_num(0, 0, 0), stock.nan_to_num(0, 0, 0)
    return float((ours - stock).norm() / stock.norm().clamp(min=1e-30))


class Calls(TorchDispatchMode):
    """Collects the names of our ops that run."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "pypto":
            self.names.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


class Comparison(NamedTuple):
    """The ops that ran, the checks that differed, and those that the stock model itself fails."""

    ops: tuple[str, ...]
    different: list[str]
    untried: list[str]
    packs: str = APART
    fuses: bool = False


def compare(model: Any, stock: dict[str, Any]) -> Comparison:
    original = copy.deepcopy(model)
    pypto_ops.patch(model)
    with Calls() as calls:
        ours = results(model)
    far = {name: gap for name in stock if (gap := distance(ours[name], stock[name])) > TOLERANCE}
    if far:
        # Some random models magnify rounding. Moving each weight by an ulp shows by how much.
        for _ in range(3):
            nudged = copy.deepcopy(original)
            for weight in nudged.parameters():
                weight.data.mul_(1 + 2**-23 * torch.randn_like(weight).sign())
            noise = results(nudged)
            far = {k: gap for k, gap in far.items() if not gap < 4 * distance(noise[k], stock[k])}
    with calls, torch.no_grad():
        model(input_ids=torch.tensor([[3, 4, 5]]), use_cache=False)
    gaps = [f"{k}: {gap if torch.is_tensor(ours[k]) else repr(ours[k])}" for k, gap in far.items()]
    (packs, leaks), (fuses, losses) = packing(model, original), fusing(model)
    return Comparison(
        tuple(op for op in OPS if op in calls.names),
        [*gaps, *leaks, *losses],
        [name for name, result in stock.items() if isinstance(result, Exception)],
        packs,
        fuses,
    )


def table(outcomes: dict[str, Comparison], unbuilt: list[str]) -> str:
    groups = defaultdict(list)
    for name, outcome in outcomes.items():
        marks = "†" * bool(outcome.untried) + "‡" * (not outcome.fuses)
        groups[tuple(op for op in MAIN_OPS if op in outcome.ops)].append(name + marks)
    rows = (
        f"| {', '.join(f'`{op}`' for op in ops) or 'none of these'} | {', '.join(names)} |\n"
        for ops, names in sorted(groups.items(), key=lambda group: (-len(group[0]), group[0]))
    )
    refusing, bidirectional = (
        ", ".join(name for name, outcome in outcomes.items() if outcome.packs == kind) or "none"
        for kind in (RAISES, NOT_CAUSAL)
    )
    return (
        f"With transformers {transformers.__version__}, all {len(outcomes)} models matched.\n\n"
        f"| Main ops used | Model types |\n|---|---|\n{''.join(rows)}\n"
        "† The unpatched model fails a gradient, generation or bf16 check at this size.\n\n"
        "‡ The model has no [fused loss](fine-tuning.md#fused-loss).\n\n"
        "All keep [packed documents](fine-tuning.md#packed-sequences) apart, except models that "
        f"reject them ({refusing}) or are not causal ({bidirectional}).\n\n"
        f"These do not run at a tiny size, so are untested: {', '.join(unbuilt) or 'none'}.\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE", help="default: all")
    parser.add_argument("--publish", action="store_true", help="rewrite docs/models.md's table")
    options = parser.parse_args()
    if unknown := set(options.types) - set(CLASSES):
        parser.error(f"no such model type: {', '.join(unknown)}")
    if options.publish and options.types:
        parser.error("--publish takes all models")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    torch.set_num_threads(1)
    outcomes, unbuilt = {}, []
    for name in options.types or sorted(CLASSES):
        try:
            built = build(name)
        except Exception as error:
            unbuilt.append(name)
            print(name, f"does not run as stock: {error!r:.200}", flush=True)
            continue
        try:
            outcomes[name] = compare(*built)
        except Exception as error:
            outcomes[name] = Comparison((), [f"{error!r:.200}"], [])
        ops, different, untried, packs, fuses = outcomes[name]
        notes = [*(f"DIFFERS in {x}" for x in different), *(f"(no stock {x})" for x in untried)]
        print(name, *ops, f"({packs})", *["(fused loss)"] * fuses, *notes, flush=True)
    if failed := [name for name, outcome in outcomes.items() if outcome.different]:
        sys.exit(f"These differ: {', '.join(failed)}")
    if options.publish:
        head, marker, _ = PAGE.read_text().partition("<!-- models -->\n")
        PAGE.write_text(head + marker + table(outcomes, unbuilt))


if __name__ == "__main__":
    main()

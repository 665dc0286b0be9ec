"""The ways to call a model. Each returns, by name, the values that the twins must agree on."""

import copy
import inspect
import io
import pickle
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers

from ..conftest import VOCABULARY
from .scene import Void


class Call(NamedTuple):
    run: Callable
    needs: frozenset
    # Edits may ask for `cache` and `generate`. `coarse` is as for an edit, `packed` compares with
    # each document alone, and `unseen` runs where no dispatch mode can count the ops.
    tags: frozenset
    weight: float


CALLS = {}
LENGTHS = 4, 1, 6, 3


def call(needs="", tags="", weight=1):
    def register(function):
        sets = frozenset(needs.split()), frozenset(tags.split())
        CALLS[function.__name__] = Call(function, *sets, weight)
        return function

    return register


def _tokens(scene, rows=2, length=9):
    generator = torch.Generator().manual_seed(scene.random.randrange(1000))
    return torch.randint(1, VOCABULARY - 1, (rows, length), generator=generator)


def _padded(scene, on_left=True):
    tokens = _tokens(scene)
    mask = torch.ones_like(tokens)
    mask[1, slice(3) if on_left else slice(-3, None)] = 0
    # The pad token's embedding is zero, which would leave a router to choose among exact ties.
    return {"input_ids": tokens, "attention_mask": mask}


def _batch(scene):
    return _padded(scene) if scene.flip() else {"input_ids": _tokens(scene, scene.choose([1, 2]))}


def _gradients(scene, loss):
    loss.backward()
    named = scene.model.named_parameters()
    return {"loss": loss} | {f"gradient of {k}": p.grad for k, p in named if p.grad is not None}


@call(weight=2)
def forward(scene):
    with scene.choose([torch.no_grad, torch.inference_mode, torch.enable_grad])():
        return {"logits": scene.model(input_ids=_tokens(scene)).logits}


@call("transformers")
@torch.no_grad()
def padded(scene):
    return {"logits": scene.model(**_padded(scene, scene.flip())).logits}


@call("transformers")
@torch.no_grad()
def hidden_states(scene):
    states = scene.model(**_batch(scene), output_hidden_states=True).hidden_states
    return {f"hidden state {index}": state for index, state in enumerate(states)}


@call("keys", weight=0.7)
@torch.no_grad()
def one_document(scene):
    """These rows look packed, but have to be read as stock reads them."""
    ends = torch.tensor([0, 10], dtype=torch.int32)
    options = [
        {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends},
        {"position_ids": torch.tensor([[0, 1, 2, 3, 4, 5, 3, 4, 5, 6]])},
        {"position_ids": torch.arange(10)[None] // 4},
    ]
    return {"logits": scene.model(input_ids=_tokens(scene, 1, 10), **scene.choose(options)).logits}


@call("transformers", weight=0.3)
@torch.no_grad()
def one_declared_document(scene):
    inputs = {"cu_seq_lens_q": torch.tensor([0, 9]), "use_cache": False}
    return {"logits": scene.model(input_ids=_tokens(scene, 1), **inputs).logits}


@call(weight=3)
def training(scene):
    inputs = _padded(scene, on_left=False) if scene.flip() else {"input_ids": _tokens(scene)}
    labels = inputs["input_ids"].masked_fill(inputs.get("attention_mask", torch.ones(1)) == 0, -100)
    return _gradients(scene, scene.model.train()(**inputs, labels=labels, use_cache=False).loss)


@call("transformers")
def checkpointing(scene):
    scene.base.gradient_checkpointing_enable({"use_reentrant": scene.flip()})
    return training(scene)


@call(weight=0.5)
def two_steps(scene):
    training(scene)
    torch.optim.SGD(scene.model.parameters(), lr=0.02).step()
    scene.midway()
    return training(scene)


@call(tags="coarse", weight=0.7)
def autocast(scene):
    with torch.autocast("cpu", torch.bfloat16):
        return forward(scene)


def _cache(scene):
    names = inspect.signature(type(scene.original).forward).parameters
    name = next(name for name in ("cache", "cache_params", "past_key_values") if name in names)
    return name, scene.make_cache and scene.make_cache(scene.base.config)


def _generate(scene, **options):
    name, cache = _cache(scene)
    options |= scene.generation | ({} if cache is None else {name: cache})
    options |= {"max_new_tokens": 4, "output_scores": True, "return_dict_in_generate": True}
    out = scene.model.generate(**_batch(scene), **options)
    # After tokens that rounding chose differently, the scores have nothing in common.
    steps = 1 if scene.is_coarse else None
    scores = {f"scores {index}": x for index, x in enumerate(out.scores[:steps])}
    if scene.is_coarse:
        return {name: x.softmax(-1).amax(-1) for name, x in scores.items()}
    return scores | {"tokens": out.sequences}


@call("decoder", "cache generate", 2)
def greedy(scene):
    return _generate(scene, do_sample=False)


@call("decoder", "cache generate", 1.5)
def sampled(scene):
    return _generate(scene, do_sample=True, temperature=0.8, top_k=40, top_p=0.9)


@call("decoder", "cache generate")
def beams(scene):
    return _generate(scene, num_beams=2, do_sample=False)


def _layers_of(cache):
    return {
        f"{name} of layer {index}": x
        for index, layer in enumerate(cache.layers)
        for name in ("keys", "values")
        if torch.is_tensor(x := getattr(layer, name, None))
    }


@call("decoder", "cache", 4)
@torch.no_grad()
def decoding(scene):
    """Between the steps, the cache is cropped, copied, reordered or looked at."""
    (name, cache), results = _cache(scene), {}
    for step, length in enumerate([3, 1, 1, scene.choose([1, 2]), 1]):
        out = scene.model(input_ids=_tokens(scene, 2, length), use_cache=True, **{name: cache})
        results[f"logits {step}"], cache = out.logits, getattr(out, name)
        action = scene.choose(["crop", "copy", "pickle", "reorder", "keep", "fork", "none"])
        if action == "crop" and all(type(x) is transformers.DynamicLayer for x in cache.layers):
            cache.crop(-1)
        elif action == "copy":
            cache = copy.deepcopy(cache)
        elif action == "pickle" and not scene.make_cache:
            cache = pickle.loads(pickle.dumps(cache))
        elif action == "reorder":
            cache.reorder_cache(torch.tensor([1, 1]))
        elif action == "keep":
            results |= {f"{key} at step {step}": x for key, x in _layers_of(cache).items()}
        elif action == "fork":
            fork = copy.copy(cache)
            fork.layers = [copy.copy(layer) for layer in cache.layers]
            results[f"fork {step}"] = scene.model(_tokens(scene, 2, 1), **{name: fork}).logits
        if step == 2:
            scene.midway()
    return results | _layers_of(cache)


@call("pages", "unseen", 0.7)
def generate_batch(scene):
    if scene.is_coarse:
        raise Void
    prompts = [_tokens(scene, 1, length)[0].tolist() for length in (1, 7, 20)]
    results = scene.model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(page_size=16, num_blocks=16, max_batch_tokens=32),
        progress_bar=False,
    )
    # Its thread starts when it likes, so hooks see other batches from run to run.
    scene.seen.clear()
    return {"tokens": torch.tensor([each.generated_tokens for each in results.values()]).view(3, 4)}


@call("decoder", "packed", 2.5)
def packed(scene):
    tokens, lengths = _tokens(scene, 1, sum(LENGTHS)), torch.tensor(LENGTHS)
    sources = {
        "position_ids": torch.cat([torch.arange(length) for length in LENGTHS])[None],
        "seq_idx": torch.repeat_interleave(lengths)[None].int(),
        "cu_seq_lens_q": torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int(),
    }
    names = scene.choose([["position_ids"], ["position_ids", "seq_idx"], list(sources)])
    # Dropout would draw other numbers for other shapes.
    has_dropout = any(isinstance(m, torch.nn.Dropout) for m in scene.original.modules())
    model = scene.model.train(scene.flip() and not has_dropout)
    options = {"use_cache": False} if scene.flip() else {}
    if scene.is_patched:
        logits = model(input_ids=tokens, **{k: sources[k] for k in names}, **options).logits
    else:
        documents = tokens.split(LENGTHS, 1)
        logits = torch.cat([model(input_ids=x, **options).logits for x in documents], 1)
    results = {"logits": logits} | _gradients(scene, logits.float().logsumexp(-1).mean())
    scene.seen.clear()
    return results


def _copied(scene, copier):
    scene.model, scene.base = copier((scene.model, scene.base))
    ways = [forward, training, *([greedy] if "decoder" in scene.traits else [])]
    return scene.choose(ways)(scene)


@call()
def after_deepcopy(scene):
    return _copied(scene, copy.deepcopy)


@call()
def after_pickle(scene):
    def copier(models):
        torch.save(models, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    return _copied(scene, copier)


@call(tags="unseen", weight=0.12)
@torch.no_grad()
def compiled(scene):
    torch.compiler.reset()
    scene.undo.callback(torch.compiler.reset)
    model = torch.compile(scene.model, backend=scene.choose(["eager", "aot_eager"]))
    inputs = {"input_ids": _tokens(scene), "use_cache": False}
    if scene.flip():
        inputs["position_ids"] = torch.arange(9)[None]
    return {"logits": model(**inputs).logits}

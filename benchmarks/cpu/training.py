"""A whole training step on 2,048 tokens in eight documents, stock and patched with a fused loss.

python -m benchmarks.cpu.training [--layers N] [--rounds N] [-k TEXT] [--record]

A step is a forward and a backward pass, in bf16 and under autocast as `Trainer` runs it, with
gradient checkpointing. It adds to gradients that exist, so its peak memory is that of activations
and temporaries. Stock Qwen3 is timed both packed and padded. Stock Qwen3.5 cannot keep packed
documents apart, and gets them padded. With fewer layers the vocabulary is smaller by the same
factor. The full depth needs 20 GB.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from itertools import chain, product, repeat
from typing import Any

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import pypto_ops
from benchmarks.cpu import records, report
from benchmarks.cpu.harness import OURS, Case, Run, keep_freed_memory
from benchmarks.cpu.models import SHAPES, build, twin

LENGTHS = 352, 171, 290, 236, 318, 203, 265, 213
PACKED, PADDED = "stock, packed", "stock, padded"
PEERS = {"Qwen3-0.6B": [PACKED, PADDED], "Qwen3.5-0.8B": [PADDED]}


def batches(lengths: tuple[int, ...]) -> dict[str, dict[str, torch.Tensor]]:
    documents = [torch.randint(1, 1000, (length,)) for length in lengths]
    packed = transformers.DataCollatorWithFlattening()([{"input_ids": x} for x in documents])
    tokens = pad_sequence(documents, batch_first=True)
    padded = {"input_ids": tokens, "attention_mask": tokens != 0}
    return {PACKED: packed, PADDED: padded | {"labels": tokens.where(tokens != 0, -100)}}


def step(model: Any, inputs: Iterator[dict[str, torch.Tensor]]) -> None:
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**next(inputs), use_cache=False).loss
    loss.backward()


def contenders(
    name: str, lora: bool, layers: int | None, peers: list[str], memory: bool
) -> dict[str, Run]:
    stock = build(name, torch.bfloat16, layers).train()
    stock.activation_checkpointing_enable()
    if lora:
        stock = peft.get_peft_model(stock, peft.LoraConfig(r=8, target_modules="all-linear"))
    model = twin(stock)
    pypto_ops.patch(model, strict=True, fused_loss=True)
    # A step is long, so the first call, which makes the gradients and is not measured, is short.
    whole, first = batches(LENGTHS), batches((8, 8) if memory else (128, 128))
    if not memory:
        # No timed step then pays for fresh pages. Stock holds 14 bytes for each logit.
        keep_freed_memory()
        tokens = max(whole[peer]["input_ids"].numel() for peer in peers)
        torch.ones(16 * tokens * stock.config.vocab_size + (1 << 30), dtype=torch.uint8)

    def run(model: Any, kind: str) -> Run:
        return partial(step, model, chain([first[kind]], repeat(whole[kind])))

    return {OURS: run(model, PACKED)} | {peer: run(stock, peer) for peer in peers}


def cases(layers: int | None = None, rounds: int = 1) -> Iterator[Case]:
    for memory, name, lora in product((True, False), SHAPES, (False, True)):
        peers = PEERS[name][:1] if memory else PEERS[name]  # Padding only adds to the memory.
        depth = f", {layers} layers" if layers else ""
        title = (
            f"{name} {'LoRA' if lora else 'full'} step{depth}{', memory' if memory else ', time'}"
        )
        setup = partial(contenders, name, lora, layers, peers, memory)
        yield Case(
            title, setup, {"|".join(peers): 2 if memory else 1.3}, rounds, memory, large=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, help="default: all; Qwen3.5 repeats after 4")
    parser.add_argument("--rounds", type=int, default=1, help="timed steps for each contender")
    parser.add_argument("-k", default="", metavar="TEXT", help="only cases with this in their name")
    parser.add_argument("--record", action="store_true", help="store the results in recorded/")
    options = parser.parse_args()
    if options.record and options.layers:
        parser.error("--record takes the full depth")
    print(records.machine(), flush=True)
    chosen = list(cases(options.layers, options.rounds))
    for case in (case for case in chosen if options.k in case.name):
        record = records.Record.measure(case)
        print(report.row(record), flush=True)
        if options.record:
            records.store("training", record, (case.name for case in chosen))


if __name__ == "__main__":
    main()

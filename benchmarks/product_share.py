"""python -m benchmarks.product_share [--record]: how much of Qwen4's time its products take."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import pages
from benchmarks.cpu import models
from benchmarks.cpu.harness import THREADS, Run, measure

PAGE = pages.CPU_PAGE
NAME, ROUNDS = "Qwen4-0.8B", 9
COLUMNS = "Stock", "Its products alone", "Patched", "The products on our `linear`"


def prefill(model: Any, stock: Any) -> Run:
    return partial(torch.no_grad()(model), models.prompt(), use_cache=True, logits_to_keep=1)


def products_of(run: Run, model: Any) -> list[tuple[Tensor, Tensor]]:
    """The input and the weight of each linear layer, but for the indexers', which we spare."""
    found = []
    hooks = [
        part.register_forward_pre_hook(lambda part, x: found.append((x[0], part.weight)))
        for name, part in model.named_modules()
        if isinstance(part, nn.Linear) and "indexer" not in name
    ]
    run()
    for hook in hooks:
        hook.remove()
    # Like inputs are one tensor, since a model's own are still in the cache when they are read.
    inputs = {x.shape: x.flatten(0, -2).contiguous() for x, _ in found}
    return [(inputs[x.shape], weight) for x, weight in found]


def row(label: str, start: Callable[[Any, Any], Run], layers: int | None) -> str:
    patched, stock = models.contenders(NAME, torch.bfloat16, layers).values()
    products = products_of(run := start(stock, stock), stock)

    @torch.no_grad()
    def multiply(linear: Any) -> None:
        for operands in products:
            linear(*operands)

    theirs, ours = (partial(multiply, f) for f in (nn.functional.linear, torch.ops.pypto.linear))
    runs = run, theirs, start(patched, stock), ours
    seconds = measure(dict(zip(COLUMNS, runs, strict=True)), ROUNDS)
    cells = [f"{1e3 * each:.0f}" for each in seconds.values()]
    return f"| {label} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true", help=f"rewrite the table in {PAGE}")
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    lines = [f"| Milliseconds | {' | '.join(COLUMNS)} |", "|---|" + "--:|" * len(COLUMNS)]
    lines += row("Prefill, 4 layers", prefill, 4), row("A decoded token", models.decoder, None)
    print(*lines, sep="\n")
    if options.record:
        pages.write({PAGE: pages.filled(PAGE, {"products": lines})})


if __name__ == "__main__":
    main()

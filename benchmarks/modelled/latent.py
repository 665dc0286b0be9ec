"""Latent attention with DeepSeek-V3's heads, for one token of each sequence."""

from typing import Any

from benchmarks.modelled._chosen_rivals import latent_arguments, paged_arguments, slots
from benchmarks.modelled.harness import Case, Published
from benchmarks.modelled.sparse import KEYS, VENDOR
from pypto_ops.charges import LEAST_CYCLES
from pypto_ops.kernels.attention.latent_attention import latent_attention
from pypto_ops.kernels.attention.paged_latent_attention import paged_latent_attention

SEEN = 2048
# The two products with the up-projection, by the number of tokens: see ./README.md.
PRODUCTS = {1: (106_751, 111_397), 16: (136_147, 145_380)}


def vendor(tokens: int) -> list[Published]:
    count = VENDOR[tokens] + sum(each - LEAST_CYCLES for each in PRODUCTS[tokens])
    return [Published("the vendor's, with both products", count, at_most=1)]


def chosen(batch: int, heads: int = 128) -> Case:
    def arguments() -> list[Any]:
        indices = slots(batch, SEEN).view(batch, 1, SEEN)
        return [*latent_arguments(batch, KEYS, heads), None, None, indices]

    name = f"latent_attention bf16 [{batch}, {heads}, 192], {SEEN} slots"
    against = vendor(batch) if heads == 128 else []
    return Case(name, latent_attention, arguments, against, tested=not against)


CASES = [
    chosen(1, heads=2),
    chosen(1),
    chosen(16),
    Case(
        f"latent_attention bf16 [1, 128, 192], {SEEN} keys",
        latent_attention,
        lambda: [*latent_arguments(1, SEEN), None, None, None],
        vendor(1),
    ),
    Case(
        f"paged_latent_attention bf16 [1, 128, 192], {SEEN} keys",
        paged_latent_attention,
        lambda: [*paged_arguments(1, SEEN), None, None],
        vendor(1),
    ),
]

"""Sparse attention and its indexer, with the heads of Qwen4 and of DeepSeek-V3.2."""

from functools import partial
from typing import Any

from benchmarks.modelled._chosen_rivals import indexer_arguments, scored, slots
from benchmarks.modelled._rivals import bf16
from benchmarks.modelled.harness import Case, OpByOp, Published
from pypto_ops.kernels.attention.sparse_attention import sparse_attention
from pypto_ops.kernels.attention.sparse_attention_backward import sparse_attention_backward
from pypto_ops.kernels.attention.top_keys import top_keys

# Query heads, key heads, a key's size, a value's, and slots. DeepSeek's queries are absorbed.
QWEN, DEEPSEEK, SMALL = (16, 2, 256, 256, 2051), (128, 1, 576, 512, 2048), (4, 2, 16, 16, 19)
KEYS = 4096
# By the number of queries. ./README.md has the method.
VENDOR = {1: 85_927, 16: 215_473}


def arguments(queries: int, heads: int, key_heads: int, *sizes: int) -> list[Any]:
    caches = (bf16(1, key_heads, KEYS, size) for size in sizes[:2])
    query = bf16(1, queries, heads, sizes[0]).transpose(1, 2)
    return [query, *caches, slots(queries, sizes[2]), None]


def described(queries: int, sizes: tuple[int, ...]) -> str:
    return f"bf16 [{queries}, {sizes[0]}, {sizes[2]}], {sizes[4]} slots"


def forward(queries: int, sizes: tuple[int, ...]) -> Case:
    vendor = [Published("the vendor's", VENDOR[queries], at_most=1)] if sizes == DEEPSEEK else []
    name, made = (
        f"sparse_attention {described(queries, sizes)}",
        partial(arguments, queries, *sizes),
    )
    return Case(name, sparse_attention, made, vendor, tested=sizes == SMALL)


def backward(queries: int, sizes: tuple[int, ...]) -> Case:
    def made() -> list[Any]:
        given = arguments(queries, *sizes)
        return [given[0], *given]

    name = f"sparse_attention backward {described(queries, sizes)}"
    return Case(name, sparse_attention_backward, made, tested=sizes == SMALL)


def indexer(keys: int, heads: int, size: int, count: int, tested: bool = False) -> Case:
    name = f"top_keys bf16 [1, {heads}, {size}], {count} of {keys} keys"
    made = partial(indexer_arguments, 1, keys, heads, size, count)
    return Case(name, top_keys, made, [] if tested else [OpByOp(scored)], tested)


CASES = [
    forward(1, SMALL),
    forward(1, QWEN),
    forward(1, DEEPSEEK),
    forward(16, DEEPSEEK),
    backward(1, SMALL),
    backward(4, QWEN),
    indexer(300, 128, 16, 24, tested=True),
    indexer(8192, 64, 128, 2048),
]

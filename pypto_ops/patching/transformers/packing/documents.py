"""Represents the documents of a packed batch, and derives them from `cu_seq_lens_q`, `seq_idx` or
`position_ids`."""

from typing import Any, TypeGuard

import torch
from torch import Tensor

from pypto_ops.formulas.operands import is_ordinary

# The keyword in which a model passes its `Documents` to its delta rule layers.
KEYWORD = "pypto_documents"
# The keywords with which a caller declares the documents.
DECLARING = "cu_seq_lens_q", "seq_idx"


def is_real(x: object) -> TypeGuard[Tensor]:
    """Tell whether `x` is a plain tensor, now or in a compiled graph."""
    is_plain = type(x) is Tensor and not torch.jit.is_tracing()
    return (is_plain or torch.compiler.is_compiling()) and is_ordinary(x)


def has_values(like: object) -> TypeGuard[Tensor]:
    """Tell whether `like` is a non-empty batch of tokens, whose documents can be found."""
    return is_real(like) and like.dim() >= 2 and like.numel() > 0


def index_of(starts: Tensor) -> Tensor:
    return torch.nn.functional.pad(starts.long(), (1, 0)).cumsum(1)


class Documents:
    """The documents of a batch. A new one begins wherever `starts[row, token - 1]` is true.

    Compiled code allocates for `most` documents per row. If that is None, it reads the count from
    the tensor.
    """

    def __init__(self, starts: Tensor, most: int | None, are_stocks: bool = False) -> None:
        self.starts, self.most = starts, most
        # Whether transformers' masks find the same documents by themselves.
        self.are_stocks = are_stocks
        # [batch, tokens]: each token's document within its row.
        self.index = index_of(starts)
        # The ops read offsets on the host. One copy here saves a synchronisation in each layer.
        index = self.index.cpu()
        count: Any = most if most and torch.compiler.is_compiling() else index.max().item() + 1
        torch._check(count >= 1)
        lengths = index.new_zeros(index.shape[0], count + 1)
        self.offsets = lengths.scatter_add(1, index + 1, torch.ones_like(index)).cumsum(1)
        self.runs: tuple[Documents, Tensor | None] | None = None

    def is_single(self) -> Tensor:
        """Tell for each token whether it is a whole document."""
        edges = torch.nn.functional.pad(self.starts, (1, 1), value=True)
        return edges[:, :-1] & edges[:, 1:]

    def find_runs(self) -> None:
        """Set `runs` to merged documents for the delta rule, and a mask of the restarts inside
        them.

        The op keeps a state for each document, and padding whose positions are all 0 counts as one
        document per token. So consecutive one-token documents are merged, and the state is erased
        at each of their tokens instead.
        """
        is_single = self.is_single()
        joined = is_single[:, :-1] & is_single[:, 1:]
        restarts = torch.nn.functional.pad(joined, (1, 0))
        is_needed = torch.compiler.is_compiling() or bool(joined.any())
        # If `most` allows one document per token, compiled code would allocate that many states.
        most = self.most if self.most is not None and self.most < self.index.shape[1] else None
        self.runs = Documents(self.starts & ~joined, most), restarts if is_needed else None

    def positions(self) -> Tensor:
        """Return each token's position in its document."""
        first = self.offsets.to(self.index.device).gather(1, self.index)
        return torch.arange(self.index.shape[1], device=first.device) - first


def _starts_from_lengths(ends: Tensor, batch: int, tokens: int) -> Tensor:
    """`ends` counts tokens across all rows. A document that spans rows is split at the row's end,
    and any tokens after the last document, such as padding, form one more."""
    rule = "cu_seq_lens_q must rise from 0 to at most the number of tokens in the batch"
    if ends.dim() != 1 or ends.shape[0] < 2 or ends.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{rule}, as a vector of integers; got {ends.dtype} {list(ends.shape)}")
    is_right = (ends[0] == 0) & (ends[-1] <= batch * tokens) & (ends.diff() >= 0).all()
    if torch.compiler.is_compiling():
        torch._assert_async(is_right, rule)
    elif not is_right:
        raise ValueError(f"{rule}, {batch * tokens}; got {ends}")
    marks = ends.new_zeros(batch * tokens + 1).index_fill(0, ends.long(), 1)
    return marks[:-1].view(batch, tokens)[:, 1:] != 0


def are_declared(keywords: dict[str, Any]) -> bool:
    return any([keywords.get(name) is not None for name in DECLARING])


def declared_starts(keywords: dict[str, Any], like: Tensor) -> tuple[Tensor, int]:
    """Return the starts that `keywords` declare, and an upper bound on the documents in a row."""
    batch, tokens = like.shape[:2]
    for name in DECLARING:
        if not isinstance(keywords.get(name), (Tensor, type(None))):
            raise TypeError(f"{name} must be a tensor, not {type(keywords[name]).__name__}")
    if (ends := keywords.get("cu_seq_lens_q")) is not None:
        return _starts_from_lengths(ends, batch, tokens).to(like.device), ends.shape[0]
    index = keywords["seq_idx"]
    if index.dim() != 2 or index.shape[1] != tokens or index.shape[0] not in (1, batch):
        raise ValueError(f"seq_idx must have shape [{batch}, {tokens}], got {list(index.shape)}")
    return (index.diff() != 0).expand(batch, -1).to(like.device), tokens


def plain_starts(positions: Tensor, is_training: bool) -> Tensor:
    """Return the starts in rows that are clearly packed: each position is the previous one plus 1,
    or the row's minimum. Outside training, the positions must also decrease at least once."""
    steps = positions.diff()
    returns = positions[:, 1:] == positions.amin(1, keepdim=True)
    is_plain = (returns | (steps == 1)).all(1, keepdim=True)
    return returns & (is_plain if is_training else is_plain & (steps < 0).any(1, keepdim=True))

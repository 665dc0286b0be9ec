"""Where the documents of a packed batch begin, from whichever input says so."""

from typing import Any

import torch
from torch import Tensor

from pypto_ops.formulas.operands import is_ordinary

# The keyword by which a model hands its `Documents` to the layers of a delta rule.
KEYWORD = "pypto_documents"
# The keywords with which a caller declares the documents.
DECLARING = "cu_seq_lens_q", "seq_idx"


def is_real(x: Any) -> bool:
    """Tell whether `x` is a plain tensor, now or in a compiled graph."""
    is_plain = type(x) is Tensor and not torch.jit.is_tracing()
    return (is_plain or torch.compiler.is_compiling()) and is_ordinary(x)


def has_values(like: Any) -> bool:
    """Tell whether these inputs' documents can be found."""
    return is_real(like) and like.dim() >= 2 and like.numel() > 0


def index_of(starts: Tensor) -> Tensor:
    return torch.nn.functional.pad(starts.long(), (1, 0)).cumsum(1)


class Documents:
    """The documents of a batch whose rows have a new one wherever `starts[:, token - 1]` is true.

    Traced code has room for `most` documents in a row. Without that, it waits to count them.
    """

    def __init__(self, starts: Tensor, most: int | None, are_stocks: bool = False) -> None:
        self.starts, self.most = starts, most
        # Whether transformers' masks find the same documents by themselves.
        self.are_stocks = are_stocks
        # [batch, tokens]: each token's document within its row.
        self.index = index_of(starts)
        # The ops read offsets on the host, so one copy here spares each layer a wait.
        index = self.index.cpu()
        count: Any = most if most and torch.compiler.is_compiling() else index.max().item() + 1
        torch._check(count >= 1)
        lengths = index.new_zeros(index.shape[0], count + 1)
        self.offsets = lengths.scatter_add(1, index + 1, torch.ones_like(index)).cumsum(1)
        self.runs: tuple[Documents, Tensor | None] = None  # type: ignore[assignment]

    def is_single(self) -> Tensor:
        """Tell for each token whether it is a whole document."""
        edges = torch.nn.functional.pad(self.starts, (1, 1), value=True)
        return edges[:, :-1] & edges[:, 1:]

    def find_runs(self) -> None:
        """Set `runs` to fewer documents for a delta rule, and the tokens inside them that restart.

        The rule has a state for each document, and padding whose positions are all 0 is a document
        a token. So such documents are joined, and the state forgets all at each of their tokens.
        """
        is_single = self.is_single()
        joined = is_single[:, :-1] & is_single[:, 1:]
        restarts = torch.nn.functional.pad(joined, (1, 0))
        is_needed = torch.compiler.is_compiling() or bool(joined.any())
        # With room for a document a token, a traced rule would have as many states.
        most = self.most if self.most is not None and self.most < self.index.shape[1] else None
        self.runs = Documents(self.starts & ~joined, most), restarts if is_needed else None

    def positions(self) -> Tensor:
        """Return each token's position in its document."""
        first = self.offsets.to(self.index.device).gather(1, self.index)
        return torch.arange(self.index.shape[1], device=first.device) - first


def _starts_from_lengths(ends: Tensor, batch: int, tokens: int) -> Tensor:
    """`ends` counts the tokens of all rows in turn. A document that spans rows is cut there, and
    what follows the last, such as padding, is one more."""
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
    """Return the starts that `keywords` name for inputs `like` these, and the most in a row."""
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
    """Return the starts in the rows that are plainly packed: each step is +1, or a return to the
    row's least position. Outside training the row must also fall at least once."""
    steps = positions.diff()
    returns = positions[:, 1:] == positions.amin(1, keepdim=True)
    is_plain = (returns | (steps == 1)).all(1, keepdim=True)
    return returns & (is_plain if is_training else is_plain & (steps < 0).any(1, keepdim=True))

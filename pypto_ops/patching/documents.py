"""Where the documents of a packed batch begin, from whichever input says so."""

from typing import Any

import torch
from torch import Tensor

# The keyword by which a model hands its `Documents` to the layers of a delta rule.
KEYWORD = "pypto_documents"
# Marks the code that was edited for packed sequences. Unlike an op, it is not chosen or reported.
PACKING = "packing"
# The keywords with which a caller declares the documents.
_NAMES = "cu_seq_lens_q", "seq_idx"


class Documents:
    """The documents of a batch whose rows have a new one wherever `starts[:, token - 1]` is true.

    Traced code has room for `most` documents in a row. Without that, it waits to count them.
    """

    def __init__(self, starts: Tensor, most: int | None) -> None:
        # [batch, tokens]: each token's document within its row.
        self.index = torch.nn.functional.pad(starts.long(), (1, 0)).cumsum(1)
        # The ops read offsets on the host, so one copy here spares each layer a wait.
        index = self.index.cpu()
        count: Any = most if most and torch.compiler.is_compiling() else index.max().item() + 1
        torch._check(count >= 1)
        lengths = index.new_zeros(index.shape[0], count + 1)
        self.offsets = lengths.scatter_add(1, index + 1, torch.ones_like(index)).cumsum(1)

    def positions(self) -> Tensor:
        """Return each token's position in its document."""
        first = self.offsets.to(self.index.device).gather(1, self.index)
        return torch.arange(self.index.shape[1], device=first.device) - first


def _starts_from_lengths(ends: Tensor, batch: int, tokens: int) -> Tensor:
    """`ends` counts the tokens of all rows in turn. A document that spans rows is cut there."""
    rule = "cu_seq_lens_q must rise from 0 to the number of tokens in the batch"
    if ends.dim() != 1 or ends.shape[0] < 2 or ends.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{rule}, as a vector of integers; got {ends.dtype} {list(ends.shape)}")
    is_right = (ends[0] == 0) & (ends[-1] == batch * tokens) & (ends.diff() >= 0).all()
    if torch.compiler.is_compiling():
        torch._assert_async(is_right, rule)
    elif not is_right:
        raise ValueError(f"{rule}, {batch * tokens}; got {ends}")
    marks = ends.new_zeros(batch * tokens + 1).index_fill(0, ends.long(), 1)
    return marks[:-1].view(batch, tokens)[:, 1:]


def _steps(values: Tensor, name: str, batch: int, tokens: int) -> Tensor:
    if values.dim() != 2 or values.shape[1] != tokens or values.shape[0] not in (1, batch):
        raise ValueError(f"{name} must have shape [{batch}, {tokens}], got {list(values.shape)}")
    return values.diff().expand(batch, -1)


def _restarts(positions: Tensor) -> Tensor:
    """Tell for each step whether it falls, or repeats the row's least position.

    The second is what follows a document of one token.
    """
    return (positions.diff() < 0) | (positions[..., 1:] == positions.amin(-1, keepdim=True))


def are_declared(keywords: dict[str, Any]) -> bool:
    return any([keywords.get(name) is not None for name in _NAMES])


def from_keywords(keywords: dict[str, Any], like: Tensor, most: int | None) -> Documents:
    """Return the documents that `keywords` name, for hidden states `like` these."""
    batch, tokens = like.shape[:2]
    for name in _NAMES:
        if not isinstance(keywords.get(name), (Tensor, type(None))):
            raise TypeError(f"{name} must be a tensor, not {type(keywords[name]).__name__}")
    if (ends := keywords.get("cu_seq_lens_q")) is not None:
        starts, most = _starts_from_lengths(ends, batch, tokens), ends.shape[0] - 1
    else:
        starts = _steps(keywords["seq_idx"], "seq_idx", batch, tokens) != 0
    return Documents(starts.to(like.device), most)


def from_positions(
    positions: Tensor, like: Tensor, most: int | None, has_cache: bool
) -> Documents | None:
    """Return the documents that `position_ids` show, or None if each row is known to be one.

    Without a cache, transformers' masks start a document at any step but +1. With one they never
    do, so there only a restart counts, and positions that skip ahead or stand still keep their
    meaning.
    """
    steps = _steps(positions, "position_ids", *like.shape[:2])
    starts = _restarts(positions).expand_as(steps) if has_cache else steps != 1
    # Under vmap, only the tensor of all samples can be branched on.
    if not torch.compiler.is_compiling() and not torch.func.debug_unwrap(starts).any():
        return None
    return Documents(starts.to(like.device), most)

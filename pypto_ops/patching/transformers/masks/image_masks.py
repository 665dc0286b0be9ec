"""Gemma's lazy mask for a prompt with images. It is causal, except that the tokens of one image all
see each other."""

from typing import NamedTuple

import torch
from torch import Tensor

from pypto_ops.patching.transformers.masks.masks import Causal, attend_after


class Span(NamedTuple):
    """The tokens of one image, or the text between two."""

    start: int
    end: int
    is_image: bool


def spans_of(images: Tensor) -> list[list[Span]] | None:
    """Return each row's spans, or None if the tokens of some image are not contiguous.

    `images` has the number of each token's image, and is negative for text.
    """
    rows = []
    for row in images.cpu().clamp(min=-1):
        numbers, lengths = row.unique_consecutive(return_counts=True)
        if len(own := numbers[numbers >= 0]) != len(own.unique()):
            return None
        ends = lengths.cumsum(0)
        rows.append([*map(Span, (ends - lengths).tolist(), ends.tolist(), (numbers >= 0).tolist())])
    return rows


class WithImages(Causal):
    """The boolean mask `text` of a whole prompt, plus its images. The window applies to both."""

    def __init__(self, text: Causal, images: Tensor, spans: list[list[Span]]) -> None:
        super().__init__(images, torch.bool, text.kept, text.window, keys=text.keys)
        self.images = torch.nn.functional.pad(images, (0, text.keys - images.shape[1]), value=-1)
        self.spans = spans

    def is_early(self, keys: Tensor) -> Tensor:
        own = self.images.gather(1, self.places)[:, None, :, None]
        return super().is_early(keys) | ((own == self.images[:, None, None]) & (own >= 0))

    def fits(self, query: Tensor, key: Tensor) -> bool:
        """Decline while compiling, since the graph would be specialised to these exact spans."""
        return not torch.compiler.is_compiling() and super().fits(query, key)

    def _of_image(
        self, span: Span, kept: Tensor | None, heads: list[Tensor], scale: float | None
    ) -> Tensor:
        query, key, value = heads
        first = 0 if self.window is None else max(span.start - self.window + 1, 0)
        mask = None if kept is None else kept[:, None, None, first : span.end]
        if self.window is not None and span.end > self.window:
            keys = torch.arange(first, span.end, device=query.device)
            is_near = keys > keys[span.start - first :, None] - self.window
            mask = is_near if mask is None else mask & is_near
        seen = (x[:, :, first : span.end] for x in (key, value))
        out: Tensor = torch.ops.pypto.attention(query, *seen, mask, False, scale)
        return out

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None,
        sinks: Tensor | None = None, softcap: float | None = None,
    ) -> Tensor:  # fmt: skip
        """Call the op once per span. A boolean mask implies SDPA, which has no sinks or cap."""
        rows: list[Tensor] = []
        past = int(self.past)
        by_row = zip(*(x.split(1) for x in (query, key, value)), strict=True)
        for row, (queries, key, value) in enumerate(by_row):
            kept = None if self.kept is None else self.kept[row : row + 1]
            spans = [x._replace(start=max(x.start, past)) for x in self.spans[row] if x.end > past]
            parts = queries.split([span.end - span.start for span in spans], 2)
            outs = (
                self._of_image(span, kept, [part, key, value], scale)
                if span.is_image
                else attend_after(span.start, part, key, value, kept, self.window, scale)
                for span, part in zip(spans, parts, strict=True)
            )
            rows += (out[0].transpose(0, 1) for out in outs)
        return torch.cat(rows).unflatten(0, (len(query), -1)).transpose(1, 2)

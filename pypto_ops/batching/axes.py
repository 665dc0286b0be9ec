"""The axes along which each op's work falls into independent parts.

An entry describes the tensor arguments in order, then the results. Axes are aligned from the right.

    ...  any number of leading batch axes
    b    the one batch axis of an op of fixed rank
    h    heads, of which some operands may have fewer, in even groups
    _    an axis that the op needs whole
    *    any number of axes that the op needs whole
    ~    before the axes: the operand broadcasts, so an axis may be absent or have size 1
    +    before the axes: the operand is added once, after a sum

Any other letter is an axis that may be split. A result is summed over the axes that it lacks.

An entry only buys speed. An op without one has `*` everywhere: vmap batches its reference, and
every rank computes all of it.
"""

from dataclasses import dataclass

from pypto_ops.core.op import Op

_QKV = "b h _ _, b h _ _, b h _ _"
_DELTA = "b _ h _, b _ h _, b _ h _, b _ h, b _ h, b h _ _"
_MHC_POST = "... _, ... _ _, ... _, ... _ _"

_TABLE = {
    "masked_fill": "~..., ~... -> ...",
    "masked_fill.Tensor": "~..., ~..., () -> ...",
    "masked_fill_": "..., ~... ->",
    "masked_fill_.Tensor": "..., ~..., () ->",
    "masked_fill_gt_": "... ->",
    "axpy": "~..., ~..., ~... -> ...",
    "axpy_": "..., ~..., ~... ->",
    "sinkhorn": "... _ _ -> ... _ _",
    "_sinkhorn_backward": "... _ _, ... _ _ -> ... _ _",
    "rms_norm": "... _, _ -> ... _",
    "_rms_norm_backward": "... _, ... _, _ -> ... _, _",
    "add_rms_norm": "... _, ~... _, _ -> ... _, ... _",
    "_add_rms_norm_backward": "... _, ... _, ... _, ~... _, _ -> ... _, _",
    "gated_rms_norm": "... _, ~... _, _ -> ... _",
    "_gated_rms_norm_backward": "... _, ... _, ~... _, _ -> ... _, ... _, _",
    "rope": "... _, ~... _, ~... _ -> ... _",
    "_rope_backward": "... _, ~... _, ~... _ -> ... _",
    "qk_norm_rope": "... _, ... _, _, _, ~... _, ~... _ -> ... _, ... _",
    "_qk_norm_rope_backward": (
        "... _, ... _, ... _, ... _, _, _, ~... _, ~... _ -> ... _, ... _, _, _"
    ),
    "swiglu": "..., ~... -> ...",
    "_swiglu_backward": "..., ..., ~... -> ..., ...",
    "attention": f"{_QKV}, ~b h _ _ -> b h _ _",
    "_attention_backward": f"b h _ _, {_QKV}, ~b h _ _ -> {_QKV}",
    "linear": "... i, o i, +o -> ... o",
    "quantized_linear": "... _, _ _, _ _, _ _, _ -> ... _",
    "_quantized_linear_backward": "... _, _ _, _ _, _ _ -> ... _",
    "_quantized_linear_scale_backward": "... _, ... _, _ _, _ _, _ _ -> _ _",
    "gated_delta_rule": f"{_DELTA} -> b _ h _, b h _ _",
    "_gated_delta_rule_backward": f"b _ h _, b h _ _, {_DELTA} -> {_DELTA}",
    "causal_conv1d": "b c _, c _, c -> b c _",
    "_causal_conv1d_backward": "b c _, b c _, c _, c -> b c _, c _, c",
    "causal_conv1d_update": "b c _, b c _, c _, c -> b c _",
    "mhc_pre": "... _ _, _ _, _, _ -> ... _, ... _ _, ... _",
    "_mhc_pre_backward": "... _, ... _ _, ... _, ... _ _, _ _, _, _ -> ... _ _, _ _, _, _",
    "mhc_post": f"{_MHC_POST} -> ... _ _",
    "_mhc_post_backward": f"... _ _, {_MHC_POST} -> {_MHC_POST}",
}

# A letter, or the place of a leading batch axis counted from the right: -1, -2 and so on.
Label = str | int
WHOLE = "_"


@dataclass(frozen=True)
class Axes:
    """The axes of one argument or result."""

    leading: bool
    named: tuple[str, ...]
    broadcasts: bool
    added_once: bool

    @classmethod
    def parse(cls, text: str) -> "Axes":
        named = tuple(word for word in text.lstrip("~+").split() if word not in ("...", "()"))
        return cls("..." in text, named, text.startswith("~"), text.startswith("+"))

    @property
    def has_batch(self) -> bool:
        """False for what the whole batch shares, such as a weight."""
        return self.leading or "b" in self.named

    def labels(self, rank: int) -> list[Label]:
        """One for each axis of a tensor of this rank."""
        if self.named == ("*",):
            return [WHOLE] * rank
        extra = rank - len(self.named)
        return [*range(-extra, 0), *self.named[max(-extra, 0) :]]


@dataclass(frozen=True)
class Signature:
    arguments: dict[int, Axes]  # by position in the schema
    results: tuple[Axes, ...]


def signature_of(op: Op) -> Signature:
    schema = op.inner._schema
    positions = [i for i, formal in enumerate(schema.arguments) if "Tensor" in str(formal.type)]
    entry = _TABLE.get(op.name, f"{'*,' * len(positions)} -> {'*,' * len(schema.returns)}")
    arguments, results = map(_parse, entry.split("->"))
    if (len(arguments), len(results)) != (len(positions), len(schema.returns)):
        raise ValueError(f"the axes of {op.name}, '{entry}', do not fit {schema}")
    return Signature(dict(zip(positions, arguments, strict=True)), results)


def _parse(side: str) -> tuple[Axes, ...]:
    return tuple(Axes.parse(text.strip()) for text in side.split(",") if text.strip())

"""The functions of torch and transformers that an op may stand in for, by their digests.

A digest is `source.digest` of code that was read and found to compute what the op computes.
Comments name the transformers releases of a digest that only some have.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from pypto_ops.patching import fused, source

_Meaning = TypeVar("_Meaning")


class Norm(NamedTuple):
    """An RMS norm's casting order, and the attributes in which it keeps its numbers."""

    style: str
    eps: str
    weight: str | None = "weight"

    def arguments(self, module: str) -> str:
        """Return source code for the `weight, eps, style` of the norm that `module` names."""
        weight = self.weight and f"{module}.{self.weight}"
        return f"{weight}, {module}.{self.eps}, {self.style!r}"


NORMS = {
    "f5c95295c0f85e5a": Norm("cast_first", "variance_epsilon"),
    "0228768f888523de": Norm("one_plus", "eps"),
    "9bb6bb8e55cf1713": Norm("cast_last", "variance_epsilon"),
    "b190813087fa1fc2": Norm("cast_first", "variance_epsilon", None),
    "8d56367c3952a861": Norm("cast_first", "eps", None),  # to 5.24
}
# Each with the condition under which its gate is SiLU.
GATED_NORMS = {
    "80995995be3e1df7": "self.activation == 'silu'",
    "402d7530e2e725b2": "True",  # to 5.13
}
SILU = {
    "aae1e0ea620ba3ea": "transformers' SiLUActivation",
    "b7c2db95aab742aa": "torch.nn.SiLU",
}
HYPER_CONNECTIONS = {
    "f1fe851bf42a0365": "from 5.20",
    "7db107ec7e8b22c3": "to 5.17",
}

# Functions, each with its counterpart that takes the same arguments.
HALF_SPLIT_ROPES = {
    "7d2dbbe609ffc2ac": fused.rope_half_split,  # over the whole head
    "641acc7da60f63de": fused.rope_half_split,  # over its first channels
}
ROPES = HALF_SPLIT_ROPES | {
    "cf4651b1c2bfc04e": fused.rope_interleaved,
    "cdf8c67372e55951": fused.rope_interleaved_by_pair,  # to 5.24
}
CONVOLUTIONS: dict[str, Callable[..., Any]] = {
    "b9b958c39f3a8383": fused.causal_conv1d_update,
    "4791814eab808f65": fused.causal_conv1d,
    "e884c7c89e0330dd": fused.causal_conv1d,  # to 5.24
}
DELTA_RULES = {
    "d132c9f1c72edc33": fused.gated_delta_rule,  # chunked
    "e684ad90b8e2be3b": fused.gated_delta_rule,  # chunked, to 5.22
    "252a20f4b0386019": fused.gated_delta_rule,  # recurrent
    "19e99c2e0299bc97": fused.gated_delta_rule,  # recurrent, to 5.22
}


def recognise(function: Any, known: Mapping[str, _Meaning], owner: type | None = None) -> _Meaning:
    """Return the entry of `known` for `function`, a method if `owner` is its class."""
    digest = source.digest(function, owner)
    if digest not in known:
        name = source.unwrap(function).__qualname__
        raise source.UnknownFormula(f"{name} has an unknown formula")
    return known[digest]

"""The cases from which an NPU's defaults are derived."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.modelled.harness.case import Case, bill_of, estimated
from pypto_ops.charges import Bill
from pypto_ops.policy import LayerSize, Work


@dataclass(frozen=True)
class Stock:
    """What runs on the case's arguments where the op is off."""

    function: Callable[..., Any]
    name: str = "stock"
    at_most: None = None

    def bill(self, case: Case) -> Bill:
        return bill_of(self.function, case.arguments, estimated)


@dataclass(frozen=True)
class Contest(Case):
    """Its one baseline is `Stock`."""

    @property
    def rival(self) -> Stock:
        (stock,) = self.against
        assert isinstance(stock, Stock)
        return stock

    def bill(self) -> Bill:
        return bill_of(self.function, self.arguments, estimated)


@dataclass(frozen=True, kw_only=True)
class Choice(Contest):
    """An op, with what its caller would tell the policy."""

    work: Work
    size: int


@dataclass(frozen=True, kw_only=True)
class LayerChoice(Contest):
    """A layer on `decoder_layers`, likewise."""

    work: tuple[str, bool]
    size: LayerSize

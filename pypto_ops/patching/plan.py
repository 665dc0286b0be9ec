"""Works out the methods that a module gets when it is patched. Like modules share one plan."""

import functools
import inspect
from types import FunctionType
from typing import Any

from torch import Tensor, fx, nn

from pypto_ops.patching import guards, source
from pypto_ops.patching.formulas import TAKEOVERS, Takeover
from pypto_ops.patching.patterns import Options
from pypto_ops.patching.rewrite import Copy

PLANS: dict[Any, "Plan"] = {}


def is_wrapper(cls: type) -> bool:
    return cls.__name__ in (
        f"{kind}{cls.__bases__[-1].__name__}" for kind in ("FSDP", "Parametrized")
    )


def declared_class(cls: Any) -> Any:
    """Return `cls` without the subclasses that we, FSDP2 and parametrisations have put on it."""
    is_added = "_pypto_stock" in vars(cls) or is_wrapper(cls)
    return declared_class(cls.__bases__[-1]) if is_added else cls


class Plan:
    """The methods of modules like `module`, and the copies that each of them chooses from."""

    def __init__(self, module: nn.Module, options: Options, takeovers: list[Takeover]) -> None:
        self.stock, self.options = declared_class(type(module)), options
        self.takeovers = {each.method: each for each in reversed(takeovers)}  # The first wins.
        self.methods: dict[str, Any] = {}
        self.copies: dict[str, list[Copy]] = {}
        self.subclass: type | None = None
        self.unreadable: str | None = None
        code = getattr(inspect.unwrap(self.stock.forward), "__code__", None)
        called = [name for name in getattr(code, "co_names", ()) if not hasattr(nn.Module, name)]
        # The batched forms of an MoE's experts reach their activation through `_apply_gate`.
        for name in dict.fromkeys(("forward", "_apply_gate", *called, *self.takeovers)):
            stock = inspect.getattr_static(self.stock, name, None)
            if isinstance(stock, FunctionType) and not isinstance(module, fx.GraphModule):
                self._add(name, stock, module)

    def _add(self, name: str, stock: FunctionType, module: nn.Module) -> None:
        copies: list[Copy] = []
        try:
            copies.append(Copy(stock, self.options, module))
            # A second copy serves the calls in which a child must be called after all.
            if copies[0].bypassed:
                copies.append(Copy(stock, self.options, module, enters_children=False))
        except source.UNREADABLE as error:
            self.unreadable = self.unreadable or str(error)
        self.copies[name] = [each for each in copies if each.ops]
        whole = self.takeovers[name].forward if name in self.takeovers else None
        choices = tuple((each.holds, each.function) for each in self.copies[name])
        plan, cls, has_kernels = self, self.stock, "_kernel_funcs" in vars(module)

        @functools.wraps(stock)
        def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            current, used = getattr(cls, name), self.__dict__.get(guards.PLAN)
            if used is not plan and used is not None and used.stock is cls:
                # A wrapper has kept this method, and the module has been patched again.
                return getattr(type(self), name)(self, *args, **kwargs)
            first = args[0] if args else next(iter(kwargs.values()), None)
            is_foreign = isinstance(first, (Tensor, fx.Proxy)) and not guards.is_ordinary(first)
            is_active = used is plan and current is stock
            if is_active and not (is_foreign or (has_kernels and guards.is_kernelized(self))):
                if whole and (result := whole(self, *args, **kwargs)) is not NotImplemented:
                    return result
                for holds, function in choices:
                    if holds(self):
                        return function(self, *args, **kwargs)
            return current(self, *args, **kwargs)

        if choices or whole:
            vars(method)["__signature__"] = inspect.signature(stock)
            self.methods[name] = method

    def __deepcopy__(self, memo: dict[int, Any]) -> "Plan":
        return self


def plan_for(module: nn.Module, options: Options) -> Plan:
    """Return the plan for `module`. Its tests catch any difference that the key leaves out."""
    fitting = (t for t in TAKEOVERS if t.op in options.ops and t.concerns(module))
    takeovers = [t for t in fitting if not t.obstacle(module)]
    outline = tuple(
        (
            declared_class(type(m)),
            *(v for k, v in vars(m).items() if type(v) is str and k[0] != "_"),
        )
        for m in (module, *module.children())
    )
    if (key := (outline, options, *takeovers)) not in PLANS:
        PLANS[key] = Plan(module, options, takeovers)
    return PLANS[key]

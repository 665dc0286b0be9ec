"""What an edit works with: one twin, its random choices, and a record of what to undo."""

import contextlib
import functools
import random
import sys
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch

from pypto_ops.patching.classes import declared_class

from .models import ROLES, parts, template, traits


class Void(Exception):
    """The draw asks for something that this model does not have."""


class Edit(NamedTuple):
    apply: Callable
    needs: frozenset
    tags: frozenset


EDITS = {}


def edit(needs="", tags=""):
    """Register an edit for the models that have all the traits in `needs`. The tags are:

    - `neutral`: it is meant to leave stock's results as they are.
    - `rows`: a token's result comes to depend on other documents, so they have no result alone.
    - `coarse`: it rounds activations to 16 bits or fewer.
    - `keeps`: it keeps a module's method, to call it later.
    - `stock_class`: it assigns a method directly on a stock class.
    - `passing`: it acts on some calls only, so no one report describes them all.
    """

    def register(function):
        EDITS[function.__name__] = Edit(function, frozenset(needs.split()), frozenset(tags.split()))
        return function

    return register


def is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


def first(values):
    return values if torch.is_tensor(values) else next(filter(is_float, values), None)


def bent(value):
    """Return a tensor, or a tuple that holds some, with other values."""
    if type(value) is tuple:
        return tuple(map(bent, value))
    return value * 0.75 + 0.03 if is_float(value) else value


def bending(function, wraps=False):
    def wrapper(*args, **kwargs):
        return bent(function(*args, **kwargs))

    return functools.wraps(function)(wrapper) if wraps else wrapper


class Scene:
    def __init__(self, model, name, is_patched, is_coarse):
        self.original, self.traits = template(name), traits(name)
        self.is_patched, self.is_coarse = is_patched, is_coarse
        # `model` is what gets called. `base` stays the same when a library wraps it.
        self.model = self.base = model
        self.random, self.undo = random.Random(), contextlib.ExitStack()
        # The keywords that edits add to `generate`, and the class of cache that they ask for.
        self.generation, self.make_cache = {}, None
        self.seen, self.log, self.leftovers = [], [], []
        # A call with several steps runs this between two of them.
        self.midway = lambda: None

    def choose(self, options):
        if not (options := list(options)):
            raise Void
        return self.random.choice(options)

    def flip(self):
        return self.random.random() < 0.5

    def named(self, *roles):
        """Return the name of a random part and that part. Each role is as likely as another."""
        found = self.choose(filter(None, (parts(self.base, role) for role in roles or ROLES)))
        name = self.choose(found)
        self.log.append(name)
        return name, found[name]

    def part(self, *roles):
        return self.named(*roles)[1]

    def every(self, role):
        return list(parts(self.base, role).values())

    def swap(self, name, module):
        self.base.set_submodule(name, module)

    def modelling(self):
        return sys.modules[declared_class(type(self.base)).__module__]

    def watch(self, x):
        """Keep a tensor, whose value and gradient are compared when the call is over."""
        if is_float(x):
            if x.requires_grad and not torch.compiler.is_compiling():
                x.retain_grad()
            self.seen.append(x)

    def replace(self, owner, name, value):
        """Set an attribute until the twin's run ends, in one of the two ways that people do."""
        is_class = isinstance(owner, type)
        stock = vars(owner).get("_pypto_stock", owner) if is_class else owner
        is_own = not is_class or name in vars(stock)
        if is_class and is_own:
            self.undo.callback(self._expect, stock, name, vars(stock)[name])
        by_mock = not is_own or (self.flip() and not name.startswith("__"))
        self.log.append(f"{getattr(owner, '__name__', '')}.{name}{' by mock' * by_mock}")
        if by_mock:
            self.undo.enter_context(mock.patch.object(owner, name, value))
        else:
            self.undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

    def _expect(self, cls, name, original):
        if vars(cls).get(name) is not original:
            self.leftovers.append(f"{cls.__name__}.{name}")
            setattr(cls, name, original)

    def enter(self, table, key, value):
        self.log.append(key)
        self.undo.callback(table.__setitem__, key, dict.__getitem__(table, key))
        table[key] = value

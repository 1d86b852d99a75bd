"""The state that some of the user's code can reach: through closures, globals, attributes and containers."""

import dis
import random
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from curvgan._core.origins import is_users_module
from curvgan._torch.private.modules import is_module_plumbing, registries
from curvgan._torch.undo.generators import OtherGenerator, generator_state
from curvgan._torch.undo.snapshot import Snapshot

# A loss may close over a whole data set. Only so many items of a container are followed, and only so many entries of
# a tensor, evenly spread, stand for its value. A tensor is restored whole or, above the last limit, not at all.
_MOST_ITEMS = 1000
_MOST_ENTRIES = 1 << 20
_MOST_OBJECTS = 200_000
_MOST_KEPT_BYTES = 64 << 20
_ABSENT = object()
_PLAIN = bool, int, float, complex, str, type(None), np.generic


class Route(NamedTuple):
    """The path from a root to an object.

    Attributes:
        steps: All the names and keys on the path, which distinguish it from every other path.
        label: What the user would call the object, starting from the last variable on the path.
        is_listed: Whether the path leads through a list.
    """

    steps: tuple[str, ...]
    label: str
    is_listed: bool = False

    def variable(self, name: str) -> "Route":
        return Route((*self.steps, name), name)

    def then(self, step: str, *, in_a_list: bool = False) -> "Route":
        return Route((*self.steps, step), self.label + step, self.is_listed or in_a_list)


class Names(NamedTuple):
    """The names that a piece of code uses.

    The two kinds are kept apart, since ``x.mean`` does not refer to a global named ``mean``.
    """

    variables: list[str]
    attributes: list[str]


Found = Iterator[tuple[Route, object]]


class Reachable:
    """The tensors, numbers and random generators that ``roots`` lead to now.

    Inside a library's object it follows only tensors and modules, since the rest is that library's own business, and
    whatever else ``contents`` gives for that object. Each place that it passes is saved in the ``snapshot``, if given.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        snapshot: Snapshot | None = None,
        contents: Callable[[object], Mapping[str, object]] = lambda _: {},
    ) -> None:
        self.values: dict[Route, object] = {}  # These are live tensors, plain values, and the states of generators.
        self._snapshot = snapshot
        self.objects: list[tuple[Route, object]] = []  # These are all other objects, with the nearest first.
        seen: set[int] = set()
        waiting = deque((Route((name,), name), root) for name, root in roots.items())
        while waiting and len(seen) < _MOST_OBJECTS:
            route, found = waiting.popleft()
            if isinstance(found, _PLAIN):
                self.values[route] = found
            elif isinstance(found, Tensor | np.ndarray):
                self._note_tensor(route, found)
            elif id(found) not in seen:
                seen.add(id(found))
                self.objects.append((route, found))
                waiting.extend(self._inside(route, found))
                waiting.extend((route.then(f".{name}"), part) for name, part in contents(found).items())

    def _keep(self, method: Callable[..., None], *place: object) -> None:
        if self._snapshot is not None:
            method(self._snapshot, *place)

    def _note_tensor(self, route: Route, found: Tensor | np.ndarray) -> None:
        if isinstance(found, np.ndarray):
            is_usual = found.dtype.kind in "bif" and found.dtype.isnative and found.dtype.itemsize <= 8
            if not (is_usual and found.flags.writeable and found.flags.c_contiguous):
                self.objects.append((route, found))
                return
            found = torch.from_numpy(found)
        if type(found) not in (Tensor, nn.Parameter) or found.layout != torch.strided or found.is_meta:
            return
        if found.nbytes <= _MOST_KEPT_BYTES:
            self._keep(Snapshot.keep, [found])
        if found.numel() > _MOST_ENTRIES:
            if not found.is_contiguous():
                return
            found = found.data.view(-1)[:: found.numel() // _MOST_ENTRIES + 1]
        self.values[route] = found

    def _inside(self, route: Route, found: object) -> Found:
        if isinstance(found, torch.Generator | OtherGenerator):
            self._note_generator(route, found)
        elif isinstance(found, dict | list | deque | tuple | set):
            yield from self._items(route, found)
        elif isinstance(found, FunctionType):
            yield from self._variables(route, found)
        elif isinstance(found, MethodType):
            yield from ((route.variable("self"), found.__self__), (route.then("()"), found.__func__))
        elif isinstance(found, partial):
            yield from ((route.then(f".{name}"), getattr(found, name)) for name in ("func", "args", "keywords"))
        elif isinstance(found, staticmethod | classmethod):
            yield route, found.__func__
        elif isinstance(found, property):
            yield route, found.fget
        elif isinstance(found, type):
            yield from self._class_attributes(route, found)
        elif not isinstance(found, ModuleType) and isinstance(getattr(found, "__dict__", None), dict):
            yield from self._attributes(route, found)

    def _note_generator(self, route: Route, generator: torch.Generator | OtherGenerator) -> None:
        if isinstance(generator, torch.Generator):
            self.values[route] = generator.get_state().numpy().tobytes()
            self._keep(Snapshot.keep_generator, generator)
        elif not isinstance(generator, random.SystemRandom):
            self.values[route] = repr(generator_state(generator))
            self._keep(Snapshot.keep_generator, generator)

    def _items(self, route: Route, container: Any) -> Found:
        if not isinstance(container, tuple):
            self._keep(Snapshot.keep_items, container)
        if isinstance(container, set):  # The order of a set differs between processes.
            container = sorted(
                islice(container, _MOST_ITEMS), key=lambda own: repr(own) if isinstance(own, _PLAIN) else ""
            )
        pairs = container.items() if isinstance(container, dict) else enumerate(container)
        for key, value in list(islice(pairs, _MOST_ITEMS)):
            step = f"[{key!r}]" if isinstance(key, (*_PLAIN, tuple)) else f"[{id(key)}]"
            yield route.then(step, in_a_list=isinstance(container, list | deque)), value

    def _variables(self, route: Route, function: FunctionType) -> Found:
        """Yield what a function can reach.

        For a library's function that is only its closure, where a decorator holds the user's function.
        """
        is_users = is_users_module(function.__globals__.get("__name__", ""))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                if is_users or callable(cell.cell_contents):
                    yield route.variable(name), cell.cell_contents
                    self._keep(Snapshot.keep_attribute, [cell], "cell_contents")
        if is_users:
            yield route.then(".__defaults__"), function.__defaults__
            yield route.then(".__kwdefaults__"), function.__kwdefaults__
            yield from self._attributes(route, function)
            yield from self._globals(route, function.__globals__, names_in(function.__code__), "", set())

    def _globals(self, route: Route, table: dict[str, object], names: Names, prefix: str, seen: set[int]) -> Found:
        """Yield the globals that the code names, including those that it reads as attributes of the user's other
        modules.
        """
        seen.add(id(table))
        for name in names.attributes if prefix else names.variables:
            self._keep(Snapshot.keep_entry, table, name)
            value = table.get(name, _ABSENT)
            if isinstance(value, ModuleType):
                if id(vars(value)) not in seen and is_users_module(value.__name__):
                    yield from self._globals(route, vars(value), names, f"{prefix}{name}.", seen)
            elif value is not _ABSENT:
                yield route.variable(prefix + name), value

    def _class_attributes(self, route: Route, kind: type) -> Found:
        if is_users_module(kind.__module__):
            self._keep(Snapshot.keep_class, kind)
            own = route.variable(kind.__name__)
            yield from ((own.then(f".{name}"), value) for name, value in list(vars(kind).items()))
            yield from ((own.then(f".{base.__name__}"), base) for base in kind.__bases__)

    def _attributes(self, route: Route, owner: object) -> Found:
        tables = [vars(owner)]
        if isinstance(owner, nn.Module):
            kinds = "parameters", "buffers", "modules", "forward_hooks", "forward_pre_hooks"
            tables += [table for kind in kinds for table in registries([owner], kind) if isinstance(table, dict)]
        elif not isinstance(owner, SimpleNamespace | Namespace | FunctionType) and not is_users_module(
            type(owner).__module__
        ):
            is_ours = type(owner).__module__.startswith("curvgan.")
            for name, value in list(tables[0].items()):
                if isinstance(value, Tensor | nn.Module) or (is_ours and name in ("__wrapped__", "functions")):
                    self._keep(Snapshot.keep_entry, tables[0], name)
                    yield route.then(f".{name}"), value
            return
        for table in tables:
            self._keep(Snapshot.keep_items, table)
            for name, value in list(table.items()):
                if not (isinstance(owner, nn.Module) and is_module_plumbing(name)):
                    yield route.then(f".{name}"), value
        yield route.then(".__class__"), type(owner)


@lru_cache(4096)
def names_in(code: CodeType) -> Names:
    variables = []
    attributes = []
    for own in (own for own in dis.get_instructions(code) if own.opcode in dis.hasname):
        if own.opname.endswith(("_GLOBAL", "_NAME", "_GLOBALS")):
            variables.append(own.argval)
        else:
            attributes.append(own.argval)
    for inner in (names_in(own) for own in code.co_consts if isinstance(own, CodeType)):
        variables += inner.variables
        attributes += inner.attributes
    return Names(list(dict.fromkeys(variables)), list(dict.fromkeys(attributes)))

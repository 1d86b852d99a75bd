"""The one undo log. Whatever takes back a change of the user's code notes the old state here."""

import random
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, compress, filterfalse, repeat
from operator import methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.lazy import LazyModuleMixin

from curvgan._core.types import Args, Kwargs, TorchFunction
from curvgan._torch.copies import clones
from curvgan._torch.intercept import Handler
from curvgan._torch.memory import storage_of
from curvgan._torch.private.modes import without_function_modes
from curvgan._torch.private.modules import registries
from curvgan._torch.private.tensors import DATA
from curvgan._torch.private.transforms import in_transform
from curvgan._torch.undo.generators import OtherGenerator, rewinder_of
from curvgan._torch.undo.writes import Writes, write_targets, writes_of

_HOST = torch.device("cpu")
_NO_COPIES: Mapping[int, Tensor] = {}


class Snapshot:
    """Saves state so that changes can be undone. Each thing is restored to what it was when it was first saved.

    With a ``device``, that includes the global random generators of PyTorch, NumPy and Python. Used as a context
    manager, it restores on exit. Weights are copied only when ``watch`` sees a write to them, or at once if ``whole``
    is set.
    """

    def __init__(
        self, roots: Iterable[nn.Module] = (), device: torch.device | None = None, whole: bool = False
    ) -> None:
        self._undo: dict[Hashable, Callable[[], object]] = {}
        self._whole = whole
        self._tables: set[int] = set()
        self.tensors: list[Tensor] = []  # These are the tensors whose values are saved.
        self._unsorted: list[Tensor] = []
        self._guarded: dict[StorageWeakRef | None, list[Tensor]] = {}
        if device is not None:
            self.keep_generators(device)
        if roots:
            self.keep_modules([module for root in roots for module in root.modules()])

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def keep_generators(self, device: torch.device) -> None:
        kept = self._undo.setdefault
        kept("torch", rewinder_of(_HOST))
        kept("python", partial(random.setstate, random.getstate()))
        kept("numpy", partial(np.random.set_state, np.random.get_state()))
        if device.type != "cpu":
            kept(device, rewinder_of(device))

    def keep_generator(self, generator: torch.Generator | OtherGenerator) -> None:
        self._undo.setdefault(id(generator), rewinder_of(generator))

    def on_restore(self, undo: Callable[[], object]) -> None:
        self._undo[undo] = undo

    def keep_module(self, module: nn.Module) -> None:
        if id(vars(module)) not in self._tables:
            self.keep_modules([module])

    def keep_modules(self, modules: Sequence[nn.Module], *, values: bool = True) -> None:
        """Save which buffers and attributes these modules have.

        With ``values``, also save the contents of those that are tensors.
        """
        # These loops run in C, since a small network's whole step takes little longer than they would in Python.
        if any(map(issubclass, set(map(type, modules)), repeat(LazyModuleMixin))):
            modules = [m for m in modules if not (isinstance(m, LazyModuleMixin) and m.has_uninitialized_params())]
        tables = [*map(vars, modules), *registries(modules, "parameters")]
        listed = registries(modules, "buffers")
        self.keep_entries(*tables, *listed)
        others, buffers = map(_tensors_among, (tables, listed)) if values else ([], [])
        if not others and not buffers:
            return
        with without_function_modes():
            self.guard(others)
            # Kernels write running statistics unseen, and those may be frozen parameters or plain attributes too.
            self.keep(t for t in others if not t.requires_grad and t.numel() in (1, *t.shape))
            self.keep(buffers)

    def guard(self, tensors: Sequence[Tensor]) -> None:
        """Keep these tensors as soon as they are about to be written."""
        if self._whole:
            self.keep(tensors)
            self.keep_attribute((tensor for tensor in tensors if tensor.is_leaf), "requires_grad")
        else:
            self._unsorted += tensors

    def keep_attribute(self, owners: Iterable[object], name: str) -> None:
        for owner in owners:
            self._undo.setdefault((name, id(owner)), partial(setattr, owner, name, getattr(owner, name)))

    def change(self, owner: object, /, **attributes: object) -> None:
        """Give these attributes other values until the snapshot is restored."""
        for name, value in attributes.items():
            self.keep_attribute([owner], name)
            setattr(owner, name, value)

    def nested(self, roots: Iterable[nn.Module] = (), device: torch.device | None = None) -> "Snapshot":
        """Return a later snapshot, which can be restored alone and is also restored along with this one."""
        inner = Snapshot(roots, device)
        self._undo[id(inner)] = inner.restore
        return inner

    def keep_hooks(self, module: nn.Module) -> None:
        self.keep_entries(*registries([module], "forward_hooks"))

    def keep_entries(self, *tables: dict[Any, Any]) -> None:
        """Save which objects these dicts hold, but not the objects' own contents."""
        new = [table for table in tables if id(table) not in self._tables] if self._tables else list(tables)
        if new:
            self._undo[id(new)] = partial(_refill, new, _copies_of(new))
            self._tables.update(map(id, new))

    def keep_entry(self, table: dict[str, Any], name: str) -> None:
        """Save what one key of a dict holds, or that it is absent."""
        undo = partial(table.__setitem__, name, table[name]) if name in table else partial(table.pop, name, None)
        self._undo.setdefault((id(table), name), undo)

    def keep_items(self, container: dict[Any, Any] | list[Any] | deque[Any] | set[Any]) -> None:
        """Do what ``keep_entries`` does for any container, and also save the order."""
        self._undo.setdefault(id(container), partial(_put_items_back, container, _items_of(container)))

    def keep_class(self, kind: type) -> None:
        self._undo.setdefault(id(kind), partial(_put_attributes_back, kind, dict(vars(kind))))

    def keep_storage(self, tensor: Tensor) -> None:
        """Save a tensor's whole storage, since it may later be written through other views."""
        if (key := storage_of(tensor)) is not None and key not in self._undo:
            memory = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            values = memory.clone()
            self._undo[key] = lambda: memory.data.copy_(values)

    def keep(self, tensors: Iterable[Tensor], copies: Mapping[int, Tensor] = _NO_COPIES) -> None:
        """Save these tensors' values. ``copies`` has those that somebody has saved for good, by the tensors' ids."""
        new = {id(t): t for t in tensors if id(t) not in self._undo and t.layout == torch.strided}.values()
        if kept := list(filterfalse(Tensor.is_inference, new)):
            storages = dict(zip(map(id, kept), map(DATA.__get__, kept), strict=True))
            missing = list(filterfalse(copies.__contains__, storages))
            values = {**copies, **dict(zip(missing, clones(list(map(storages.__getitem__, missing))), strict=True))}
            undoers = map(partial, repeat(_put_back), kept, storages.values(), map(values.__getitem__, storages))
            self._undo.update(zip(storages, undoers, strict=True))
            self.tensors += kept

    def substitute(self, tensors: Iterable[Tensor], values: Iterable[Tensor]) -> "Snapshot":
        """Swap other values into these tensors until the snapshot is restored.

        Adding a step and subtracting it again would not restore the values exactly, and copying in place would
        invalidate the graphs that saved them.
        """
        for tensor, value in zip(tensors, values, strict=True):
            self.keep_attribute([tensor], "data")
            tensor.data = value
        return self

    def watch(self, inner: Handler, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        """Pass a call on to ``inner``, after saving the guarded tensors and the ``torch.Generator`` that it will
        change.
        """
        if kwargs and (generator := kwargs.get("generator")) is not None:
            self.keep_generator(generator)
        # Running statistics were kept together with their modules.
        if (writes := writes_of(func)) is not Writes.STATISTICS and (targets := write_targets(writes, args, kwargs)):
            self._before_writing(targets, replaced=func == DATA.__set__)
        return inner(func, args, kwargs)

    def _before_writing(self, targets: Sequence[Tensor], *, replaced: bool) -> None:
        if in_transform():  # A transform's tensors have no storage, and it forbids writes to any other tensor.
            return
        with without_function_modes():
            for target in targets:
                if id(target) not in self._undo:
                    self.keep(owner for owner in self._owners_of(target) if owner is target or not replaced)

    def _owners_of(self, target: Tensor) -> Sequence[Tensor]:
        """Return the guarded tensors that share the target's storage."""
        while self._unsorted:
            tensor = self._unsorted.pop()
            self._guarded.setdefault(storage_of(tensor), []).append(tensor)
        return self._guarded.get(storage_of(target), ())

    def restore(self) -> None:
        for undo in reversed(self._undo.values()):
            undo()


def _tensors_among(tables: Iterable[dict[object, object]]) -> list[Tensor]:
    """Return the tensors in these dicts. They are picked by type, since ``isinstance`` is slow for tensors."""
    values = list(chain.from_iterable(map(methodcaller("values"), filter(None, tables))))
    types = list(map(type, values))
    kinds = {kind for kind in set(types) if issubclass(kind, Tensor)}
    return list(compress(values, map(kinds.__contains__, types)))


def _copies_of(tables: Sequence[dict[object, object]]) -> list[dict[object, object]]:
    """Copy these dicts. Those of a scripted module only resemble dicts, and take the slower way."""
    return list(map(dict.copy if set(map(type, tables)) == {dict} else dict, tables))


def _refill(tables: Sequence[dict[object, object]], copies: Sequence[dict[object, object]]) -> None:
    for table, entries in zip(tables, copies, strict=True):
        for key, value in entries.items():
            if key not in table or table[key] is not value:
                table[key] = value
        for key in set(table.keys()).difference(entries):
            del table[key]


def _items_of(container: Any) -> list[object]:
    return list(chain.from_iterable(container.items()) if isinstance(container, dict) else container)


def _put_items_back(container: Any, items: list[object]) -> None:
    if list(map(id, _items_of(container))) == list(map(id, items)):
        return
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(items[::2], items[1::2], strict=True)))
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _put_attributes_back(kind: type, attributes: Mapping[str, object]) -> None:
    for name in vars(kind).keys() - attributes.keys():
        delattr(kind, name)
    for name, value in attributes.items():
        if name not in vars(kind) or vars(kind)[name] is not value:
            setattr(kind, name, value)


def _put_back(tensor: Tensor, storage: Tensor, value: Tensor) -> None:
    # The write goes through .data, since a new version would invalidate graphs that the user still holds.
    # An unchanged tensor is not written, because its memory may be read-only.
    if not ((storage.is_cpu or 0 in storage.stride()) and torch.equal(storage, value)):
        storage.copy_(value)
    tensor.data = storage

"""What a ``Setup`` has in its ``state``, as tensors and plain values that ``weights_only=True`` loads, and back."""

import copy
import io
import pickle
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from curvgan._core.errors import CurvganError, warn
from curvgan._core.origins import is_users_module
from curvgan._torch.private.modules import is_module_plumbing
from curvgan._torch.private.trees import tree_map_only
from curvgan._torch.undo.generators import OtherGenerator, generator_state, set_generator_state

# Tensors, plain values, dicts, lists and tuples are stored as they are. Anything else is a dict with this key.
_KIND = "curvgan kind"
_PLAIN = bool, int, float, complex, str, bytes, type(None)
_WAYS = "Use tensors, arrays, numbers, generators, containers of those, or objects with state_dict and load_state_dict."


class KeptState:
    """Stores and loads a ``Setup``'s state.

    References to the ``players`` are skipped, since those are stored anyway.
    """

    def __init__(self, live: dict[str, object], players: Collection[object], device: torch.device) -> None:
        self._live = live
        self._players = set(map(id, players))
        self._device = device

    def stored(self) -> dict[str, object]:
        """Return a copy of the state, which later steps do not change."""
        return {name: self._stored(value, f"state[{name!r}]", {id(self._live)}) for name, value in self._live.items()}

    def require_loadable(self, stored: Mapping[str, object]) -> None:
        for name, value in stored.items():
            try:
                torch.save(value, file := io.BytesIO())
                torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
            except (pickle.PickleError, TypeError, AttributeError) as error:
                raise CurvganError(
                    f"Setup's state[{name!r}] holds Python objects, which a checkpoint does not load. {_WAYS}"
                ) from error

    def load(self, stored: Mapping[str, object]) -> None:
        """Load the state, in place wherever possible, since the loss holds references to the live objects."""
        self._loaded(dict(stored), self._live, "state", {})

    def resume(self, stored: Mapping[str, object]) -> None:
        fresh = {name: value for name, value in self.stored().items() if name not in stored}
        self.load({**stored, **fresh})
        if fresh:
            warn(f"The checkpoint has no {', '.join(map(repr, fresh))} of Setup's state, so that starts afresh.")

    def _stored(self, value: Any, label: str, owners: set[int]) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Tensor):
            return value.detach().clone()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return {_KIND: "array", "values": torch.from_numpy(value.copy())}
        if isinstance(value, torch.Generator):
            return {_KIND: "generator", "state": value.get_state()}
        if isinstance(value, OtherGenerator):
            return {_KIND: "generator", "state": self._stored(generator_state(value), label, owners)}
        owners = owners | {id(value)}
        if isinstance(value, dict):
            return {key: self._stored(item, f"{label}[{key!r}]", owners) for key, item in value.items()}
        if isinstance(value, list | deque | tuple):
            items = [self._stored(item, f"{label}[{place}]", owners) for place, item in enumerate(value)]
            return tuple(items) if isinstance(value, tuple) else items
        if _has_a_state_dict(value) or _is_a_record(value):
            own = value.state_dict() if _has_a_state_dict(value) else None
            attributes = {
                path: self._stored(item, f"{label}.{path}", owners)
                for path, item in _attributes_of(value)
                if id(item) not in owners | self._players and _is_storable(item) and not isinstance(item, str)
            }
            return {_KIND: "object", "state_dict": _copied(own), "attributes": attributes}
        raise CurvganError(f"Setup's {label} is a {type(value).__name__}, which cannot be stored. {_WAYS}")

    def _loaded(self, stored: object, live: object, label: str, written: dict[int, Tensor]) -> object:
        """Load a stored value into ``live`` if possible, and return the object that should now be in its place."""
        if isinstance(stored, Tensor):
            return self._loaded_tensor(stored, live, written)
        if isinstance(stored, dict) and _KIND in stored:
            return self._loaded_object(stored, live, label, written)
        if isinstance(stored, dict):
            table = live if isinstance(live, dict) else {}
            items = {
                key: self._loaded(own, table.get(key), f"{label}[{key!r}]", written) for key, own in stored.items()
            }
            table.clear()
            table.update(items)
            return table
        if isinstance(stored, list | tuple):
            before = dict(enumerate(live)) if isinstance(live, list | deque | tuple) else {}
            parts = [self._loaded(own, before.get(n), f"{label}[{n}]", written) for n, own in enumerate(stored)]
            if isinstance(stored, tuple):
                return getattr(type(live), "_make", tuple)(parts)
            sequence = live if isinstance(live, list | deque) else []
            sequence.clear()
            sequence.extend(parts)
            return sequence
        return stored

    def _loaded_tensor(self, stored: Tensor, live: object, written: dict[int, Tensor]) -> Tensor:
        if not isinstance(live, Tensor):
            return stored.to(self._device, copy=True)
        value = stored.to(live.device, copy=True)
        # Two places started out sharing this tensor, and may have held different ones when it was stored.
        if id(live) in written:
            return live if torch.equal(live, value) else value
        written[id(live)] = live
        if (live.shape, live.dtype) == (value.shape, value.dtype):
            live.data.copy_(value)
        else:
            live.data = value
        return live

    def _loaded_object(self, stored: Mapping[str, Any], live: object, label: str, written: dict[int, Tensor]) -> object:
        if stored[_KIND] == "array":
            values = stored["values"].numpy().copy()
            if not isinstance(live, np.ndarray) or (live.shape, live.dtype) != (values.shape, values.dtype):
                return values
            live[...] = values
        elif stored[_KIND] == "generator" and isinstance(live, torch.Generator):
            live.set_state(stored["state"])
        elif stored[_KIND] == "generator" and isinstance(live, OtherGenerator):
            set_generator_state(live, self._loaded(stored["state"], None, label, written))
        elif stored[_KIND] == "object" and (_is_a_record if stored["state_dict"] is None else _has_a_state_dict)(live):
            try:
                self._load_attributes(stored, live, label, written)
            except (RuntimeError, KeyError, ValueError, AttributeError) as error:
                raise CurvganError(
                    f"The checkpoint does not fit Setup's {label} ({error}). Undo changes to it."
                ) from error
        else:
            raise CurvganError(
                f"The checkpoint holds {label}, and Setup has no such {stored[_KIND]} to put it in. Give it one."
            )
        return live

    def _load_attributes(self, stored: Mapping[str, Any], live: Any, label: str, written: dict[int, Tensor]) -> None:
        if stored["state_dict"] is not None:
            live.load_state_dict(_copied(stored["state_dict"]))
        for path, own in stored["attributes"].items():
            parent, _, name = path.rpartition(".")
            owner = live.get_submodule(parent) if parent else live
            before = getattr(owner, name, None)
            value = self._loaded(own, before, f"{label}.{path}", written)
            is_same_number = type(value) in _PLAIN and type(before) is type(value) and value == before
            # A frozen dataclass refuses even an assignment of the same value.
            if value is not before and not is_same_number:
                setattr(owner, name, value)


def _has_a_state_dict(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not isinstance(value, type)


def _is_a_record(value: object) -> bool:
    """An object of a class of the user's, whose attributes are its state."""
    is_users = isinstance(value, SimpleNamespace) or is_users_module(type(value).__module__)
    return is_users and hasattr(value, "__dict__") and not isinstance(value, Enum)


def _is_storable(value: object) -> bool:
    """Whether an attribute can be stored as state. Others, such as functions and devices, are treated as settings."""
    if isinstance(value, dict | list | deque | tuple):
        return all(map(_is_storable, value.values() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    kinds = Tensor | np.generic | torch.Generator | OtherGenerator
    return type(value) in _PLAIN or isinstance(value, kinds) or _has_a_state_dict(value) or _is_a_record(value)


def _attributes_of(value: object) -> Iterator[tuple[str, object]]:
    """Yield an object's attributes.

    For a module, those are what its ``state_dict`` omits: non-persistent buffers and plain attributes.
    """
    if isinstance(value, nn.Module):
        listed = value.state_dict(keep_vars=True).keys()
        yield from ((path, buffer) for path, buffer in value.named_buffers() if path not in listed)
        for prefix, module in value.named_modules():
            for name, item in vars(module).items() if _is_a_record(module) else ():
                if not is_module_plumbing(name) and name != "training" and getattr(item, "grad_fn", None) is None:
                    yield f"{prefix}.{name}".lstrip("."), item
    elif not _has_a_state_dict(value):
        yield from vars(value).items()


def _copied(state_dict: object) -> object:
    plain = tree_map_only(
        (Tensor, np.generic), lambda v: v.detach().clone() if isinstance(v, Tensor) else v.item(), state_dict
    )
    # This holds the version of each layer, which tells the layer how to read its entries.
    if hasattr(state_dict, "_metadata"):
        vars(plain).update(copy.deepcopy(vars(state_dict)))
    return plain

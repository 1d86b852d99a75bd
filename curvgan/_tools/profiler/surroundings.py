"""What a plain step works on: it finds the modules and their names, and takes back whatever the step changes."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from curvgan._core.types import Args, Kwargs, TorchFunction
from curvgan._game.game import Game
from curvgan._torch.intercept import OnEachCall, on_each_module, on_each_operator
from curvgan._torch.memory import storage_of
from curvgan._torch.private.modes import without_function_modes
from curvgan._torch.private.operators import AtenOperator
from curvgan._torch.private.transforms import in_transform
from curvgan._torch.private.trees import tensors_in
from curvgan._torch.undo.reachable import Reachable
from curvgan._torch.undo.snapshot import Snapshot
from curvgan._torch.undo.writes import operator_targets
from curvgan.optim import DirectionOptimizer


class Surroundings:
    """All that the step's closure, globals and arguments lead to, and all that one watched call was seen to touch.

    Attributes:
        snapshot: All that it takes to undo a call.
        methods: The game optimizers among those.
        parameters: Those of the modules that the watched call ran.
    """

    def __init__(self, step: Callable[..., object], batch: Sequence[object]) -> None:
        self.snapshot = Snapshot(device=torch.device("cpu"), whole=True)
        self._variables: dict[int, str] = {}  # The name of the variable that holds each module, by the module's id.
        self._called: dict[nn.Module, None] = {}
        self._made: set[StorageWeakRef | None] = set()  # These are the storages that the step made itself.
        self._seen: dict[int, object] = {}
        self.methods: list[DirectionOptimizer] = []
        self.parameters: list[Tensor] = []
        for number in range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ():
            self.snapshot.keep_generators(torch.device("cuda", number))
        own_name = type(step).__name__ if isinstance(step, nn.Module) else "self"
        self._keep_reachable({own_name: step, **_arguments_by_name(step, batch)})

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch one call, and save each thing just before the call first changes it."""
        with (
            on_each_module(self._on_module),
            register_optimizer_step_pre_hook(lambda optimizer, *_: self._keep_object(optimizer)),
            on_each_operator(self._on_operator),
            OnEachCall(self._on_call),
        ):
            yield

    def roots(self) -> dict[str, nn.Module]:
        """The outermost modules that ran. Each is named after its variable, or else after its class."""
        known = [*self._called, *(own for own in self._seen.values() if isinstance(own, nn.Module))]
        used = [module for module in dict.fromkeys(known) if not self._called.keys().isdisjoint(module.modules())]
        inner = {id(child) for module in used for child in module.children()}
        roots: dict[str, nn.Module] = {}
        taken = Counter[str]()
        for module in (module for module in used if id(module) not in inner):
            name = self._variables.get(id(module), type(module).__name__).removeprefix("self.")
            taken[name] += 1
            roots[name if taken[name] == 1 else f"{name}#{taken[name]}"] = module
        return roots

    def module_names(self) -> dict[int, str]:
        """The path of every module, by its ``id``."""
        names: dict[int, str] = {}
        for name, root in self.roots().items():
            for path, module in root.named_modules(prefix=name):
                names.setdefault(id(module), path)
        return names

    def _keep_reachable(self, roots: dict[str, object]) -> None:
        reachable = Reachable(roots, self.snapshot)
        for tensor in tensors_in(list(reachable.values.values())):
            self._keep_leaf(tensor)
        for route, found in reachable.objects:
            if isinstance(found, nn.Module):
                self._variables.setdefault(id(found), route.label)
            self._keep_object(found)

    def _keep_object(self, found: object) -> None:
        if id(found) in self._seen or isinstance(found, type):
            return
        self._seen[id(found)] = found
        with without_function_modes():
            if isinstance(found, nn.Module):
                for part in found.modules():
                    self.snapshot.keep_module(part)
            elif isinstance(found, Game):
                self._variables |= {id(member): path for path, member in found.members.items()}
                self._keep_reachable({**found.members, "loss": found.loss})
            elif isinstance(found, Optimizer):
                self._keep_optimizer(found)
            # This is a scheduler or a gradient scaler.
            elif hasattr(type(found), "state_dict") and hasattr(found, "__dict__"):
                self.snapshot.keep_entries(vars(found))

    def _keep_optimizer(self, optimizer: Optimizer) -> None:
        """Save an optimizer so that it is restored in place.

        ``load_state_dict`` would replace tensors that the user may still hold.
        """
        states = [state for state in optimizer.state.values() if isinstance(state, dict)]
        self.snapshot.keep_entries(vars(optimizer), optimizer.state, *states, *optimizer.param_groups)
        for tensor in tensors_in([states, optimizer.param_groups]):
            self.snapshot.keep([tensor])
            self._keep_leaf(tensor)
        if isinstance(optimizer, DirectionOptimizer):
            self.methods.append(optimizer)
            self._keep_object(optimizer.game)
        for value in list(vars(optimizer).values()):  # An optimizer may wrap other optimizers.
            for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]:
                if isinstance(inner, Optimizer):
                    self._keep_object(inner)

    def _keep_leaf(self, tensor: Tensor) -> None:
        if tensor.is_leaf and id(tensor) not in self._seen and not nn.parameter.is_lazy(tensor):
            self._seen[id(tensor)] = tensor
            for attribute in ("requires_grad", "grad", "data"):
                self.snapshot.keep_attribute([tensor], attribute)
            self.snapshot.keep([] if tensor.grad is None else [tensor.grad])

    def _on_module(self, module: nn.Module, _: object) -> None:
        if module not in self._called:
            self._called[module] = None
            self.parameters += module.parameters(recurse=False)
            self._keep_object(module)

    def _on_call(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        sets_an_attribute = getattr(func, "__name__", "") in ("__set__", "requires_grad_")
        for tensor in () if in_transform() else tensors_in((args, kwargs)):
            if sets_an_attribute or tensor.requires_grad:
                self._keep_leaf(tensor)
        if (generator := kwargs.get("generator")) is not None:
            self.snapshot.keep_generator(generator)
        return func(*args, **kwargs)

    def _on_operator(self, operator: AtenOperator, args: Args, kwargs: Kwargs) -> object:
        for target in operator_targets(operator, args, kwargs):
            if storage_of(target) not in self._made:
                self.snapshot.keep_storage(target)
        result = operator(*args, **kwargs)
        given = set(map(storage_of, tensors_in((args, kwargs))))
        self._made.update(set(map(storage_of, tensors_in(result))) - given)
        return result


def _arguments_by_name(step: Callable[..., object], batch: Sequence[object]) -> dict[str, object]:
    # The step has no signature, or else calling it will report which argument does not fit.
    with suppress(TypeError, ValueError):
        return dict(inspect.signature(step).bind(*batch).arguments)
    return {"batch": batch}

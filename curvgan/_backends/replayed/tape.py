"""Records the operators of a loss and of its backward passes, so that the loss itself runs only once.

Whatever autograd treats as a constant is stored by value: data, random draws, buffers, detached tensors and anything
made under ``no_grad``. A replay therefore draws nothing, changes nothing and differentiates the same function.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef

from curvgan._backends.evaluation.closure import Evaluation
from curvgan._backends.evaluation.layers import describe
from curvgan._backends.replayed.operations import Operation, Recording, Window
from curvgan._backends.replayed.straight_through import GoingRound
from curvgan._core.errors import UnsupportedError
from curvgan._core.types import Args, Kwargs, TorchFunction
from curvgan._rules.graph import nodes_behind, reached
from curvgan._rules.saving import KEEP
from curvgan._torch.intercept import on_each_operator
from curvgan._torch.memory import storage_of
from curvgan._torch.private.custom_functions import in_custom_forward
from curvgan._torch.private.engine import in_backward
from curvgan._torch.private.hooks import replace_saved_tensor_hooks, saved_tensor_hooks
from curvgan._torch.private.operators import AtenOperator, family, is_alias, reads_a_number, written_tensors
from curvgan._torch.private.transforms import in_transform
from curvgan._torch.private.trees import tensors_in, tree_map_only

aten = torch.ops.aten

# The results of these operators have no derivative in their arguments: shapes, samplers and step functions.
_CONSTANT = frozenset(
    "empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones new_full "  # noqa: SIM905
    "rand_like randn_like randint_like bernoulli normal uniform random multinomial poisson binomial exponential "
    "geometric cauchy log_normal sign floor ceil round trunc heaviside floor_divide".split()
)
_LEAVES_PYTORCH = frozenset(
    {Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.item, Tensor.__float__, Tensor.data_ptr}
)


def _opaque() -> bool:
    """Whether a derivative formula or a custom forward is running, where ``requires_grad`` does not show dependence."""
    return in_backward() or in_custom_forward()


class Tape:
    def __init__(self, evaluation: Evaluation) -> None:
        self._parameters = evaluation.parameters
        self._layers = evaluation.layers
        self._indices = {id(parameter): index for index, parameter in enumerate(self._parameters)}
        self._operations: list[Operation] = []
        self._slots: dict[StorageWeakRef | None, int] = {}  # These are the storages that depend on the parameters.
        self._adopted: set[tuple[int, StorageWeakRef | None]] = set()
        self._cut: dict[int, Tensor] = {}  # These are aliases of such storages that autograd treats as constants.
        # These are conjugates that the dispatcher has written out, below autograd.
        self._resolved: dict[int, Tensor] = {}
        # These storages were made here, and do not depend on the parameters.
        self._constants: set[StorageWeakRef | None] = set()
        # These storages were allocated here, and have not been written to yet.
        self._blank: set[StorageWeakRef | None] = set()
        self._refusal: str | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            if saved_tensor_hooks() is not None:
                stack.enter_context(saved_tensors_hooks(*KEEP))
            stack.enter_context(GoingRound(self.on_function, self._refuse))
            stack.enter_context(on_each_operator(self.on_operator))
            yield

    def program(self, outputs: Mapping[int, Tensor]) -> Recording:
        """Return the code that recomputes ``outputs``. Those that depend on no parameter are left out."""
        self.inspect(outputs.values())
        return Recording(self._operations, {key: self._view(t) for key, t in outputs.items() if self._is_tracked(t)})

    def inspect(self, results: Iterable[Tensor]) -> None:
        """Raise if anything on the way to these results escaped the recording."""
        for tensor in results if self._refusal is None else ():
            self._adopt(tensor)
            self._vet(tensor)
        if self._refusal is not None:
            raise UnsupportedError(
                f"The 'func' and 'finite-difference' backends replay the loss, and cannot replay {self._refusal}. "
                "Use backend='fast'."
            )

    def _refuse(self, what: str) -> None:
        # The error is raised later, since one from inside the dispatcher would abandon the user's loss half-way.
        self._refusal = self._refusal or describe(what, self._layers.current)

    def on_function(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        if saved_tensor_hooks() not in (None, KEEP):  # A packed copy would hide where a saved tensor came from.
            replace_saved_tensor_hooks(KEEP)
        if in_transform() or kwargs.get("is_grads_batched"):
            self._refuse("torch.func, forward mode or a batched gradient inside the loss")
        result = func(*args, **kwargs)
        if self._refusal is not None:
            return result
        if not _opaque():
            results = tensors_in(result)
            # If one result needs a gradient, the others are saved for the backward pass, and must stay connected.
            if not any(tensor.requires_grad for tensor in results):
                for tensor in results:
                    self._cut_off(tensor)
        elif func in _LEAVES_PYTORCH and args[0].is_floating_point() and self._is_tracked(args[0]):
            self._refuse(f"a custom Function that leaves PyTorch through .{func.__name__}()")
        return result

    def on_operator(self, op: AtenOperator, args: Args, kwargs: Kwargs) -> object:
        inputs = tensors_in((args, kwargs))
        if self._refusal is not None:
            return op(*args, **kwargs)
        for tensor in inputs:
            if tensor.requires_grad and tensor.layout != torch.strided:
                self._refuse(f"{op} on a sparse tensor")
                return op(*args, **kwargs)
            self._adopt(tensor)
        if is_alias(op) and inputs:  # The conjugate of a Python number is an alias without an input tensor.
            return self._alias(op, args, kwargs)
        written = list(written_tensors(op, args, kwargs))
        self._blank.difference_update(map(storage_of, written))
        live = {id(tensor) for tensor in inputs if self._is_live(tensor)}
        if family(op) in _CONSTANT or kwargs.get("rounding_mode"):
            return self._skip(op, args, kwargs, live, written)
        for tensor in inputs:
            self._vet(tensor)
        return (self._record if live else self._skip)(op, args, kwargs, live, written)

    def _alias(self, op: AtenOperator, args: Args, kwargs: Kwargs) -> object:
        result = op(*args, **kwargs)
        if op is not aten.detach.default:
            self._vet_history(args[0])
        # Autograd itself detaches the outputs that it saves, and those stay live.
        by_autograd = op is aten.detach.default and id(args[0]) not in self._cut
        if not by_autograd and not self._is_live(args[0]):
            for tensor in tensors_in(result):
                if tensor is not args[0]:
                    self._cut_off(tensor)
        return result

    def _skip(self, op: AtenOperator, args: Args, kwargs: Kwargs, live: set[int], written: list[Tensor]) -> object:
        """Run an operator whose result is a constant."""
        edited = [(tensor, tensor.clone()) for tensor in written if storage_of(tensor) in self._slots]
        result = op(*args, **kwargs)
        for tensor, before in edited:
            # An edit that autograd does not see shifts the value and keeps the derivative.
            shifts = id(tensor) not in live and tensor.is_floating_point()
            edit, value = (
                (aten.add_.Tensor, torch.where(tensor == before, 0, tensor - before))
                if shifts
                else (aten.copy_.default, tensor.clone())
            )
            view = self._view(tensor)
            self._operations.append(Operation(edit, (view, value), changes=frozenset({view.slot})))
        storages = [storage_of(tensor) for tensor in tensors_in(result) if tensor.numel()]
        if "empty" in family(op) and _opaque():
            self._blank.update(storages)
        elif _opaque() or torch.is_grad_enabled():
            self._constants.update(storages)
        return result

    def _record(self, op: AtenOperator, args: Args, kwargs: Kwargs, live: set[int], written: list[Tensor]) -> object:
        if family(op) == "rrelu_with_noise":
            written = [tensor for tensor in written if tensor is not args[1]]  # The noise is a constant.
        for tensor in written:
            if id(tensor) in self._cut:
                self._refuse(f"{op}, which writes into a detached tensor")
            self._track(tensor)
            live.add(id(tensor))
        stored_args, stored_kwargs = tree_map_only(
            Tensor, lambda t: self._view(t) if id(t) in live else t.detach().clone(), (args, kwargs)
        )
        result = op(*args, **kwargs)
        outputs = tensors_in(result)
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in outputs):
            self._refuse(f"{op}, whose result is sparse or nested")
            return result
        if op is aten.clone.default and (args[0].is_conj() or args[0].is_neg()):
            self._resolved[id(result)] = result

        # Fused random operators become a product with what they drew.
        if family(op) == "native_dropout":
            scale = 1.0 if args[2] is False else 0.0 if args[1] == 1 else 1 / (1 - args[1])
            op = aten.native_dropout_backward.default
            stored_args = (stored_args[0], outputs.pop().clone(), scale)
        elif family(op) == "rrelu_with_noise" and len(args) > 4 and args[4]:
            op = aten.mul_.Tensor if written else aten.mul.Tensor
            stored_kwargs = {}
            stored_args = stored_args[0], args[1].clone()
        elif torch.Tag.nondeterministic_seeded in op.tags and "attention" not in family(op):
            self._refuse(f"the random operator {op}")
        elif family(op) in ("scatter_reduce", "index_reduce") and "prod" in map(str, args[4:]):
            self._refuse(f"{op} with products, whose derivative formula branches at zeros")
        elif family(op) == "linalg_eig":
            self._refuse(f"{op}, whose eigenvectors have no fixed order or phase")
        elif reads_a_number(op) and in_backward() and args[0].is_floating_point():
            self._refuse("a derivative formula that turns a tensor into a Python number")

        changes = frozenset(self._slots[storage_of(tensor)] for tensor in written)
        creates = [self._create(tensor) for tensor in outputs]
        self._operations.append(Operation(op, stored_args, stored_kwargs, creates, changes, self._layers.current))
        return result

    def _adopt(self, tensor: Tensor) -> None:
        """Start to follow a parameter where it is first used."""
        index = self._indices.get(id(tensor))
        if index is not None and (index, storage_of(tensor)) not in self._adopted:
            self._adopted.add((index, storage_of(tensor)))
            self._track(tensor)
            view = self._view(tensor)
            self._operations.append(
                Operation(aten.add_.Tensor, (view,), changes=frozenset({view.slot}), parameter=index)
            )

    def _track(self, tensor: Tensor) -> None:
        """Give an existing storage a slot that starts from its present contents."""
        if storage_of(tensor) not in self._slots:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            whole = tensor.detach().as_strided((size,), (1,), 0)
            self._operations.append(Operation(aten.clone.default, (whole.clone(),), creates=[self._create(whole)]))

    def _create(self, tensor: Tensor) -> Window | None:
        if storage_of(tensor) in self._slots:
            return None
        self._slots[storage_of(tensor)] = len(self._slots)
        return self._view(tensor)

    def _view(self, t: Tensor) -> Window:
        geometry = tuple(t.shape), t.stride(), int(t.storage_offset())
        return Window(self._slots[storage_of(t)], *geometry, t.is_complex(), t.is_conj(), t.is_neg())

    def _is_tracked(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._slots and id(tensor) not in self._cut

    def _is_live(self, tensor: Tensor) -> bool:
        if not self._is_tracked(tensor):
            return False
        if _opaque() or id(tensor) in self._resolved:
            return True
        if not tensor.requires_grad:
            self._cut_off(tensor)
        return tensor.requires_grad and torch.is_grad_enabled()

    def _cut_off(self, tensor: Tensor) -> None:
        if storage_of(tensor) in self._slots:
            self._cut[id(tensor)] = tensor

    def _vet(self, tensor: Tensor) -> None:
        if storage_of(tensor) in self._blank:
            self._refuse("a custom Function whose kernel is not a PyTorch operator")
        self._vet_history(tensor)

    def _vet_history(self, tensor: Tensor) -> None:
        storage = storage_of(tensor)
        differentiated = tensor.requires_grad and not in_backward() and (torch.is_grad_enabled() or in_custom_forward())
        if differentiated and storage not in self._slots and storage not in self._constants and tensor.numel():
            if reached(nodes_behind([tensor]), self._parameters):
                self._refuse("a tensor that was computed from the parameters outside the loss, or outside PyTorch")
            self._constants.add(storage)

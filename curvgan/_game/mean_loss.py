"""Evaluates a game's loss at fixed weights, and averages its derivatives over microbatches and ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from curvgan._backends import FIRST_ORDER, BackendChoice, resolve
from curvgan._backends.evaluation.closure import Evaluation
from curvgan._backends.gauss_newton import Flaw
from curvgan._backends.protocol import Derivatives, Fusing
from curvgan._core.errors import CurvganError, NotFiniteError
from curvgan._core.ranks import Ranks
from curvgan._game import outputs
from curvgan._game.batches import Loss, ranks_weights
from curvgan._game.connections import Connections
from curvgan._game.definition import GameDefinition
from curvgan._game.finite import all_finite
from curvgan._game.flat import GAUSS_NEWTON, Flat, Formula, Indices, Names, Task
from curvgan._game.players import Roster
from curvgan._game.results import Results, why_not_split
from curvgan._rules.marks import Kind, Mark
from curvgan._torch.private.tensors import scale_each
from curvgan._torch.undo.checksum import Fingerprint
from curvgan._torch.undo.snapshot import Snapshot


class _Evaluated(NamedTuple):
    """What one call of the loss, on one microbatch, has given."""

    evaluation: Evaluation
    losses: dict[str, Tensor]  # A player whose loss was None is left out.
    aux: object


class MeanLoss:
    """The mean of a game's losses over all microbatches and all ranks, at the weights that the players have now.

    The constructor calls the loss. With one batch the graph is kept, and serves every later derivative. With several,
    only one graph exists at a time, so each product calls the loss again on each microbatch.

    Args:
        turn: The players whose gradients will be asked for. If it is empty, those are all of them.
        snapshot: The state to go back to if the evaluation fails.
        roster: The players' trainable parameters, if the caller has listed them already.
        is_checked: Whether to refuse a loss that is not finite, and to record the weights for a later comparison.
    """

    def __init__(
        self,
        game: GameDefinition,
        loss: Loss,
        backend: BackendChoice | None,
        turn: Sequence[str],
        snapshot: Snapshot | None,
        roster: Roster | None,
        is_checked: bool,
    ) -> None:
        self.players = game.players
        self.members = game.members
        self.maximize = game.maximize
        self.roster = roster or game.members.roster()
        self.layout = self.roster.layout
        self._loss = loss
        self._backend = resolve(game.backend if backend is None else backend)
        self._turn = tuple(turn)
        self._is_checked = is_checked
        self.ranks = Ranks(self.layout.device, enabled=game.distributed)
        self._start = snapshot or Snapshot(game.members.modules, self.layout.device)
        self.products = 0
        self.dtypes = {self.layout.dtype}
        self.marks: list[Mark] = []
        # These are the derivatives of the microbatch that was evaluated last.
        self.derivatives: Derivatives | Fusing | None = None
        # A gradient is kept only if getting it again would take another pass or another exchange between ranks.
        self._kept_gradients: dict[Names, Tensor] = {}
        self._handed_on: dict[Names, Tensor] = {}
        self._part_losses: list[dict[str, Tensor]] = []
        self._knows_results = False
        self.is_compiled = False  # This tells whether the last evaluation was one graph under the compiler.
        self._is_open = True
        try:
            with self.ranks.together():
                mean_gradient = self._evaluate_all()
            self._join_ranks(mean_gradient)
        except BaseException:
            self.close()
            self._start.restore()
            raise

    @property
    def is_one_batch(self) -> bool:
        return len(self._loss.parts) == 1

    def close(self) -> None:
        self._is_open = False
        self.derivatives = None
        self._kept_gradients = {}
        self._handed_on = {}

    def require_open(self) -> None:
        if not self._is_open:
            raise CurvganError(
                "This point is closed and its graphs are freed. Use it and its operators inside the "
                "`with game.linearize(...)` block, or linearize again."
            )

    def open_derivatives(self) -> Derivatives | Fusing:
        self.require_open()
        assert self.derivatives is not None
        return self.derivatives

    def gradient(self, players: Names) -> Tensor:
        """Return these players' own gradients as one flat vector, which the caller may write into."""
        self.require_open()
        handed_on = self._handed_on
        self._handed_on = {}
        if players in handed_on:
            return handed_on[players]
        for known, flat in self._kept_gradients.items():
            if set(players) <= set(known):
                return torch.cat([self.layout.parts(flat, known)[player] for player in players])
        gradient = self.mean(Flat.gradient, (players,))
        if self.ranks.size > 1 or self._backend.name == FIRST_ORDER.name:
            self._kept_gradients[players] = gradient.clone()
        return gradient

    def hand_on(self, players: Names, gradient: Tensor) -> None:
        """Let the next call of ``gradient`` return this very tensor, if it asks for these players."""
        self._handed_on = {players: gradient}

    def mean(self, formula: Formula, settings: tuple[object, ...], *tensors: Tensor) -> Tensor:
        """Average the tensor ``formula(flat, *settings, *tensors)`` over the microbatches and the ranks."""
        self.require_open()
        compute = partial(self._writable_result, formula, settings, *tensors)
        return self.ranks.average(compute if self.is_one_batch else partial(self._mean_over_microbatches, compute))

    def prepare_split(self, player: str) -> None:
        """Make sure that the results of the player's network are known, and that the loss can be split at them."""
        self.members.hold_results |= not (self._knows_results and self.is_one_batch)
        if not self.is_one_batch:  # Each product evaluates the microbatches again, and tests each of them.
            return
        with self.ranks.together():
            if not self._knows_results:
                first = self.derivatives
                try:
                    with self.rewound():
                        self._evaluate_again(self._loss.parts[0], self._part_losses[0])
                except BaseException:
                    self.derivatives = first
                    self._knows_results = False
                    raise
            self._require_split(player)

    def gauss_newton_product(self, player: str, rows: Indices, columns: Indices, vector: Tensor) -> Tensor:
        settings = player, rows, columns, GAUSS_NEWTON
        if self.is_one_batch:
            return self.mean(Flat.block_product, settings, vector)

        def compute() -> Tensor:
            self._require_split(player)
            return self._writable_result(Flat.block_product, settings, vector)

        return self.ranks.average(partial(self._mean_over_microbatches, compute))

    def _require_split(self, player: str) -> None:
        (flaw,) = self.run(Flat.flaw_of_split, (player,))
        if isinstance(flaw, Flaw):
            is_saturated = any(mark.kind is Kind.SATURATED for mark in self.marks)
            raise CurvganError(why_not_split(flaw, player, self.roster.paths, is_saturated=is_saturated))

    def run(self, formula: Formula, settings: tuple[object, ...], *tensors: Tensor) -> list[Tensor]:
        """Return ``formula(flat, *settings, *tensors)`` for this rank's current microbatch alone."""
        derivatives = self.open_derivatives()
        task = Task(formula, settings, self.layout, self.maximize, torch.float16 in self.dtypes)
        found = derivatives.run(task, tensors) if isinstance(derivatives, Fusing) else task(derivatives, tensors)
        *results, products, empty = found
        self.products += products
        for rows, columns in empty:
            self.connections.note_empty(rows, columns)
        return results

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Open a block that starts from the buffers and the random state that the loss first met, and leaves no trace.

        A call of the loss in it is therefore a call of the same function.
        """
        with Snapshot(self.members.modules, self.layout.device) as present:
            present.keep(self._start.tensors)
            self._start.restore()
            yield

    def require_finite_losses(self) -> None:
        if all_finite(list(self.losses.values())):
            return
        for player, loss in self.losses.items():
            if not loss.isfinite():
                raise NotFiniteError(
                    f"The loss of {player!r} is not finite ({float(loss)}). Look for NaN or infinity in the batch "
                    "and the weights, and for a log or a division at zero; compute losses from logits."
                )

    def why_not_finite(self) -> str | None:
        """Explain a derivative that is not finite, if the evaluation has met a known cause."""
        for mark in self.marks:
            if mark.kind is Kind.SINGULAR and mark.when:
                return (
                    f"{mark.text} is taken of an exact zero, where its derivatives are infinite. Add a small number to "
                    "its base, or mask the zeros before the power."
                )
        if self.layout.dtype == torch.float16:
            return (
                "The weights are float16, in which squared gradients and an optimizer's eps round to zero. Keep them "
                "in float32, and run the loss under torch.autocast."
            )
        return None

    def _writable_result(self, formula: Formula, settings: tuple[object, ...], *tensors: Tensor) -> Tensor:
        (result,) = self.run(formula, settings, *tensors)
        # Compiled code keeps a result that depends on no argument, and returns the same tensor each time.
        return result.clone() if isinstance(self.derivatives, Fusing) and not tensors else result

    def _evaluate(self, part: Callable[[], object]) -> _Evaluated:
        """Call the loss on one microbatch, whose derivatives then replace those of the one before."""
        returned: list[tuple[list[Tensor | None], object]] = []
        dtype = self._loss.autocast
        device = self.layout.device

        # An optimizer's steps and the compiled backend do without the results until somebody has needed them.
        is_noting = self.members.hold_results or (self._is_checked and self._backend.name != "compiled")
        results = Results(self.members) if is_noting else None

        def closure() -> list[Tensor]:
            casting = torch.autocast(device.type, dtype) if dtype else nullcontext()
            with casting, results.noting() if results else nullcontext():
                returned[:] = [outputs.read(part(), self.players, self.maximize, may_skip=bool(self._turn))]
            scalars, _ = returned[0]
            return [torch.zeros((), device=device) if scalar is None else scalar for scalar in scalars]

        self.derivatives = None
        evaluation = Evaluation(closure, self.layout.parameters, self._start, self.roster.known)
        evaluation.results = results.by_player if results else ()
        self.derivatives = self._backend.run(evaluation, self._backend.rules)
        self.is_compiled = isinstance(self.derivatives, Fusing)
        self._knows_results = results is not None and results.are_complete
        scalars, aux = returned.pop()
        # A zero-sum game has one scalar, which serves both players.
        present = {player: own.detach() for player, own in zip(self.players, cycle(scalars)) if own is not None}
        signs = [-1 if player == self.maximize else 1 for player in present]
        copies = scale_each(list(present.values()), signs) if present else ()
        return _Evaluated(evaluation, dict(zip(present, copies, strict=True)), aux)

    def _evaluate_all(self) -> Tensor | None:
        """Call the loss on each microbatch. If there are several, return their mean gradient, as no graph is kept."""
        reach: dict[str, set[int]] = {player: set() for player in self.players}
        called: set[int] = set()
        extras = []
        total = None
        for part, weight in zip(self._loss.parts, self._loss.weights, strict=True):
            evaluation, losses, aux = self._evaluate(part)
            if self._part_losses and losses.keys() != self._part_losses[0].keys():
                raise CurvganError("A player's loss is None for some microbatches only. Skip a turn for all or none.")
            self._part_losses.append(losses)
            extras.append(aux)
            called.update(evaluation.called)
            self.dtypes |= evaluation.dtypes
            self.marks += evaluation.marks
            for player, reached in zip(self.players, cycle(evaluation.reach)):
                reach[player] |= reached
            del evaluation
            self._wanted = tuple(filter(losses.__contains__, self._turn or self.players))
            if not self.is_one_batch and self._wanted:
                gradient = self._writable_result(Flat.gradient, (self._wanted,))
                self.derivatives = None
                total = gradient.mul_(weight) if total is None else total.add_(gradient, alpha=weight)
        self.losses = losses if self.is_one_batch else {player: self._mean_value(player) for player in losses}
        self.aux: Any = extras if self._loss.several and any(aux is not None for aux in extras) else extras[0]
        if self._is_checked:
            self.require_finite_losses()
        self.members.require_current(self.roster)
        self.connections = Connections(self.layout, reach, is_zero_sum=self.maximize is not None)
        self.connections.vet_calls(self.members, called, self._wanted)
        return None if total is None else total.div_(sum(self._loss.weights))

    def _mean_value(self, player: str) -> Tensor:
        terms = [weight * own[player] for weight, own in zip(self._loss.weights, self._part_losses, strict=True)]
        return torch.stack(terms).sum() / sum(self._loss.weights)

    def _mean_over_microbatches(self, compute: Callable[[], Tensor]) -> Tensor:
        """Evaluate each microbatch again, from the same buffers and random state, and average what is computed."""
        total: Tensor | int = 0
        products_before = self.products
        with self.rewound():
            for part, weight, expected in zip(self._loss.parts, self._loss.weights, self._part_losses, strict=True):
                self.products = products_before  # A product counts once, however many microbatches it takes.
                self._evaluate_again(part, expected)
                result = compute()
                self.derivatives = None
                total = result.mul_(weight).add_(total)
        return result.div_(sum(self._loss.weights))

    def _evaluate_again(self, part: Callable[[], object], expected: dict[str, Tensor]) -> None:
        for player, loss in self._evaluate(part).losses.items():
            if (loss - expected[player]).abs() > 1000 * torch.finfo(loss.dtype).eps * (1 + loss.abs()):
                raise CurvganError(
                    f"The loss{'' if self.is_one_batch else ' of a microbatch'} changed when it was called again for a "
                    "product. Draw from PyTorch's generators, keep state in buffers, and take data and counters from "
                    "the batch."
                )

    def _join_ranks(self, gradient: Tensor | None) -> None:
        """Make sure that all ranks are at the same point, and average the losses and the gradient over them."""
        if self._is_checked or self.ranks.size > 1:
            self.fingerprint = Fingerprint(self.layout.parameters)
        if self.ranks.size > 1:
            present = torch.tensor([player in self.losses for player in self.players], device=self.layout.device)
            if not self.ranks.agree(self.fingerprint.checksum.shortened()):
                raise CurvganError(
                    "The ranks hold different weights, so their derivatives cannot be averaged. Build the models from "
                    "one seed, or create the optimizer first, which copies rank 0's. For separate games pass "
                    "distributed=False."
                )
            if self._turn and not self.ranks.agree(present.long()):
                raise CurvganError("A player's loss is None on some ranks only. Skip a turn on all or none.")
            self.ranks.weigh(self._loss.extent(), ranks_weights)
            if self.losses:
                means = self.ranks.average(lambda: torch.stack(list(self.losses.values())))
                self.losses = dict(zip(self.losses, means, strict=True))
        if gradient is not None:
            self._kept_gradients[self._wanted] = self.ranks.average(lambda: gradient)

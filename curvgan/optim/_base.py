"""The base of every game optimizer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from curvgan import linalg
from curvgan._compiler.calling import new_compiler
from curvgan._core.errors import CurvganError, warn
from curvgan._core.types import Result
from curvgan._game.game import Game
from curvgan._game.linearization import Linearization
from curvgan._game.point import Point
from curvgan._torch.layout import Layout, laid_out_as
from curvgan._torch.private.trees import tensors_in, tree_map_only
from curvgan._torch.switches.blocks import PlainState
from curvgan._torch.switches.interrupts import interruptible
from curvgan.linalg._operator import Map, require_like
from curvgan.linalg._solvers import length
from curvgan.optim import _frameworks
from curvgan.optim._bases import Base, Groups, Several, Subtract, step_of, usable_base
from curvgan.optim._compiling import CompiledSteps
from curvgan.optim._settings import COUNT, FRACTION, NOT_NEGATIVE, POSITIVE, Strength, optional
from curvgan.optim._step import Step, StepInfo
from curvgan.optim._stored import StoredOptimizer, require_game
from curvgan.optim._updates import Update, Updates

# A function with the arguments of linalg.cg, or the name of one in linalg.
Solver = Callable[..., linalg.Solution] | str
CLIPPING = {"max_grad_norm": optional(POSITIVE)}
SOLVING = {"rtol": FRACTION, "max_iter": COUNT}
_SOLVERS: dict[str, Callable[..., linalg.Solution]] = {"cg": linalg.cg, "minres": linalg.minres, "gmres": linalg.gmres}


class DirectionOptimizer(StoredOptimizer):
    """The base class of all game optimizers. Subclass it and write ``direction``, which ``base`` then uses as its
    gradient.

    Args:
        game: The game.
        base: A torch optimizer over the game's parameters, a list of them, or a dict with one for each player.
        solver: Replaces the solver that the method passes to ``solve``: a function like ``linalg.cg``, or the name of
            one.
        **settings: These become attributes, which are stored with the state and may be changed between steps.
            ``max_grad_norm`` clips the direction, and ``solve`` uses ``rtol`` and ``max_iter``.

    Attributes:
        memory: A dict for the method's own state between steps: tensors, numbers, and lists or dicts of them. It is
            stored with the state, and a failed step undoes its changes.
        second_order: Set this to ``False`` in a class that takes no Hessian-vector products, so that no graph is kept.

    Examples:
        >>> class Mine(curvgan.optim.DirectionOptimizer):
        ...     def direction(self, point):
        ...         field = point.field()
        ...         return field + self.gamma * (point.jacobian().T @ field)
        >>> info = Mine(game, torch.optim.Adam(game.parameters()), gamma=0.1).step(real, z)
    """

    checks = CLIPPING
    second_order: ClassVar[bool] = True
    max_grad_norm: float | None = None
    rtol: float = 1e-3
    max_iter: int = 100
    _compiled_steps: CompiledSteps | None = None
    _several: Several | None = None  # These are the bases at the bottom of all wrappers, if there is more than one.
    # During a turn, this names the one player whose part of the direction has to be right. It is None for a direction
    # of the user's own, which may read the other parts of a built-in one.
    _needed: tuple[str, ...] | None = None
    _step_supports_amp_scaling = True  # This lets a GradScaler reach step(), whose error says what to do instead.

    def __init__(self, game: Game, base: Base, *, solver: Solver | None = None, **settings: object) -> None:
        super().__init__(game, self._usable(require_game(game), base), settings)
        if not (solver is None or callable(solver) or solver in _SOLVERS):
            raise CurvganError(f"solver must be a function like linalg.cg, or one of {', '.join(_SOLVERS)}.")
        self.solver = _SOLVERS[solver] if isinstance(solver, str) else solver
        self._now: Step | None = None
        self._warned = False
        self._updates = Updates()
        self._several = self.base if isinstance(self.base, Several) else getattr(self.base, "_several", None)
        self._groups_of(game.members.layout())
        game.members.ranks(game.distributed).broadcast(game.members.tensors())

    def __init_subclass__(cls) -> None:
        _frameworks.adapt_lightning_wrapper(cls)

    # PyTorch wraps each class's step() with this.
    @staticmethod
    def profile_hook_step(func: Callable[..., Result]) -> Callable[..., Result]:
        return _frameworks.observable(func)

    def direction(self, point: Linearization) -> Tensor:
        """Compute the direction that the step descends. Every method overrides this.

        Args:
            point: The game's derivatives at the present weights, on the step's batch.

        Returns:
            A flat vector over all players.

        Examples:
            >>> class Descent(curvgan.optim.DirectionOptimizer):
            ...     def direction(self, point):
            ...         return point.field()
        """
        raise CurvganError(f"{type(self).__name__} has no method direction(self, point). Write one.")

    def compile(self, *, generate: bool = True, strict: bool = False) -> None:
        """From now on, run the loss, its gradients and its products as compiled code, whatever the game's backend.

        The loss's Python code still runs at every step. Anything that cannot be compiled runs eagerly, and
        ``curvgan.explain`` tells why.

        Args:
            generate: If false, run the traced graphs without generating machine code. That starts sooner and runs
                slower.
            strict: Raise a ``CurvganError`` if any part of the loss would run eagerly.

        Examples:
            >>> optimizer = curvgan.optim.CGD(game)
            >>> optimizer.compile(generate=False)
            >>> info = optimizer.step(real, z)
        """
        self._compiler = new_compiler(generate=generate, strict=strict)
        self._compiled_steps = CompiledSteps(self._compiler)

    def learning_rates(self) -> Tensor:
        """Return a flat vector with the current learning rate of each weight.

        Examples:
            >>> rates = curvgan.optim.CGD(game, lr={"G": 0.1, "D": 0.2}).learning_rates()
        """
        layout = self.game.members.layout() if self._now is None else self._now.layout
        rates = layout.empty(layout.players)
        start = 0
        pairs = zip(self._groups_of(layout), map(Tensor.numel, layout.parameters), strict=True)
        for _, run in groupby(pairs, lambda pair: id(pair[0])):
            (group, *_), sizes = zip(*run, strict=True)
            part = rates[start : (start := start + sum(sizes))]
            part.copy_(rate) if isinstance(rate := group["lr"], Tensor) else part.fill_(NOT_NEGATIVE("lr", rate, ()))
        return rates

    def solve(self, A: Map, b: Tensor, solver: Callable[..., linalg.Solution] = linalg.gmres) -> Tensor:
        """Solve ``A x = b`` inside ``direction``, and record the iterations and the residual in the step's info.

        Args:
            A: An ``Operator``, a matrix, or a function of a vector.
            b: A flat vector.
            solver: The solver to use, unless the optimizer was built with its own ``solver``.

        Returns:
            The solution ``x``.

        Examples:
            >>> class Implicit(curvgan.optim.DirectionOptimizer):
            ...     def direction(self, point):
            ...         J = point.jacobian()
            ...         return self.solve(curvgan.linalg.identity(J) + 0.01 * J, point.field())
            >>> Implicit(game, torch.optim.SGD(game.parameters())).step(real, z).converged
            True
        """
        return self.report((self.solver or solver)(A, b, rtol=self.rtol, max_iter=self.max_iter))

    def report(self, solution: linalg.Solution) -> Tensor:
        """Record a solve that ``direction`` ran by itself in the step's info.

        Args:
            solution: The solver's result.

        Returns:
            The solution's value.

        Examples:
            >>> class Implicit(curvgan.optim.DirectionOptimizer):
            ...     def direction(self, point):
            ...         A = curvgan.linalg.identity(point.field()) + 0.01 * point.jacobian()
            ...         return self.report(curvgan.linalg.gmres(A, point.field(), x0=point.field()))
            >>> info = Implicit(game, torch.optim.SGD(game.parameters())).step(real, z)
        """
        info = (step := self._under_way()).info
        if not math.isfinite(solution.residual):
            raise step.not_finite("step")
        info.iterations = info.iterations + solution.iterations
        info.residual = max(info.residual, solution.residual)
        info.converged = info.converged and bool(solution.converged)
        return solution.value

    @contextmanager
    def linearize_at(self, move: Tensor, *, second_order: bool = True) -> Iterator[Linearization]:
        """Evaluate the game again inside ``direction``, on the same batch but at other weights.

        Args:
            move: A flat vector over all players. It is added to the weights for the duration of the block.
            second_order: If false, no graph is kept for Hessian-vector products.

        Returns:
            A context manager that yields the point.

        Examples:
            >>> class Ahead(curvgan.optim.DirectionOptimizer):
            ...     def direction(self, point):
            ...         with self.linearize_at(-self.learning_rates() * point.field()) as ahead:
            ...             return ahead.field()
            >>> info = Ahead(game, torch.optim.SGD(game.parameters())).step(real, z)
        """
        layout = (step := self._under_way()).layout
        pieces = layout.split(self._flat(move, "move", layout), layout.players).values()
        moved = [laid_out_as(p, p + piece) for p, piece in zip(layout.parameters, pieces, strict=True)]
        step.expect_finite("step", [move])
        with (
            step.snapshot.nested().substitute(layout.parameters, moved),
            step.point(second_order=second_order) as point,
        ):
            yield point

    def step(self, *batch: object, closure: None = None, **keywords: Any) -> StepInfo:  # type: ignore[override]
        """Call the game's loss and update the weights. If this raises, nothing has changed.

        Args:
            *batch: The arguments of the loss.
            closure: Only for PyTorch Lightning, which always passes one.
            **keywords: The keyword arguments of the loss.

        Returns:
            The losses, the gradient norms and the cost of the step.

        Examples:
            >>> info = curvgan.optim.CGD(game, lr=0.01).step(real, z)
            >>> critic_loss = float(info.losses["D"])
        """
        _frameworks.refuse_grad_scaler(self)
        batch = keywords.pop(_frameworks.FORWARDED, batch)
        if len(batch) == 1 and callable(batch[0]) and not isinstance(batch[0], nn.Module):
            raise CurvganError(_frameworks.NO_CLOSURE)
        if closure is not None:
            _frameworks.run_closure(closure)
        if self._several is not None:
            self._several.follow_groups()
        step = Step(self, self.game, batch, keywords, self._compilation())
        try:
            self._take(step)
        except BaseException:
            # If the last update was made, Ctrl-C came after a complete step, and there is nothing to undo.
            if step.last_update is None or not step.last_update.is_made:
                step.snapshot.restore()
            raise
        return step.info

    @interruptible
    def _take(self, step: Step) -> None:
        # An enclosing autocast block is meant for the loss, which enters it again.
        with PlainState(step.layout.device):
            try:
                self._run(self, step)
            except Exception:
                step.settle()  # If a value was not finite, that is the likelier cause of the error.
                raise
            step.settle()
        if not step.info.converged and not self._warned:
            warn(
                f"The solve stopped after {step.info.iterations} iterations at residual {step.info.residual:.1e}, "
                f"above rtol={self.rtol:g}. Raise max_iter or lower lr. From here on only info.converged says so."
            )
            self._warned = True
        if step.last_update is not None:
            with PlainState(step.layout.device):
                self._make(step, step.last_update)

    def _make(self, step: Step, update: Update) -> None:
        if not update.make():
            step.expect_finite(self._name_of_direction(), [update.direction])
            step.settle()
            raise step.not_finite("step")

    def _run(self, method: DirectionOptimizer, step: Step) -> None:
        """Let this optimizer, or one that it wraps, take the step."""
        step.snapshot.keep_entries(vars(method), method.state)
        method.memory = tree_map_only(Tensor, Tensor.clone, method.memory) if method.memory else {}
        method._now = step
        method._advance(step)
        method._now = None

    def _advance(self, step: Step) -> None:
        wanted = () if self.second_order else self._needed or ()
        with step.point(second_order=self.second_order, wanted=wanted) as point:
            if wanted and wanted[0] not in point.losses:
                return
            if self._takes_one_pass():
                point.expect_one_pass()
            direction = self._flat(
                self.direction(point), f"What {type(self).__name__}.direction returned", point.layout
            )
        part = point.split(direction)[step.turn[0]] if step.turn else direction
        self._descend(step, point, part, step.turn, is_last=True)

    def _compilation(self) -> CompiledSteps | None:
        return self._compiled_steps

    def _takes_one_pass(self) -> bool:
        """Whether ``direction`` is known to pass through second derivatives only once."""
        return False

    def _follows_its_gradient(self, player: str) -> bool:
        """Whether this player's part of the built-in direction is its ordinary gradient."""
        return False

    def _descend(
        self, step: Step, point: Point, direction: Tensor, players: Sequence[str] = (), *, is_last: bool = False
    ) -> None:
        """Take one step of the base optimizer.

        ``is_last`` promises that this step will not read or move the weights again.
        """
        layout = point.layout
        players = tuple(players or point.players)
        given = direction
        if self.max_grad_norm is not None:
            direction = direction * (self.max_grad_norm / length(direction)).clamp_max(1)
        # As in PyTorch, a parameter that no loss uses is skipped, weight decay and all. Ranks may differ in their use.
        used = point.connections.used if point.ranks.size == 1 else set(layout.indices(players))
        update = self._updates.of(
            self.base,
            layout,
            players,
            used,
            direction,
            natively=step.generates_code,
            replays=step.is_compiled,
            unread=step.unread,
        )
        if update is not None and update.summary is not None:
            step.read_in(update.summary, self._name_of_direction())
        elif update is None or update.results:
            step.expect_finite(self._name_of_direction(), [given])
            step.expect_finite("step", update.results if update else ())
        if update is not None and is_last and step.owner is self:
            step.last_update = update
            return
        self._groups_of(layout)
        # A base may edit its gradients or keep them, and the method may still hold this tensor.
        own = direction.clone() if update is None else direction
        gradients = {layout.parameters[i]: piece for i, piece in layout.split(own, players).items() if i in used}
        states = [] if isinstance(self.base, Subtract) else [self.state[p] for p in gradients if p in self.state]
        step.snapshot.keep_entries(*states)
        step.snapshot.keep([*gradients, *tensors_of_states(states)])
        if update is not None:
            self._make(step, update)
            return
        with step.snapshot.nested() as own_gradients:
            own_gradients.keep_attribute(listed := self._listed(), "grad")
            for parameter in listed:
                # Fused optimizers read a gradient in its parameter's memory order.
                parameter.grad = laid_out_as(parameter, gradients[parameter]) if parameter in gradients else None
            step_of(self.base)
        states = [self.state.get(parameter, {}) for parameter in gradients]
        step.expect_finite("step", [*gradients, *tensors_of_states(states)])

    def _name_of_direction(self) -> str:
        return "step" if isinstance(self.base, Subtract) else "direction"

    def _usable(self, game: Game, base: object) -> torch.optim.Optimizer:
        return usable_base(game, base)

    def _under_way(self) -> Step:
        if self._now is None:
            raise CurvganError("This belongs to a step that is under way. Call it from direction().")
        return self._now

    @staticmethod
    def _flat(vector: Tensor, what: str, layout: Layout) -> Tensor:
        require_like(vector, what, layout.dtype, layout.device)
        if vector.shape != (size := layout.size(layout.players),):
            raise CurvganError(
                f"{what} has shape {tuple(vector.shape)}, not ({size},). It must be flat and cover all players, as "
                "point.field() and point.join() do."
            )
        return vector.detach().contiguous()

    def _groups_of(self, layout: Layout) -> list[dict[str, object]]:
        """The group of each of the layout's parameters."""
        groups = {id(parameter): group for group in self.param_groups for parameter in group["params"]}
        for parameter in layout.parameters:
            if id(parameter) not in groups:
                raise CurvganError(
                    f"The optimizer does not hold {self.game.members.paths()[parameter]}, which the game trains. "
                    "Build it over game.parameters(), add the parameter with add_param_group, or freeze it."
                )
        return [groups[id(parameter)] for parameter in layout.parameters]


def share_compiler(source: DirectionOptimizer, target: DirectionOptimizer) -> None:
    """Let the target run the code that the source has compiled for a copy of its game."""
    vars(target).update({name: own for name, own in vars(source).items() if name in ("_compiler", "_compiled_steps")})


def tensors_of_states(states: Iterable[dict[object, object]]) -> list[Tensor]:
    return [t for state in states for v in state.values() for t in ([v] if type(v) is Tensor else tensors_in(v))]


class StepOptimizer(DirectionOptimizer):
    """The base class for methods without a base optimizer. The result of ``direction`` is subtracted from the weights
    as it is.

    Such a method applies its learning rates itself, with ``learning_rates()``.

    Args:
        game: The game.
        lr: The learning rate: a number, or one for each player.
        groups: Parameters with a rate of their own, as ``[{"params": ..., "lr": ...}]``.
        **settings: As for ``DirectionOptimizer``.

    Examples:
        >>> class Descent(curvgan.optim.StepOptimizer):
        ...     def direction(self, point):
        ...         return self.learning_rates() * point.field()
        >>> info = Descent(game, lr=0.01).step(real, z)
    """

    def __init__(self, game: Game, *, lr: Strength, groups: Groups = (), **settings: Any) -> None:
        super().__init__(game, Subtract(require_game(game), lr, groups), **settings)


class WrappingOptimizer(DirectionOptimizer):
    """A method whose base may be another method of the same game."""

    def _usable(self, game: Game, base: object) -> torch.optim.Optimizer:
        if not isinstance(base, DirectionOptimizer):
            return usable_base(game, base)
        if base.game is not game:
            raise CurvganError(
                f"{type(self).__name__}'s base is an optimizer of another game. Build both on the same one."
            )
        return base

    def _compilation(self) -> CompiledSteps | None:
        inner = self.base._compilation() if isinstance(self.base, DirectionOptimizer) else None  # noqa: SLF001
        return self._compiled_steps or inner


def leader_and_follower(
    game: Game, method: str, *, leader: str | None = None, follower: str | None = None
) -> tuple[str, str]:
    """Return the leader and the follower. By default the first player leads."""
    if len(require_game(game).players) != 2:
        raise CurvganError(f"{method} has one leader and one follower. For more players use CGD.")
    first, second = game.players
    swapped = game.members.require(leader or first) == second or game.members.require(follower or second) == first
    return (second, first) if swapped else (first, second)

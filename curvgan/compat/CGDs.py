"""The optimizers of the ``CGDs`` package, so that a script written for it needs only its import changed.

They take the same steps, and ``state`` has that package's keys, so its stored states load too. Each solve starts from
zero and ignores ``atol``. Reducers and triggers are accepted but not needed, since curvgan averages over ranks by
itself.

Compute the loss inside ``curvgan.fast_double_backward()`` to get the faster products, and the corrections of PyTorch's
wrong derivatives.
"""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from curvgan._core.errors import CurvganError, NotFiniteError, warn
from curvgan._game.finite import all_finite
from curvgan._game.linearization import Linearization
from curvgan._game.mixed import linearize
from curvgan._game.players import Player, Players
from curvgan._torch.undo.snapshot import Snapshot
from curvgan.linalg import Solution
from curvgan.measure import Clock
from curvgan.optim._competitive import competitive
from curvgan.optim._settings import FRACTION, NOT_NEGATIVE

__all__ = ["ACGD", "BCGD", "GACGD"]


class _Competitive:
    _sides = "max", "min"

    def __init__(self, first: Player, second: Player, **state: object) -> None:
        given = Players({f"{side}_params": own for side, own in zip(self._sides, (first, second), strict=True)})
        self._players = {side: list(given.owned(f"{side}_params")) for side in self._sides}
        vars(self).update({f"{side}_params": parameters for side, parameters in self._players.items()})
        for name, value in state.items():
            (FRACTION if name in ("beta", "momentum") else NOT_NEGATIVE)(name, value, ())
        self.state: dict[str, Any] = {**state, "step": 0}
        self.info: dict[str, Any] = {"iter_num": 0}

    def zero_grad(self) -> None:
        """Set the ``.grad`` of both players' parameters to ``None``.

        Examples:
            >>> curvgan.compat.CGDs.ACGD(G.parameters(), D.parameters()).zero_grad()
        """
        for parameter in (p for parameters in self._players.values() for p in parameters):
            parameter.grad = None

    def get_info(self) -> dict[str, Any]:
        """Return the last step's statistics, such as the number of iterations under ``"iter_num"``.

        Examples:
            >>> curvgan.compat.CGDs.ACGD(G.parameters(), D.parameters()).get_info()["iter_num"]
            0
        """
        return self.info

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the optimizer's state, with the keys that the ``CGDs`` package uses.

        Examples:
            >>> state = curvgan.compat.CGDs.ACGD(G.parameters(), D.parameters()).state_dict()
        """
        return copy.deepcopy(self.state)

    def load_state_dict(self, state_dict: Mapping[str, object], rank: object = None) -> None:
        """Restore the optimizer's state.

        Args:
            state_dict: What ``state_dict`` returned, here or in the ``CGDs`` package.
            rank: Ignored.

        Examples:
            >>> optimizer = curvgan.compat.CGDs.ACGD(G.parameters(), D.parameters())
            >>> optimizer.load_state_dict(optimizer.state_dict())
        """
        if f"lr_{self._sides[0]}" not in state_dict:
            raise CurvganError(
                f"This is not the state of a {type(self).__name__}. Pass what its state_dict() returned."
            )
        self.state.update(copy.deepcopy(dict(state_dict)))

    def _set_rates(self, *rates: float) -> None:
        self.state |= {f"lr_{s}": NOT_NEGATIVE(f"lr_{s}", rate, ()) for s, rate in zip(self._sides, rates, strict=True)}

    def _rates(self, point: Linearization, xi: Tensor, state: dict[str, Any]) -> Tensor:
        rates = point.join({side: state[f"lr_{side}"] for side in self._sides})
        if "beta" not in state:
            return rates
        beta = state["beta"]
        keys = {side: f"sq_exp_avg_{side}" for side in self._sides}
        before = point.join({side: state[key].to(xi) for side, key in keys.items() if state.get(key) is not None})
        squares = beta * before + (1 - beta) * xi.square()
        state |= {keys[side]: part for side, part in point.split(squares).items()}
        return rates * math.sqrt(1 - beta ** state["step"]) / (squares.sqrt() + state["eps"])

    def _take(self, point: Linearization, rtol: float, max_iter: int | None) -> None:
        state = self.state | {"step": self.state["step"] + 1}
        clock = Clock()
        with point, torch.no_grad(), torch.autocast(point.field().device.type, enabled=False):
            xi = point.field()
            rates = self._rates(point, xi, state)
            limits = {"rtol": max(rtol, torch.finfo(xi.dtype).eps), "max_iter": max_iter or max(len(xi), 100)}
            solution = competitive(point, xi, rates, restart=None, solver=None, **limits)
            info = {"iter_num": solution.iterations, "time": clock.elapsed_ms() / 1e3}
            info |= self._report(point, xi, rates, solution)
            step = self._adjusted(point, solution.value, state)
            if not all_finite([step, *(value for value in state.values() if isinstance(value, Tensor))]):
                raise NotFiniteError(
                    "The step is not finite, so it was not taken. Lower the rates, or skip this batch."
                )
            if not solution.converged and solution.residual > 1e-4 and max_iter is None:
                warn("A solve stopped short of tol. Lower the rates, or raise tol.")
            parameters = [p for own in self._players.values() for p in own if p.requires_grad]
            undo = Snapshot()
            undo.keep(parameters)
            try:
                for parameter, piece in zip(parameters, point.unflatten(step).values(), strict=True):
                    # The CGDs package also writes through .data, which keeps the graphs that a script holds usable.
                    parameter.data.sub_(piece)
            except BaseException:
                undo.restore()
                raise
        self.state.update(state)
        self.info.update(info)

    def _adjusted(self, point: Linearization, step: Tensor, state: dict[str, object]) -> Tensor:
        return step

    def _report(self, point: Linearization, xi: Tensor, rates: Tensor, solution: Solution) -> dict[str, Any]:
        raise NotImplementedError


class _ZeroSum(_Competitive):
    def __init__(self, first: Player, second: Player, collect_info: bool, **state: object) -> None:
        super().__init__(first, second, **state)
        self.collect_info = collect_info
        self.info |= dict.fromkeys(["grad_x", "grad_y", "hvp_x", "hvp_y", "cg_x", "cg_y"]) | {"time": 0}

    def set_lr(self, lr_max: float, lr_min: float) -> None:
        """Change the learning rates.

        Args:
            lr_max: The learning rate of ``max_params``.
            lr_min: The learning rate of ``min_params``.

        Examples:
            >>> curvgan.compat.CGDs.ACGD(G.parameters(), D.parameters()).set_lr(1e-4, 4e-4)
        """
        self._set_rates(lr_max, lr_min)

    def step(self, loss: Tensor, trigger: Any = 0.0) -> None:
        """Take one step, in which ``max_params`` ascend the loss and ``min_params`` descend it.

        Args:
            loss: A scalar that has just been computed.
            trigger: Ignored.

        Examples:
            >>> curvgan.compat.CGDs.ACGD(G.parameters(), D.parameters(), tol=1e-4).step(loss(real, z))
        """
        self._take(linearize(loss, self._players, maximize="max"), math.sqrt(self.state["tol"]), None)

    def _report(self, point: Linearization, xi: Tensor, rates: Tensor, solution: Solution) -> dict[str, object]:
        if not self.collect_info:
            return {}
        mixed = point.jacobian(off_diagonal=True)
        adaptive = "beta" in self.state
        vectors = {"grad": xi, "hvp": mixed @ (rates * xi if adaptive else xi)}
        vectors["cg"] = solution.value if adaptive else (solution.value / rates).nan_to_num()
        return {
            f"{name}_{axis}": float(part.norm())
            for name, vector in vectors.items()
            for axis, part in zip("xy", point.split(vector).values(), strict=True)
        }


class ACGD(_ZeroSum):
    """Adaptive competitive gradient descent, with the interface of ``CGDs.ACGD``. Call ``step(loss)`` to train.

    Args:
        max_params: The parameters that maximise the loss.
        min_params: The parameters that minimise it.
        max_reducer: Ignored.
        min_reducer: Ignored.
        lr_max: The learning rate of ``max_params``.
        lr_min: The learning rate of ``min_params``.
        eps: Added to the square root of the mean squared gradient.
        beta: The decay of the mean squared gradient.
        tol: A solve stops when its squared relative residual is at most this.
        atol: Ignored.
        solve_x: Ignored.
        collect_info: Add the norms of the gradients and of the products to ``get_info()``.
        device: Ignored.

    Examples:
        >>> optimizer = curvgan.compat.CGDs.ACGD(G.parameters(), D.parameters(), tol=1e-4)
        >>> optimizer.step(loss(real, z))
    """

    def __init__(
        self,
        max_params: Player,
        min_params: Player,
        max_reducer: object = None,
        min_reducer: object = None,
        lr_max: float = 1e-3,
        lr_min: float = 1e-3,
        eps: float = 1e-5,
        beta: float = 0.99,
        tol: float = 1e-12,
        atol: float = 1e-20,
        solve_x: bool = False,
        collect_info: bool = False,
        device: object = None,
    ) -> None:
        state = {"lr_max": lr_max, "lr_min": lr_min, "eps": eps, "beta": beta, "tol": tol, "atol": atol}
        super().__init__(max_params, min_params, collect_info, **state)


class BCGD(_ZeroSum):
    """Competitive gradient descent, with the interface of ``CGDs.BCGD``. Call ``step(loss)`` to train.

    Args:
        max_params: The parameters that maximise the loss.
        min_params: The parameters that minimise it.
        lr_max: The learning rate of ``max_params``.
        lr_min: The learning rate of ``min_params``.
        update_max: ``True`` moves only ``max_params``, and ``False`` only ``min_params``. By default both move.
        tol: A solve stops when its squared relative residual is at most this.
        atol: Ignored.
        momentum: The decay of a moving average of the steps.
        device: Ignored.
        solve_x: Ignored.
        collect_info: Add the norms of the gradients and of the products to ``get_info()``.

    Examples:
        >>> optimizer = curvgan.compat.CGDs.BCGD(G.parameters(), D.parameters(), tol=1e-4)
        >>> optimizer.step(loss(real, z))
    """

    def __init__(
        self,
        max_params: Player,
        min_params: Player,
        lr_max: float = 1e-3,
        lr_min: float = 1e-3,
        update_max: bool | None = None,
        tol: float = 1e-12,
        atol: float = 1e-20,
        momentum: float = 0.0,
        device: object = None,
        solve_x: bool = False,
        collect_info: bool = True,
    ) -> None:
        state = {"lr_max": lr_max, "lr_min": lr_min, "momentum": momentum, "tol": tol, "atol": atol}
        super().__init__(max_params, min_params, collect_info, **state)
        self.update_max = update_max

    def _adjusted(self, point: Linearization, step: Tensor, state: dict[str, Any]) -> Tensor:
        if momentum := state["momentum"]:
            before = point.join({side: state.get(f"exp_avg_{side}", 0.0) for side in self._sides})
            average = momentum * before + (1 - momentum) * step
            state |= {f"exp_avg_{side}": part for side, part in point.split(average).items()}
            step = average / (1 - momentum ** state["step"])
        moving = {"max": self.update_max is None or self.update_max, "min": not self.update_max}
        return point.scaled({side: float(moves) for side, moves in moving.items()}, step)


class GACGD(_Competitive):
    """ACGD for general-sum games, with the interface of ``CGDs.GACGD``. Call ``step(loss_x, loss_y)`` to train.

    Args:
        x_params: The parameters that minimise ``loss_x``.
        y_params: The parameters that minimise ``loss_y``.
        x_reducer: Ignored.
        y_reducer: Ignored.
        lr_x: The learning rate of ``x_params``.
        lr_y: The learning rate of ``y_params``.
        eps: Added to the square root of the mean squared gradient.
        beta: The decay of the mean squared gradient.
        tol: A solve stops when its relative residual is at most this.
        atol: Ignored.
        max_iter: The iteration limit of a solve.
        track_cond: Called with ``loss_x`` and the step's number. If it returns true, ``get_info()`` gets the step
            sizes.

    Examples:
        >>> optimizer = curvgan.compat.CGDs.GACGD(G.parameters(), D.parameters(), max_iter=5)
        >>> both = curvgan.losses.non_saturating(D(real), D(G(z)))
        >>> optimizer.step(both["G"], both["D"])
    """

    _sides = "x", "y"

    def __init__(
        self,
        x_params: Player,
        y_params: Player,
        x_reducer: object = None,
        y_reducer: object = None,
        lr_x: float = 1e-3,
        lr_y: float = 1e-3,
        eps: float = 1e-6,
        beta: float = 0.99,
        tol: float = 1e-5,
        atol: float = 1e-6,
        max_iter: int | None = None,
        track_cond: Callable[[Tensor, int], bool] | None = None,
    ) -> None:
        super().__init__(x_params, y_params, lr_x=lr_x, lr_y=lr_y, eps=eps, beta=beta, tol=tol, atol=atol)
        self.max_iter = max_iter
        self.track_cond = track_cond
        self.info |= {"ada_lr_x": None, "ada_lr_y": None, "errors": 0}

    def set_lr(self, lr_x: float, lr_y: float) -> None:
        """Change the learning rates.

        Args:
            lr_x: The learning rate of ``x_params``.
            lr_y: The learning rate of ``y_params``.

        Examples:
            >>> curvgan.compat.CGDs.GACGD(G.parameters(), D.parameters()).set_lr(1e-4, 4e-4)
        """
        self._set_rates(lr_x, lr_y)

    def step(self, loss_x: Tensor, loss_y: Tensor, trigger: object = None) -> None:
        """Take one step, in which each side descends its own loss.

        Args:
            loss_x: The loss of ``x_params``, which has just been computed.
            loss_y: The loss of ``y_params``.
            trigger: Ignored.

        Examples:
            >>> both = curvgan.losses.non_saturating(D(real), D(G(z)))
            >>> curvgan.compat.CGDs.GACGD(G.parameters(), D.parameters(), max_iter=5).step(both["G"], both["D"])
        """
        self._take(linearize({"x": loss_x, "y": loss_y}, self._players), self.state["tol"], self.max_iter)

    def _report(self, point: Linearization, xi: Tensor, rates: Tensor, solution: Solution) -> dict[str, object]:
        if self.track_cond is None or not self.track_cond(point.losses["x"], self.state["step"] + 1):
            return {}
        tracked = {f"ada_lr_{side}": part.cpu().numpy() for side, part in point.split(rates).items()}
        return tracked | {"num_iter": solution.iterations, "errors": [solution.residual]}

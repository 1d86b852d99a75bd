"""Resumes a run so that it goes on as if it had never stopped, or else refuses.

Nothing in the user's objects is searched for state. Whether a checkpoint holds all that matters is found out by
resuming copies of the model, and comparing their steps with those of a run that was not stopped.
"""

import dataclasses
import warnings
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto

from curvgan._compiler.runtime.lessons import lessons_so_far
from curvgan._core.errors import CurvganError, CurvganWarning
from curvgan._core.flags import flag
from curvgan._runs.loop.trainer import Trainer
from curvgan._runs.model.stream import are_alike
from curvgan._runs.recipes.building import copied_function, setup_for
from curvgan._runs.sources.objects import name_or_object
from curvgan._runs.sources.user_files import is_users
from curvgan._runs.store.checkpoint import Checkpoint
from curvgan._runs.store.witness import Outcome

_TRIED_STEPS = 17  # This covers whatever a loss does at every 16th call, as a lazy penalty does.
# Other machines and compiled code round differently. So a loss may at first be off by this share, and then by twice as
# much with each step. The second figure is for GPUs, half precision and several ranks.
_ROUNDING = 1e-3
_COARSE_ROUNDING = 2e-2


class Gap(Enum):
    """The way in which a resumed copy differs."""

    BATCHES = auto()
    LOSSES = auto()

    def refusal(self) -> CurvganError:
        if self is Gap.BATCHES:
            return CurvganError(
                "A resumed run would get other batches than one that was not stopped, even if all earlier batches "
                "are drawn again. Draw them from PyTorch's, NumPy's or Python's global generator, or put what they "
                f"depend on into Setup's state. Or add {flag('new_data')} to go on with other batches."
            )
        return CurvganError(
            "A resumed run would compute other losses than one that was not stopped, so the loss or the method "
            "carries something from step to step that the checkpoint lacks, such as a counter, a running mean or a "
            "generator. Give it to Setup, as in Setup(game, batches, state={'name': it}), or keep it in the "
            f"method's memory. Then add {flag('new_code')} to go on with it starting afresh."
        )


def resume(trainer: Trainer, checkpoint: Checkpoint, *, is_exact: bool = True) -> None:
    """Load a checkpoint into a new trainer. With ``is_exact``, first make sure that the run will go on as before."""
    is_tried = is_exact and trainer.is_users
    with warnings.catch_warnings(action="ignore", category=CurvganWarning):
        from_the_start = is_tried and _must_read_from_the_start(trainer, checkpoint)
        _teach_the_compiler(trainer, checkpoint)
    with trainer.ranks.together():
        is_same_batch = trainer.load(checkpoint, from_the_start=from_the_start, keeps_witness=is_exact)
    if is_tried and trainer.ranks.any(not is_same_batch):
        raise Gap.BATCHES.refusal()


def _must_read_from_the_start(trainer: Trainer, checkpoint: Checkpoint) -> bool:
    """Whether the batches come out right only if all earlier ones are drawn again. Raise if nothing helps."""
    for from_the_start in (False, True):
        gap = _gap_to_the_witness(trainer, checkpoint, from_the_start)
        gap = gap or _gap_between_copies(trainer, checkpoint, from_the_start)
        if gap is None:
            return from_the_start
        if gap is Gap.LOSSES:
            raise gap.refusal()
    raise Gap.BATCHES.refusal()


def _gap_to_the_witness(trainer: Trainer, checkpoint: Checkpoint, from_the_start: bool) -> Gap | None:
    """Take some of the run's recent steps again. This finds what has built up over the whole run, such as a pool."""
    witness = checkpoint["witness"]
    if witness is None or witness["conditions"] != trainer.conditions:
        return None
    copy = _copy_of(trainer)
    copy.load(witness["start"], from_the_start=from_the_start)
    return gap_to(witness["outcomes"], copy, rounding_of(trainer))


def _gap_between_copies(trainer: Trainer, checkpoint: Checkpoint, from_the_start: bool) -> Gap | None:
    """Let one copy go on from the checkpoint, and resume another from its first step.

    Both run on this machine, so this finds the least difference, and also one that shows only every few steps.
    """
    unbroken = _copy_of(trainer)
    if trainer.ranks.any(not unbroken.load(checkpoint, from_the_start=from_the_start)):
        return Gap.BATCHES
    if unbroken is trainer:  # The steps of an object that cannot be copied could not be taken back.
        return None
    lessons = lessons_so_far()
    start = None
    outcomes = []
    # The data may end, or the run diverge. The run itself will report that if it gets so far.
    with suppress(Exception):
        unbroken.advance()
        start = unbroken.turning_point()
        for _ in range(_TRIED_STEPS):
            unbroken.advance()
            outcomes.append(unbroken.outcome)
    del unbroken
    if start is None:
        return None
    resumed = _copy_of(trainer)
    resumed.load(start, from_the_start=from_the_start)
    rounding = rounding_of(trainer)
    is_repeatable = rounding == _ROUNDING and lessons == lessons_so_far()
    return gap_to(outcomes, resumed, 0.0 if is_repeatable else rounding)


def rounding_of(trainer: Trainer) -> float:
    is_coarse = trainer.game.members.device().type != "cpu" or trainer.settings.amp or trainer.ranks.size > 1
    return _COARSE_ROUNDING if is_coarse or trainer.game.parameters()[0].itemsize < 4 else _ROUNDING


def gap_to(outcomes: Sequence[Outcome], trainer: Trainer, rounding: float) -> Gap | None:
    """Take as many steps as there are outcomes, and return how the first one differs that does."""
    ranks = trainer.ranks
    scale = max((abs(loss) for outcome in outcomes for loss in outcome["losses"]), default=0.0)
    for number, expected in enumerate(outcomes):
        trainer.advance()
        found = trainer.outcome
        # A checkpoint has the record of the first rank alone.
        if ranks.any(ranks.rank == 0 and not are_alike(expected["batches"], found["batches"])):
            return Gap.BATCHES
        errors = [abs(ours - theirs) for ours, theirs in zip(found["losses"], expected["losses"], strict=False)]
        is_close = max(errors, default=0.0) <= rounding * 2**number * scale
        is_close = is_close and (rounding > 0 or found["gradient_norms"] == expected["gradient_norms"])
        if ranks.any(not is_close):
            return Gap.LOSSES
    return None


def _teach_the_compiler(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Let a copy take those steps again at which the run's compiler met new work, and hand its compiler over.

    The resumed run then has compiled code wherever the unbroken one would, so both round alike.
    """
    if checkpoint["lessons"] and (trainer.settings.compile or trainer.settings.backend == "compiled"):
        teacher = _copy_of(trainer, is_compiled=True)
        with suppress(CurvganError):
            for lesson in checkpoint["lessons"]:
                teacher.load(checkpoint | lesson)  # type: ignore[arg-type]
                teacher.advance()
        trainer.take_compiler_of(teacher)


def _copy_of(trainer: Trainer, *, is_compiled: bool = False) -> Trainer:
    """Return a trainer of a newly built model. Only if the model cannot be copied is that the trainer itself."""
    settings = trainer.settings
    setup = trainer.setup  # A built-in model has no state but what a checkpoint brings back.
    if is_users(name_or_object(settings, "model")):
        with trainer.ranks.together():
            setup = setup_for(settings, trainer.ranks, copied_function(settings))
        if setup is trainer.setup:
            return trainer
    if not is_compiled:
        backend = "fast" if settings.backend == "compiled" else settings.backend
        settings = dataclasses.replace(settings, compile=False, backend=backend)
    return Trainer(setup, settings)

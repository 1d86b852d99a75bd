"""A run's settings. They are the flags of ``curvgan train`` and the keys of ``config.json``."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from pydantic import TypeAdapter

LossName = Literal["non-saturating", "minimax", "wasserstein", "wgan-gp", "hinge", "least-squares", "relativistic"]
DTypeName = Literal["float32", "float64"]
Channels = Literal[1, 2, 3, 4]

# These may name a file, which may move between runs.
PATHS = "model", "optimizer", "data", "data_b", "labels_from"
# These describe the data. They are filled in whenever it is read.
FOUND = "class_names", "class_counts"
MIXTURES = "ring", "grid"


@dataclass(kw_only=True)
class Choices:
    """The model and the method."""

    model: str | None = None
    """dcgan-lean (the default), dcgan, resnet, r3gan, dcgan-plain, small, cyclegan, mlp (the default for a mixture),
    the games poisson, ipd and gaussian, or path/to/file.py:function."""
    optimizer: str = "adam"
    """A name from the list above, or path/to/file.py:Class. Its other keyword options become flags too."""


@dataclass(kw_only=True)
class ModelFlags:
    """These describe a model, its data and its loss."""

    data: str | None = "sample"
    """sample (the shipped images), ring, grid, a folder or archive of images, or an IDX, .npy, .npz or CIFAR file."""
    data_b: str | None = None
    """cyclegan's second domain. It is not needed where --data holds trainA and trainB."""
    image_size: int | None = None
    """The side that images are cropped and resized to. By default 32, or the only size that the model has."""
    channels: Channels | None = None
    """By default 1 for data that is all grey, an array's own number, and else 3."""
    pixel_range: tuple[float, float] | Literal["narrowest"] | None = None
    """The values of black and of white. A run of format 1 has "narrowest" until its data is read."""
    alpha_channel: bool = False
    """The last of an array's 2 or 4 channels is transparency, so it is not trained on."""
    width: int | None = None
    """The networks' width. By default 16."""
    labels: bool = False
    """Condition both networks on the data's classes."""
    labels_from: str | None = None
    """Where image files have their classes, if that is not clear: folders, a dataset.json, or table.csv[:COLUMN]."""
    loss: LossName | None = None
    """By default minimax for the methods without a base optimizer, and else non-saturating."""
    r1: float = 0.0
    """The weight of an R1 penalty on the discriminator: half its squared gradient at real samples."""
    r2: float = 0.0
    """The weight of an R2 penalty, which is the same as R1 at generated samples."""
    penalty_every: int = 1
    """Apply R1 and R2 only at every n-th step, with n times the weight."""


@dataclass(kw_only=True)
class MethodFlags:
    """These go to the optimizer. Its other keyword options are in ``Settings.options``."""

    base: Literal["adam", "rmsprop", "sgd"] | None = None
    """The torch optimizer that follows the method's direction. By default rmsprop for consensus and sga, else adam."""
    betas: tuple[float, float] | None = None
    """Adam's betas, by default 0.5 0.999."""
    critic_steps: int | None = None
    """alternating, --in-turns: the discriminator's turns for each of the generator's, each on a new batch."""
    max_grad_norm: float | None = None
    """Clip the direction that the base optimizer gets."""
    gamma: float | None = None
    """consensus: the weight of the correction."""
    lam: float | None = None
    """sga: the weight of the adjustment."""
    align: bool | None = None
    """sga: whether to choose the adjustment's sign."""
    eta: float | None = None
    """lcgd, lola: the step size expected of the others."""
    beta: float | None = None
    """acgd: the decay of the mean squared gradient."""
    eps: float | None = None
    """acgd: added to the square root of the mean squared gradient."""
    damping: float | None = None
    """follow-the-ridge: added to the follower's Hessian."""
    rtol: float | None = None
    """cgd, acgd, follow-the-ridge: the solve's relative residual."""
    max_iter: int | None = None
    """cgd, acgd, follow-the-ridge: the solve's iteration limit."""
    restart: int | None = None
    """cgd, acgd, follow-the-ridge: the vectors that GMRES keeps."""


@dataclass(kw_only=True)
class Adjustable:
    """These may differ when a run is resumed."""

    steps: int = 1000
    """The step to stop at."""
    device: str = "cpu"
    """cpu, cuda or cuda:N. Under torchrun, cuda gives each rank its own GPU."""
    backend: str | None = None
    """How products are computed. By default the game's own choice, which is auto for the built-in ones."""
    compile: bool = False
    """Run the loss and its derivatives as traced, fused code. The second step then takes some seconds."""
    checkpoint_every: int = 100
    """Steps between checkpoints."""
    sample_every: int = 100
    """Steps between pictures."""
    snapshot_every: int | None = None
    """Keep the weights at every so many steps, for load_run, sample, score and spectrum."""
    tensorboard: bool = False
    """Also log to TensorBoard, which is the extra curvgan[tensorboard]."""


@dataclass(kw_only=True)
class Settings(Adjustable, MethodFlags, ModelFlags, Choices):
    """What to train and how. Each field is a flag of ``curvgan train``, and is given as a keyword.

    Examples:
        >>> from curvgan import studies
        >>> studies.Settings(data="ring", optimizer="consensus", lr=1e-3).optimizer
        'consensus'
    """

    classes: int | None = None
    """The number of classes. It is filled in when the data is read."""
    class_names: tuple[str, ...] | None = None
    """The classes' names, in the order of the labels' numbers."""
    class_counts: tuple[int, ...] | None = None
    """The images in each class."""
    batch_size: int = 64
    """The total over all ranks. Here and for --seed, --device and --dtype, a default of your model's function wins."""
    lr: float = 2e-4
    """The learning rate."""
    lr_g: float | None = None
    """The rate of player G, if not --lr."""
    lr_d: float | None = None
    """The rate of player D, if not --lr."""
    player_lr: dict[str, float] | None = None
    """Rates of players by name, as in --player-lr encoder 1e-4 critic 4e-4."""
    seed: int = 0
    """Seeds the weights, the batches and the noise."""
    dtype: DTypeName = "float32"
    """Precision of the weights and the data."""
    amp: bool = False
    """Run the loss under bfloat16 autocast."""
    init_from: str | None = None
    """Start from the weights of a run, a snapshot or a state_dict file. A run also lends its model and data."""
    ema: float | None = None
    """Keep a moving average of the generator's weights with this decay, and draw samples from it."""
    in_turns: bool = False
    """Let the players take turns, each following its part of the method's direction. The discriminator begins."""
    options: dict[str, Any] | None = None
    """The optimizer's keyword options that have no flag of their own above."""
    model_options: dict[str, Any] | None = None
    """The keyword options of a model's function that have no flag of their own above."""
    withheld_flags: tuple[str, ...] = ()
    """The flags that a model's function is not given, so that it uses its own values."""
    given_objects: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """A model or a method that was given as a Python object, under "model" or "optimizer". Only its name is stored."""


def as_stored(settings: Settings) -> dict[str, Any]:
    """Return the settings as plain values, as ``config.json`` and checkpoints hold them."""
    return {name: copy.deepcopy(getattr(settings, name)) for name in _STORED}


def _names_in(record: type) -> tuple[str, ...]:
    return tuple(own.name for own in fields(record))


_STORED = [name for name in _names_in(Settings) if name != "given_objects"]
FIELDS = frozenset(_STORED)
PARTS = _names_in(Choices)
MODEL_FLAGS = _names_in(ModelFlags)
METHOD_FLAGS = _names_in(MethodFlags)
ADJUSTABLE = _names_in(Adjustable)


@cache
def settings_checker() -> "TypeAdapter[Settings]":
    from pydantic import TypeAdapter  # This is imported here to keep `import curvgan` light.

    return TypeAdapter(Settings)


def names_an_object(spec: str) -> bool:
    """A model or an optimizer that was given as a Python object is stored by its name, in brackets."""
    return spec.startswith("<") and spec.endswith(">")


def absolute(key: str, value: str | None, beside: Path | None = None) -> str | None:
    """Resolve a setting's path from the working folder, or else from ``beside``.

    Names of built-in things are returned unchanged.
    """
    if value is None or value in (("folders",) if key == "labels_from" else ("sample", *MIXTURES)):
        return value
    file, colon, name = value.rpartition(":")
    if key in ("model", "optimizer") and (not file or names_an_object(value)):
        return value
    if key not in ("model", "optimizer") and not file.lower().endswith((".npz", ".csv", ".tsv")):
        file = value
        colon = ""
        name = ""
    path = Path(file).expanduser()
    path = beside / path if beside and not path.exists() and (beside / path).exists() else path
    return f"{path.resolve()}{colon}{name}"

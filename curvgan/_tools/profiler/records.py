"""What a profile holds. Field names are the JSON keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from curvgan._tools.profiler.rounds import Estimate, is_steady

SWAPPED = "swapped"  # PyTorch computes this term with batch and channels exchanged, and with a gradient as the kernel.


@dataclass
class TimedConvolution:
    """One convolution that the product launched."""

    kind: str
    input: list[int]
    kernel: list[int]
    stride: list[int]
    dilation: list[int]
    flops: int
    ms: float = 0.0
    flops_per_second: float = 0.0
    wasted: bool = False


@dataclass
class Row:
    """One layer, without its children, summed over its calls.

    ``hvp_ms`` and ``hvp_flops`` are those of the product, or of a step's second backward pass. The other counts cover
    the product, or the whole step. The row's true time in either may lie ``below_ms`` below its median, or ``above_ms``
    above it.
    """

    name: str
    type: str
    calls: int = 0
    forward_ms: float = 0.0
    backward_ms: float = 0.0
    hvp_ms: float = 0.0
    wasted_ms: float = 0.0
    flops: int = 0
    hvp_flops: int = 0
    wasted_flops: int = 0
    kernels: int = 0
    kept_bytes: int = 0
    convolutions: list[TimedConvolution] = field(default_factory=list)
    compiled_ms: float = 0.0
    below_ms: float = 0.0
    above_ms: float = 0.0

    @property
    def all_passes_ms(self) -> float:
        return self.forward_ms + self.backward_ms + self.hvp_ms

    @property
    def label(self) -> str:
        return f"{self.name} {self.type}" if self.calls else self.name


@dataclass
class Finding:
    layer: str
    cause: str
    share: float  # The share of the product's or the step's time.
    evidence: str
    advice: str


@dataclass
class Machine:
    """What the device reaches at best, measured in turns with the profile, and the rate that it reaches reliably."""

    flops_per_second: float
    launch_ms: float
    reliable_flops_per_second: float | None = None


@dataclass
class Peaks:
    """What the processor reaches in float32, on a large matrix product and on a sum of tensors of 4 MiB."""

    flops_per_second: float
    bytes_per_second: float


@dataclass
class Measurement:
    """One backend's product or step. Where ``totals_only`` is set, nothing below that field is measured.

    ``setup_ms`` is the work before a first product. For a step it is that of the first calls, which compile it.
    ``total_ms`` is the median of ``rounds_ms``, and the true one lies between ``low_ms`` and ``high_ms``.
    """

    backend: str
    total_ms: float = 0.0
    low_ms: float = 0.0
    high_ms: float = 0.0
    rounds_ms: list[float] = field(default_factory=list)
    is_steady: bool = False
    setup_ms: float = 0.0
    totals_only: bool = False
    instrumented_ms: float | None = None
    attributed_fraction: float = 0.0
    layers: list[Row] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_round(self, ms: float) -> None:
        self.rounds_ms.append(ms)
        self.total_ms, self.low_ms, self.high_ms = Estimate.of(self.rounds_ms)
        self.is_steady = is_steady(self.rounds_ms)


def summed(name: str, rows: Sequence[Row]) -> Row:
    total = Row(name, "")
    for key, value in vars(total).items():
        if isinstance(value, int | float) and key != "calls":
            setattr(total, key, sum(getattr(row, key) for row in rows))
    return total


def folded(rows: Sequence[Row], shown: int | None) -> list[Row]:
    """The first rows, and one that sums the rest."""
    if shown is None or len(rows) <= shown:
        return list(rows)
    return [*rows[:shown], summed(f"{len(rows) - shown} more rows", rows[shown:])]

"""What a profile holds. Field names are the JSON keys."""

from dataclasses import dataclass, field

SWAPPED = "swapped"  # PyTorch computes this term with batch and channels exchanged, and with a gradient as the kernel.


@dataclass
class Convolution:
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
    the product, or the whole step.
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
    convolutions: list[Convolution] = field(default_factory=list)
    compiled_ms: float = 0.0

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
    """What the device reaches at best, measured beside the profile."""

    flops_per_second: float
    launch_ms: float


@dataclass
class Peaks:
    """What the processor reaches in float32, on a large matrix product and on a sum of tensors of 4 MiB."""

    flops_per_second: float
    bytes_per_second: float


@dataclass
class Measurement:
    """One backend's product or step. Only the first four fields are measured where ``totals_only`` is set.

    ``setup_ms`` is the work before a first product. For a step it is that of the first calls, which compile it.
    """

    backend: str
    total_ms: float
    setup_ms: float
    totals_only: bool
    instrumented_ms: float | None = None
    attributed_fraction: float = 0.0
    layers: list[Row] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

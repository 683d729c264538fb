"""The row that says how one library fares on one GPU, and how verdicts combine."""

from collections.abc import Iterable, Sequence

from msgspec import Struct, structs

from gpubin.loading.gpus import vendor_of
from gpubin.loading.groups import Unit
from gpubin.model import Gpu, Loads

BEST_FIRST = ("native", "jit", "partial", "none")
RANKS: dict[Loads, int] = {"none": 0, "partial": 1, "unknown": 2, "jit": 3, "native": 4}


class Verdict(Struct, frozen=True):
    file: str
    member: str | None
    gpu: str
    gpu_target: str
    verdict: Loads
    reason: str
    uses: tuple[str, ...] = ()
    min_driver: int | None = None
    has: tuple[str, ...] = ()
    """The targets of the containers that decided a failure, or else of all that count."""
    searched: tuple[str, ...] = ()
    """The targets of code found by search."""
    kernels: tuple[str, ...] = ()
    """The first few that do not load."""
    fix: str | None = None
    error: str | None = None
    variants: int = 0
    """How many containers were set aside as being for other GPUs."""
    decides: bool = True
    """False for an alternative that does not count towards the GPU's verdict."""
    jit_bytes: int | None = None
    """The PTX or SPIR-V that would be compiled at first use."""
    package: str | None = None
    """The installed package that the library belongs to, with its version."""
    workaround: str | None = None
    """The way out for someone who cannot rebuild. `fix` is the builder's."""
    gpu_bytes: int | None = None
    """What the library's GPU code takes on disk."""
    min_runtime: str | None = None
    """The oldest ROCm release that loads the images used, where any is known to be too old."""


def overall(verdicts: Iterable[Loads]) -> Loads:
    """The verdict of several libraries, or containers, taken together."""
    present = set(verdicts)
    if "unknown" in present:
        return "unknown"
    if present <= {"native", "jit"}:
        return "jit" if "jit" in present else "native"
    return "none" if present == {"none"} else "partial"


def is_loss(old: Loads, new: Loads) -> bool:
    """Whether a verdict got worse, and no longer says that everything loads."""
    return RANKS[new] < min(RANKS[old], RANKS["jit"])


def settings(gpu: Gpu, units: Sequence[Unit]) -> list[Gpu]:
    """The GPU with each setting of the features that it leaves open and that the code cares about."""
    built = list({found.target for unit in units for found in unit.objects if found.target})
    return [structs.replace(gpu, target=target) for target in vendor_of(gpu).settings(gpu.target, built)]

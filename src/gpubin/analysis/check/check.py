"""Will this load on that GPU?"""

from collections.abc import Sequence

from msgspec import Struct

from gpubin import registry
from gpubin.analysis.check.environment import active_environment
from gpubin.analysis.check.expect import Unmet, parse_expected
from gpubin.analysis.check.passes import Survey, vendors_in
from gpubin.analysis.check.result import BEST_FIRST, Verdict, overall
from gpubin.errors import UsageError
from gpubin.inventory.binary import Binary, Inputs, opened
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.select import Patterns
from gpubin.loading.gpus import common_gpus, distinct_gpus, resolve, vendor_of, with_software
from gpubin.loading.samples import Evidence
from gpubin.model import Gpu, Loads, Problem

__all__ = ["Check", "GpuVerdict", "ask_about_features", "by_gpu", "check", "literal_verdicts", "vendors_in", "verdicts"]


class GpuVerdict(Struct, frozen=True):
    """All the libraries taken together, on one GPU."""

    gpu: str
    gpu_target: str
    verdict: Loads
    min_driver: int | None
    """What the code needs, or the GPU itself if that is more."""
    max_driver: int | None = None
    """The last that supports the GPU."""
    remark: str | None = None
    """Anything unusual in how a GPU of this machine was detected."""


class Check(Struct, frozen=True):
    rows: tuple[Verdict, ...]
    """One for each GPU and library."""
    failures: tuple[Verdict, ...]
    """The rows that count, and are known to be worse than was required."""
    problems: tuple[Problem, ...]
    gpus: tuple[GpuVerdict, ...] = ()
    unmet: tuple[Unmet, ...] = ()
    """The libraries that lack a target in `expect`."""
    not_judged: tuple[str, ...] = ()
    """What has no row, in words."""

    @property
    def passed(self) -> bool:
        """False also when something is unknown."""
        unknown = any(row.verdict == "unknown" and row.decides for row in self.rows)
        return not (self.failures or self.unmet or self.problems or unknown)


def check(
    source: Inputs | Binary | None = None,
    gpu: Patterns = None,
    *,
    driver: int | str | None = None,
    cuda: str | None = None,
    rocm: str | None = None,
    require: str = "jit",
    strict: bool = False,
    expect: Patterns = None,
    ignore: Patterns = None,
    verify: bool = False,
) -> Check:
    """Judge each library on each GPU: by default, on the common GPUs of the vendors whose code is there.

    With no source it judges the active environment, by default on this machine's GPUs. With `expect` and no `gpu` it
    only checks that list.
    """
    if require not in BEST_FIRST[:-1]:
        raise UsageError(f"require must be native, jit or partial, not {require!r}")
    expected = None if expect is None else parse_expected(expect)
    if source is None:
        source, gpu = active_environment(), gpu or (None if expected else "local")
    releases = {"cuda": cuda, "rocm": rocm}
    wanted = with_software([] if gpu is None else resolve(gpu), driver, releases)
    with opened(source) as inventory:
        if gpu is None and expected is None:
            wanted = with_software(common_gpus(vendors_in(inventory) or registry.VENDORS), driver, releases)
        evidence = Evidence(inventory)
        if verify:
            evidence.learn(inventory.objects())
        survey = Survey(inventory, evidence, ignore, strict=strict)
        unmet = survey.unmet(expected or {})
        rows, problems = survey.verdicts(wanted)
        not_judged = survey.not_judged(wanted)
    failing = BEST_FIRST[BEST_FIRST.index(require) + 1 :]
    failures = [row for row in rows if row.verdict in failing and row.decides]
    return Check(
        tuple(rows), tuple(failures), tuple(problems), tuple(by_gpu(rows, wanted)), tuple(unmet), tuple(not_judged)
    )


def verdicts(inventory: Inventory, gpus: Sequence[Gpu], evidence: Evidence) -> tuple[list[Verdict], list[Problem]]:
    return Survey(inventory, evidence, None, strict=False).verdicts(gpus)


def ask_about_features(inventory: Inventory, evidence: Evidence) -> None:
    """Leave in `evidence` every answer about instructions that a verdict on any known GPU depends on."""
    vendors = [vendor for vendor in vendors_in(inventory) if any(kind.uses_newer for kind in vendor.kinds)]
    Survey(inventory, evidence, None, strict=False, explain=False).verdicts(distinct_gpus(vendors))


def literal_verdicts(inventory: Inventory, gpus: Sequence[Gpu], evidence: Evidence) -> list[Verdict]:
    """As `--strict` gives them, and without their explanations, which would take most of the time."""
    return Survey(inventory, evidence, None, strict=True, explain=False).verdicts(gpus)[0]


def by_gpu(rows: Sequence[Verdict], gpus: Sequence[Gpu]) -> list[GpuVerdict]:
    found = []
    for gpu in {(gpu.name, gpu.target): gpu for gpu in gpus}.values():
        own = [row for row in rows if (row.gpu, row.gpu_target) == (gpu.name, gpu.target)]
        if not own:
            continue
        own = [row for row in own if row.decides] or own
        software = vendor_of(gpu).software
        first, last = software.supporting(gpu.target) if software and software.is_driver else (None, None)
        floors = [row.min_driver for row in own if row.uses or row.min_driver]
        floor = max(filter(None, [first, *floors])) if floors and all(floors) else None
        # A library that is known to fail, beside one that is known to load, settles it whatever else is unknown.
        known = overall(row.verdict for row in own if row.verdict != "unknown")
        verdict = known if known == "partial" else overall(row.verdict for row in own)
        found.append(GpuVerdict(gpu.name, gpu.target, verdict, floor, last, gpu.remark))
    return found

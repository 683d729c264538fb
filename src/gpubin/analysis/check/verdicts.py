"""One library on one GPU: the verdict, and the words that explain it."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct, structs

from gpubin.analysis.check.evidence import KERNELS_NAMED, Facts
from gpubin.analysis.check.libraries import Library, Unit
from gpubin.analysis.check.loading import Outcome, load
from gpubin.inventory.names import demangle, template_name
from gpubin.inventory.select import targets_of
from gpubin.io.units import counted
from gpubin.model import Gpu
from gpubin.vendors.amd import compat as amd
from gpubin.vendors.amd import targets as amd_targets
from gpubin.vendors.nvidia import compat as cuda

BEST_FIRST = ("native", "jit", "partial", "none")
RANKS = {"none": 0, "partial": 1, "unknown": 2, "jit": 3, "native": 4}


class Verdict(Struct, frozen=True):
    file: str
    member: str | None
    gpu: str
    gpu_target: str
    verdict: str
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


def overall(verdicts: Iterable[str]) -> str:
    """The verdict of several libraries, or containers, taken together."""
    present = set(verdicts)
    if "unknown" in present:
        return "unknown"
    if present <= {"native", "jit"}:
        return "jit" if "jit" in present else "native"
    return "none" if present == {"none"} else "partial"


def is_loss(old: str, new: str) -> bool:
    """Whether a verdict got worse, and no longer says that everything loads."""
    return RANKS[new] < min(RANKS[old], RANKS["jit"])


def judge(
    library: Library, units: Sequence[Unit], gpu: Gpu, facts: Facts, waived: Callable[[list[Unit]], set[Unit]]
) -> Verdict | None:
    """None if everything in the library was waived."""
    announced = [unit for unit in units if not unit.searched]
    judged = {setting: _judge(library, announced or units, setting, facts, waived) for setting in settings(gpu, units)}
    rows = {setting.target: row for setting, row in judged.items() if row is not None}
    if not rows:
        return None
    row = max(rows.values(), key=lambda each: (*BEST_FIRST, "unknown").index(each.verdict))
    if len({each.verdict for each in rows.values()}) > 1:
        cases = ", ".join(f"{each.verdict} on {setting}" for setting, each in rows.items())
        best = min(rows, key=lambda setting: (*BEST_FIRST, "unknown").index(rows[setting].verdict))
        reason = f"depends on the GPU's settings: {cases}; name them, as in {best}, for a verdict"
        row = structs.replace(row, verdict="unknown", reason=reason)

    searched = targets_of(each for unit in units if unit.searched for each in unit.objects)
    remark = ""
    if not announced:
        remark = "; the verdict rests on code found by search, which the library itself chooses from"
    elif searched:
        remark = f"; code found by search ({' '.join(searched)}) was not judged"
    uses = tuple(dict.fromkeys(target for each in rows.values() for target in each.uses))
    return structs.replace(row, gpu_target=gpu.target, uses=uses, searched=searched, reason=row.reason + remark)


def settings(gpu: Gpu, units: Sequence[Unit]) -> list[Gpu]:
    """The GPU with each setting of the features that it leaves open and that the code cares about."""
    if gpu.vendor != "amd":
        return [gpu]
    processor, stated = amd_targets.split(gpu.target)
    built = {each.target for unit in units for each in unit.objects if each.target}
    named = {name for target in built if amd.fit(target, gpu.target).runs for name in amd_targets.split(target)[1]}
    unstated = sorted(named & {"xnack", "sramecc"} - set(stated))
    return [
        structs.replace(gpu, target=amd_targets.join(processor, stated | dict(zip(unstated, values, strict=True))))
        for values in itertools.product("-+", repeat=len(unstated))
    ]


def _judge(
    library: Library, units: Sequence[Unit], gpu: Gpu, facts: Facts, waived: Callable[[list[Unit]], set[Unit]]
) -> Verdict | None:
    outcomes = {unit: load(unit, gpu, facts) for unit in units}
    for unit in waived([unit for unit, outcome in outcomes.items() if outcome.result != "native"]):
        del outcomes[unit]
    if not outcomes:
        return None
    verdict = overall("none" if each.result == "fails" else each.result for each in outcomes.values())
    needs = [each.need for each in outcomes.values() if each.need]
    row = Verdict(
        file=library.location.file,
        member=library.location.member,
        gpu=gpu.name,
        gpu_target=gpu.target,
        verdict=verdict,
        reason="",
        uses=targets_of(each.image for each in outcomes.values() if each.image and each.result in ("native", "jit")),
        min_driver=max(need.at_least for need in needs) if needs and all(need.exact for need in needs) else None,
        has=targets_of(each for unit in outcomes for each in unit.objects if each.vendor == gpu.vendor),
    )
    deciding = {"unknown": "unknown", "jit": "jit", "native": "native"}.get(verdict, "fails")
    culprits = {unit: outcome for unit, outcome in outcomes.items() if outcome.result == deciding}
    share = "" if len(culprits) == len(outcomes) else f" in {len(culprits):,} of {len(outcomes):,} containers"
    if verdict == "native":
        pools = [unit for unit in outcomes if unit.pooled]
        of_set = f" among {counted(len(pools[0].objects), 'per-architecture object')}" if pools else " for everything"
        return structs.replace(row, reason=f"machine code{of_set}")
    if verdict == "jit":
        compiled = " ".join(targets_of(each.image for each in culprits.values() if each.image))
        reason = f"no machine code{share}; {compiled} is compiled at first use"
        return structs.replace(row, reason=reason, fix=_advice(row.has, gpu))
    return _explained(row, culprits, share, gpu, facts)


def _advice(has: Sequence[str], gpu: Gpu) -> str:
    return (cuda.advice if gpu.vendor == "nvidia" else amd.advice)(list(has), gpu.target)


def _explained(row: Verdict, culprits: dict[Unit, Outcome], share: str, gpu: Gpu, facts: Facts) -> Verdict:
    has = targets_of(each for unit in culprits for each in unit.objects if each.vendor == gpu.vendor)
    whys = list(dict.fromkeys(why for outcome in culprits.values() for why in outcome.why))
    why = "; ".join(sorted(whys, key=lambda clause: _remoteness(clause, gpu))[:2])
    if row.verdict == "unknown":
        return structs.replace(row, has=has, reason=why + share)

    names: dict[str, None] = {}
    for unit in sorted(culprits, key=lambda unit: min(each.decoded_bytes or 0 for each in unit.objects) < 8192):
        if len(names) <= KERNELS_NAMED:
            names |= dict.fromkeys(facts.first_kernels(unit))
    kernels = tuple(names)[:KERNELS_NAMED]
    too_old = max((outcome.need for outcome in culprits.values() if outcome.need), default=None)
    if too_old is not None and all(outcome.need for outcome in culprits.values()):
        fix = f"update the driver to {too_old.at_least} or newer, or build with an older toolkit"
        reason, error = f"{why}{share}", too_old.error
    else:
        fix, error = _advice(has, gpu), (cuda if gpu.vendor == "nvidia" else amd).NO_IMAGE
        reason = f"nothing fits {gpu.target}{share}: {why}"
    if kernels:
        shown = dict.fromkeys(
            readable if len(readable := demangle(name)) <= 50 else template_name(name)[:80] for name in kernels
        )
        more = len(names) > len(kernels) or any(unit.pooled for unit in culprits)
        reason += f"; affects {', '.join(shown)}" + (" and more" if more else "")
    return structs.replace(row, has=has, reason=f"{reason}; {fix}", kernels=kernels, fix=fix, error=error)


def _remoteness(clause: str, gpu: Gpu) -> tuple[int, int]:
    """Orders explanations so that the targets nearest to the GPU, which users expected to work, come first."""
    # An AMD name ends in two hexadecimal digits after the major version, an NVIDIA one in one decimal digit.
    digits, base, major = (r"[0-9a-f]{1,6}", 16, 256) if gpu.vendor == "amd" else (r"\d{1,6}", 10, 10)
    match = re.match(rf"(?:sm_|compute_|gfx)({digits})", clause)
    named = re.match(rf"(?:gfx)?({digits})", gpu.target.replace(".", ""))
    if match is None or named is None:
        return 0, 0
    built, own = int(match[1], base), int(named[1], base)
    return 1 + (built // major != own // major), abs(built - own)

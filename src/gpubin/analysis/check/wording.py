"""The words that go with a verdict: the cause, the kernels affected, and the two kinds of way out."""

import re
from collections.abc import Mapping

from msgspec import structs

from gpubin.analysis.check.result import Verdict
from gpubin.inventory.names import demangle, is_boilerplate, template_name
from gpubin.inventory.objects import entry_of, kind_of
from gpubin.inventory.select import targets_of
from gpubin.io.units import counted, format_size
from gpubin.loading.gpus import vendor_of
from gpubin.loading.groups import Unit
from gpubin.loading.samples import KERNELS_NAMED, Evidence
from gpubin.loading.select import Outcome, is_jit, refused_runtime
from gpubin.model import Gpu
from gpubin.vendors.interface import Image

RESTS_ON_SEARCH = "; the verdict rests on code found by search, which the library itself chooses from"
DRIVER_ONLY = " is text, and was judged only against the driver"
IF_USED = ", if the library chooses it on this GPU"
_AFFECTS = "; affects "
_AFTER_CAUSE = re.compile(r"; (?:affects |[\d,]+ containers? set aside|code found by search|the verdict rests)")
# A container smaller than this is mostly tables, and its kernels tell people little.
_SMALL = 8192
_CONTAINERS_ASKED = 12
_LONGEST_SIGNATURE, _LONGEST_NAME = 50, 80


def explained(row: Verdict, outcomes: Mapping[Unit, Outcome], gpu: Gpu, evidence: Evidence) -> Verdict:
    deciding = "none" if row.verdict == "partial" else row.verdict
    culprits = {unit: outcome for unit, outcome in outcomes.items() if outcome.result == deciding}
    # Where some containers have nothing that fits, a newer driver would not be enough, so they are the culprits.
    unfit = {unit: outcome for unit, outcome in culprits.items() if outcome.need is None and outcome.result == "none"}
    culprits = unfit or culprits
    share = "" if len(culprits) == len(outcomes) else f" in {len(culprits):,} of {len(outcomes):,} containers"
    aside = f"; {counted(row.variants, 'container')} set aside as meant for other GPUs" if row.variants else ""
    vendor = vendor_of(gpu)
    if row.verdict == "native":
        pools = [unit for unit in outcomes if unit.pooled]
        scope = f" among {counted(len(pools[0].objects), 'per-architecture object')}" if pools else " for everything"
        return structs.replace(row, reason=f"machine code{scope}{' else' if aside and not pools else ''}{aside}")
    if row.verdict == "jit":
        compiled = " ".join(targets_of(outcome.image for outcome in culprits.values() if outcome.image))
        amount = f"{format_size(row.jit_bytes)} of " if row.jit_bytes else ""
        doubt = IF_USED if row.variants and share else ""
        reason = f"no machine code{share}; {amount}{compiled} is compiled at first use{doubt}{aside}"
        has = targets_of(image for unit in culprits for image in unit.objects)
        return structs.replace(row, reason=reason, fix=vendor.advice(has, gpu.target))

    has = targets_of(image for unit in culprits for image in unit.objects if image.vendor == gpu.vendor)
    whys = dict.fromkeys(why for outcome in culprits.values() for why in outcome.why)
    why = "; ".join(sorted(whys, key=lambda clause: vendor.remoteness(clause, gpu.target))[:2])
    row = structs.replace(row, has=has)
    if row.verdict == "unknown":
        reason = f"{share.strip()}, {why}" if share else why
        return structs.replace(row, reason=reason + aside, workaround=_to_be_sure(culprits, gpu))
    if unfit:
        reason = f"nothing fits {gpu.target}{share}: {why}"
        row = _no_image(structs.replace(row, reason=reason), culprits, gpu, evidence)
    else:
        row = _too_new(structs.replace(row, reason=f"{why},{share}" if share else why), culprits, gpu, evidence)
    kernels, affects = affected(list(culprits), evidence)
    return structs.replace(row, reason=f"{row.reason}{aside}{affects}; {row.fix}", kernels=kernels)


def cause_and_kernels(row: Verdict) -> tuple[str, str]:
    """The two parts of a reason that are about the trouble itself."""
    reason = row.reason.replace(f"; {row.fix}", "")
    return _AFTER_CAUSE.split(reason)[0], reason.partition(_AFFECTS)[2].partition("; ")[0]


def _to_be_sure(culprits: Mapping[Unit, Outcome], gpu: Gpu) -> str | None:
    """The update that settles a doubt about code that is too new."""
    software, needs = vendor_of(gpu).software, [outcome.need for outcome in culprits.values()]
    if software is None or not all(need and need.exact for need in needs):
        return None
    level, last = max(need.at_least for need in needs if need), software.supporting(gpu.target)[1]
    if last is not None and level > last:
        return None
    return f"if it fails, update {'the ' * software.is_driver}{software.name} to {software.spell(level)} or newer"


def _another_build(row: Verdict) -> str:
    return f"install a build of {row.package.rpartition(' ')[0] or row.package}" if row.package else "get a build"


def _no_image(row: Verdict, culprits: Mapping[Unit, Outcome], gpu: Gpu, evidence: Evidence) -> Verdict:
    vendor, first = vendor_of(gpu), next(iter(culprits))
    ways = [f"{_another_build(row)} {vendor.other_build(row.has, gpu.target)}", vendor.workaround(row.has, gpu)]
    is_hidden = any(vendor.fit(Image(image.kind, image.target), gpu.target).runs for image in first.objects)
    runtime = refused_runtime(first, gpu, evidence)
    reason, software = row.reason, vendor.software
    if runtime and software:
        # This is the error that people meet first, and the missing target does not explain it.
        reason += f"; besides, {runtime.cause} needs {software.name} {software.spell(runtime.at_least)} or newer"
    fix = vendor.advice(row.has, gpu.target)
    if is_hidden:
        fix = "pack it so that the runtime finds that image"
    elif first.is_string:
        # Many compilers make such text, each with its own flags.
        fix = f"compile the module for {gpu.target} or an older GPU"
    error = runtime.error if runtime else _nothing_fits(first, gpu)
    return structs.replace(row, reason=reason, fix=fix, workaround=", or ".join(filter(None, ways)), error=error)


def _nothing_fits(unit: Unit, gpu: Gpu) -> str | None:
    """The message that users see. None if the module is packaged for a loader whose words are not known."""
    if unit.is_bare and all(kind_of(image).refusal for image in unit.objects):
        return None if entry_of(unit.objects[0]).packaging else kind_of(unit.objects[0]).refusal
    return vendor_of(gpu).no_image(gpu, unit.device_linked)


def _too_new(row: Verdict, culprits: Mapping[Unit, Outcome], gpu: Gpu, evidence: Evidence) -> Verdict:
    vendor = vendor_of(gpu)
    unit, outcome = max(culprits.items(), key=lambda item: item[1].need or ())
    software, need = vendor.software, outcome.need
    assert software is not None and need is not None and outcome.image is not None
    runtime = refused_runtime(unit, gpu, evidence)
    fix = "build with an older toolkit"
    if is_jit(outcome.image) and not unit.is_string:
        # Machine code from the same toolkit asks less of the driver, but the toolkit's runtime must still start.
        machine_code = vendor.advice([], gpu.target)
        fix = f"{fix}, and {machine_code}" if runtime else f"{machine_code}, or {fix}"
    last = software.supporting(gpu.target)[1]
    ways = [f"{_another_build(row)} made with an older toolkit"]
    if last is None or need.at_least <= last:
        ways.insert(
            0, f"update {'the ' * software.is_driver}{software.name} to {software.spell(need.at_least)} or newer"
        )
    return structs.replace(row, fix=fix, workaround=", or ".join(ways), error=(runtime or need).error or None)


def _short_name(name: str) -> str:
    """A long name loses its arguments, and then its outer scopes."""
    if len(readable := demangle(name)) <= _LONGEST_SIGNATURE:
        return readable
    if len(bare := template_name(name)) <= _LONGEST_NAME:
        return bare
    _, scope, inner = bare[-_LONGEST_NAME:].partition("::")
    return f"...::{inner}" if scope else f"{bare[:_LONGEST_NAME]}..."


def affected(units: list[Unit], evidence: Evidence) -> tuple[tuple[str, ...], str]:
    """The first few kernels of these containers, and a clause that names them."""
    names: dict[str, None] = {}
    by_interest = sorted(units, key=lambda unit: min(image.decoded_bytes or 0 for image in unit.objects) < _SMALL)
    for unit in by_interest[:_CONTAINERS_ASKED]:
        if sum(not is_boilerplate(name) for name in names) <= KERNELS_NAMED:
            names |= dict.fromkeys(evidence.first_kernels(unit))
    own = [name for name in names if not is_boilerplate(name)] or list(names)
    kernels = tuple(own[:KERNELS_NAMED])
    if not kernels:
        return (), ""
    shown = dict.fromkeys(map(_short_name, kernels))
    more = len(own) > len(kernels) or len(units) > _CONTAINERS_ASKED or any(unit.pooled for unit in units)
    return kernels, _AFFECTS + ", ".join(shown) + (" and more" if more else "")

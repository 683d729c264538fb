"""The words of a verdict: the cause, the kernels affected, and the two kinds of way out."""

import os
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, zip_longest
from typing import Literal

from msgspec import Struct, structs

from gpubin import registry
from gpubin.analysis.check.ignore import Waivers
from gpubin.analysis.check.judgement import (
    Absence,
    Containers,
    DriverSaid,
    Judgement,
    NoBuild,
    Offer,
    Outcomes,
    SetAside,
)
from gpubin.analysis.check.library import is_one_of_a_kind
from gpubin.analysis.check.packages.wording import short
from gpubin.analysis.check.result import Explanation, Verdict
from gpubin.inventory.names import demangle, is_boilerplate, template_name
from gpubin.inventory.select import targets_of
from gpubin.io.units import counted, format_size
from gpubin.iterables import grouped
from gpubin.loading.gpus import newest_level, vendor_of
from gpubin.loading.records import ContainerRecord, ImageRecord, LibraryRecord, Provenance, Records, images_in
from gpubin.loading.samples import KERNELS_NAMED
from gpubin.loading.select import RANKS, Doubt, Outcome, fit, loads, refused_runtime
from gpubin.loading.survey import TELLING_BYTES
from gpubin.model import Cause, Gpu, Location, Problem, Version
from gpubin.vendors.interface import DriverNeed, Finding, Image, Software

_SET_ASIDE: dict[SetAside, str] = {
    "alternative": "an alternative that does not count, provided that its package opens {name} instead",
    "not-needed": "an alternative that does not count, since other libraries need {name} instead",
    "no-runtime": "an alternative that does not count, since its runtime, {name}, is not installed",
    "other-runtime": "an alternative that does not count, since {name} matches the installed {platform} runtime",
    "extra": "a feature that is off, since it needs instructions that only newer GPUs have",
    "cache": "",
    "optional": "an optional part that does not count, since its package works without {name}",
    "unused": "a library that does not count, since no installed package uses it",
}
_DOUBTS: dict[Doubt, str] = {
    "fallback": "it is not documented whether {software} then tries another image",
    "string": "the library has modules for several targets, and may or may not use this one on this GPU",
}
_MAY_BE_UNUSED = "it is built for features of other GPUs, and its package, which supports this one, may never call it"
_LONGEST_SIGNATURE, _LONGEST_NAME = 50, 80
_KERNELS_TRIED = 32


class _Words(Struct, frozen=True):
    cause: Cause | None
    why: str
    fix: str | None = None
    way_out: str | None = None
    error: str | None = None
    culprits: Collection[ContainerRecord] = ()
    """Those that do not load."""
    is_conditional: bool = False
    gist: str | None = None
    wants_other_build: bool = False


def explained(row: Judgement) -> Explanation:
    gpu, origin, vendor = row.gpu, row.origin, vendor_of(row.gpu)
    words = _with_context(_of_grounds(row), row)
    kernels, affects = affected(words.culprits)
    own = origin.counted(gpu.vendor) if isinstance(origin, LibraryRecord) and row.has else []
    search, remark = _of_search(own) if isinstance(row.grounds, Containers) else (None, "")
    rules = ", ".join(f"{rule}: {count:,}" for rule, count in row.rules.items())
    aside = f"{counted(row.variants, 'container')} set aside as meant for other GPUs ({rules})" if rules else ""
    condition = _condition(row)
    rest = [condition, aside, affects and f"affects {affects}", words.fix if words.culprits else ""]
    command = offer_command(row.offer, quoted_argument(origin.location.file)) if row.offer else None
    way_out = ", or ".join(filter(None, [words.way_out, command and "add machine code with:"])) or None
    software, flags = vendor.software, vendor.build_flags(gpu.target)
    verdict = Verdict(
        file=origin.location.file,
        member=origin.location.member,
        gpu=gpu.name,
        gpu_target=gpu.target,
        verdict=row.verdict,
        reason="; ".join(filter(None, [words.why, *([] if row.by_setting else rest), remark])),
        uses=row.uses,
        min_driver=row.driver,
        has=row.has,
        searched=targets_of(images_in(container for container in own if container.searched)),
        kernels=kernels,
        fix=words.fix,
        error=words.error,
        variants=row.variants,
        decides=row.aside is None,
        jit_bytes=row.jit_bytes,
        package=origin.package,
        workaround=f"{way_out} {command}" if command else way_out,
        gpu_bytes=sum(container.stored_bytes for container in own) if own else None,
        min_runtime=software.spell(row.floor) if row.floor and software and not row.driver else None,
        cause=words.cause,
        rules=tuple(row.rules),
        set_aside=row.aside and row.aside.why,
        command=origin.reinstall if row.pruning or words.cause == "refused" else command,
    )
    return Explanation(
        row=verdict,
        driver=gpu.driver,
        why=words.why,
        gist=words.gist or words.why,
        affects="" if row.by_setting else affects,
        note="; ".join(filter(None, [aside, remark])),
        way_out=way_out,
        offer=row.offer,
        flags=flags if flags and flags in (words.fix or "") else None,
        unavailable=_unavailable(row),
        condition=condition,
        is_conditional=words.is_conditional,
        is_narrow=words.cause == "compiler" or (bool(row.has) and all(map(vendor.is_specific, row.has))),
        search=search,
        wants_other_build=words.wants_other_build and not (row.pruning or row.other_builds or row.aside),
    )


def library_name(place: Location) -> str:
    return short(place.path) if "-packages/" in place.path else place.inner if place.root else place.name


def _unavailable(row: Judgement) -> str | None:
    if row.aside and row.aside.why in ("extra", "optional") and not loads(row.verdict):
        return row.aside.name or library_name(row.origin.location)
    # A library that is known to choose has other code for the same work.
    is_partly_off = not row.aside and "floor" in row.rules and "known" not in row.rules
    return f"part of {library_name(row.origin.location)}" if is_partly_off else None


def as_argument(path: str) -> str:
    """So that a command does not take it for an option."""
    return os.path.join(os.curdir, path) if path.startswith("-") else path


def quoted_argument(path: str) -> str:
    return shlex.quote(as_argument(path))


def offer_command(offer: Offer, quoted_file: str) -> str:
    words = ["--for", offer.target]
    words += ["--driver", str(offer.driver)] if offer.driver else []
    words += ["--in-place"] if offer.in_place else ["-o", "precompiled/"]
    return f"gpubin precompile {quoted_file} {shlex.join(words)}"


def _with_context(words: _Words, row: Judgement) -> _Words:
    """What the later passes found comes before the library's own cause."""
    if row.by_setting:
        cases = ", ".join(f"{verdict} on {target}" for target, verdict in row.by_setting.items())
        best = max(row.by_setting, key=lambda target: RANKS[row.by_setting[target]])
        gist = f"depends on the GPU's settings: {cases}"
        why = f"{gist}; name them, as in {best}, for a verdict"
        words = structs.replace(words, cause="settings", why=why, gist=gist)
    if row.other_builds:
        words = structs.replace(
            words, why=f"the package opens this build; {words.why}", way_out=_use(row.other_builds, row)
        )
    clauses = [_MAY_BE_UNUSED * row.may_be_unused, words.why]
    if row.aside:
        clauses.insert(0, _SET_ASIDE[row.aside.why].format(name=row.aside.name, platform=vendor_of(row.gpu).platform))
    if row.pruning:
        wanted, targets = row.pruning
        effect = f"removed {' '.join(targets)}" if targets else "may have removed its code for this GPU"
        clauses.insert(0, f"pruned for {', '.join(wanted)}, which {effect}")
        way_back = "install the original of its package again" if row.origin.project else "put back the original file"
        fix = f"prune the original with --for {shlex.quote(row.gpu.target)} as well"
        words = structs.replace(words, cause="pruned", fix=fix, way_out=row.origin.reinstall or way_back)
    *context, _ = clauses = list(filter(None, clauses))
    return structs.replace(words, why="; ".join(clauses), gist=context[0] if context else words.gist)


def _releases(releases: Sequence[Version], row: Judgement) -> str:
    *rest, last = ("{}.{}".format(*release) for release in releases)
    return f"{vendor_of(row.gpu).platform} " + " or ".join(filter(None, [", ".join(rest), last]))


def _use(releases: Sequence[Version], row: Judgement) -> str | None:
    return f"use {_releases(releases, row)}, whose build has code for this GPU" if releases else None


def _condition(row: Judgement) -> str | None:
    if not row.by_release:
        return None
    cases = grouped(row.by_release, row.by_release.__getitem__)
    others = ", and ".join(
        f"{verdict} with {_releases(own, row)}" for verdict, own in cases.items() if verdict != row.verdict
    )
    return f"if its runtime is {_releases(cases[row.verdict], row)} ({others})"


def _of_grounds(row: Judgement) -> _Words:
    title = vendor_of(row.gpu).title
    match grounds := row.grounds:
        case Containers():
            return _of_containers(grounds, row)
        case Finding():
            update = _update(grounds.floor, row) if grounds.floor and not loads(row.verdict) else None
            way_out = ", or ".join(filter(None, [update, grounds.workaround])) or None
            more = f"; the code here needs {row.update_to}" * bool(update and row.update_to != grounds.floor)
            return _Words(grounds.cause, grounds.reason + more, grounds.fix, way_out, grounds.error)
        case DriverSaid():
            return _of_observed(grounds, row)
        case NoBuild():
            why = f"its package has no build for {_releases([grounds.stated], row)}, nor for that major version"
            return _Words("no-code", why, way_out=_use(grounds.releases, row))
        case "compiles":
            return _Words("jit", "it ships no kernels, and compiles them at run time")
        case Problem():
            return _Words("damaged", f"not all of it can be read: {grounds.message}")
        case Absence() if grounds.portable:
            only = f"only {_kinds(grounds.portable)}, which a program may compile at run time"
            return _Words("no-code", f"there is no {title} code to load, {only}")
        case Absence():
            others = [f"{other} code" for other in grounds.vendors]
            others += [_code(grounds.vendorless)] if grounds.vendorless else []
            only = f", only {' and '.join(others)}" if others else ""
            return _Words("wrong-vendor" if others else "no-code", f"there is no {title} code to load{only}")
        case "cache-miss":
            return _Words("jit", "a compiler's cache: what it lacks for this GPU is compiled again at first use")
        case "awaits-link":
            why = f"its only {title} code is relocatable, and is not loaded until it is linked; check the result"
            return _Words("unlinked", why)
        case "nothing-to-link":
            return _Words("pruned", f"its relocatable code has nothing to link for {row.gpu.target}")
        case "files-removed":
            return _Words("pruned", "the files that are left were built for other GPUs")


def _of_observed(grounds: DriverSaid, row: Judgement) -> _Words:
    refused, (outcome, error, advice) = grounds.refused, grounds.reply
    if not refused:
        return _Words("jit" if row.verdict == "jit" else None, "this machine's driver loads it")
    verb = {"crash": "crashes on", "hang": "hangs on"}.get(outcome, "refuses")
    why = f"this machine's driver {verb} {len(refused):,} of {counted(grounds.total, 'container')}"
    is_changed = any(container.history for container in refused)
    way_back = row.origin.reinstall or ("put back the original file" if is_changed else None)
    way_out = advice or way_back or "install it again, or try another driver"
    return _Words("refused", why + ", which gpubin rewrote" * is_changed, None, way_out, error, refused)


def _of_containers(grounds: Containers, row: Judgement) -> _Words:
    gpu, verdict, vendor = grounds.gpu, grounds.verdict, vendor_of(grounds.gpu)
    if verdict == "native":
        pool = next((container for container in grounds.outcomes if container.pooled), None)
        scope = f"among {counted(len(pool.images), 'per-architecture object')}" if pool else "for everything"
        return _Words(None, f"machine code {scope}{' else' if row.variants and not pool else ''}")
    culprits, total = grounds.culprits(), len(grounds.outcomes)
    share = "" if len(culprits) == total else f" in {len(culprits):,} of {total:,} containers"
    if verdict == "jit":
        compiled = " ".join(targets_of(outcome.chosen.image for outcome in culprits.values() if outcome.chosen))
        amount, if_used = (
            f"{format_size(row.jit_bytes)} of " if row.jit_bytes else "",
            bool("known" in row.rules and share),
        )
        why = f"no machine code{share}; {amount}{compiled} is compiled at first use"
        why += ", and linked again" * any(outcome.relinked for outcome in culprits.values())
        why += ", if the library chooses it on this GPU" * if_used
        return _Words("jit", why, vendor.advice(targets_of(images_in(culprits)), gpu.target), is_conditional=if_used)

    clauses = {clause: target for outcome in dict.fromkeys(culprits.values()) for clause, target in _whys(outcome, gpu)}
    nearest = sorted(clauses, key=lambda clause: vendor.remoteness(clauses[clause], gpu.target))[:2]
    why, fits = "; ".join(nearest), any(outcome.chosen for outcome in culprits.values())
    if verdict == "unknown":
        lead, way_out = f"{share.strip()}, " if share else "", _to_be_sure(culprits, row)
        return _Words("driver" if fits else "no-rule", lead + why, way_out=way_out, gist=lead + nearest[0])
    if fits:
        return _too_new(f"{why},{share}" if share else why, culprits, gpu, row)
    gist = f"nothing fits {gpu.target}{share}"
    return structs.replace(_no_code(f"{gist}: {why}", culprits, gpu, row), gist=gist)


def _whys(outcome: Outcome, gpu: Gpu) -> Iterator[tuple[str, str]]:
    """Clauses, each with the target that it is about."""
    yield from ((misfit.fit.why, misfit.image.target or "") for misfit in outcome.misfits)
    if (software := vendor_of(gpu).software) is None or (need := outcome.need) is None:
        return
    if outcome.doubt == "floor":
        yield f"it is not known which {software.name} {need.cause} needs", ""
        return
    limit = "and this GPU's last is" if software.installed(gpu) is None else "not"
    yield f"{_needs(need, software)}, {limit} {software.spell(newest_level(gpu) or 0)}", ""
    if outcome.doubt == "software":
        yield software.doubt(gpu) or "", ""
    elif outcome.doubt:
        yield _DOUBTS[outcome.doubt].format(software=_the(software)), ""


def _the(software: Software) -> str:
    return f"{'the ' * software.is_driver}{software.name}"


def _needs(need: DriverNeed, software: Software) -> str:
    return f"{need.cause} needs {software.name} {software.spell(need.at_least)} or newer"


def _update(level: int, row: Judgement) -> str | None:
    """None if no such release supports the GPU."""
    software, level = vendor_of(row.gpu).software, max(level, row.update_to or 0)
    assert software is not None
    last = software.supporting(row.gpu.target)[1]
    return f"update {_the(software)} to {software.spell(level)} or newer" if last is None or level <= last else None


def _to_be_sure(culprits: Outcomes, row: Judgement) -> str | None:
    """The update that settles a doubt about code that is too new."""
    needs = [outcome.need for outcome in culprits.values()]
    if not all(need and need.exact for need in needs):
        return None
    update = _update(max(need.at_least for need in needs if need), row)
    return update and f"if it fails, {update}"


def _another_build(origin: Provenance) -> str:
    return f"install a build of {origin.project}" if origin.project else "get a build"


def _no_code(why: str, culprits: Outcomes, gpu: Gpu, row: Judgement) -> _Words:
    vendor, first = vendor_of(gpu), next(iter(culprits))
    ways = [f"{_another_build(row.origin)} {vendor.other_build(row.has, gpu.target)}", vendor.workaround(row.has, gpu)]
    fix, error = vendor.advice(row.has, gpu.target), _nothing_fits(first, gpu)
    if any(fit(vendor, Image(kind=image.kind, target=image.target), gpu.target).runs for image in first.images):
        fix = "pack it so that the runtime finds that image"
    elif image := next((one for one in first.images if _fits_by_label(one, gpu)), None):
        kind = registry.index().kinds[image.kind]
        why, error = (
            f"{why}; {image.target} is labelled {image.label}, so the driver tries it",
            f"{kind.refusal_code}: {kind.refusal}",
        )
    elif first.is_string:
        # Many compilers make such text, each with its own flags.
        fix = f"compile the module for {gpu.target} or an older GPU"
    if vendor.software and (runtime := refused_runtime(first, gpu)):
        # This is the error that people meet first, and the missing target does not explain it.
        why, error = f"{why}; besides, {_needs(runtime, vendor.software)}", runtime.error
    return _Words("no-code", why, fix, ", or ".join(filter(None, ways)), error, culprits, wants_other_build=True)


def _fits_by_label(image: ImageRecord, gpu: Gpu) -> bool:
    return bool(image.label and fit(vendor_of(gpu), Image(image.kind, image.label), gpu.target).runs)


def _nothing_fits(container: ContainerRecord, gpu: Gpu) -> str | None:
    """The message that users see. None if the module is packaged for a loader whose words are not known."""
    refusals = [registry.index().kinds[image.kind].refusal for image in container.images]
    if container.is_bare and all(refusals):
        return None if container.images[0].packaging else refusals[0]
    return vendor_of(gpu).no_image(gpu, container.device_linked)


def _too_new(why: str, culprits: Outcomes, gpu: Gpu, row: Judgement) -> _Words:
    vendor = vendor_of(gpu)
    container, outcome = max(culprits.items(), key=lambda item: item[1].need or ())
    assert vendor.software is not None and outcome.need is not None
    runtime, fix = refused_runtime(container, gpu), "build with an older toolkit"
    if outcome.is_compiled and not container.is_string:
        # Machine code from the same toolkit asks less of the driver, but the toolkit's runtime must still start.
        machine_code = vendor.advice([], gpu.target)
        fix = f"{fix}, and {machine_code}" if runtime else f"{machine_code}, or {fix}"
    update = _update(outcome.need.at_least, row)
    bridge = vendor.software.bridge(gpu) if update else None
    way_out = ", or ".join(filter(None, [update, bridge, f"{_another_build(row.origin)} made with an older toolkit"]))
    return _Words(
        "driver", why, fix, way_out, (runtime or outcome.need).error or None, culprits, wants_other_build=True
    )


def _of_search(counted: Sequence[ContainerRecord]) -> tuple[Literal["decides", "unjudged", "text"] | None, str]:
    searched = [container for container in counted if container.searched]
    if len(searched) == len(counted):
        return "decides", "the verdict rests on code found by search, which the library itself chooses from"
    if unjudged := targets_of(images_in(one for one in searched if not (one.is_string or is_one_of_a_kind(one)))):
        return "unjudged", f"code found by search ({' '.join(unjudged)}) was not judged"
    if text := targets_of(images_in(container for container in searched if container.is_string)):
        return "text", f"code found by search ({' '.join(text)}) is text, and was judged only against the driver"
    return None, ""


def affected(containers: Collection[ContainerRecord]) -> tuple[tuple[str, ...], str]:
    """The first few kernels of these containers, and a list of them for people."""
    telling = sorted(containers, key=lambda one: min(size or 0 for size in one.sizes) < TELLING_BYTES)
    # One from each container says more than several from one.
    names = dict.fromkeys(filter(None, chain(*zip_longest(*(container.kernels for container in telling)))))
    own = [name for name in names if not is_boilerplate(name)] or list(names)
    shown: dict[str, str] = {}
    for name in own[:_KERNELS_TRIED]:
        if len(shown) < KERNELS_NAMED:
            shown.setdefault(_short_name(name), name)
    unnamed = any(one.pooled or (one.may_have_kernels and not one.kernels) for one in containers)
    more = unnamed or len(own) > len(shown)
    return tuple(shown.values()), ", ".join(shown) + (" and more" if shown and more else "")


def _short_name(name: str) -> str:
    """A long name loses its arguments, and then its outer scopes."""
    if len(readable := demangle(name)) <= _LONGEST_SIGNATURE:
        return readable
    if len(bare := template_name(name)) <= _LONGEST_NAME:
        return bare
    _, scope, inner = bare[-_LONGEST_NAME:].partition("::")
    return f"...::{inner}" if scope else f"{bare[:_LONGEST_NAME]}..."


def not_judged(records: Records, gpus: Sequence[Gpu], waivers: Waivers) -> Iterator[tuple[str, set[LibraryRecord]]]:
    """What has no row: each kind in words, with its libraries."""

    def files(found: Iterable[LibraryRecord]) -> str:
        return counted(sum(library.file_count for library in found), "file")

    kept = [library for library in records.libraries if not waivers.covers_library(library)]
    with_code = {vendor: {one for one in kept if one.counted(vendor.name)} for vendor in registry.VENDORS}
    judged = {library for gpu in gpus for library in with_code[vendor_of(gpu)]}
    for vendor, own in with_code.items():
        if judged and own - judged:
            yield f"{counted(len(own - judged), 'library')} with only {vendor.title} code", own - judged
    rest = set(kept).difference(*with_code.values())
    unlinked = {library for library in rest if library.unlinked}
    if waiting := {library for library in unlinked if any(map(library.has_code_of, records.vendors))}:
        yield f"{files(waiting)} with only code that awaits a device link", waiting
    if portable := unlinked - waiting:
        kinds = _kinds(image for library in portable for image in images_in(library.unlinked))
        yield f"{files(portable)} with only {kinds} for no particular GPU", portable
    vendorless = [(one, image) for one in rest for image in images_in(one.containers) if image.vendor is None]
    if foreign := {library for library, _ in vendorless}:
        yield f"{counted(len(foreign), 'library')} with only {_code([image for _, image in vendorless])}", foreign
    if ignored := set(records.libraries).difference(kept):
        yield f"{counted(len(ignored), 'library')} that you ignore", ignored


def _kinds(images: Iterable[ImageRecord]) -> str:
    return " and ".join(sorted({image.kind for image in images}))


def _code(images: Collection[ImageRecord]) -> str:
    targets = " ".join(targets_of(images))
    return f"{_kinds(images)} code{f' for {targets}' if targets else ''}"

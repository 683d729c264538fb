"""Ruling a wheel out by the start of its libraries.

A deflated member can be read only from its start, and a library's table of sections is at its end. So a sample shows a
few containers, and not where they lie or what follows. It decides only where no rule of `check` is likely to excuse
them, and it never passes a wheel.
"""

import contextlib
import os
import re
import zipfile
from typing import NamedTuple

from msgspec import Struct, structs

from gpubin import registry
from gpubin.analysis.check.ignore import NOTHING_WAIVED
from gpubin.analysis.check.judgement import Judgement
from gpubin.analysis.check.library import Judge
from gpubin.analysis.check.policy.alternatives import may_have_rivals
from gpubin.analysis.check.policy.extras import in_tables
from gpubin.analysis.check.policy.variants import own_purpose
from gpubin.inventory.inputs import Options
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import Container, kind_of
from gpubin.inventory.walk.containers import may_hold_container
from gpubin.io.output import scratch_folder, writing
from gpubin.io.span import escaped
from gpubin.loading.gpus import vendor_of
from gpubin.loading.groups import one_architecture
from gpubin.loading.linking import known
from gpubin.loading.linking.installed import LIBRARY
from gpubin.loading.linking.python import NEVER_LOADED
from gpubin.loading.reader import Reader
from gpubin.loading.records import ContainerRecord, LibraryRecord
from gpubin.loading.select import load, settings
from gpubin.model import Gpu, Location
from gpubin.packages.index.download import RemoteWheel
from gpubin.packages.index.index import ReleaseFile

_SHARE_OF_A_WHEEL = 0.1
_FOR_METADATA = 48 << 10
_SMALL_LIBRARIES = 4
_ENOUGH_CONTAINERS, _TELLING_CONTAINERS = 32, 8
_BETWEEN_LOOKS, _MOST_INFLATED = 4 << 20, 1 << 30
_OTHER_CODE = re.compile(r"\.(?:a|o|co|cubin|fatbin|hsaco|kpack|ptx)(?:\.\w+)?$")


class Portion(NamedTuple):
    """How much to fetch of one member."""

    member: str
    allowance: int
    step: int
    is_largest: bool
    is_alone: bool
    """Whether nothing else in the wheel is named as GPU code is."""


class LibraryStart(Struct, frozen=True):
    containers: tuple[ContainerRecord, ...]
    """Those that have kernels. There are none if the library awaits or has had a device link."""
    is_whole: bool


def portions(wheel: RemoteWheel) -> list[Portion]:
    """A few small libraries in full, and the start of the largest. The likeliest to have GPU code come first."""
    with wheel.opened() as archive:
        members = archive.infolist()
        directory = wheel.size - max((member.header_offset + member.compress_size for member in members), default=0)
    step = min(max(wheel.size // 256, 8 << 10), 1 << 20)
    budget = int(wheel.size * _SHARE_OF_A_WHEEL) - directory - _FOR_METADATA - 2 * step
    libraries = [member for member in members if LIBRARY.search(member.filename)]
    names = [member.filename for member in libraries]
    is_alone = not (names[1:] or any(_OTHER_CODE.search(member.filename) for member in members))

    def tags(member: zipfile.ZipInfo) -> set[str]:
        return known.tags_in(re.sub(r"[\W_]", "-", member.filename.rpartition("/")[2]))

    def counts(name: str) -> bool:
        return not (NEVER_LOADED.search(name) or any(may_have_rivals(name, names, one) for one in registry.VENDORS))

    by_size = sorted((one for one in libraries if "cpu" not in tags(one)), key=lambda member: -member.compress_size)
    if budget <= 0 or not by_size:
        return []
    small = [one for one in by_size[1:] if one.compress_size <= budget // (4 * _SMALL_LIBRARIES)][:_SMALL_LIBRARIES]
    found = [Portion(one.filename, one.compress_size, min(step, one.compress_size), False, False) for one in small]
    left = budget - sum(portion.allowance + portion.step for portion in found)
    found.insert(0 if tags(by_size[0]) else len(found), Portion(by_size[0].filename, left, step, True, is_alone))
    return [portion for portion in found if counts(portion.member)]


def take(wheel: RemoteWheel, portion: Portion) -> LibraryStart:
    with scratch_folder() as folder, wheel.opened(portion.step) as archive, archive.open(portion.member) as member:
        path, info = os.path.join(folder, "start"), archive.getinfo(portion.member)
        assert archive.fp is not None
        last, unseen = archive.fp.tell() + portion.allowance, 0
        is_whole = info.compress_size <= portion.allowance and info.file_size <= _MOST_INFLATED
        with writing("a file in TMPDIR"), open(path, "wb", buffering=0) as file:
            while archive.fp.tell() <= last and file.tell() < _MOST_INFLATED and (chunk := member.read(portion.step)):
                # Without its magic number a file is searched, so a section that is cut short shows no half container.
                file.write(chunk if file.tell() or is_whole else bytes(4) + chunk[4:])
                unseen += len(chunk) * bool(unseen or may_hold_container(chunk))
                if unseen >= _BETWEEN_LOOKS and not is_whole:
                    with _opened(path) as inventory:
                        if len(_containers(inventory)) >= _ENOUGH_CONTAINERS:
                            break
                    unseen = 0
        with _opened(path) as inventory:
            return LibraryStart(_described(inventory, is_whole), is_whole)


def _opened(path: str) -> contextlib.closing[Inventory]:
    return contextlib.closing(Inventory([path], Options(), 1))


def _containers(inventory: Inventory) -> list[Container]:
    return [one for part in inventory.parts() for one in part.containers if one.format and one.objects]


def _described(inventory: Inventory, is_whole: bool) -> tuple[ContainerRecord, ...]:
    reader, found = Reader(inventory), _containers(inventory)
    own = [one for one in found if one.found_by == "section" or not is_whole][: 2 * _ENOUGH_CONTAINERS]
    images = [container.objects for container in own]
    reader.samples.look_into(images, data_too=False)
    is_linked = any(one.relocatable or any(kind_of(image).role == "link" for image in one.objects) for one in found)
    if is_linked or any(learned is None or learned.relocatable for learned in reader.samples.learned.values()):
        return ()
    reader.samples.learn_needs(images)
    return tuple(record for record in reader.describe(own) if record.kernels)


def stopped(release: ReleaseFile, portion: Portion, start: LibraryStart, gpu: Gpu) -> Judgement | None:
    """The library's row, if the sample leaves no real doubt that it fails."""
    vendor, location = vendor_of(gpu), Location(escaped(release.link.filename), escaped(portion.member))
    library = LibraryRecord(location=location, project=release.project, version=str(release.version))
    own = [container for container in start.containers if container.has_code_of(gpu.vendor)]
    outcomes = {one: [load(one.images, setting) for setting in settings(gpu, one.images)] for one in own}
    failing = {one: cases[0] for one, cases in outcomes.items() if all(case.result == "none" for case in cases)}
    # Machine code that is too new for the driver is never set aside.
    sure = [one for one, outcome in failing.items() if outcome.chosen and not outcome.is_compiled]
    if not known.chooses_code(location, None, release.project) and not _may_be_an_extra(own, portion, start, gpu):
        plain = [one for one, case in failing.items() if not case.chosen and not own_purpose(one, gpu, is_known=False)]
        sure = _not_chosen_or_linked(plain, start) or sure
    if not sure or in_tables(library, gpu):
        return None
    return Judge(structs.replace(library, containers=tuple(sure)), vendor, NOTHING_WAIVED, strict=True).on(gpu)


def _may_be_an_extra(containers: list[ContainerRecord], portion: Portion, start: LibraryStart, gpu: Gpu) -> bool:
    """A library for newer GPUs is a feature that is off, if most of it needs them and something else loads."""
    targets = [target for container in containers for _, target in container.built_for(gpu.vendor)]
    if portion.is_alone or not all(vendor_of(gpu).is_newer(target, gpu.target) for target in targets):
        return False
    is_telling = start.is_whole or (portion.is_largest and len(containers) >= _TELLING_CONTAINERS)
    return not is_telling or 4 * sum(gpu.target in (one.needs_more_than or ()) for one in containers) >= len(containers)


def _not_chosen_or_linked(containers: list[ContainerRecord], start: LibraryStart) -> list[ContainerRecord]:
    """Outside a section, code for one GPU may be one of a catalogue. Machine code alone may be the result of a device
    link, whose inputs come later and are compiled in its place. A library seldom has two of those."""
    portable = [one for one in containers if any(image.role == "jit" for image in one.images)]
    wide = [one for one in containers if not one_architecture(one.images)]
    return containers if start.is_whole else wide if wide[1:] else portable

"""All that judging needs of a wheel, so that the wheel itself need not be kept."""

import contextlib
import os
import posixpath
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from gpubin import registry
from gpubin.analysis.check.ignore import Waivers
from gpubin.analysis.check.rounds import read_and_judge
from gpubin.inventory import linkage
from gpubin.inventory.inputs import Found, Options
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import Part
from gpubin.io.output import scratch_folder, writing
from gpubin.loading.gpus import distinct_gpus
from gpubin.loading.groups import above_target_folders
from gpubin.loading.linking.libraries import names_opened
from gpubin.loading.reader import vendors_in
from gpubin.loading.recall import RecallingReader
from gpubin.loading.records import Records
from gpubin.loading.soundness import Verifier
from gpubin.model import Location, Progress
from gpubin.packages.index.addresses import without_secrets
from gpubin.parallel.pool import Pool, StartError

if TYPE_CHECKING:
    from gpubin.packages.index.download import RemoteWheel

# Memory that a large wheel needed is not given back until its process ends, and a package has many such wheels.
_WORTH_A_PROCESS = 32 << 20
MOVED_CODE = "/"
"""Stands for libraries whose code is in archives, and for those archives."""


class MemberRecord(Struct, frozen=True, array_like=True, gc=False):
    """What a `Part` keeps once its bytes are gone."""

    location: Location
    size: int
    host: str | None
    packed_text: bytes | None
    packed_linkage: bytes | None
    names_opened: tuple[str, ...]

    def part(self) -> Part:
        host = next((host for host in registry.HOSTS if host.name == self.host), None)
        part = Part(self.location, self.size, host=host, names_opened=self.names_opened)
        part.packed_text, part.packed_linkage = self.packed_text, self.packed_linkage
        return part


class WheelRecord(Struct, frozen=True):
    """Of one wheel, or of a few that are read together."""

    records: Records
    members: tuple[MemberRecord, ...]
    open_ends: frozenset[str]
    """What another wheel may add to: folders of files for one architecture each, and `MOVED_CODE`."""


def read(
    wheels: "Sequence[RemoteWheel]", waivers: Waivers, options: Options, jobs: int | None, progress: Progress
) -> WheelRecord:
    """Fetches them in full. Whatever a question about any GPU would open or verify is done now."""
    with contextlib.ExitStack() as stack:
        path, *others = [stack.enter_context(wheel.whole()) for wheel in wheels]
        if others:
            path = _as_one([path, *others], os.path.join(stack.enter_context(scratch_folder()), "all.zip"))
        file = Found(path, "", " + ".join(wheel.name for wheel in wheels))
        progress(f"reading {file.name}")
        # Each job holds a decoded image, and most of the time goes to inflating one library anyway.
        work = partial(_read, file, waivers.globs, options, jobs or 1)
        if os.path.getsize(path) > _WORTH_A_PROCESS:
            with contextlib.suppress(StartError):
                return stack.enter_context(contextlib.closing(Pool(1))).call(work)
        return work()


def _read(file: Found, waived: list[str], options: Options, jobs: int) -> WheelRecord:
    options = structs.replace(options, keep_linkage=True)
    with contextlib.closing(Inventory([file], options, jobs)) as inventory:
        reader, gpus = RecallingReader(inventory), distinct_gpus(vendors_in(inventory))
        containers = (container for library in reader.read().libraries for container in library.containers)
        # A stated release is held against the format of code that names no toolkit.
        reader.look_closer([one for one in containers if not any(own.toolkit for own in one.images)], lambda _: False)
        records, _ = read_and_judge(reader, gpus, Waivers(waived))
        if Verifier(reader).finds_damage((library, gpu) for library in records.libraries for gpu in gpus):
            records = reader.read()
        libraries = tuple(structs.replace(library, is_on_disk=False) for library in records.libraries)
        parts = list(inventory.parts())
        return WheelRecord(
            structs.replace(records, libraries=libraries),
            tuple(_member(part, options) for part in parts if part.depth == 1),
            frozenset(_open_ends(parts, records)),
        )


def _as_one(paths: Sequence[str], joined: str) -> str:
    """Files are judged together only if they lie in one tree. Later wheels replace the files of earlier ones."""
    with writing("a file in TMPDIR"), zipfile.ZipFile(joined, "w") as output:
        for path in reversed(paths):
            with zipfile.ZipFile(path) as wheel:
                for name in sorted(set(wheel.namelist()).difference(output.namelist())):
                    with wheel.open(name) as source, output.open(name, "w", force_zip64=True) as copy:
                        shutil.copyfileobj(source, copy)
    return joined


def _open_ends(parts: Sequence[Part], records: Records) -> Iterator[str]:
    if any(part.moved_to or any(container.is_outsourced for container in part.containers) for part in parts):
        yield MOVED_CODE
    files = (file for library in records.libraries if library.is_set for file in library.parts)
    yield from (above_target_folders(posixpath.dirname(file.inner)) for file in files)
    yield from (support.location.inner for support in records.support)


def _member(part: Part, options: Options) -> MemberRecord:
    text, tables, names = part.packed_text, part.packed_linkage, tuple[str, ...]()
    if part.host and part.containers:
        tables, names = linkage.packed(part, options.limits), names_opened(part, options.limits)
    if part.location.name == "METADATA" and (metadata := part.kept_text()):
        # A requirement may give its address with a password.
        text = zlib.compress(without_secrets(metadata.decode("latin-1")).encode("latin-1"), 1)
    return MemberRecord(part.location, part.size, part.host.name if part.host else None, text, tables, names)

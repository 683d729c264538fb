"""Explaining a failure by the marker that `prune` left with the package."""

import contextlib
import posixpath
import shlex
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct, structs

from gpubin import registry
from gpubin.analysis.check.gpus import vendor_of
from gpubin.analysis.check.packages import Packages, below, python_package, roots
from gpubin.analysis.check.runtimes import file_name
from gpubin.analysis.check.verdicts import Verdict
from gpubin.archives.records import NOTE_NAME
from gpubin.inventory.objects import CodeObject, kind_of
from gpubin.model import Gpu, Kind, Location
from gpubin.vendors.interface import Image

Gap = Literal["lost", "variants"]
"""Why containers have nothing for a GPU: pruning took it, or they were always meant for other GPUs."""


class _File(Struct):
    bytes: int | None
    removed: dict[str, Kind]


class _Note(Struct):
    format: Literal["gpubin-prune"]
    gpus: dict[str, str] = msgspec.field(name="for")
    keep: list[str]
    removed: dict[str, Kind] | None = None
    files: dict[str, _File] | None = None
    """Without them it speaks for the whole package."""
    in_part: dict[str, dict[str, Gap]] | None = None
    local_version: str | None = None


class _Found(NamedTuple):
    note: _Note
    package: str | None
    way_back: str


def removed_targets(images: Iterable[CodeObject]) -> dict[str, str]:
    """As a marker lists them: each target with its kind of code. What no runtime loads is left out."""
    return dict(sorted({(each.target, each.kind) for each in images if each.target and kind_of(each).role != "link"}))


class Markers:
    def __init__(self, packages: Packages, sizes: dict[Location, int]) -> None:
        self._packages, self._sizes = packages, sizes
        self._found: dict[Location, list[_Found]] = {}

    def explained(self, row: Verdict, gpu: Gpu) -> Verdict:
        """Pruning gets the blame only if it took something that this GPU could have loaded."""
        for (note, _, way_back), removed in self._covering(row):
            if removed is None:
                effect = "may have removed its code for this GPU"
            elif usable := [target for target, kind in removed.items() if _fits(kind, target, gpu)]:
                effect = f"removed {' '.join(usable)}"
            else:
                continue
            reason = f"pruned for {', '.join(note.gpus or note.keep)}, which {effect}; {row.reason}"
            fix = f"prune the original with --for {shlex.quote(gpu.target)} as well"
            return structs.replace(row, reason=reason, workaround=way_back, fix=fix)
        return row

    def gap(self, row: Verdict, gpu: Gpu) -> Gap | None:
        """What a marker says about the library's containers that have nothing for the GPU."""
        architecture = vendor_of(gpu).architecture
        own, gaps = architecture(gpu.target), set[Gap]()
        for (note, _, _), _ in self._covering(row):
            if note.in_part is not None:
                listed = note.in_part.get(file_name(Location(row.file, row.member)), {})
                gaps |= {gap for target, gap in listed.items() if architecture(target) == own}
            elif own not in map(architecture, note.gpus.values()):
                gaps.add("lost")
        return "lost" if "lost" in gaps else next(iter(gaps), None)

    def _covering(self, row: Verdict) -> Iterator[tuple[_Found, dict[str, Kind] | None]]:
        """The markers that speak for the library as it is now, each with what it removed, if it says."""
        location = Location(row.file, row.member)
        inputs = [(location, "")] if row.member is None else []
        for root, path in (*roots(location), *inputs):
            if root not in self._found:
                self._found[root] = list(self._in(root))
            for found in self._found[root]:
                if found.note.files is None:
                    if found.package and found.package == row.package:
                        yield found, found.note.removed
                elif removed := self._removed(found.note.files, path, self._sizes.get(location)):
                    yield found, removed

    @staticmethod
    def _removed(files: dict[str, _File], path: str, size: int | None) -> dict[str, Kind]:
        removed: dict[str, Kind] = {}
        for name, file in files.items():
            if file.bytes is None:
                # A set of files is named by its folder, or by one of its members.
                applies = posixpath.dirname(name) in (path, posixpath.dirname(path))
            else:
                # A file of another size has been installed again since.
                applies = name == path and size in (None, file.bytes)
            removed |= file.removed if applies else {}
        return removed

    def _in(self, root: Location) -> Iterator[_Found]:
        names = self._packages.names(root)
        for name in names:
            if name.endswith(".dist-info") and (note := self._note(below(root, f"{name}/{NOTE_NAME}"))):
                installer = self._packages.text(below(root, f"{name}/INSTALLER")).strip()
                package = python_package(name)
                reinstall = _REINSTALLERS.get(installer, _REINSTALLERS["pip"])
                yield _Found(note, package, reinstall(package or name, note.local_version))
        for name in self._packages.names(below(root, "conda-meta/gpubin")) if "conda-meta" in names else ():
            if note := self._note(below(root, f"conda-meta/gpubin/{name}")):
                yield _Found(note, None, _reinstall_with_conda(" ".join(name.rsplit("-", 2)[:2])))
        if NOTE_NAME in names and (note := self._note(below(root, NOTE_NAME))):
            yield _Found(note, None, "put back the original file")

    def _note(self, file: Location) -> _Note | None:
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(self._packages.text(file), type=_Note)
        return None


def _fits(kind: Kind, target: str, gpu: Gpu) -> bool:
    vendor = vendor_of(gpu)
    own = registry.index().vendor_of(target, kind) is vendor
    return own and vendor.fit(Image(kind, target), gpu.target).runs is not False


def _reinstall_with_conda(package: str, label: str | None = None) -> str:
    name, _, version = package.partition(" ")
    return f"conda install --force-reinstall {shlex.quote(f'{name}={version}')}"


def _reinstall_wheel(command: str, package: str, label: str | None) -> str:
    name, _, version = package.partition(" ")
    if label:
        version = version.removesuffix(f"+{label}").removesuffix(f".{label}")
    index = ", from the index that it came from" if "+" in version else ""
    return f"{command} --no-deps {shlex.quote(f'{name}=={version}' if version else name)}{index}"


# By the name in a package's INSTALLER file. Each takes the package, and the local version label that `prune` added.
_REINSTALLERS: dict[str, Callable[[str, str | None], str]] = {
    "conda": _reinstall_with_conda,
    "pip": partial(_reinstall_wheel, "pip install --force-reinstall"),
    "uv": partial(_reinstall_wheel, "uv pip install --reinstall"),
}

"""What pruning took from a GPU, and how to get it back.

A container carries its own history. Receipts speak only for what cannot: files that were removed whole, and libraries
that were pruned before they had one.
"""

import posixpath
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import structs

from gpubin import registry
from gpubin.analysis.check.result import Verdict, settings
from gpubin.inventory.objects import kind_of
from gpubin.inventory.select import target_order
from gpubin.loading.gpus import vendor_of
from gpubin.loading.groups import Library, Unit, above_target_folders
from gpubin.loading.owners import Packages, Root, below, roots
from gpubin.loading.runtimes import file_name
from gpubin.loading.samples import Evidence
from gpubin.loading.select import pruned_away
from gpubin.model import Gpu, Location, Version
from gpubin.packages import marker
from gpubin.packages.environment import reinstall_command
from gpubin.packages.marker import Gap, Receipt, Version1
from gpubin.vendors.interface import Image


class Loss(NamedTuple):
    wanted: Sequence[str]
    """The GPUs or targets that it was pruned for."""
    targets: Sequence[str] | None
    """What went that the GPU could have loaded. None if that was not recorded."""
    way_back: str

    def explained(self, row: Verdict, gpu: Gpu) -> Verdict:
        effect = f"removed {' '.join(self.targets)}" if self.targets else "may have removed its code for this GPU"
        if row.verdict in ("native", "jit"):
            # Programs choose among the files of a set by name, and two need not hold the same kernels.
            row = structs.replace(row, verdict="partial", reason="the files that are left were built for other GPUs")
        reason = f"pruned for {', '.join(self.wanted)}, which {effect}; {row.reason}"
        fix = f"prune the original with --for {shlex.quote(gpu.target)} as well"
        return structs.replace(row, reason=reason, workaround=self.way_back, fix=fix)


class _Found(NamedTuple):
    receipt: Receipt
    file: str
    root: Root
    base: str
    path: str
    """Of the library, from `base`."""
    is_own: bool
    """Whether it is the receipt of the library's package."""


class Losses:
    def __init__(self, packages: Packages, evidence: Evidence, sizes: Mapping[Location, int]) -> None:
        self._packages, self._evidence, self._sizes = packages, evidence, sizes
        self._read: dict[str, Receipt] = {}
        self._above: dict[Location, list[_Found]] = {}

    def of(self, library: Library, row: Verdict, gpu: Gpu) -> Loss | None:
        """Pruning gets the blame only if it took something that this GPU could have loaded."""
        if row.verdict in ("native", "jit") and not library.is_set:
            return None
        if loss := self.among(library.units, library, gpu):
            return loss
        location = library.parts[0].location if library.is_set else library.location
        recorded = list(self._removed_files(location)) if library.is_set or not library.parts else []
        if row.verdict in ("none", "partial"):
            recorded += [(list(first.gpus or first.keep), removed) for first, removed in self._of_version_1(location)]
        # What is left shows which toolkit made the rest.
        machine = (
            (image, unit) for unit in library.units for image in unit.objects if kind_of(image).toolkit_from_start
        )
        toolkit = next((self._evidence.toolkit(*pair) for pair in machine), None) if recorded else None
        for wanted, removed in recorded:
            usable = [target for target, kind in (removed or {}).items() if _fits(kind, target, toolkit, gpu)]
            if usable or removed is None:
                return Loss(wanted, usable or None, self._way_back(location))
        return None

    def among(self, units: Iterable[Unit], library: Library, gpu: Gpu) -> Loss | None:
        targets, wanted = set[str](), tuple[str, ...]()
        # Thousands of containers have the same history and the same images left.
        alike = {(unit.history, *(image.target for image in unit.objects)): unit for unit in units if unit.history}
        for unit in alike.values():
            gone = [
                target for setting in settings(gpu, [unit]) for target in pruned_away(unit, setting, self._evidence)
            ]
            if gone and unit.history:
                targets.update(gone)
                steps = unit.history.steps
                wanted = next((step for step in steps[::-1] if step.command == "prune"), steps[-1]).wanted
        return Loss(wanted, sorted(targets, key=target_order), self._way_back(library.location)) if targets else None

    def gap(self, row: Verdict, gpu: Gpu) -> Gap | None:
        """What a marker of version 1 says about the library's containers that have nothing for the GPU."""
        architecture, location = vendor_of(gpu).architecture, Location(row.file, row.member)
        own, gaps = architecture(gpu.target), set[Gap]()
        for first, _ in self._of_version_1(location):
            if first.in_part is not None:
                listed = first.in_part.get(file_name(location), {})
                gaps |= {gap for target, gap in listed.items() if architecture(target) == own}
            elif own not in map(architecture, first.gpus.values()):
                gaps.add("lost")
        return "lost" if "lost" in gaps else next(iter(gaps), None)

    def markers_of_version_1(self, location: Location) -> list[str]:
        """The paths of those that a verdict on this file may depend on."""
        speaking = [
            first
            for first, _ in self._of_version_1(location)
            if first.in_part is None or file_name(location) in first.in_part
        ]
        return [found.file for found in self._receipts(location) if found.receipt.version_1 in speaking]

    def _way_back(self, location: Location) -> str:
        if (owner := self._packages.find(location)) is None:
            return "put back the original file"
        return reinstall_command(owner.root, [owner.package]) or "install the original of its package again"

    def _removed_files(self, location: Location) -> Iterator[tuple[Sequence[str], Mapping[str, str] | None]]:
        """What is still missing from the set that has this file, or this folder."""
        for receipt, _, root, base, path, _ in self._receipts(location):
            runs = [run for run in (receipt.version_1, *receipt.runs) if run and run.removed]
            folders, removed = {_set_of(posixpath.dirname(path)), _set_of(path)}, dict[str, str]()
            for name, file in receipt.all_files.items() if runs else ():
                folder, own = posixpath.split(name)
                if (
                    file.bytes is None
                    and _set_of(folder) in folders
                    and own not in root.names(posixpath.join(base, folder))
                ):
                    removed |= file.removed
            if removed:
                yield list(runs[-1].gpus or runs[-1].keep), removed

    def _of_version_1(self, location: Location) -> Iterator[tuple[Version1, Mapping[str, str] | None]]:
        """Those that speak for the library as it is now, each with what it removed, if it says."""
        for receipt, *_, path, is_own in self._receipts(location):
            if (first := receipt.version_1) is None:
                continue
            if first.files is None and is_own:
                yield first, first.removed
            # A file of another size has been installed again since.
            elif (file := (first.files or {}).get(path)) and file.removed and self._sizes.get(location) == file.bytes:
                yield first, file.removed

    def _receipts(self, location: Location) -> list[_Found]:
        if location not in self._above:
            owner = self._packages.owner(location)
            self._above[location] = [
                self._found(root, package.receipt, package.base, path, package.title == owner)
                for (root, package), path in self._packages.installed_above(location)
                if package.receipt
            ]
            for top, path in (*roots(location), *([(location, "")] if location.member is None else [])):
                root = Root(self._packages, top)
                self._above[location].append(self._found(root, marker.NAME, "", path, False))
        return self._above[location]

    def _found(self, root: Root, name: str, base: str, path: str, is_own: bool) -> _Found:
        file = below(root.top, name).path
        if file not in self._read:
            self._read[file] = marker.read(root, name)
        return _Found(self._read[file], file, root, base, path, is_own)


def _set_of(folder: str) -> str:
    """A file that dpkg listed under /lib is found under /usr/lib."""
    return above_target_folders(folder).removeprefix("usr/")


def _fits(kind: str, target: str, toolkit: Version | None, gpu: Gpu) -> bool:
    vendor, index = vendor_of(gpu), registry.index()
    own = kind in index.kinds and index.vendor_of(target, kind) is vendor
    return own and vendor.fit(Image(index.kinds[kind].name, target, toolkit=toolkit), gpu.target).runs is not False

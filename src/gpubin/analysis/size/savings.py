"""What `prune --for` would do to each file's GPU code, worked out without building any file."""

import os
from collections.abc import Iterator, Sequence

from msgspec import Struct

from gpubin.analysis.check.passes import judge
from gpubin.analysis.pruning import Wanted, asked_for, choose, unserved
from gpubin.errors import ReadError
from gpubin.hosts.elf.format import FORMAT as ELF
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, Container, Part, entry_of
from gpubin.inventory.scope import Scope
from gpubin.io.pieces import length
from gpubin.io.span import escaped
from gpubin.io.units import apportion, format_size, listed
from gpubin.iterables import grouped
from gpubin.loading.reader import Reader
from gpubin.model import Gpu
from gpubin.parallel.threads import ordered_map
from gpubin.vendors.entry import Revision


class Split(Struct):
    """Bytes on disk. A container's headers go with its code."""

    needed: int = 0
    removable: int = 0
    unremovable: int = 0


class Forecast(Struct):
    splits: dict[Part, Split]
    """By library."""
    editable: set[Part]
    """The input files that `prune` would be willing to change."""
    warnings: list[str]


def forecast(reader: Reader, gpus: Sequence[Gpu]) -> Forecast:
    inventory, wanted = reader.inventory, Wanted(gpus, lambda _: False, all_ptx=False)
    scopes = {given: Scope(given) for given in inventory.inputs if isinstance(given, str)}
    refusals = dict(_refusals(reader, wanted))
    editable = set(_editable(inventory, scopes, list(refusals)))

    def is_linked_to(part: Part) -> bool:
        return part.is_linked_to or any(scope.is_linked_to(part) for scope in scopes.values())

    removed, kept = choose(reader, wanted, is_linked_to)
    removed = {part for part in removed if part.root in editable}
    homes = {container: part for part in inventory.parts() if part not in removed for container in part.containers}
    thinned = {one: own for one, own in kept.items() if homes[one].root in editable and len(own) < len(one.objects)}
    savings = dict(zip(thinned, _savings(inventory, thinned), strict=True))
    useful = asked_for(reader, list(homes), wanted)

    splits = {part.library: Split() for part in (*homes.values(), *removed)}
    for part in removed:
        splits[part.library].removable += part.size * (part.library is part)
    # The containers of an archive of moved code all have that archive's bytes.
    for span, containers in grouped(homes, lambda container: container.span).items():
        weights, saving = [0, 0], sum(savings.get(container, 0) for container in containers)
        for container in containers:
            for image in thinned[container] if saving else container.objects:
                weights[image not in useful[container]] += image.stored_bytes
        split, (needed, rest) = splits[homes[containers[0]].library], apportion(span.size - saving, weights)
        split.needed += needed
        split.removable += saving
        split.unremovable += rest

    warnings = list(refusals.values())
    if fixed := sum(saving for one, saving in savings.items() if homes[one].host not in (None, ELF)):
        where = "is in Windows files, which keep their size, so only the download shrinks"
        warnings.append(f"{format_size(fixed)} of the removable code {where}")
    if any(problem.kind == "damaged" for problem in inventory.problems()):
        warnings.append("prune removes nothing from an input until its damage is mended")
    return Forecast(splits, editable, warnings + [note for scope in scopes.values() for note in scope.notes])


def _is_of(file: str, title: str) -> bool:
    return file == title or file.startswith(os.path.join(title, ""))


def _refusals(reader: Reader, wanted: Wanted) -> Iterator[tuple[str, str]]:
    """The inputs that have GPU code, and none for a named GPU, each with a warning. `prune` takes one at a time."""
    records, titles = reader.read(), reader.inventory.titles()
    judgements = judge(records, wanted.gpus, strict=True)
    for title in titles:
        libraries = [one for one in records.libraries if not titles[1:] or _is_of(one.location.file, title)]
        rows = [row for row in judgements if not titles[1:] or _is_of(row.origin.location.file, title)]
        if libraries and (names := [gpu.name for gpu in unserved(libraries, rows, wanted)]):
            yield title, f"prune would refuse {title}, since nothing in it runs on {listed(names, 3)}"


def _editable(inventory: Inventory, scopes: dict[str, Scope], refused: list[str]) -> Iterator[Part]:
    folders = {escaped(given): scope for given, scope in scopes.items() if scope.is_folder}
    own = {escaped(path) for scope in folders.values() for path in scope.files}
    for part in (part for part in inventory.parts() if part.parent is None):
        file = part.location.file
        if any(_is_of(file, title) or not inventory.inputs[1:] for title in refused):
            continue
        paths = [scope.real(file) for title, scope in folders.items() if _is_of(file, title)]
        # An image's folder is one part, with no bytes of its own.
        if not paths or part.span is None or not own.isdisjoint(map(escaped, paths)):
            yield part


def _savings(inventory: Inventory, thinned: dict[Container, set[CodeObject]]) -> Iterator[int]:
    """Images that are compressed together repeat one another, so only compressing the rest shows what they cost."""

    def saving(container: Container) -> int:
        revision = Revision([image in thinned[container] for image in container.objects], history=container.history)
        try:
            return max(container.span.size - length(container.rewritten(revision, inventory.limits)), 0)
        except ReadError as error:
            inventory.report(error.problem)
            return 0

    def work(container: Container) -> int:
        return sum(entry_of(image).decoded_size for image in container.objects if image.stored_estimated)

    return ordered_map(saving, list(thinned), inventory.jobs, work)

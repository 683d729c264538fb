"""Gathering what the HTML report shows, in one pass over the code objects."""

import os
from collections.abc import Callable, Iterator
from functools import cache
from operator import attrgetter

import msgspec
from msgspec import Struct, structs

from gpubin import registry
from gpubin.analysis.check.passes import judge
from gpubin.analysis.kernel.selection import selected
from gpubin.analysis.report import page
from gpubin.analysis.report.tables import KernelsByObject, capped, columns
from gpubin.analysis.report.verdicts import verdicts
from gpubin.analysis.size.attribution import Account, Cost, accounts
from gpubin.analysis.size.size import NOT_CODE, NOT_READABLE, kernel_costs, target_label
from gpubin.analysis.summary import summarize, tallied
from gpubin.inventory.binary import Binary, Inputs, opened
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.names import template_name
from gpubin.inventory.objects import CodeObject
from gpubin.io.output import StrPath, read_bytes, write_file
from gpubin.io.span import escaped
from gpubin.loading import groups
from gpubin.loading.gpus import common_gpus
from gpubin.loading.holdings import Namer, namer
from gpubin.loading.linking.reader import with_environments
from gpubin.loading.reader import Reader, vendors_in
from gpubin.model import Contents, Detail, Location, Problem
from gpubin.version import __version__

_OTHER_FILES = "(files with no GPU code)"
_UNREAD_FILES = "(files that could not be read)"
_COPIES = "(relocatable copies)"
_DETAIL = Detail(functions=True, build=True, mix=True, occupancy=True)


class _Node(Struct):
    """A tile of the treemap. Only leaves hold bytes; the page adds them up."""

    kind: str = "overhead"
    stored: int = 0
    download: int = 0
    decoded: int = 0
    children: dict[str, "_Node"] = {}

    def child(self, name: str, kind: str = "overhead") -> "_Node":
        return self.children.get(name) or self.children.setdefault(name, _Node(kind))

    def add(self, cost: Cost) -> None:
        self.stored += cost.stored
        self.download += cost.download
        self.decoded += cost.decoded

    def packed(self, name: str) -> list[object]:
        inside = [node.packed(label) for label, node in sorted(self.children.items())]
        return [capped(name), self.kind, self.stored, self.download, self.decoded, inside]


_Pending = dict[CodeObject, tuple[str, _Node, Cost]]


def report(source: Inputs | Binary, path: StrPath, *, force: bool = False) -> tuple[Problem, ...]:
    """Write one self-contained HTML page. Returns the problems met, which the page also lists."""
    with opened(source) as inventory:
        inventory.check_output(path, "report", _is_report, force=force)
        write_file(path, page.render(_gather(inventory)))
        return tuple(inventory.problems())


def _is_report(path: str) -> bool:
    head = read_bytes(path, 4096)
    return head.startswith(b"<!doctype html>") and b"<title>gpubin report</title>" in head


def _gather(inventory: Inventory) -> dict[str, object]:
    titles = [
        escaped(os.path.basename(os.path.abspath(given))) if isinstance(given, str) else title
        for given, title in zip(inventory.inputs, inventory.titles(), strict=True)
    ]
    # A report gets passed around, so it leaves out where the inputs lie, unless only that tells them apart.
    is_ambiguous = len(set(titles)) < len(titles) or (inventory.folders() and len(titles) > 1)
    name_of: Namer = attrgetter("path") if is_ambiguous else namer(inventory)
    found, tree, template_of = accounts(inventory), _Node("root"), cache(template_name)
    listed: KernelsByObject = []
    reader = Reader(inventory)
    # Loose code objects that `check` judges as one set share one tile, or thousands of them would be too small to see.
    sets = {
        name_of(part.location): name_of(library.location)
        for library in groups.outlines(inventory)
        for part in library.parts
        if part.library is part
    }
    pending = _plant(tree, found, name_of, sets, inventory.problems())
    decoded = _decode(inventory, pending, template_of, listed)
    tallies = tallied(reader, [part for part in inventory.parts() if part.containers], decoded)
    summary, records, judgements = summarize(reader, tallies)
    sizes = {part.location.path: part.size for part in inventory.parts()}
    problems = {problem: _in_plain_words(problem, sizes.get(problem.location.path)) for problem in summary.problems}
    judgements = [
        structs.replace(row, grounds=problems[row.grounds]) if isinstance(row.grounds, Problem) else row
        for row in judgements
    ]
    records = with_environments(inventory, records)
    # CPU builds, and packages that compile their kernels at run time, have an answer too.
    gpus = common_gpus(vendors_in(inventory) or registry.VENDORS)
    return {
        "version": __version__,
        "inputs": titles,
        "summary": msgspec.to_builtins(structs.replace(summary, runs_on=(), libraries=(), problems=())),
        "library_count": len(summary.libraries),
        "download_is_exact": all(account.download_is_exact for account in found),
        "problems": [
            [str(structs.replace(plain.location, file=name_of(plain.location), member=None)), plain.kind, plain.message]
            for plain in problems.values()
        ],
        "looked_for": {f"{one.title} {one.platform}": [kind.name for kind in one.kinds] for one in registry.VENDORS},
        "file_count": sum(not part.unpacks for part in inventory.parts()),
        "verdicts": verdicts(records, judgements or judge(records, gpus), gpus, name_of),
        "tree": tree.packed("All"),
        "kernels": columns(listed, template_of, sets),
    }


def _in_plain_words(problem: Problem, file_size: int | None) -> Problem:
    """Says that a file is cut short, if the room that ran out was its own, and not that of something inside it."""
    place = problem.location
    if problem.room is None or place.decoded_offset is not None:
        return problem
    # With no offset it is about a member as a whole, whose archive ends too soon.
    if place.offset is not None and place.offset + problem.room != file_size:
        return problem
    # A wrong size in a header gives the same signs.
    return structs.replace(problem, message=f"the file is cut short, or its header is wrong: {problem.message}")


def _paths_around(location: Location | None) -> list[str]:
    return [location.path, *_paths_around(location.root)] if location else []


def _plant(tree: _Node, found: list[Account], name_of: Namer, sets: dict[str, str], faults: list[Problem]) -> _Pending:
    """Fills in the tree down to the targets. Returns each object's file, its target's node and its cost."""
    pending: _Pending = {}
    # A damaged member of a static library counts against the library too.
    damaged = {path for problem in faults for path in _paths_around(problem.location)}
    for account in found:
        name = name_of(account.library.location)
        for label, cost in account.overhead.items():
            if account.objects:
                tree.child(sets.get(name, name), "library").child(label).add(cost)
            elif account.library.unpacks:
                tree.child(label).add(cost)
            else:
                group = _UNREAD_FILES if account.library.location.path in damaged else _OTHER_FILES
                tree.child(group).child(name).add(cost)
        for code, cost in account.objects.items():
            pending[code] = name, tree.child(sets.get(name, name), "library").child(target_label(code), "target"), cost
    return pending


def _decode(
    inventory: Inventory, pending: _Pending, template_of: Callable[[str], str], listed: KernelsByObject
) -> Iterator[tuple[CodeObject, Contents]]:
    """Passes on each object's kernels, and on the way adds them to the tree and to `listed`."""
    with_rows = set(selected(inventory))
    for code, contents in inventory.contents(sorted(pending, key=lambda code: code.id), _DETAIL):
        name, node, cost = pending.pop(code)
        if code not in with_rows:
            node.child(_COPIES).add(cost)
            yield code, contents
            continue
        shares, rest = kernel_costs(contents, cost)
        node.child(NOT_CODE).add(rest)
        for function, share in shares:
            # Only a tile with a kernel in it has rows in the table.
            tile = node.child(template_of(function.name), "function")
            tile.add(share)
            if function.is_kernel:
                tile.kind = "template"
        kernels = [kernel for kernel in contents.kernels if kernel.is_kernel]
        listed.append((name, target_label(code), code, kernels))
        yield code, structs.replace(contents, kernels=kernels, text_bytes=None)
    for _, node, cost in pending.values():
        node.child(NOT_READABLE).add(cost)

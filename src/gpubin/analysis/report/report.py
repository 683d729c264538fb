"""Gathering what the HTML report shows, in one pass over the code objects."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import msgspec
from msgspec import Struct, structs

from gpubin.analysis.check.libraries import libraries
from gpubin.analysis.check.verdicts import Verdict
from gpubin.analysis.diff.snapshot import relative_name
from gpubin.analysis.report import page
from gpubin.analysis.size.attribution import Account, Cost, accounts
from gpubin.analysis.size.size import NOT_CODE, NOT_READABLE, kernel_costs, target_label
from gpubin.analysis.summary import summarize
from gpubin.inventory import paths
from gpubin.inventory.binary import Binary, Inputs, opened
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.names import demangle, template_name
from gpubin.inventory.objects import CodeObject
from gpubin.inventory.select import target_order
from gpubin.io.output import StrPath, write_file
from gpubin.model import Contents, Detail, Kernel, Location, Problem
from gpubin.version import __version__

_OTHER_FILES = "(files with no GPU code)"
_LONGEST_NAME = 2000
_FIELDS = (
    "registers",
    "scalar_registers",
    "accumulator_registers",
    "stack_bytes",
    "dynamic_stack",
    "spills",
    "shared_bytes",
    "param_bytes",
    "code_bytes",
    "max_threads",
)
_Namer = Callable[[Location], str]
_Listed = list[tuple[str, str, list[Kernel]]]


class _Node(Struct):
    """A tile of the treemap. Only leaves hold bytes; the page adds them up."""

    kind: str = "overhead"
    stored: int = 0
    download: int = 0
    children: dict[str, "_Node"] = {}

    def child(self, name: str, kind: str = "overhead") -> "_Node":
        return self.children.get(name) or self.children.setdefault(name, _Node(kind))

    def add(self, cost: Cost) -> None:
        self.stored += cost.stored
        self.download += cost.download

    def packed(self, name: str) -> list[object]:
        inside = [self.children[each].packed(each) for each in sorted(self.children)]
        return [_capped(name), self.kind, self.stored, self.download, inside]


_Pending = dict[CodeObject, tuple[str, _Node, Cost]]


def report(source: Inputs | Binary, path: StrPath) -> tuple[Problem, ...]:
    """Write one self-contained HTML page. Returns the problems met, which the page also lists."""
    with opened(source) as inventory:
        inventory.refuse_overwriting(path)
        write_file(path, page.render(_gather(inventory)))
        return tuple(inventory.problems())


def _gather(inventory: Inventory) -> dict[str, object]:
    titles = [
        paths.shown(os.path.basename(os.path.abspath(each))) if isinstance(each, str) else "<bytes>"
        for each in inventory.inputs
    ]
    name_of = _namer(inventory, titles)
    found, tree, template_of = accounts(inventory), _Node("root"), cache(template_name)
    listed: _Listed = []
    # Loose code objects that `check` judges as one set share one tile, or thousands of them would be too small to see.
    sets = {
        name_of(part.location): name_of(library.location)
        for library in libraries(inventory)
        for part in library.parts
        if part.library is part
    }
    pending = _plant(tree, found, name_of, sets)
    rows, summary = summarize(inventory, _decode(inventory, pending, template_of, listed))
    return {
        "version": __version__,
        "inputs": titles,
        "summary": msgspec.to_builtins(structs.replace(summary, libraries=(), problems=())),
        "library_count": len(summary.libraries),
        "download_is_exact": all(account.download_is_exact for account in found),
        "problems": [[_place(each.location, name_of), each.kind, each.message] for each in summary.problems],
        "matrix": _matrix(rows, name_of),
        "tree": tree.packed("All"),
        "kernels": _columns(listed, template_of, sets),
    }


def _namer(inventory: Inventory, titles: Sequence[str]) -> _Namer:
    """A report gets passed around, so it leaves out where the inputs lie, unless only that tells them apart."""
    folders = inventory.folders()
    if len(set(titles)) < len(titles) or (folders and len(titles) > 1):
        return lambda location: location.path
    return lambda location: relative_name(location, folders, alone=len(titles) == 1)


def _place(location: Location, name_of: _Namer) -> str:
    return str(structs.replace(location, file=name_of(location), member=None))


def _plant(tree: _Node, found: list[Account], name_of: _Namer, sets: dict[str, str]) -> _Pending:
    """Fills in the tree down to the targets. Returns each object's file, its target's node and its cost."""
    pending: _Pending = {}
    for account in found:
        name = name_of(account.library.location)
        for label, cost in account.overhead.items():
            if account.objects:
                tree.child(sets.get(name, name), "library").child(label).add(cost)
            elif account.library.format == "zip":
                tree.child(label).add(cost)
            else:
                tree.child(_OTHER_FILES).child(name).add(cost)
        for each, cost in account.objects.items():
            pending[each] = name, tree.child(sets.get(name, name), "library").child(target_label(each), "target"), cost
    return pending


def _decode(
    inventory: Inventory, pending: _Pending, template_of: Callable[[str], str], listed: _Listed
) -> Iterator[tuple[CodeObject, Contents]]:
    """Passes on each object's kernels, and on the way adds them to the tree and to `listed`."""
    for each, contents in inventory.contents(sorted(pending, key=lambda each: each.id), Detail(functions=True)):
        name, node, cost = pending.pop(each)
        shares, rest = kernel_costs(contents, cost)
        node.child(NOT_CODE).add(rest)
        for function, share in shares:
            node.child(template_of(function.name), "template").add(share)
        kernels = [kernel for kernel in contents.kernels if kernel.is_kernel]
        listed.append((name, target_label(each), kernels))
        yield each, structs.replace(contents, kernels=kernels, text_bytes=None)
    for _, node, cost in pending.values():
        node.child(NOT_READABLE).add(cost)


def _matrix(rows: list[Verdict], name_of: _Namer) -> list[object]:
    by_library: dict[str, list[object]] = {}
    for row in rows:
        kernels = [_capped(demangle(name)) for name in row.kernels]
        cell = {field: getattr(row, field) for field in ("gpu", "verdict", "reason", "uses", "min_driver", "fix")}
        by_library.setdefault(name_of(Location(row.file, row.member)), []).append(cell | {"kernels": kernels})
    return [[name, by_library[name]] for name in sorted(by_library)]


def _capped(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[:_LONGEST_NAME] + "…"


def _columns(listed: _Listed, template_of: Callable[[str], str], sets: dict[str, str]) -> dict[str, object]:
    """One list for each field. Text is stored once, in sorted tables, so that the page sorts by index alone."""
    kernels = [kernel for _, _, own in listed for kernel in own]
    readable = {name: _capped(demangle(name).removeprefix("void ")) for name in {each.name for each in kernels}}
    symbols = sorted(readable, key=lambda name: (readable[name].casefold(), name))
    files = sorted({library for library, _, own in listed if own})
    targets = sorted({target for _, target, own in listed if own}, key=lambda each: (target_order(each), each))
    templates = sorted(set(map(template_of, symbols)))
    symbol_at, library_at, target_at, template_at = (
        {text: index for index, text in enumerate(table)} for table in (symbols, files, targets, templates)
    )
    return {
        "names": [readable[name] for name in symbols],
        "symbols": [_capped(name) for name in symbols],
        "libraries": files,
        "tile_of_library": [_capped(sets.get(name, name)) for name in files],
        "targets": targets,
        "templates": [_capped(name) for name in templates],
        "template_of_name": [template_at[template_of(name)] for name in symbols],
        "columns": {
            "name": [symbol_at[kernel.name] for kernel in kernels],
            "library": [library_at[library] for library, _, own in listed for _ in own],
            "target": [target_at[target] for _, target, own in listed for _ in own],
            **{field: [getattr(kernel, field) for kernel in kernels] for field in _FIELDS},
        },
    }

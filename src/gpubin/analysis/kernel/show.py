"""Everything about one kernel, on each target that has it."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from msgspec import Struct, structs

from gpubin import registry
from gpubin.analysis.kernel.selection import runs_as, selected
from gpubin.errors import UnsupportedError
from gpubin.inventory import payloads
from gpubin.inventory.binary import Binary, Inputs, opened
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.names import demangle, name_matcher
from gpubin.inventory.objects import CodeObject, identity, with_launch
from gpubin.inventory.select import Patterns, target_order
from gpubin.iterables import grouped
from gpubin.model import BuildInfo, Detail, Instruction, Kernel, Kind, Occupancy, Problem
from gpubin.toolchain import tools
from gpubin.vendors.tools import Listing

_EVERYTHING = Detail(params=True, code_hash=True, mix=True)


class ShownKernel(Struct, frozen=True, kw_only=True):
    """The kernel in one code object."""

    file: str
    member: str | None
    object: int
    kind: Kind
    target: str | None
    relocatable_copy: bool
    copies: int
    """How many objects of this library hold the same code for this target, built in the same way."""
    kernel: Kernel
    occupancy: Occupancy | None
    build: BuildInfo
    asm: tuple[Instruction, ...] | None = None
    asm_note: str | None = None
    """What the spill marks mean."""


class Shown(Struct, frozen=True, kw_only=True):
    matches: tuple[str, ...]
    """The signature of each kernel that the name matches. Any of them, given as the name, selects that one."""
    rows: tuple[ShownKernel, ...]
    """Empty unless exactly one kernel matches."""
    problems: tuple[Problem, ...]


def show(
    source: Inputs | Binary,
    name: str,
    *,
    target: Patterns = None,
    gpu: Patterns = None,
    relocatable: bool = False,
    asm: bool = False,
    block: int | None = None,
    dynamic_shared: int = 0,
) -> Shown:
    """Describe the kernel that the glob `name` matches. `block` and `dynamic_shared` are for its occupancy."""
    launch = with_launch(Detail(runs_as=runs_as(gpu)), block, dynamic_shared)
    with opened(source) as inventory:
        holders = _holders(inventory, name, selected(inventory, target=target, gpu=gpu, relocatable=relocatable))
        [held] = holders.values() if len(holders) == 1 else [{}]
        rows = _folded(_described(inventory, held, launch))
        rows = list(disassembled(inventory, rows)) if asm else rows
        rows.sort(key=lambda row: (row.file, row.member or "", target_order(row.target)))
        return Shown(matches=tuple(sorted(holders)), rows=tuple(rows), problems=tuple(inventory.problems()))


def disassembled(inventory: Inventory, rows: Sequence[ShownKernel]) -> Iterator[ShownKernel]:
    objects = {found.id: found for found in inventory.objects()}
    listings = inventory.run((objects[row.object], partial(disassemble, row.kernel)) for row in rows)
    for row, (_, listing) in zip(rows, listings, strict=True):
        yield structs.replace(row, asm=tuple(listing.instructions), asm_note=listing.note) if listing else row


def _holders(inventory: Inventory, name: str, objects: Iterable[CodeObject]) -> dict[str, dict[CodeObject, set[str]]]:
    """For each matching signature, the objects that hold it and the names that they store it under."""
    matches = name_matcher([name])
    loose: dict[str, dict[CodeObject, set[str]]] = {}
    exact: dict[str, dict[CodeObject, set[str]]] = {}
    for found, contents in inventory.contents(objects, Detail(resources=False)):
        for kernel in contents.kernels:
            if matches(kernel.name):
                signature = demangle(kernel.name)
                # As a glob, a pasted `f(int*)` also matches `f(int*, int)`.
                is_exact = name in (kernel.name, signature, signature.removeprefix("void "))
                (exact if is_exact else loose).setdefault(signature, {}).setdefault(found, set()).add(kernel.name)
    return exact or loose


def _read(names: set[str], payload: payloads.Payload) -> tuple[list[Kernel], BuildInfo]:
    kernels = payloads.contents(_EVERYTHING, payload).kernels
    return [kernel for kernel in kernels if kernel.name in names], payloads.build(payload)


def _described(inventory: Inventory, held: dict[CodeObject, set[str]], launch: Detail) -> Iterator[ShownKernel]:
    for found, result in inventory.run((found, partial(_read, names)) for found, names in held.items()):
        kernels, build = result or ([], BuildInfo())
        for kernel in kernels:
            fit = payloads.occupancy_of(kernel, launch.runs_as or found.target, launch.block, launch.dynamic_shared)
            origin: dict[str, Any] = identity(found) | {"object": found.id, "relocatable_copy": found.relocatable_copy}
            yield ShownKernel(**origin, copies=1, kernel=kernel, occupancy=fit, build=build)


def _folded(rows: Iterator[ShownKernel]) -> list[ShownKernel]:
    """A template from a header is compiled into every source file that uses it."""

    def likeness(row: ShownKernel) -> Hashable:
        built = structs.replace(row.build, sources=(), debug_bytes=None)
        return row.file, row.member, row.kind, row.target, row.relocatable_copy, row.kernel, built

    return [structs.replace(same[0], copies=len(same)) for same in grouped(rows, likeness).values()]


def disassemble(kernel: Kernel, payload: payloads.Payload) -> Listing:
    entry = payload.entry
    listing, location = registry.index().kinds[entry.kind].listing, payloads.location_of(entry)
    if listing is None:
        raise UnsupportedError(location, f"{entry.kind} code cannot be disassembled")
    return listing(payload.span.loaded(), kernel, entry.target, partial(tools.run_on, location))

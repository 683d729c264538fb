"""Everything about one kernel, on each target that has it."""

from collections.abc import Iterator
from functools import partial

from msgspec import Struct, structs

from gpubin import registry
from gpubin.analysis.kernel.disassembly import disassemble
from gpubin.errors import UsageError
from gpubin.inventory import decoding
from gpubin.inventory.binary import Binary, Inputs, Inventory, opened
from gpubin.inventory.names import demangle, name_matcher
from gpubin.inventory.objects import CodeObject, kind_of
from gpubin.inventory.select import Patterns, selector, target_order
from gpubin.model import BuildInfo, Detail, Instruction, Kernel, Kind, Occupancy, Problem

_EVERYTHING = Detail(params=True, code_hash=True, mix=True)


class ShownKernel(Struct, frozen=True, kw_only=True):
    """The kernel in one code object."""

    file: str
    member: str | None
    object: int
    kind: Kind
    target: str | None
    copies: int
    """How many objects of this library hold the same code for this target, built in the same way."""
    kernel: Kernel
    occupancy: Occupancy | None
    build: BuildInfo
    asm: tuple[Instruction, ...] | None = None
    asm_note: str | None = None
    """What the spill marks mean."""


class Shown(Struct, frozen=True):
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
    asm: bool = False,
    block: int | None = None,
    dynamic_shared: int = 0,
) -> Shown:
    """Describe the kernel that the glob `name` matches. `block` and `dynamic_shared` are for its occupancy."""
    if block is not None and block < 1:
        raise UsageError("a block has at least 1 thread")
    if dynamic_shared < 0:
        raise UsageError("dynamic shared memory cannot be negative")
    with opened(source) as inventory:
        holders = _holders(inventory, name, target)
        rows: list[tuple[CodeObject, ShownKernel]] = []
        if len(holders) == 1:
            [held] = holders.values()
            rows = _folded(_described(inventory, held, block, dynamic_shared))
        shown = [row for _, row in rows]
        steps = [(found, partial(disassemble, row.kernel)) for found, row in rows] if asm else []
        for index, (_, listing) in enumerate(inventory.run(steps)):
            if listing is not None:
                shown[index] = structs.replace(shown[index], asm=tuple(listing.instructions), asm_note=listing.note)
        shown.sort(key=lambda row: (row.file, row.member or "", target_order(row.target)))
        return Shown(tuple(sorted(holders)), tuple(shown), tuple(inventory.problems()))


def _holders(inventory: Inventory, name: str, target: Patterns) -> dict[str, dict[CodeObject, set[str]]]:
    """For each matching signature, the objects that hold it and the names that they store it under."""
    matches = name_matcher([name])
    loose: dict[str, dict[CodeObject, set[str]]] = {}
    exact: dict[str, dict[CodeObject, set[str]]] = {}
    for found, contents in inventory.contents(filter(selector(target), inventory.objects()), Detail(resources=False)):
        for kernel in contents.kernels:
            if matches(kernel.name):
                signature = demangle(kernel.name)
                # As a glob, a pasted `f(int*)` also matches `f(int*, int)`.
                is_exact = name in (kernel.name, signature, signature.removeprefix("void "))
                (exact if is_exact else loose).setdefault(signature, {}).setdefault(found, set()).add(kernel.name)
    return exact or loose


def _read(names: set[str], payload: decoding.Payload) -> tuple[list[Kernel], BuildInfo]:
    kernels = decoding.contents(_EVERYTHING, payload).kernels
    return [each for each in kernels if each.name in names], decoding.build(payload)


def _described(
    inventory: Inventory, held: dict[CodeObject, set[str]], block: int | None, dynamic_shared: int
) -> Iterator[tuple[CodeObject, ShownKernel]]:
    for found, result in inventory.run((found, partial(_read, names)) for found, names in held.items()):
        if result is None:
            continue
        vendor = registry.index().vendor_of(found.target, found.kind)
        for kernel in result[0]:
            occupancy = None
            if vendor and found.target and kind_of(found).role == "machine":
                occupancy = vendor.occupancy(kernel, found.target, block, dynamic_shared)
            row = ShownKernel(
                file=found.file,
                member=found.member,
                object=found.id,
                kind=found.kind,
                target=found.target,
                copies=1,
                kernel=kernel,
                occupancy=occupancy,
                build=result[1],
            )
            yield found, row


def _folded(rows: Iterator[tuple[CodeObject, ShownKernel]]) -> list[tuple[CodeObject, ShownKernel]]:
    """A template from a header is compiled into every source file that uses it."""
    same: dict[object, list[tuple[CodeObject, ShownKernel]]] = {}
    for found, row in rows:
        built = structs.replace(row.build, sources=(), debug_bytes=None)
        same.setdefault((row.file, row.member, row.kind, row.target, row.kernel, built), []).append((found, row))
    return [(group[0][0], structs.replace(group[0][1], copies=len(group))) for group in same.values()]

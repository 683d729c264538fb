"""Where the bytes go."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING

from msgspec import Struct

from gpubin.analysis.size.attribution import Account, Cost, accounts
from gpubin.analysis.size.rows import PackageRow, SizeRow, summed
from gpubin.deferred import deferred
from gpubin.errors import UsageError
from gpubin.inventory.binary import Binary, Inputs, opened
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.names import stable_name, template_name
from gpubin.inventory.objects import CodeObject, has_readable_kernels, package_size
from gpubin.inventory.payloads import debug_bytes
from gpubin.inventory.select import Patterns
from gpubin.io.units import apportion, format_size
from gpubin.loading.gpus import resolve
from gpubin.model import Contents, Detail, Kernel, Problem

if TYPE_CHECKING:
    from gpubin.analysis.size import packages
else:
    [packages] = deferred("analysis.size", "packages")

GROUPINGS = ("target", "package", "file", "kernel", "template", "duplicate", "debug")
_DEVICE_DEBUG, _DEVICE_REST = "(device debug data)", "(the rest of the GPU code)"
NOT_CODE, NOT_READABLE = "(device data and metadata)", "(objects with no readable kernels)"
_NOT_DUPLICATED = "(not duplicated)"
# x86-64 code reaches its data with signed 32-bit offsets, so a library past 2 GiB stops linking.
_NEAR_LINK_LIMIT = (2 << 30) * 8 // 10


class Size(Struct, frozen=True, kw_only=True):
    rows: tuple[SizeRow, ...]
    """Largest first. They add up to `total`."""
    total: SizeRow
    warnings: tuple[str, ...]
    problems: tuple[Problem, ...]


class _Rows(dict[tuple[str, str | None], SizeRow]):
    def __missing__(self, key: tuple[str, str | None]) -> SizeRow:
        return self.setdefault(key, SizeRow(name=key[0], target=key[1]))


def size(source: Inputs | Binary, by: str | None = None, *, gpu: Patterns = None) -> Size:
    """`by` is "target" by default, or "package" with `gpu`, which names the GPUs that `prune` would be given."""
    by = grouping(by, gpu)
    gpus = [] if gpu is None else resolve(gpu)
    with opened(source) as inventory:
        found = accounts(inventory)
        rows: Sequence[SizeRow]
        if by == "package":
            rows, warnings = packages.by_package(inventory, found, gpus)
        else:
            rows, warnings = _rows(found, inventory, by), []
        kept = [row for row in rows if row.stored_bytes or row.decoded_bytes or row.download_bytes]
        kept.sort(key=lambda row: (-row.stored_bytes, -row.decoded_bytes, row.name, row.target or ""))
        if by == "duplicate":
            kept.sort(key=lambda row: row.count is None)
        total = summed("total", kept, PackageRow if by == "package" else SizeRow)
        total.estimated, total.download_estimated = False, package_size(inventory.parts()) is None
        warnings += _warnings(found)
        return Size(rows=tuple(kept), total=total, warnings=tuple(warnings), problems=tuple(inventory.problems()))


def grouping(by: str | None, gpu: Patterns) -> str:
    if by is None:
        return "target" if gpu is None else "package"
    if by not in GROUPINGS:
        raise UsageError(f"cannot group by {by!r}; choose from {', '.join(GROUPINGS)}")
    if gpu is not None and by != "package":
        raise UsageError(f"naming GPUs splits the rows by package, and not those by {by}; leave out one or the other")
    return by


def _rows(found: list[Account], inventory: Inventory, by: str) -> list[SizeRow]:
    rows = _Rows()
    if by == "file":
        _by_file(rows, found, inventory)
    else:
        for account in found:
            for name, cost in account.overhead.items():
                rows[name, None].add(cost, measured=account.download_is_exact and not account.is_split)
        if by == "target":
            for code, cost in (pair for account in found for pair in account.objects.items()):
                rows[target_label(code), None].add(cost, estimated=code.stored_estimated, count=1)
        elif by == "debug":
            _by_debug(rows, found, inventory)
        else:
            _by_kernel(rows, found, inventory, by)
    return list(rows.values())


def over_budget(total: SizeRow, budget: int) -> str | None:
    """By how much, in words."""
    download = total.download_bytes
    if download <= budget:
        return None
    about = "about " if total.download_estimated else ""
    excess = f"{format_size(download - budget)} over the budget of {format_size(budget)}"
    return f"the download is {about}{format_size(download)}, which is {excess}"


def target_label(found: CodeObject) -> str:
    return found.target or f"({found.kind}, no target)"


def _by_file(rows: _Rows, found: list[Account], inventory: Inventory) -> None:
    for account in found:
        location = account.library.location
        name = (len(inventory.inputs) == 1 and not inventory.folders() and location.member) or location.path
        for label, cost in account.overhead.items():
            rows[label if account.library.unpacks else name, None].add(cost, measured=account.download_is_exact)
        for cost in account.objects.values():
            rows[name, None].add(cost, measured=account.download_is_exact, count=1)


def kernel_costs(contents: Contents, cost: Cost) -> tuple[list[tuple[Kernel, Cost]], Cost]:
    """Each kernel's code as a share of its object, and what is left over."""
    sizes = contents.text_bytes or [kernel.code_bytes or 0 for kernel in contents.kernels]
    # Symbols can overlap, and so claim more than the object holds.
    decoded = apportion(cost.decoded, [*sizes, max(cost.decoded - sum(sizes), 0 if any(sizes) else 1)])
    shares = list(map(Cost, apportion(cost.stored, decoded), decoded, apportion(cost.download, decoded)))
    return list(zip(contents.kernels, shares, strict=False)), shares[-1]


def _split(cost: Cost, decoded: int) -> tuple[Cost, Cost]:
    """The share of so many decoded bytes, and the rest."""
    weights = [min(decoded, cost.decoded), max(cost.decoded - decoded, 0)]
    share, rest = map(Cost, *(apportion(total, weights) for total in cost))
    return share, rest


def _by_debug(rows: _Rows, found: list[Account], inventory: Inventory) -> None:
    costs = {code: cost for account in found for code, cost in account.objects.items()}
    for code, size in inventory.map(sorted(filter(has_readable_kernels, costs), key=lambda code: code.id), debug_bytes):
        if size is not None:
            share, rest = _split(costs.pop(code), size)
            estimated = code.stored_estimated or (size > 0 and code.compression != "none")
            rows[_DEVICE_REST, None].add(rest, estimated=estimated)
            if size:
                rows[_DEVICE_DEBUG, None].add(share, estimated=estimated, count=1)
    for code, cost in costs.items():
        rows[NOT_READABLE, None].add(cost, estimated=code.stored_estimated)


def _by_kernel(rows: _Rows, found: list[Account], inventory: Inventory, by: str) -> None:
    pending = {code: (account, cost) for account in found for code, cost in account.objects.items()}
    label: Callable[[str], str] = cache(template_name) if by == "template" else str
    first_copies: dict[tuple[Account, str | None, str, str | None], tuple[CodeObject, str]] = {}
    detail = Detail(resources=False, functions=True, code_hash=by == "duplicate", build=by != "duplicate")
    for code, contents in inventory.contents(sorted(pending, key=lambda code: code.id), detail):
        account, cost = pending.pop(code)
        shares, rest = kernel_costs(contents, cost)
        estimated = code.compression != "none"
        # PTX has line directives among its instructions. Those stay with their kernel.
        if contents.debug_bytes and not contents.text_bytes:
            debug, rest = _split(rest, contents.debug_bytes)
            rows[_DEVICE_DEBUG, None].add(debug, estimated=estimated)
        rows[_NOT_DUPLICATED if by == "duplicate" else NOT_CODE, None].add(rest, estimated=estimated)
        for kernel, share in shares:
            if by != "duplicate":
                rows[label(kernel.name), None].add(share, estimated=estimated, count=1)
                continue
            key = (account, code.target, stable_name(kernel.name), kernel.code_hash)
            first, name = first_copies.setdefault(key, (code, kernel.name))
            if first is code or kernel.code_hash is None:
                rows[_NOT_DUPLICATED, None].add(share, estimated=estimated)
            else:
                rows[name, code.target].add(share, estimated=estimated, count=1)
    for code, (_, cost) in pending.items():
        rows[NOT_READABLE, None].add(cost, estimated=code.stored_estimated)


def _warnings(found: list[Account]) -> Iterator[str]:
    for account in found:
        stored = sum(cost.stored for cost in account.objects.values())
        if stored >= _NEAR_LINK_LIMIT:
            risk = "past 2 GiB (2.15 GB) a library can fail to link with 'relocation truncated to fit'"
            yield f"{account.library.location.path} holds {format_size(stored)} of GPU code; {risk}"

"""Giving every byte of the inputs to exactly one code object, or to the host, headers or padding."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from gpubin.analysis.size.download import Range, deflated_size, lost_matches
from gpubin.errors import ReadError
from gpubin.inventory.containers import header_bytes
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, entry_of
from gpubin.inventory.parts import Part
from gpubin.io.codecs import Stream
from gpubin.io.span import Span
from gpubin.io.threads import ordered_map
from gpubin.io.units import apportion

HOST, HEADERS, PADDING, UNREAD, ZIP = "(host)", "(headers)", "(padding)", "(padding or unread)", "(zip headers)"
SHARED = "(shared by targets)"
# How many blocks are deflated for each kind of range. Entropy-coded data hardly varies, but LZ4 is not that.
_SAMPLES = {"host": 512, "plain": 192, "compressed": 16, "gaps": 128, "other file": 16, "seams": 48}


class Cost(NamedTuple):
    stored: int
    decoded: int
    download: int


class Account(Struct, eq=False):
    """Where the bytes of one library, or other file, go."""

    library: Part
    objects: dict[CodeObject, Cost] = {}
    overhead: dict[str, Cost] = {}
    download_is_exact: bool = False
    """Whether the total is known from a zip directory. Its split is always an estimate."""


def accounts(inventory: Inventory) -> list[Account]:
    members: dict[Part | None, list[Part]] = {}
    for part in inventory.parts():
        members.setdefault(part.parent, []).append(part)

    def visit(part: Part, download: int | None) -> Iterator[Account]:
        if part.format == "zip":
            inside = members.get(part, [])
            packed = [min(each.packed_size or 0, part.size) for each in inside]
            total = part.size if download is None else download
            *shares, rest = apportion(total, [*packed, max(part.size - sum(packed), 0 if any(packed) else 1)])
            yield Account(part, overhead={ZIP: Cost(0, 0, rest)}, download_is_exact=True)
            for member, share in zip(inside, shares, strict=True):
                yield from visit(member, share)
            return
        contents = [part]
        for each in contents:
            contents += members.get(each, []) if each.format == "ar" else []
        zips = [each for each in contents if each.format == "zip"]
        yield _account(inventory, part, [each for each in contents if each.containers], zips, download)
        for each in zips:
            yield from visit(each, 0)

    return [account for part in members.get(None, []) for account in visit(part, None)]


def _merged(spans: list[Span], base: int) -> list[Range]:
    merged: list[Range] = []
    for start, size in sorted((span.start - base, span.size) for span in spans):
        if merged and start <= sum(merged[-1]):
            merged[-1] = (merged[-1][0], max(merged[-1][1], start + size - merged[-1][0]))
        else:
            merged.append((start, size))
    return merged


def _without(ranges: Sequence[Range], holes: Sequence[Range]) -> list[Range]:
    """Both lists are sorted, and each hole lies inside one range."""
    left, index = [], 0
    for start, size in ranges:
        end = start + size
        while index < len(holes) and holes[index][0] < end:
            left.append((start, holes[index][0] - start))
            start, index = sum(holes[index]), index + 1
        left.append((start, end - start))
    return [each for each in left if each[1] > 0]


def _account(inventory: Inventory, library: Part, parts: list[Part], zips: list[Part], download: int | None) -> Account:
    account, span = Account(library, download_is_exact=download is not None), library.span
    if span is None or not (parts or zips):
        if download is None:
            download = _estimates(inventory, span, [([(0, library.size)], "other file")])[0] if span else 0
        account.overhead[HOST] = Cost(library.size, library.size, download)
        return account

    sharing: dict[Stream, list[CodeObject]] = {}
    for found in (each for part in parts for each in part.objects):
        sharing.setdefault(entry_of(found).stream, []).append(found)
    # Streams of one target and codec compress alike, so each such class is sampled as a whole.
    classes: dict[tuple[str | None, bool], dict[Stream, Range]] = {}
    end = 0
    for stream in sorted(sharing, key=lambda each: each.span.start):
        # Entries may overlap. The first keeps the bytes.
        start = max(stream.span.start - span.start, end)
        end = max(stream.span.start - span.start + stream.span.size, end)
        plain = stream.codec in ("none", "lz4")
        classes.setdefault((sharing[stream][0].target if plain else None, plain), {})[stream] = (start, end - start)

    containers = {each.span: each for part in parts for each in part.containers}
    owned = [*containers, *(stream.span for stream in sharing), *(each for part in parts for each in part.gpu_sections)]
    gpu = _merged(owned, span.start)
    gaps = _without(gpu, sorted(each for ranges in classes.values() for each in ranges.values() if each[1]))
    host = _without([(0, span.size)], gpu)
    wanted = [(list(ranges.values()), "plain" if plain else "compressed") for (_, plain), ranges in classes.items()]
    wanted += [(gaps, "gaps"), (host, "host")]
    sizes = [sum(size for _, size in ranges) for ranges, _ in wanted]
    if download is not None and download >= library.size:
        *costs, shared = apportion(download, [*sizes, 0])
    else:
        costs = _estimates(inventory, span, wanted)
        total = sum(costs) if download is None else download
        savings = _savings(inventory, span, wanted, costs)
        *costs, shared = apportion(total, [*savings, max(sum(costs) - sum(savings), 0)])

    for ranges, cost in zip(classes.values(), costs, strict=False):
        stream_costs = apportion(cost, [size for _, size in ranges.values()])
        for (stream, (_, size)), stream_cost in zip(ranges.items(), stream_costs, strict=True):
            weights = [each.stored_bytes for each in sharing[stream]]
            shares = zip(sharing[stream], apportion(size, weights), apportion(stream_cost, weights), strict=True)
            account.objects |= {each: Cost(stored, each.decoded_bytes or 0, down) for each, stored, down in shares}

    headers = min(sum(header_bytes(each, inventory.limits) for each in containers.values()), sizes[-2])
    padding, host_size = sizes[-2] - headers, sizes[-1] - sum(each.size for each in zips)
    damaged = any(part.problems for part in parts)
    # Zeros deflate to almost nothing.
    header_cost, padding_cost = apportion(costs[-2], [headers * (1 if damaged else 100), padding])
    account.overhead = {
        HOST: Cost(host_size, host_size, costs[-1]),
        SHARED: Cost(0, 0, shared),
        HEADERS: Cost(headers, headers, header_cost),
        UNREAD if damaged else PADDING: Cost(padding, padding, padding_cost),
    }
    return account


def _savings(inventory: Inventory, span: Span, wanted: list[tuple[list[Range], str]], costs: list[int]) -> list[int]:
    """What taking out each target would save: its cost, less what the others would then have to spell out."""

    def saving(item: tuple[tuple[list[Range], str], int]) -> int:
        (ranges, kind), cost = item
        if kind != "plain":
            return cost
        try:
            growth = lost_matches(span, _without([(0, span.size)], ranges), _SAMPLES["seams"])
        except ReadError as error:
            inventory.report(error.problem)
            return cost
        return max(cost - growth, 0)

    return list(ordered_map(saving, list(zip(wanted, costs, strict=True)), inventory.jobs, lambda item: item[1]))


def _estimates(inventory: Inventory, span: Span, wanted: list[tuple[list[Range], str]]) -> list[int]:
    def estimate(item: tuple[list[Range], str]) -> int:
        try:
            return deflated_size(span, item[0], _SAMPLES[item[1]])
        except ReadError as error:
            inventory.report(error.problem)
            return sum(size for _, size in item[0])

    inventory.on_progress(f"measuring {span.location().path}")
    return list(ordered_map(estimate, wanted, inventory.jobs, lambda item: sum(size for _, size in item[0])))

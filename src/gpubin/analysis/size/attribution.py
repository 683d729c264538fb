"""Giving every byte of the inputs, and of their download, to one code object, or to the host, headers or padding."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct
from zlib_ng import zlib_ng

from gpubin.errors import ReadError
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import CodeObject, Part, entry_of
from gpubin.inventory.walk.containers import header_bytes
from gpubin.io.codecs import Stream
from gpubin.io.span import Span
from gpubin.io.units import apportion
from gpubin.iterables import grouped
from gpubin.parallel.threads import ordered_map

# Deflate looks back this far, so a block that is given this much context costs what it would in the whole stream.
_BLOCK = 32 << 10
_MOST_PIECES = 64

Range = tuple[int, int]


def deflated_size(span: Span, ranges: Sequence[Range], samples: int) -> int:
    """`ranges` are (offset, size). They are measured in full if they make no more than `samples` blocks."""
    blocks = [(start + at, min(_BLOCK, size - at)) for start, size in ranges for at in range(0, size, _BLOCK)]
    if len(blocks) <= samples:
        return sum(_cost(span, block) for block in blocks)
    ends = list(itertools.accumulate(size for _, size in blocks))
    # One point in each stretch of bytes. Golden-ratio steps within them keep it from locking on to a regular layout.
    points = (int((index + index * 0.618034 % 1) * ends[-1] / samples) for index in range(samples))
    chosen = Counter(blocks[min(bisect.bisect_right(ends, point), len(blocks) - 1)] for point in points)
    return round(sum(times * _cost(span, block) / block[1] for block, times in chosen.items()) * ends[-1] / samples)


def lost_matches(span: Span, kept: Sequence[Range], samples: int) -> int:
    """How much the `kept` ranges grow once the bytes between them, which they may repeat, are taken out.

    Code for neighbouring targets is much alike, so in small objects this is a good part of a target's cost.
    """
    count = min(len(kept) - 1, samples)
    growth = 0
    for step in range(count):
        index = 1 + step * (len(kept) - 1) // count
        context = b""
        for earlier in range(index - 1, max(index - 1 - _MOST_PIECES, -1), -1):
            size = min(kept[earlier][1], _BLOCK - len(context))
            context = span.read(sum(kept[earlier]) - size, size) + context
            if len(context) == _BLOCK:
                break
        block = (kept[index][0], min(kept[index][1], _BLOCK))
        growth += _deflated(span.read(*block), context) - _cost(span, block)
    return growth * (len(kept) - 1) // count if count > 0 else 0


def _cost(span: Span, block: Range) -> int:
    start, size = block
    context = min(start, _BLOCK)
    data = span.read(start - context, context + size)
    return _deflated(data[context:], data[:context])


def _deflated(data: bytes, context: bytes) -> int:
    deflater = zlib_ng.compressobj(6, wbits=-15, zdict=context or b"\0")
    return len(deflater.compress(data) + deflater.flush())


_HOST, _HEADERS, _PADDING, _UNREAD = "(host)", "(headers)", "(padding)", "(padding or unread)"
_HOST_DEBUG, _HOST_SYMBOLS = "(host debug data)", "(host symbol tables)"
_SHARED = "(shared by targets)"
HIDDEN, _HIDDEN_HOST = "(GPU code hidden in lower layers)", "(the rest of those hidden files)"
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
    """Whether the total is known from the package that holds it. Its split is always an estimate."""

    @property
    def is_split(self) -> bool:
        return bool(self.objects) or _HOST_DEBUG in self.overhead or _HOST_SYMBOLS in self.overhead


def accounts(inventory: Inventory) -> list[Account]:
    members = grouped(inventory.parts(), lambda part: part.parent)

    def visit(part: Part, download: int | None) -> Iterator[Account]:
        if part.unpacks:
            inside = members.get(part, [])
            packed = [min(_packed_size(member), part.size) for member in (*inside, *(tree[0] for tree in part.hidden))]
            total = part.size if download is None else download
            *shares, rest = apportion(total, [*packed, max(part.size - sum(packed), 0 if any(packed) else 1)])
            overhead = {f"({part.format} headers)": Cost(0, 0, rest)} | _hidden(part, shares[len(inside) :])
            is_solid = any(member.packed_share is not None for member in inside)
            yield Account(part, overhead=overhead, download_is_exact=not is_solid)
            for member, share in zip(inside, shares, strict=False):
                for account in visit(member, share):
                    account.download_is_exact &= member.packed_share is None
                    yield account
            return
        contents = [part]
        for inner in contents:
            contents += members.get(inner, []) if inner.is_library_archive else []
        packages = [inner for inner in contents if inner.unpacks]
        account = _account(inventory, part, [inner for inner in contents if inner.containers], packages, download)
        account.overhead |= _host_rows(inventory, part, contents, account.overhead[_HOST])
        yield account
        for inner in packages:
            yield from visit(inner, 0)

    return [account for part in members.get(None, []) for account in visit(part, None)]


def _packed_size(member: Part) -> int:
    return next(size for size in (member.packed_size, member.packed_share, member.size) if size is not None)


def _hidden(archive: Part, downloads: list[int]) -> dict[str, Cost]:
    """Files with GPU code that nothing can use, and that are downloaded and unpacked all the same."""
    code = code_download = decoded = 0
    for tree, download in zip(archive.hidden, downloads, strict=True):
        containers = [container for part in tree for container in part.containers]
        own = min(sum(span.size for span in {container.span for container in containers}), tree[0].size)
        code, code_download = code + own, code_download + download * own // tree[0].size
        decoded += sum(entry.decoded_size for container in containers for entry in container.entries)
    host = sum(tree[0].size for tree in archive.hidden) - code
    return {HIDDEN: Cost(code, decoded, code_download), _HIDDEN_HOST: Cost(host, host, sum(downloads) - code_download)}


def _without(ranges: Iterable[Range], holes: Iterable[Range]) -> list[Range]:
    """The bytes of `ranges`, each once and in order, that lie in none of `holes`."""
    edges = [(start + size * end, 1 - 2 * end, 0) for start, size in ranges for end in (0, 1)]
    if not edges:
        return []
    edges += [(start + size * end, 0, 1 - 2 * end) for start, size in holes for end in (0, 1)]
    found, previous, inside, covered = list[Range](), 0, 0, 0
    for at, opens, covers in sorted(edges):
        if inside > 0 and not covered and at > previous:
            start = found.pop()[0] if found and sum(found[-1]) == previous else previous
            found.append((start, at - start))
        previous, inside, covered = at, inside + opens, covered + covers
    return found


def _account(
    inventory: Inventory, library: Part, parts: list[Part], packages: list[Part], download: int | None
) -> Account:
    account, span = Account(library, download_is_exact=download is not None), library.span
    if span is None or not (parts or packages):
        if download is None:
            download = _estimates(inventory, span, [([(0, library.size)], "other file")])[0] if span else 0
        account.overhead[_HOST] = Cost(library.size, library.size, download)
        return account

    sharing = grouped((found for part in parts for found in part.objects), lambda found: entry_of(found).stream)
    # Streams of one target and codec compress alike, so each such class is sampled as a whole.
    classes: dict[tuple[str | None, bool], dict[Stream, Range]] = {}
    end = 0
    for stream in sorted(sharing, key=lambda stream: stream.span.start):
        # Entries may overlap. The first keeps the bytes.
        start = max(stream.span.start - span.start, end)
        end = max(stream.span.start - span.start + stream.span.size, end)
        plain = stream.codec in ("none", "lz4")
        classes.setdefault((sharing[stream][0].target if plain else None, plain), {})[stream] = (start, end - start)

    containers = {container.span: container for part in parts for container in part.containers}
    owned = [*containers, *(stream.span for stream in sharing), *(own for part in parts for own in part.gpu_sections)]
    gpu = _without([(own.start - span.start, own.size) for own in owned], ())
    gaps = _without(gpu, (own for ranges in classes.values() for own in ranges.values() if own[1]))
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
            weights = [code.stored_bytes for code in sharing[stream]]
            shares = zip(sharing[stream], apportion(size, weights), apportion(stream_cost, weights), strict=True)
            account.objects |= {code: Cost(stored, code.decoded_bytes or 0, down) for code, stored, down in shares}

    headers = min(sum(header_bytes(container, inventory.limits) for container in containers.values()), sizes[-2])
    padding, host_size = sizes[-2] - headers, sizes[-1] - sum(package.size for package in packages)
    damaged = any(part.problems for part in parts)
    # Zeros deflate to almost nothing.
    header_cost, padding_cost = apportion(costs[-2], [headers * (1 if damaged else 100), padding])
    account.overhead = {
        _HOST: Cost(host_size, host_size, costs[-1]),
        _SHARED: Cost(0, 0, shared),
        _HEADERS: Cost(headers, headers, header_cost),
        _UNREAD if damaged else _PADDING: Cost(padding, padding, padding_cost),
    }
    return account


def _host_rows(inventory: Inventory, library: Part, parts: list[Part], host: Cost) -> dict[str, Cost]:
    """The host's cost, split into debug data, symbol tables and the rest."""
    found = [_strippable(part) for part in parts]
    debug, symbols = (sum(size for ranges in found for _, size in ranges[index]) for index in (0, 1))
    if not 0 < debug + symbols <= host.stored:
        return {}
    sizes = [debug, symbols, host.stored - debug - symbols]
    # Where the bytes are gone, or are spread over an archive's members, each is taken to deflate as well as any other.
    weights = sizes
    if library.span is not None and len(parts) == 1:
        weights = _estimates(inventory, library.span, [(ranges, "other file") for ranges in found[0]])
        weights.append(max(host.download - sum(weights), 0))
    rows = zip((_HOST_DEBUG, _HOST_SYMBOLS, _HOST), sizes, apportion(host.download, weights), strict=True)
    return {name: Cost(size, size, download) for name, size, download in rows if size or name == _HOST}


def _strippable(part: Part) -> tuple[list[Range], list[Range]]:
    """The ranges of debug data and of symbol tables. They overlap neither one another nor any GPU code."""
    # A damaged table may claim bytes past the end.
    taken = [(part.size, 1 << 65)]
    if part.span is not None:
        owned = [*part.gpu_sections, *(container.span for container in part.containers)]
        owned += [entry.stream.span for container in part.containers for entry in container.entries]
        taken += [(span.start - part.span.start, span.size) for span in owned]
    debug = _without(part.strippable.debug, taken)
    return debug, _without(part.strippable.symbols, taken + debug)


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

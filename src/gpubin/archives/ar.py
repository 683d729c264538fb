"""Members of `ar` archives, in the GNU, BSD and Windows dialects.

There is no one specification. The Windows dialect, which extends GNU's, is described in
https://learn.microsoft.com/en-us/windows/win32/debug/pe-format#archive-library-file-format
"""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import structs

from gpubin.archives.interface import Member, Reading, Repacking
from gpubin.errors import UnsupportedError
from gpubin.io.limits import Meter
from gpubin.io.pieces import Edit, Piece, edited, length, overwrite
from gpubin.io.span import Span, text

MAGIC = b"!<arch>\n"
THIN_MAGIC = b"!<thin>\n"
_HEADER_SIZE = 60
_SIZE_FIELD = slice(48, 58)
_LONG_NAME = re.compile(rb"[^\n\0]*")
_TABLES = re.compile(r"/|//|/SYM64/|/<\w+>/|__\.SYMDEF.*")


class _ArEntry(NamedTuple):
    name: str
    header_offset: int
    data: Span

    @property
    def is_table(self) -> bool:
        """Whether this is a symbol index or the list of long names, not a file."""
        return _TABLES.fullmatch(self.name) is not None


def _entries(span: Span, meter: Meter) -> Iterator[_ArEntry]:
    offset, long_names = len(MAGIC), b""
    while offset < span.size:
        header = span.read(offset, _HEADER_SIZE, "archive member header")
        if not header.endswith(b"`\n") or not header[_SIZE_FIELD].strip().isdigit():
            raise span.damage(f"archive member header is corrupt; {span.size - offset:,} bytes were not read", offset)
        name, start = header[:16].rstrip(), offset + _HEADER_SIZE
        end = start + int(header[_SIZE_FIELD])
        if name == b"//":
            long_names = span.read(start, end - start, "archive name table")
        elif name.startswith(b"#1/") and name[3:].isdigit():
            size = min(int(name[3:]), end - start)
            name, start = span.read(start, size, "archive member name").rstrip(b"\0"), start + size
        elif name.startswith(b"/") and name[1:].isdigit():
            match = _LONG_NAME.match(long_names, int(name[1:]))
            name = (match[0].removesuffix(b"/") if match else b"") or name
            meter.spend(len(name))
        elif not name.startswith(b"/"):
            name = name.removesuffix(b"/")
        yield _ArEntry(text(name), offset, span.sub(start, min(end, span.size) - start))
        span.check(start, end - start, f"archive member {text(name)}")
        offset = end + end % 2


def members(span: Span, reading: Reading) -> Iterator[Member]:
    if span.peek(len(THIN_MAGIC)) == THIN_MAGIC:
        message = "a thin archive holds only the names of its members; give gpubin those files"
        raise UnsupportedError(structs.replace(span.location(), offset=None), message)
    for record in _entries(span, reading.budget.limits.meter(span)):
        reading.budget.members.spend(reading.location, bare=1)
        if not record.is_table:
            yield Member(record.name, record.data.size, record.data.start - span.start, record.data.relocated)


def repack(span: Span, repacking: Repacking) -> list[Piece]:
    """The archive with new contents for the members whose data starts at these offsets, and its indexes updated."""
    replacements, everything = repacking.replacements, list(_entries(span, repacking.limits.meter(span)))
    edits, moved, shift = [], {}, 0
    for member in everything:
        moved[member.header_offset] = member.header_offset + shift
        start = member.data.start - span.start
        if start in replacements:
            # A BSD name is counted as part of the data.
            name_size = start - member.header_offset - _HEADER_SIZE
            size = name_size + length(replacements[start])
            old_end = min(start + member.data.size + (start + member.data.size) % 2, span.size)
            edits.append(overwrite(member.header_offset + _SIZE_FIELD.start, b"%-10d" % size))
            edits.append(Edit(start, old_end - start, [*replacements[start], b"\n" * (size % 2)]))
            shift += size - name_size + size % 2 - (old_end - start)

    for position, member in enumerate(everything):
        if shift and member.is_table and (index := _moved_index(member, position, moved)):
            edits.append(overwrite(member.data.start - span.start, index))
    return edited(span, edits)


def _moved_index(member: _ArEntry, position: int, moved: dict[int, int]) -> bytes | None:
    """A symbol index, with each member's new offset. None for a table that holds no offsets."""
    data, bsd = bytearray(member.data.read()), member.name.startswith("__.SYMDEF")
    if not bsd and member.name not in ("/", "/SYM64/"):
        return None
    # Windows has a second index of the same name, in the other byte order.
    word = struct.Struct(("<" if bsd or position else ">") + ("Q" if "64" in member.name else "I"))
    (count,) = member.data.unpack(word, 0, "archive index")
    # BSD gives a size in bytes, and pairs of name and member. The others give a count, and members only.
    step, end = (2 * word.size, count + word.size) if bsd else (word.size, (count + 1) * word.size)
    for place in range(step, end, step):
        old = word.unpack_from(data, place)[0] if place + word.size <= len(data) else None
        if old not in moved:
            raise member.data.damage("the archive index names a member that does not exist")
        word.pack_into(data, place, moved[old])
    return bytes(data)

"""The little of DWARF that tells how code was built: the files that line tables name, and what is described.

Specification: https://dwarfstd.org/doc/DWARF5.pdf, sections 6.2.4 and 7.5.3. Only little-endian data is read.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping

from gpubin.errors import UnsupportedError
from gpubin.hosts.elf.read import string_at
from gpubin.io.limits import Meter
from gpubin.io.span import Span, text

_PATH, _DIRECTORY_INDEX = 1, 2
_FORM_STRING, _FORM_UDATA, _FORM_IMPLICIT_CONST = 0x08, 0x0F, 0x21
_FIXED_FORMS = {0x0B: 1, 0x05: 2, 0x06: 4, 0x07: 8, 0x1E: 16}
STRING_SECTIONS = {0x0E: ".debug_str", 0x1F: ".debug_line_str"}
"""By the form that points into each."""
# A formal parameter, a base type and a variable. Line tables alone come with none of them.
_VARIABLE_TAGS = (0x05, 0x24, 0x34)
_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:")


class _Cursor:
    def __init__(self, span: Span) -> None:
        self.span, self.data, self.at = span, span.read(), 0

    def number(self, size: int) -> int:
        self.span.check(self.at, size, "DWARF field")
        self.at += size
        return int.from_bytes(self.data[self.at - size : self.at], "little")

    def leb128(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.number(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise self.span.damage("a DWARF number does not end", self.at)

    def string(self) -> str:
        found = string_at(self.data, self.at)
        self.span.check(self.at, len(found) + 1, "DWARF string")
        self.at += len(found) + 1
        return text(found)


def describes_variables(abbreviations: Span) -> bool:
    """Whether `.debug_abbrev` has more than line tables need."""
    cursor = _Cursor(abbreviations)
    while cursor.at < abbreviations.size:
        if not cursor.leb128():
            continue
        if cursor.leb128() in _VARIABLE_TAGS:
            return True
        cursor.number(1)
        while any(attribute := (cursor.leb128(), cursor.leb128())):
            if attribute[1] == _FORM_IMPLICIT_CONST:
                cursor.leb128()
    return False


def source_files(lines: Span, strings: Mapping[int, bytes] | None, meter: Meter) -> Iterator[str]:
    """The paths in `.debug_line`. `strings` is None if offsets into them await relocation, and so mean nothing yet."""
    cursor = _Cursor(lines)
    while cursor.at + 4 <= lines.size:
        length, width = cursor.number(4), 4
        if length == 0xFFFFFFFF:
            length, width = cursor.number(8), 8
        end = cursor.at + length
        version = cursor.number(2) if length else 0
        if 2 <= version <= 4 or (version == 5 and strings is not None):
            # Past the address sizes, the header's length and the settings of the line program, to its opcodes.
            cursor.number(2 * (version == 5) + width + 4 + (version >= 4))
            cursor.number(max(cursor.number(1) - 1, 0))
            for path in _files(cursor, width, strings or {}, meter) if version == 5 else _files_before_5(cursor):
                meter.spend(len(path) // 8)
                yield path
        cursor.at = max(end, cursor.at)


def _joined(folder: str, name: str) -> str:
    return name if _ABSOLUTE.match(name) else posixpath.join(folder, name)


def _files_before_5(cursor: _Cursor) -> Iterator[str]:
    folders = dict(enumerate(iter(cursor.string, ""), 1))
    for name in iter(cursor.string, ""):
        folder, _time, _size = cursor.leb128(), cursor.leb128(), cursor.leb128()
        yield _joined(folders.get(folder, ""), name)


def _files(cursor: _Cursor, width: int, strings: Mapping[int, bytes], meter: Meter) -> Iterator[str]:
    def table() -> Iterator[tuple[str, int]]:
        columns = [(cursor.leb128(), cursor.leb128()) for _ in range(cursor.number(1))]
        count = cursor.leb128()
        for _ in range(count if columns else 0):
            name, folder = "", 0
            for content, form in columns:
                if form == _FORM_STRING or form in STRING_SECTIONS:
                    inline = form == _FORM_STRING
                    value = cursor.string() if inline else text(string_at(strings.get(form, b""), cursor.number(width)))
                    meter.spend(len(value) // 8)
                    name = value if content == _PATH else name
                elif form == _FORM_UDATA or form in _FIXED_FORMS:
                    number = cursor.leb128() if form == _FORM_UDATA else cursor.number(_FIXED_FORMS[form])
                    folder = number if content == _DIRECTORY_INDEX else folder
                else:
                    raise UnsupportedError(cursor.span.location(), f"a DWARF line table has the unknown form {form:#x}")
            yield name, folder

    folders = dict(enumerate(name for name, _ in table()))
    for name, folder in table():
        # The first folder is the compiler's own, to which the others are relative.
        yield _joined(_joined(folders.get(0, "") if folder else "", folders.get(folder, "")), name)

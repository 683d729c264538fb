"""How a cubin or a PTX module was built, from what the tools wrote into it and into its fatbinary entry."""

import re
import struct
from typing import NamedTuple

from gpubin.hosts.elf.read import Elf, notes, string_at
from gpubin.io.limits import Meter
from gpubin.io.span import Span, text
from gpubin.model import BuildInfo, Debug
from gpubin.vendors.debugdata import DebugSections
from gpubin.vendors.entry import Entry
from gpubin.vendors.nvidia import cubin, ptxtext

_TOOL_NOTE = 2000
# After a version and the output's name come the offsets of the tool, its release, its branch and its arguments.
_TOOL_OFFSETS = struct.Struct("<8xII4xI")
_RELEASE = re.compile(r"Cuda compilation tools, release (\d+\.\d+)(?:, V(\d+(?:\.\d+)+))?")
_REGISTER_CAP = re.compile(r"(?<!\S)--?maxrregcount[ =](\d{1,4})\b")
# The names of ptxas's input and output, which are temporary files.
_FILE_NAMES = re.compile(r"^[^-\s]\S*\.ptx\b|(?<!\S)-o \S+")

_PTX_HEAD = 1 << 14
_PTX_DEBUG_TARGET = re.compile(rb"(?m)^[ \t]*\.target[ \t][\w \t,]{0,200}\bdebug\b")
_PTX_DEBUG_SIGN = re.compile(rb"\.(?:file\s|loc\s|debug_|b8\s+\d|target[^\n]{0,200}debug)")
_PTX_FILE = re.compile(rb'(?m)^[ \t]*\.file[ \t]+\d+[ \t]+"([^"\n]*)"(?:[ \t]+"([^"\n]*)")?')
_PTX_DEBUG_DATA = re.compile(rb"(?m)^[ \t]*+\.(?:(?:loc|file)[ \t].*\n?|section[ \t]+\.debug_[^}]*\}?)")
_PTX_VERSION = re.compile(rb"(?m)^[ \t]*\.version\s")
_PTX_DEBUG_OPTION = re.compile(rb"(\.target[\w \t,]{1,200}?),[ \t]*debug\b")
_STRING, _COMMENT = rb'"(?:[^"\\\n]|\\.)*"', rb"//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)"
# Comments go too, since compilers can quote the source in them. Strings are matched so that they are passed over.
_PTX_STRIPPED = re.compile(
    rb"(%b)|%b|\.(?<![\w$]\.)(?:" % (_STRING, _COMMENT)
    + rb"loc(?:\s+\d+){3}(?:\s*,\s*(?:function_name\s+[\w$.]+(?:\s*\+\s*\d+)?|inlined_at(?:\s+\d+){3}))*"
    + rb"|file\s+\d+(?:\s+%b)+(?:\s*,\s*\w+)*" % _STRING
    + rb"|section\s+\.debug_\w+\s*\{(?>(?:[^}/]+|%b)*)\})" % _COMMENT
)


class _Tool(NamedTuple):
    name: str
    release: str
    flags: str


def cubin_debug(span: Span, _: Entry, meter: Meter) -> tuple[Debug | None, int]:
    elf = Elf(span)
    names = elf.section_names()
    # `.debug_info` is no sign of -G: Triton writes it along with line tables, for optimised code.
    is_full = b".nv_debug_info_reg_sass\0" in names
    if not is_full and b".debug_line\0" not in names and b".nv_debug_line_sass\0" not in names:
        return "none", 0
    # Stripping leaves the sections empty, and code that was built with -G as slow as it was.
    size = DebugSections(elf, meter).size()
    return "full" if is_full else "lineinfo" if size else "none", size


def cubin_build(span: Span, entry: Entry, meter: Meter) -> BuildInfo:
    sections = DebugSections(Elf(span), meter)
    note = sections.get(".note.nv.tkinfo")
    tools = _tools(note, meter) if note else []
    toolkit = _release(tools[0].release) if tools else None
    if toolkit is None and span.peek(1, 7) == b"\x33" and (version := cubin.toolkit_from_start(span.peek(24))):
        # The older header layout has no note, and keeps the release in the ELF header.
        toolkit = "{}.{}".format(*version)
    # A device link keeps the note of each input after its own.
    flags = [f"{tool.name} {tool.flags}" if len(tools) > 1 else tool.flags for tool in tools]
    caps = {_register_cap(tool.flags) for tool in tools if tool.name == "ptxas"}
    level, size = cubin_debug(span, entry, meter)
    return BuildInfo(
        toolkit=toolkit,
        build_flags="; ".join(dict.fromkeys(flags)) or None,
        debug=level,
        register_cap=caps.pop() if len(caps) == 1 else None,
        sources=_with_identifier(sections.sources(), entry),
        debug_bytes=size,
    )


def _tools(section: Span, meter: Meter) -> list[_Tool]:
    found = []
    for _, note_type, body in notes(section):
        if note_type == _TOOL_NOTE:
            meter.spend(body.size)
            offsets, strings = body.unpack(_TOOL_OFFSETS, 0, "toolkit note"), body.read(_TOOL_OFFSETS.size)
            name, release, flags = (text(string_at(strings, offset)) for offset in offsets)
            found.append(_Tool(name, release, " ".join(_FILE_NAMES.sub("", flags).split())))
    return found


def ptx_debug(span: Span, _: Entry, __: Meter) -> tuple[Debug | None, int]:
    # Compilers put `.file` before the code, or after it with only debug sections behind. Most PTX is ruled out by its
    # two ends, which saves the summary a pass over hundreds of megabytes.
    if span.size > 2 * _PTX_HEAD and span.peek(1).isascii() and span.peek(1) != b"\0":
        ends = span.peek(_PTX_HEAD) + span.read(span.size - _PTX_HEAD)
        if not _PTX_DEBUG_SIGN.search(ends):
            return "none", 0
    return _ptx_debug(ptxtext.as_utf8(span.read()))


def _ptx_debug(code: bytes) -> tuple[Debug, int]:
    is_full = _PTX_DEBUG_TARGET.search(code, 0, _PTX_HEAD) is not None
    if not is_full and not (b".file" in code and _PTX_FILE.search(code)):
        return "none", 0
    return "full" if is_full else "lineinfo", sum(map(len, _PTX_DEBUG_DATA.findall(code)))


def ptx_stripped(span: Span, _: Meter) -> bytes | str | None:
    """As `CodeKind.strip`. The comments before `.version` stay, since they name the toolkit."""
    code = span.read().partition(b"\0")[0]
    if _ptx_debug(code)[0] == "none":
        return None
    start = found.start() if (found := _PTX_VERSION.search(code)) else 0
    # ptxas refuses a target that says `debug` without the debug sections.
    body = _PTX_DEBUG_OPTION.sub(rb"\1", _PTX_STRIPPED.sub(rb"\1", code[start:]), count=1)
    new = code[:start] + body
    return new + b"\0" if _ptx_debug(new)[0] == "none" else "with an unusual layout"


def ptx_build(span: Span, entry: Entry, _: Meter) -> BuildInfo:
    code = ptxtext.as_utf8(span.read())
    level, size = _ptx_debug(code)
    files = _PTX_FILE.findall(code) if size else []
    paths = (text(b"/".join(filter(None, pieces))).replace("\\\\", "\\") for pieces in files)
    return BuildInfo(
        toolkit=_release(text(code[:_PTX_HEAD])),
        build_flags=entry.options or None,
        debug=level,
        register_cap=_register_cap(entry.options or ""),
        sources=_with_identifier(tuple(dict.fromkeys(paths)), entry),
        debug_bytes=size,
    )


def _release(banner: str) -> str | None:
    found = _RELEASE.search(banner)
    return found[2] or found[1] if found else None


def _register_cap(flags: str) -> int | None:
    """The last one given is the one that counts."""
    caps = _REGISTER_CAP.findall(flags)
    return int(caps[-1]) or None if caps else None


def _with_identifier(paths: tuple[str, ...], entry: Entry) -> tuple[str, ...]:
    """The entry names the source as the command line did, which may be a shorter form of a path that is known."""
    name = (entry.identifier or "").strip()
    return paths if not name or any(f"/{path}".endswith(f"/{name}") for path in paths) else (name, *paths)

"""How an AMD code object was built, from its `.comment` section and its DWARF."""

import re

from gpubin.hosts import dwarf
from gpubin.hosts.elf.read import Elf
from gpubin.io.limits import Meter
from gpubin.io.span import Span, text
from gpubin.model import BuildInfo, Debug
from gpubin.vendors.debugdata import DebugSections
from gpubin.vendors.entry import Entry

_CLANG = re.compile(r"(.{0,40}clang) version (\S+)")
_ROCM = re.compile(r"\broc-(\d+(?:\.\d+)+)")


def debug(span: Span, _: Entry, meter: Meter) -> tuple[Debug | None, int]:
    elf = Elf(span)
    if b".debug_line\0" not in elf.section_names():
        return "none", 0
    sections = DebugSections(elf, meter)
    if abbreviations := sections.get(".debug_abbrev"):
        return "full" if dwarf.describes_variables(abbreviations) else "lineinfo", sections.size()
    is_compressed = b".debug_abbrev\0" in elf.section_names()
    return None if is_compressed else "lineinfo", sections.size()


def build(span: Span, entry: Entry, meter: Meter) -> BuildInfo:
    sections = DebugSections(Elf(span), meter)
    level, size = debug(span, entry, meter)
    return BuildInfo(
        toolkit=_compiler(_strings(sections.get(".comment"))),
        build_flags="; ".join(_strings(sections.get(".GCC.command.line"))) or None,
        debug=level,
        sources=sections.sources(),
        debug_bytes=size,
    )


def _strings(section: Span | None) -> list[str]:
    return [text(each) for each in section.read().split(b"\0") if each] if section else []


def _compiler(comments: list[str]) -> str | None:
    """Linked device libraries may add the names of their own compilers, in no fixed order, so all are given."""
    found = []
    for comment in comments:
        if clang := _CLANG.match(comment):
            rocm = _ROCM.search(comment)
            found.append(f"{clang[1]} {clang[2]}" + (f" (ROCm {rocm[1]})" if rocm else ""))
    return "; ".join(sorted(set(found))) or None

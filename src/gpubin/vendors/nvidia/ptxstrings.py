"""PTX that a program keeps as a string, or among other data. Nothing gives its length, so the text has to show it.

Compilers hold pieces of PTX, and source code quotes it. Only a whole module that stands by itself counts.
"""

import re

from gpubin.io.codecs import Stream
from gpubin.io.limits import Meter
from gpubin.io.span import Span
from gpubin.model import Detail, Location
from gpubin.vendors.entry import Entry
from gpubin.vendors.interface import Bare
from gpubin.vendors.nvidia import ptx, ptxtext

_CONTROL = rb"\x00-\x08\x0e-\x1f\x7f"
_COMMENT = rb"//[^\r\n" + _CONTROL + rb"]*+|/\*[^" + _CONTROL + rb"]*?(?:\*/|\Z)"
_MARK = re.compile(rb"[{}]|" + _COMMENT + rb'|"[^"\n]*+"|\.version\s')
_BLANK = re.compile(rb"(?>(?:[\s;]++|" + _COMMENT + rb")*)")
_DIRECTIVE = re.compile(rb"\.(?!version\s)[a-z]{3}|@@DWARF")
_TRAILER = re.compile(rb"(?>(?:\s*+(?:;|(?:\.(?!version\s)[a-z]{3}|@@DWARF)[\t -z|~]*+))*)(?:\r?\n)*")
_NOT_TEXT = re.compile(rb"[" + _CONTROL + rb"]")
_LAST_TEXT = re.compile(rb"[\t\n\r -~]*")
_OPENING = re.compile(rb"[\t\n\r ]|/[/*]")
_PLACEHOLDER = re.compile(rb"%(?:[sdu]|ll?[du])(?![\w<$])|\$\{|\{\{\s*\w+\s*\}\}")
_REGISTERS = re.compile(rb"\.reg\b[^;]*+;?")
_REGISTER = re.compile(rb"(%\w++)\s*+[,;]")
# The profiler's libraries and cuDNN hold these to try out a GPU. They say nothing about where a program runs.
_PROBES = ({"WaitNs"}, {"__CuptiCnpEntryExitHeplerKernel"}, {"CUPTI_REPLAY_INIT_KERNEL"}, {"nopCudnnHardwareDetection"})
_FATBIN_ENTRY = re.compile(rb"(?s)\x01\x00\x01\x01(..)\x00\x00")
# What lies before a module can look like text by chance: a length, or the end of a table.
_STRAY_TEXT = 24


def lead_in(before: bytes, is_all: bool) -> int | None:
    """How much of `before` belongs to the module that follows. None if that does not stand by itself."""
    length = _opening_comments(before, is_all)
    start = len(before) - (length or 0)
    # An entry's header gives its own size. The search gets here only if the fatbinary around it does not hold.
    headers = _FATBIN_ENTRY.finditer(before, max(start - 1024, 0), start)
    return None if any(each.start() + int.from_bytes(each[1], "little") == start for each in headers) else length


def _opening_comments(before: bytes, is_all: bool) -> int | None:
    """How much of `before` is the module's opening comments. None if it is other text, which quotes the module."""
    last = _LAST_TEXT.match(before[::-1])
    text = before[len(before) - (last.end() if last else 0) :]
    starts = [0] if is_all and text == before else [0, *(m.start() for m in _OPENING.finditer(text[:_STRAY_TEXT]))]
    for start in starts:
        blank = _BLANK.fullmatch(text, start)
        if blank and not text[:start].endswith((b'"""', b"'''", b'"(')):
            return len(text) - start
    return 0 if len(text) <= _STRAY_TEXT and not (is_all and text == before) else None


def _module_end(text: bytes) -> tuple[int | None, bool]:
    """Where the module that starts `text` ends, if it has a function, and whether more text could change that."""
    depth, end = 0, None
    for mark in _MARK.finditer(text, (blank.end() if (blank := _BLANK.match(text)) else 0) + 1):
        if mark[0] == b"{":
            depth += 1
        elif mark[0] == b"}":
            depth -= 1
            if depth < 0:
                return end, False
            if depth == 0:
                end = mark.end()
                following = blank.end() if (blank := _BLANK.match(text, end)) else end
                if not _DIRECTIVE.match(text, following):
                    return end, len(text) - following < 16
        elif mark[0].startswith(b".version"):
            return None if depth else end, False
    return None if depth else end, True


def _module_text(span: Span, meter: Meter) -> bytes | None:
    size = 4 << 10
    while True:
        meter.limits.check_unit(span.location(), min(size, span.size))
        text = span.peek(size)
        stop = _NOT_TEXT.search(text)
        text = text[: stop.start()] if stop else text
        end, may_go_on = _module_end(text)
        if stop or size >= span.size or not may_go_on:
            break
        size *= 4
    if end is None:
        meter.spend(len(text))
        return None
    end = trailer.end() if (trailer := _TRAILER.match(text, end)) else end
    return text if _BLANK.fullmatch(text, end) else text[:end]


def _is_template(text: bytes) -> bool:
    """Whether it has blanks for printf or the like to fill. A register can be called `%d` too, but is declared."""
    blanks = set(_PLACEHOLDER.findall(text))
    if not blanks:
        return False
    declared = (name for found in _REGISTERS.findall(text) for name in _REGISTER.findall(found))
    return not blanks.issubset(declared)


def read(span: Span, meter: Meter) -> Bare | None:
    """The module at the start of the span."""
    # Compiled Python repeats the strings of its source.
    found = None if span.location().path.endswith(".pyc") else ptxtext.sniff(span.sub(0, min(span.size, 64 << 10)))
    if found is None or found[1] is None or (text := _module_text(span, meter)) is None:
        return None
    code = ptx.without_comments(text)
    if _is_template(code) or not (b".entry" in code or b".func" in code):
        meter.spend(len(text))
        return None
    # This raises for what is not PTX after all, which would otherwise be reported as damage later.
    parsed = Span.of(text, Location(""))
    contents = ptx.read(parsed, Detail(params=True, functions=True), meter.limits.meter(parsed))
    version, target = found
    entry = Entry("ptx", target, Stream.plain(span.sub(0, len(text))), version=version)
    entry.packaging = ptxtext.FOR_OPTIX if re.search(ptxtext.OPTIX_NAME, code) else None
    entry.is_probe = {kernel.name for kernel in contents.kernels} in _PROBES
    return Bare(entry)

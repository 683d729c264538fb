"""Telling PTX from other text, however an editor saved it. Every file is asked, so this is apart from the parser."""

import codecs
import re

from gpubin.io.span import Span

# Groups are made atomic rather than possessive, which Python before 3.11.5 gets wrong.
_GAP = rb"(?>(?:\s++|//[^\r\n]*+|/\*.*?\*/)*)"
_PROLOGUE = re.compile(
    rb"(?s)" + _GAP + rb"\.version" + _GAP + rb"(\d{1,3}\.\d{1,3})" + _GAP + rb"\.target" + _GAP + rb"([\w\s,]{1,200})"
)
_ONLY_COMMENTS = re.compile(rb"(?s)" + _GAP + rb"(?:/\*|\Z)")
_TARGET = re.compile(rb"(?:sm|compute)_(\d{1,4}[af]?)\b")


def as_utf8(data: bytes) -> bytes:
    """The text without a byte-order mark or terminator, whichever way an editor saved it."""
    for mark, encoding in ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (b"\xfe\xff", "utf-16")):
        if data.startswith(mark):
            data = data.decode(encoding, "replace").encode()
            break
    end = data.find(b"\0")
    return (data if end < 0 else data[:end]).removeprefix(codecs.BOM_UTF8)


def sniff(span: Span) -> tuple[str, str | None] | None:
    """The ISA version and target, if these bytes are a PTX module."""
    for size in (4 << 10, 1 << 20):
        head = as_utf8(span.peek(size))
        if match := _PROLOGUE.match(head):
            return match[1].decode(), target_in(match[2])
        # Read further only if the opening comments may not have ended.
        if span.size <= size or not (_ONLY_COMMENTS.match(head) or b".version" in head):
            break
    return None


def target_in(names: bytes) -> str | None:
    match = _TARGET.search(names)
    return f"compute_{match[1].decode()}" if match else None

"""Files whose names promise a library, an object or a package, and whose bytes are something else.

Many ordinary files have such names: linker scripts, links stored as text, manual pages and the libraries of platforms
that gpubin does not read. So a file is at fault only if its bytes show what went wrong.
"""

import re

from gpubin.hosts.elf.read import MAGIC
from gpubin.io.span import Span

_ENDINGS = {
    "a shared library": "so dylib",
    "a DLL": "dll pyd",
    "a static library": "a lib",
    "an object file": "o obj",
    "GPU code": "cubin fatbin hsaco hipfb kpack ptx co",
    "a wheel": "whl",
    "a package": "conda deb rpm nupkg",
    "an archive": "zip tar tgz tar.gz tar.bz2 tar.xz tar.zst",
}
_PROMISES = {ending: promise for promise, endings in _ENDINGS.items() for ending in endings.split()}
# Hidden files are left out: they are markers, such as a layer's whiteouts.
_NAME = re.compile(r"[^.].*?\.(?:(so)(?:\.\d+)+|(" + "|".join(map(re.escape, _PROMISES)) + "))", re.DOTALL)
# Meshes and source files end in these too, so they count only when the user names the file.
_SHARED_ENDINGS = ("obj", "co")
# Nothing else has these endings, and each has one format.
_ONE_FORMAT = ("whl", "conda", "deb")
# Linkers accept an empty file as a library with no members.
_MAY_BE_EMPTY = ("a", "lib")
# A tar with no members is two blocks of zeros.
_MAY_BE_ZEROS = ("tar",)
# Container runtimes mount the host's driver over empty files, which stay behind in a committed image.
_MOUNT_POINT = re.compile(r"lib.*\.so\.\d{3}\.\d+(?:\.\d+)?")
_LINK_AS_TEXT = re.compile(rb"[\w./+-]+\.\w+")
_FAILED = "probably from a failed download"
_TEXTS = {
    rb"version https://(?:git-lfs|hawser)\.": "a Git LFS pointer; run `git lfs pull`",
    rb"/annex/objects/": "a git-annex pointer; run `git annex get`",
    rb"<(?:!doctype\s+html|html|head|body|title|h1|a href|!--)": f"an HTML page, {_FAILED}",
    rb"<(?:\?xml|error)": f"an XML document, {_FAILED}",
    rb'(?:\[\s*)?\{\s*["}]': f"a JSON document, {_FAILED}",
    rb"(?:HTTP/[\d.]+ )?[45]\d\d[: ]": f"an error message, {_FAILED}",
    rb"(?:\w+ )?not found|forbidden|unauthorized|access denied": f"an error message, {_FAILED}",
}


def ending_of(path: str, *, named: bool) -> str | None:
    """The ending by which a file's name promises code, if it does."""
    match = _NAME.fullmatch(_file_name(path))
    ending = match and (match[1] or match[2])
    return ending if named or ending not in _SHARED_ENDINGS else None


def fault(span: Span, head: bytes, path: str, ending: str) -> str | None:
    """What is wrong with a file that is in no format that gpubin reads. `head` is its first 512 bytes."""
    if not head and (ending in _MAY_BE_EMPTY or _MOUNT_POINT.fullmatch(_file_name(path))):
        return None
    cause = _cause(span, head, ending)
    return cause and f"named as {_PROMISES[ending]}, but {cause}"


def _file_name(path: str) -> str:
    return path.rpartition("/")[2].rpartition("\\")[2].lower()


def _cause(span: Span, head: bytes, ending: str) -> str | None:
    if not head:
        return "it is empty, probably from a failed build, copy or download"
    if not any(head[:16]):
        zeros = span.skip_zeros(0)
        if zeros < span.size:
            return f"its first {zeros:,} bytes are zeros, so its header is lost"
        return None if ending in _MAY_BE_ZEROS else "it is all zeros, probably from an interrupted write"
    if _ends_in_header(span, head):
        return f"it is cut short: it ends inside its header, after {span.size:,} bytes"
    if head.startswith(b"MZ") and not any(span.peek(4, _windows_header(head))):
        return "its PE header is zeros"
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    for pattern, what in _TEXTS.items() if b"\0" not in head else ():
        if re.match(pattern, text, re.IGNORECASE):
            return f"it is {what}"
    if ending in _ONE_FORMAT and not _LINK_AS_TEXT.fullmatch(head):
        return "it does not start as one"
    return None


def _windows_header(head: bytes) -> int:
    return int.from_bytes(head[60:64], "little")


def _ends_in_header(span: Span, head: bytes) -> bool:
    if head.startswith(b"MZ"):
        return span.size < max(64, _windows_header(head) + 4)
    return any(magic.startswith(head) for magic in (MAGIC, b"MZ", b"PK\x03\x04", b"!<arch>\n"))

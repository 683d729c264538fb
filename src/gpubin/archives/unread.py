"""Archives that are recognised and not read, so that they never pass for files with no GPU code."""

from gpubin.archives.zip import END_MAGIC
from gpubin.io.span import Span

_PACKERS = {
    b"7z\xbc\xaf\x27\x1c": "7-Zip",
    b"\xed\xab\xee\xdb": "RPM",
    b"hsqs": "SquashFS",
    b"Rar!\x1a\x07": "RAR",
    b"MSCF\0\0\0\0": "CAB",
    b"07070100": "cpio",
    b"07070200": "cpio",
}
_MAGICS = tuple(_PACKERS)
# These also compress plain data, so only their names show that they hold a tar.
_TAR_ENDINGS = {".tar.lz4": "LZ4", ".tar.lz": "lzip", ".tar.lzma": "LZMA", ".tar.Z": "compress", ".tar.br": "Brotli"}


def packer_of(span: Span, head: bytes, name: str) -> str | None:
    """What hides the contents of a file. `head` is its first 512 bytes."""
    if head.startswith(_MAGICS) and b"\0" in head:
        return next(packer for magic, packer in _PACKERS.items() if head.startswith(magic))
    if head[8:11] == b"AI\x02" and head.startswith(b"\x7fELF"):
        return "SquashFS, as an AppImage"
    if head[32:41] == b"SIF_MAGIC":
        return "SquashFS, as an Apptainer image"
    if head.startswith(b"#!") and b"Makeself" in head:
        return "Makeself"
    if head.startswith(b"#!") and span.peek(4, max(span.size - 22, 0)) == END_MAGIC:
        return "a zip behind a script"
    return (
        next((packer for ending, packer in _TAR_ENDINGS.items() if name.endswith(ending)), None)
        if ".tar." in name
        else None
    )

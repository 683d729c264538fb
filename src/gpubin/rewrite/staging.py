"""Writing a pruned file or folder under a temporary name, to be checked before it takes its own."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping, Sequence

from gpubin.errors import OutputError, UsageError
from gpubin.io.output import StrPath, same_file, temporary_name, writing
from gpubin.io.pieces import Piece, chunks

# New contents, by the device and inode of the old file, so that every hard link to it gets them.
Contents = Mapping[tuple[int, int], Sequence[Piece]]


def destination(source: str, output: StrPath) -> str:
    path = os.fspath(output)
    if os.path.isdir(path) or path.endswith(("/", os.sep)):
        path = os.path.join(path, os.path.basename(os.path.abspath(source)))
    if same_file(source, path):
        raise UsageError(f"{path} is the input, and inputs are never changed; choose another -o")
    if os.path.join(os.path.realpath(path), "").startswith(os.path.join(os.path.realpath(source), "")):
        raise UsageError(f"{path} is inside the input, and inputs are never changed; choose another -o")
    if os.path.exists(path) and not (os.path.isfile(path) and os.path.isfile(source)):
        raise OutputError(f"{path} already exists, and only a file is ever replaced")
    return path


@contextlib.contextmanager
def staged(source: str, contents: Contents, path: str | None) -> Iterator[str]:
    """A copy of `source` with the new contents. It becomes `path`, if there is one, when the block ends well."""
    temporary = temporary_name(path or os.path.join(tempfile.gettempdir(), "trial"))
    try:
        with writing(path or temporary):
            os.makedirs(os.path.dirname(temporary) or ".", exist_ok=True)
            _copy(os.path.realpath(source), temporary, contents)
        yield temporary
        if path is not None:
            with writing(path):
                os.replace(temporary, path)
    finally:
        if os.path.isdir(temporary):
            for folder, _, _ in os.walk(temporary):
                os.chmod(folder, 0o700)
            shutil.rmtree(temporary, ignore_errors=True)
        elif os.path.lexists(temporary):
            os.unlink(temporary)


def _copy(source: str, target: str, contents: Contents) -> None:
    pending, folders = [(source, target)], []
    linked: dict[tuple[int, int], str] = {}
    while pending:
        old, new = pending.pop()
        status = os.lstat(old)
        identity = (status.st_dev, status.st_ino)
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(old), new)
        elif stat.S_ISDIR(status.st_mode):
            os.mkdir(new)
            folders.append((old, new))
            pending += [(os.path.join(old, name), os.path.join(new, name)) for name in os.listdir(old)]
        elif identity in linked:
            os.link(linked[identity], new)
        elif stat.S_ISREG(status.st_mode):
            if identity in contents:
                with open(new, "xb") as file:
                    file.writelines(chunks(contents[identity]))
                    file.flush()
                    os.fsync(file.fileno())
                shutil.copymode(old, new)
            else:
                shutil.copy2(old, new)
            if status.st_nlink > 1:
                linked[identity] = new
    # Last, since a folder may be read-only.
    for old, new in reversed(folders):
        shutil.copymode(old, new)

"""Writing one file as the stand-in for another, with its owner, mode and holes."""

import contextlib
import hashlib
import os
import shutil
import stat
from collections.abc import Iterable

from gpubin.io.output import file_chunks
from gpubin.io.pieces import hashed
from gpubin.packages.package import FileContents

_HOLE = bytes(64 << 10)


def write_like(path: str, data: Iterable[bytes], model: str | None) -> FileContents:
    """Write a new file, and wait for the disk. `model` is the file that it will replace."""
    digest = hashlib.sha256()

    size = _write(path, hashed(data, digest), model, durable=True)
    if model is not None:
        copy_attributes(os.path.realpath(model), path)
        os.utime(path)
    return FileContents.of_file(path, size, digest.hexdigest())


def copy(old: str, new: str) -> None:
    if _is_sparse(old):
        _write(new, file_chunks(old), old, durable=False)
    else:
        os.close(os.open(new, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        shutil.copyfile(old, new)
    copy_attributes(old, new)


def copy_attributes(old: str, new: str) -> None:
    """The owner comes first, because changing it clears set-id bits and capabilities."""
    was = os.lstat(old)
    if hasattr(os, "lchown"):
        for owner in (was.st_uid, -1):
            with contextlib.suppress(OSError):
                os.lchown(new, owner, was.st_gid)
                break
    if stat.S_ISLNK(was.st_mode):
        return
    now, mode = os.lstat(new), stat.S_IMODE(was.st_mode)
    # Under another owner these bits would hand out that owner's rights.
    unsafe = (stat.S_ISUID if now.st_uid != was.st_uid else 0) | (stat.S_ISGID if now.st_gid != was.st_gid else 0)
    if mode & unsafe:
        os.chmod(new, mode & ~unsafe)
        os.utime(new, ns=(was.st_atime_ns, was.st_mtime_ns))
    else:
        shutil.copystat(old, new)


def _is_sparse(path: str) -> bool:
    status = os.stat(path)
    return getattr(status, "st_blocks", status.st_size) * 512 + len(_HOLE) <= status.st_size


def _write(path: str, data: Iterable[bytes], model: str | None, *, durable: bool) -> int:
    sparse = model is not None and _is_sparse(model)
    # Until it has its model's mode, nobody else may read it.
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if model else 0o666)) as file:
        for chunk in data:
            blocks = (chunk[at : at + len(_HOLE)] for at in range(0, len(chunk), len(_HOLE))) if sparse else [chunk]
            for block in blocks:
                if sparse and _HOLE.startswith(block):
                    file.seek(len(block), os.SEEK_CUR)
                else:
                    file.write(block)
        size = file.truncate()
        file.flush()
        if durable:
            os.fsync(file.fileno())
    return size

"""A copy of the input, which has a temporary name until it has been checked."""

import contextlib
import os
import re
import shlex
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator

from gpubin.errors import OutputError, UsageError, refusal
from gpubin.inventory.objects import Part
from gpubin.inventory.scope import Scope
from gpubin.io.output import LEFTOVER, absolute, is_within, read_bytes, same_file, temporary_name, writing
from gpubin.packages import pip
from gpubin.packages.environment import Updated, update
from gpubin.packages.marker import Run
from gpubin.packages.package import FileChange, FileContents
from gpubin.packages.tree import Folder, tree_path
from gpubin.rewrite.build.changes import Changes
from gpubin.rewrite.output.interface import Output, copy_attributes, copy_file, refuse_replacing_other, write_like
from gpubin.rewrite.request import Original, Request

_LARGEST_SCRIPT = 1 << 20
# What older Linux kernels read of a `#!` line.
_LONGEST_SHEBANG = 127


class Copy(Output):
    path: str

    def _open(self) -> Scope:
        # A bad output is refused before the input is read.
        _output_path(self._request, self._request.run.local_version)
        scope = super()._open()
        for journal in scope.left_over(".journal"):
            raise refusal(f"a run in place was cut short, and left {journal}; run it again to finish")
        return scope

    def stage(self, original: Original, changes: Changes) -> dict[str, str]:
        source, root = self._request.source, self.scope.root
        for part, marker in original.markers_of_version_1():
            if not is_within(os.path.realpath(marker), root):
                why = f"an earlier release pruned {part.location.path}, and a copy would lack its marker, {marker}"
                raise refusal(f"{why}; use --in-place, or start from the original")
        self.path = path = _output_path(self._request, changes.label)
        if not self.scope.is_folder:
            members = (part for part in original.inventory.parts() if part.parent is part.root)
            _refuse_misnamed_wheel(path, source, members, changes.label)

        self._temporary = temporary_name(absolute(path))
        self._cleanup.callback(_remove, self._temporary)
        original.inventory.on_progress(f"copying {source}")
        left_out = {old for change in changes.files for old in change.paths}
        with writing(path):
            os.makedirs(os.path.dirname(self._temporary), exist_ok=True)
            self._folders = [] if root in left_out else _copy_tree(os.path.realpath(source), self._temporary, left_out)
        staged = self._write(original, changes, self._in_copy, path)
        refuse_replacing_other(original, path, self._temporary)
        return staged

    def update_records(self, run: Run) -> Updated:
        def final(text: str) -> str:
            return text.replace(tree_path(self._temporary), os.path.abspath(self.path))

        if not self.scope.is_folder:
            return Updated([], None)
        source, asked = self._request.source, os.fspath(self._request.output or "")
        changed = {tree_path(self._in_copy(path)): change for path, change in self._written.items()}
        with writing(self.path):
            for script, old, new in _moved_scripts(self._temporary, source, self.path):
                _put(script, new)
                before, after = FileContents.of_bytes(old), FileContents.of_bytes(new)
                changed[tree_path(script)] = FileChange(before, after, is_code=False)
            records = update(Folder(_put, self._temporary), changed, run, shown_as=final)
            # The same command, run twice, makes `out` and then `out/in`.
            is_nested = os.path.isdir(asked) and set(os.listdir(asked)) & set(os.listdir(source))
        nested = f"{asked} already exists, so the result is in {self.path}; the rest of {asked} is as it was"
        return Updated([*([nested] if is_nested else []), *map(final, records.warnings)], records.reinstall)

    def commit(self, run: Run) -> None:
        with writing(self.path):
            for old, new in self._folders:
                copy_attributes(old, new)
            os.replace(self._temporary, self.path)

    def _in_copy(self, path: str) -> str:
        inner = os.path.relpath(path, self.scope.root) if self.scope.is_folder else ""
        return os.path.normpath(os.path.join(self._temporary, inner))


def _output_path(request: Request, label: str | None) -> str:
    source, path = request.source, os.fspath(request.output or "")
    if path == "-":
        raise UsageError("the result cannot go to standard output; give -o a path, or ./- for a file of that name")
    if os.path.isdir(path) or path.endswith(("/", os.sep)):
        name = os.path.basename(os.path.abspath(source))
        path = os.path.join(path, pip.labelled_wheel(os.path.basename(source), label) or name)
    if same_file(source, path):
        raise UsageError(f"{path} is the input, and inputs are never changed without --in-place; choose another -o")
    if is_within(os.path.realpath(path), os.path.realpath(source)):
        raise UsageError(f"{path} is inside the input, and inputs are never changed; choose another -o")
    if os.path.exists(path) and not (os.path.isfile(path) and os.path.isfile(source)):
        raise OutputError(f"{path} already exists, and only a file is ever replaced")
    return path


def _refuse_misnamed_wheel(path: str, source: str, members: Iterable[Part], label: str | None) -> None:
    """Installers go by a wheel's name, and reject one whose METADATA says otherwise."""
    folders = {(part.location.member or "").partition("/")[0] for part in members}
    inside = [pip.of_metadata_folder(folder) for folder in folders if folder.endswith(".dist-info")]
    if len(inside) != 1 or not inside[0]:
        return
    project, version = inside[0]
    version = pip.labelled(version, label) if label else version
    own = pip.labelled_wheel(os.path.basename(source), label) or os.path.basename(source)
    if os.path.basename(path) != own and pip.is_misnamed(os.path.basename(path), project, version):
        advice = "give -o a folder, and set the version with --local-version"
        raise UsageError(f"{path} is no name for a wheel of {project} {version}; {advice}")


def _put(path: str, data: bytes | None) -> None:
    if data is None:
        return os.unlink(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    write_like(waiting := temporary_name(path), [data], path if os.path.exists(path) else None)
    os.replace(waiting, path)


def _remove(temporary: str) -> None:
    if os.path.isdir(temporary):
        for folder, _, _ in os.walk(temporary):
            with contextlib.suppress(OSError):
                os.chmod(folder, 0o700)
        shutil.rmtree(temporary, ignore_errors=True)
    elif os.path.lexists(temporary):
        os.unlink(temporary)


def _copy_tree(source: str, target: str, left_out: Collection[str]) -> list[tuple[str, str]]:
    """Returns each folder and its copy, innermost first. They get their modes last, since one may be read-only."""
    pending, folders = [(source, target)], []
    linked: dict[tuple[int, int], str] = {}
    while pending:
        old, new = pending.pop()
        status = os.lstat(old)
        identity = (status.st_dev, status.st_ino)
        if old in left_out or LEFTOVER.fullmatch(os.path.basename(old)):
            continue
        if stat.S_ISLNK(status.st_mode):
            os.symlink(_link_in_copy(old, source), new)
            copy_attributes(old, new)
        elif stat.S_ISDIR(status.st_mode):
            os.mkdir(new, 0o700)
            folders.append((old, new))
            pending += [(os.path.join(old, name), os.path.join(new, name)) for name in os.listdir(old)]
        elif identity in linked:
            os.link(linked[identity], new)
        elif stat.S_ISREG(status.st_mode):
            copy_file(old, new)
            if status.st_nlink > 1:
                linked[identity] = new
    return folders[::-1]


def _link_in_copy(link: str, source: str) -> str:
    """A link into the input leads into the copy. Any other leads where it did, wherever the copy is."""
    target = os.readlink(link)
    real = os.path.normpath(absolute(os.path.join(os.path.dirname(link), target)))
    from_top = os.path.normpath(os.path.join(os.path.relpath(os.path.dirname(link), source), target))
    if not os.path.isabs(target) and from_top.split(os.sep)[0] != os.pardir:
        return target
    if is_within(real, source):
        return os.path.relpath(real, os.path.dirname(link))
    return target if os.path.isabs(target) else real


def _moved_scripts(copy: str, source: str, path: str) -> Iterator[tuple[str, bytes, bytes]]:
    """The old and new text of the scripts of each environment in the copy that name the original, as `bin/pip` does."""
    spellings = sorted({os.path.abspath(source), os.path.realpath(source)}, key=len, reverse=True)
    either = b"|".join(re.escape(os.fsencode(spelling)) for spelling in spellings)
    old = re.compile(rb"(?<![\w./-])(?:%b)(?=[/\"'\s]|$)" % either)
    new = os.fsencode(os.path.abspath(path))
    for folder, inner, listed in os.walk(copy):
        scripts = os.path.join(folder, "bin")
        if ("pyvenv.cfg" in listed or "conda-meta" in inner) and "bin" in inner and not os.path.islink(scripts):
            for entry in list(os.scandir(scripts)):
                if entry.is_file(follow_symlinks=False) and entry.stat().st_size <= _LARGEST_SCRIPT:
                    text = read_bytes(entry.path)
                    if b"\0" not in text and old.search(text):
                        yield entry.path, text, _moved(text, old, new)


def _moved(text: bytes, old: re.Pattern[bytes], new: bytes) -> bytes:
    def replaced(part: bytes) -> bytes:
        return old.sub(lambda _: new, part)

    first, _, rest = text.partition(b"\n")
    is_python = first.startswith(b"#!") and b"python" in first and old.search(first)
    if is_python and (b" " in new or len(replaced(first)) > _LONGEST_SHEBANG):
        # The kernel cannot start such a line. This is a command to a shell, and a string to Python.
        words = shlex.join(os.fsdecode(replaced(word)) for word in first[2:].split())
        return b"#!/bin/sh\n'''exec' %b \"$0\" \"$@\"\n' '''\n%b" % (os.fsencode(words), replaced(rest))
    if b" " in new:
        # `activate` quotes its folder only if the old name needed that.
        bare = re.compile(rb"(?m)(VIRTUAL_ENV[= ])(%b[^\s\"']*)$" % old.pattern)
        text = bare.sub(rb'\1"\2"', text)
    return replaced(text)

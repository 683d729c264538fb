"""The vendors' programs on this machine: finding them, and running a disassembler, or a compiler through the cache."""

import glob
import os
import re
import shutil
import site
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gpubin.errors import MissingToolError, OutputError, RefusedError, UnsupportedError, UsageError, cause, one_line
from gpubin.io.output import StrPath, scratch_folder
from gpubin.io.pieces import Piece
from gpubin.io.span import escaped
from gpubin.model import Location
from gpubin.parallel.program import run_program
from gpubin.toolchain.cache.facts import Observer
from gpubin.toolchain.cache.store import CompileRecord, CompileSettings, Store, digest
from gpubin.vendors.tools import Order, Precompiler, Release, Tool

_MOST_SECONDS = 600


def candidates(tool: Tool, packages: Iterable[str] | None = None) -> list[str]:
    """Every copy, once: those in Python packages, then on PATH, then in toolkits.

    `packages` are site-packages folders, by default this interpreter's. Inputs are never searched.
    """
    found: dict[str, str] = {}
    for folder in _folders(tool, _site_packages() if packages is None else packages):
        numbered = _matching(os.path.join(glob.escape(folder), f"{tool.name}-[0-9]*")) if tool.numbered else []
        for path in filter(None, map(shutil.which, [*numbered, os.path.join(folder, tool.name)])):
            found.setdefault(os.path.realpath(path), path)
    return list(found.values())


def _site_packages() -> list[str]:
    # Not sys.path, which can hold the working folder, and with it an unpacked wheel from anywhere.
    return [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]


def _folders(tool: Tool, packages: Iterable[str]) -> Iterator[str]:
    for root in packages:
        for pattern in tool.in_packages:
            yield from _matching(os.path.join(glob.escape(root), pattern))
    yield from filter(None, os.get_exec_path())
    for pattern in tool.in_toolkits:
        variable, _, rest = pattern.partition("/")
        if not variable.startswith("$"):
            yield from _matching(pattern)
        elif home := os.environ.get(variable[1:]):
            yield from _matching(os.path.join(glob.escape(home), rest))


def _matching(pattern: str) -> list[str]:
    """The highest version first."""
    return sorted(glob.glob(pattern), key=lambda path: [int(n) for n in re.findall(r"\d+", path)], reverse=True)


def run_on(location: Location, tool: Tool, arguments: Sequence[str], data: memoryview) -> str:
    """What the first copy that accepts `data` prints. No one release knows both the oldest and the newest targets."""
    programs = candidates(tool)
    if not programs:
        raise MissingToolError(f"this needs {tool.name}, which is not installed: {tool.install}")
    refusals = []
    with scratch_folder() as folder:
        Path(path := os.path.join(folder, "code")).write_bytes(data)
        for program in programs:
            output, refusal = _attempt([program, *arguments, path], tool)
            if refusal is None:
                return output
            refusals.append(f"{program}: {one_line(refusal.replace(path, 'the code'))[:400]}")
    raise UnsupportedError(location, "; ".join(refusals))


def _attempt(command: list[str], tool: Tool) -> tuple[str, str | None]:
    """The output, and why it is of no use."""
    try:
        status, output, errors = run_program(command, timeout=_MOST_SECONDS)
    except OSError as error:
        return "", cause(error)
    output, errors = escaped(output), escaped(errors)
    if tool.refusal and (said := re.search(f"(?m)^(?:; )?({tool.refusal})", f"{errors}\n{output}")):
        return "", said[1]
    return output, (errors.strip() or f"exited with status {status}") if status else None


class Program(NamedTuple):
    path: str
    release: Release


class Compiled(NamedTuple):
    code: Piece
    was_cached: bool


def _answer(path: str, flag: str) -> str:
    try:
        return escaped(run_program([path, flag], timeout=60)[1])
    except OSError:
        return ""


def programs(compiler: Precompiler, named: StrPath | None) -> list[Program]:
    """The oldest first, since their code asks least of the driver."""
    paths = candidates(compiler.tool) if named is None else [shutil.which(named) or os.fspath(named)]
    releases = {path: compiler.identify(partial(_answer, path)) for path in map(os.path.abspath, paths)}
    found = [Program(path, release) for path, release in releases.items() if release]
    if named is not None and not found:
        raise UsageError(f"{os.fspath(named)} is not a working {compiler.tool.name}")
    return sorted(found, key=lambda program: program.release.version)


def choose(compiler: Precompiler, found: Sequence[Program], order: Order) -> Program | str:
    """A program that will do, or what to install."""
    objections, name = [], compiler.tool.name
    for program in found:
        if (objection := compiler.objection(program.release, order)) is None:
            return program
        objections.append(f"{program.path} {objection}")
    why = "; ".join(objections) or f"{name} is not installed"
    on_any_driver = order._replace(level=None)
    if usable := [release.level for _, release in found if not compiler.objection(release, on_any_driver)]:
        why += f", where {order.level} must do (--driver {min(usable)} allows that)"
    if package := compiler.package(order):
        return f"{why}; get a {name} that will do with: pip install '{package}'"
    driver = f" and driver {order.level}" if order.level else ""
    return f"{why}; no known release of {name} compiles it for {order.target}{driver}"


class Runner:
    """Safe to use from several threads."""

    def __init__(self, cache_dir: StrPath | None) -> None:
        self._store, self._observer = Store(cache_dir), Observer()
        self.cache_trouble: str | None = None

    def compile(
        self, compiler: Precompiler, program: Program, target: str, arguments: Sequence[str], source: bytes
    ) -> Compiled | str:
        """The machine code, or why the compiler gives none."""
        name = f"{compiler.tool.name} {program.release.banner}"
        settings = CompileSettings(f"{compiler.reads} {digest(source)}", target, name, list(arguments), {})
        if not isinstance(stored := self._store.find(settings, self._observer.difference), str):
            return Compiled(stored.code, True)
        wanted = {"rules": "", "program": os.path.realpath(program.path)}
        facts = {kind: {what: self._observer.observe(kind, what)} for kind, what in wanted.items()}
        with scratch_folder() as folder:
            Path(folder, "in").write_bytes(source)
            try:
                status, output, errors = run_program([program.path, *arguments], cwd=folder)
            except OSError as error:
                raise RefusedError(f"cannot run {program.path}: {cause(error)}") from None
            messages, result = escaped(errors + output), Path(folder, "out")
            if status < 0:
                return f"{compiler.tool.name} was ended by signal {-status}; if memory ran out, lower --jobs"
            if failure := compiler.failure(messages, status == 0 and result.exists()):
                return failure
            code = result.read_bytes()
        try:
            self._store.put(CompileRecord(settings, facts, ""), code)
        except OutputError as error:
            self.cache_trouble = str(error)
        return Compiled(code, False)

    def trim(self) -> None:
        try:
            self._store.evict()
        except OutputError as error:
            self.cache_trouble = str(error)

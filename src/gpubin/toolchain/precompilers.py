"""Choosing among this machine's compilers of intermediate code, and running one through the build cache."""

import os
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gpubin.errors import OutputError, RefusedError, UsageError, cause
from gpubin.io.output import StrPath, scratch_folder
from gpubin.io.span import escaped
from gpubin.parallel.program import run_program
from gpubin.toolchain import tools
from gpubin.toolchain.cache.facts import Observer, digest
from gpubin.toolchain.cache.store import CompileRecord, CompileSettings, Store
from gpubin.vendors.tools import Order, Precompiler, Release


class Program(NamedTuple):
    path: str
    release: Release


class Compiled(NamedTuple):
    code: bytes
    was_cached: bool


def _answer(path: str, flag: str) -> str:
    try:
        return escaped(run_program([path, flag], timeout=60)[1])
    except OSError:
        return ""


def programs(compiler: Precompiler, named: StrPath | None) -> list[Program]:
    """The oldest first, since their code asks least of the driver."""
    paths = tools.candidates(compiler.tool) if named is None else [shutil.which(named) or os.fspath(named)]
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
        if not isinstance(stored := self._store.find(settings, self._observer), str):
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

"""Finding the vendors' programs on this machine, and running them on a code object."""

import glob
import os
import re
import shutil
import site
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gpubin.errors import MissingToolError, UnsupportedError, cause, one_line
from gpubin.io.output import scratch_folder
from gpubin.io.span import escaped
from gpubin.model import Location
from gpubin.parallel.program import run_program
from gpubin.vendors.tools import Tool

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

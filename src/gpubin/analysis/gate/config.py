"""The gate's settings: finding them, and rejecting every mistake in them before any input is read."""

import difflib
import os
import re
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

import msgspec
from msgspec import Struct, structs

from gpubin.analysis.check import expect
from gpubin.analysis.check.ignore import split_globs
from gpubin.analysis.diff.diff import parse_rule
from gpubin.errors import UsageError, noted
from gpubin.inventory.inputs import opening
from gpubin.inventory.select import split_list
from gpubin.io.output import StrPath
from gpubin.io.span import escaped, saved_text
from gpubin.io.units import parse_size
from gpubin.loading.gpus import parse_drivers, parse_release, resolve
from gpubin.model import REQUIREMENTS

OWN_FILE, _PROJECT_FILE = "gpubin.toml", "pyproject.toml"
_START = "`gpubin gate --init` writes settings for the wheels that you have built"


class Settings(Struct, frozen=True, kw_only=True, rename="kebab"):
    """Each has the example that an error about it gives."""

    paths: Annotated[tuple[str, ...], '["dist/*.whl"]'] = ()
    gpus: Annotated[tuple[str, ...] | None, '["a100", "h100"]'] = None
    driver: Annotated[tuple[str, ...] | None, "570"] = None
    cuda: Annotated[str | None, '"12.4"'] = None
    rocm: Annotated[str | None, '"6.3"'] = None
    require: Annotated[str, '"native"'] = "jit"
    strict: Annotated[bool, "true"] = False
    verify: Annotated[bool, "false"] = True
    expect: Annotated[tuple[str, ...] | None, '"8.0;9.0+PTX"'] = None
    ignore: Annotated[tuple[str, ...], '["libextra*"]'] = ()
    max_download: Annotated[str | None, '"400MiB"'] = None
    baseline: Annotated[str | None, '"gpu-baseline.json"'] = None
    fail_on: Annotated[tuple[str, ...], '["lost-gpu", "size:+2%"]'] = ("lost-gpu",)


class Config(Struct, frozen=True, kw_only=True):
    path: str
    settings: Settings
    lines: dict[str, int]
    """Where each key is, if it starts a line."""
    warnings: tuple[str, ...]

    def place(self, key: str) -> str:
        return escaped(self.path) + (f":{self.lines[key]}" if key in self.lines else "")

    def beside(self, path: str) -> str:
        """A path from the file, as seen from the current folder."""
        joined = os.path.join(os.path.dirname(self.path), os.path.expanduser(path))
        return joined.removeprefix(os.curdir + os.sep) or os.curdir


def _requirement(written: str) -> None:
    if written not in REQUIREMENTS:
        raise UsageError(f"must be native, jit or partial, not {written!r}")


_TYPES = {field.encode_name: field.type for field in structs.fields(Settings)}
_LISTS = ("paths", "gpus", "driver", "expect", "ignore", "fail-on")
_MAY_BE_NUMBERS = ("gpus", "driver", "expect", "max-download")
_EXAMPLES = {key: get_args(declared)[1] for key, declared in _TYPES.items()}
_PARSERS: dict[str, Callable[[Any], object]] = {
    "gpus": resolve,
    "driver": parse_drivers,
    "cuda": lambda written: parse_release(written, "CUDA"),
    "rocm": lambda written: parse_release(written, "ROCm"),
    "require": _requirement,
    "expect": expect.parse,
    "max-download": parse_size,
    "fail-on": lambda written: [parse_rule(rule) for rule in split_list(written)],
}
# A key that has no effect without one of these would leave its writer sure of a test that never runs.
_NEEDS_ONE_OF = {
    **dict.fromkeys(("driver", "cuda", "rocm", "require"), ("gpus",)),
    "strict": ("gpus", "expect"),
    "fail-on": ("baseline",),
}


def load(path: StrPath | None) -> Config:
    name, warnings = _find() if path is None else (os.fspath(path), ())
    return parse(name, _read(name), warnings)


def parse(name: str, data: bytes, warnings: tuple[str, ...] = ()) -> Config:
    text, document = saved_text(data), _document(name, data)
    table = _table(name, document) if _takes_a_table(name, document) else document
    config = Config(path=name, settings=Settings(), lines=_lines(text, table), warnings=warnings)
    if faults := list(_faults(config, table)):
        raise noted(UsageError(faults[0]), *faults[1:])
    settings = Settings(**{key.replace("-", "_"): _value(key, value) for key, value in table.items()})
    return structs.replace(config, settings=settings)


def nearest() -> str | None:
    """Never one above the repository."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        for name in filter(os.path.lexists, (folder / OWN_FILE, folder / _PROJECT_FILE)):
            return os.path.relpath(name)
        if (folder / ".git").exists():
            break
    return None


def _find() -> tuple[str, tuple[str, ...]]:
    if (name := nearest()) is None:
        raise UsageError(f"nothing is configured: {_START}, or give --config FILE")
    project = os.path.join(os.path.dirname(name), _PROJECT_FILE)
    hidden = name != project and os.path.isfile(project) and look_at(project).has_settings
    return name, (f"[tool.gpubin] in {project} is not used, since {name} is there",) if hidden else ()


class SettingsFile(NamedTuple):
    """As it is before any settings are read from it. One that does not exist is empty."""

    data: bytes
    takes_a_table: bool
    has_settings: bool


def look_at(name: str) -> SettingsFile:
    data = _read(name) if os.path.lexists(name) else b""
    document = _document(name, data)
    takes_a_table = _takes_a_table(name, document)
    return SettingsFile(data, takes_a_table, _nested(document) is not None if takes_a_table else bool(document))


def _takes_a_table(name: str, document: dict[str, Any]) -> bool:
    """Whether settings in this file belong under `[tool.gpubin]`."""
    return os.path.basename(name) == _PROJECT_FILE or bool({"tool", "gpubin"} & document.keys())


def _read(name: str) -> bytes:
    with opening(name):
        return Path(name).read_bytes()


def _document(name: str, data: bytes) -> dict[str, Any]:
    try:
        # As a float, the version 6.10 would be 6.1.
        return tomllib.loads(saved_text(data), parse_float=str)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{escaped(name)}: not valid TOML: {error}") from None


def _nested(document: dict[str, Any]) -> Any:
    tools = document.get("tool")
    return tools.get("gpubin") if isinstance(tools, dict) else None


def _table(name: str, document: dict[str, Any]) -> dict[str, Any]:
    nested = _nested(document)
    if nested is None:
        tools = document.get("tool")
        tables = [*document, *(f"tool.{tool}" for tool in (tools if isinstance(tools, dict) else ()))]
        close = [key for key in tables if difflib.get_close_matches(key.lower(), ["tool.gpubin", "gpubin"], 1, 0.85)]
        hint = f"; did you mean that by [{close[0]}]?" if close else f"; {_START}"
        raise UsageError(f"{escaped(name)}: nothing is configured, since there is no [tool.gpubin]{hint}")
    if not isinstance(nested, dict):
        raise UsageError(f"{escaped(name)}: tool.gpubin must be a table, written [tool.gpubin]")
    if stray := [key for key in document if key in _TYPES]:
        raise UsageError(f"{escaped(name)}: {stray[0]} is outside [tool.gpubin]; move it below that line")
    return nested


def _lines(text: str, table: dict[str, Any]) -> dict[str, int]:
    """tomllib keeps no positions."""
    header = re.search(r"(?m)^[ \t]*\[[ \t]*tool\.gpubin[ \t]*\]", text)
    found = {
        key: re.compile(rf"(?m)^[ \t]*[\"']?{re.escape(key)}[\"']?[ \t]*=").search(text, header.end() if header else 0)
        for key in table
    }
    return {key: text.count("\n", 0, match.start()) + 1 for key, match in found.items() if match}


def _value(key: str, written: Any) -> Any:
    """A list of one needs no brackets, and a version or size no quotes."""

    def as_text(item: Any) -> Any:
        return str(item) if type(item) is int and key in _MAY_BE_NUMBERS else item

    if key in _LISTS:
        written = list(map(as_text, written if isinstance(written, list) else [written]))
    value = msgspec.convert(as_text(written), _TYPES[key])
    if key == "ignore":
        # Each glob is named on its own if it is idle. A comma before a space is part of a C++ name.
        return tuple(glob for item in value for glob in ([item] if ", " in item else split_globs(item)))
    return value.lower() if key == "require" else value


def _faults(config: Config, table: dict[str, Any]) -> Iterator[str]:
    unknown = [key for key in table if key not in _TYPES]
    for key in unknown:
        close = difflib.get_close_matches(key.lower(), _TYPES, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(_TYPES)}"
        yield f"{config.place(key)}: unknown key {key!r}; {hint}"
    for key in (key for key in table if key in _TYPES):
        try:
            value = _value(key, table[key])
            if value == "" or (isinstance(value, tuple) and "" in value):
                raise UsageError(f"is empty; write it like {key} = {_EXAMPLES[key]}")
            if key in _PARSERS:
                _PARSERS[key](value)
        except msgspec.ValidationError:
            yield f"{config.place(key)}: {key} has the wrong type; write it like {key} = {_EXAMPLES[key]}"
        except UsageError as error:
            yield f"{config.place(key)}: {key}: {error}"
    # What seems to be missing may only be misspelt.
    if unknown:
        return
    for key, needed in _NEEDS_ONE_OF.items():
        if table.get(key) and not table.keys() & needed:
            yield f"{config.place(key)}: {key} does nothing without {' or '.join(needed)}"
    compares = "baseline" in table and table.get("fail-on") != []
    if not (compares or table.keys() & {"gpus", "expect", "max-download"}):
        yield f"{escaped(config.path)}: nothing is configured to fail on; set gpus, expect, max-download or baseline"

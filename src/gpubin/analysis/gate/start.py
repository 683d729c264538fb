"""First settings for a project, from its wheels as they are."""

import glob
import json
import os
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from gpubin.analysis.check.check import check
from gpubin.analysis.diff.pairing import PACKAGE_KEYS
from gpubin.analysis.gate import config
from gpubin.analysis.gate.candidates import GateInput
from gpubin.analysis.summary import summary
from gpubin.errors import UsageError
from gpubin.inventory.binary import Binary
from gpubin.io.output import StrPath
from gpubin.io.span import escaped
from gpubin.iterables import grouped
from gpubin.loading.select import loads
from gpubin.packages.pip import wheel_fields

BASELINE = "gpu-baseline.json"
# The other rules trip on ordinary work on a kernel, or on a new toolkit.
_RULES = ["lost-gpu", "jit"]
_USUAL_PLACES = ("wheelhouse/*.whl", "dist/*.whl", "*.whl", "wheelhouse/*.conda", "dist/*.conda")


class Start(NamedTuple):
    path: str
    before: bytes
    """What the file holds now, to which the settings are appended."""
    takes_a_table: bool
    patterns: list[str]

    def with_gpus(self, gpus: Sequence[str]) -> bytes:
        keys = {"paths": self.patterns, "gpus": list(gpus), "baseline": BASELINE, "fail-on": _RULES}
        # TOML spells strings and lists of them as JSON does.
        lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items() if value]
        if self.takes_a_table:
            lines.insert(0, "[tool.gpubin]")
        if self.before.strip():
            lines[:0] = [""] * (1 if self.before.endswith(b"\n") else 2)
        ending = "\r\n" if b"\r\n" in self.before else "\n"
        return self.before + "".join(line + ending for line in lines).encode(errors="surrogateescape")


def start(named: StrPath | None, given: Sequence[object]) -> Start:
    """`named` is the file for the settings, by default the one that the gate would read."""
    path = os.fspath(named or config.nearest() or config.OWN_FILE)
    before, takes_a_table, has_settings = config.look_at(path)
    if has_settings:
        raise UsageError(f"{escaped(path)} has settings already; `gpubin gate --update` writes the baseline anew")
    if b"\0" in before:
        raise UsageError(f"{escaped(path)} is not in UTF-8, as TOML must be; save it so, and run this again")
    folder = os.path.dirname(path) or os.curdir
    if not os.path.isdir(folder):
        raise UsageError(f"{escaped(path)}: there is no folder {escaped(folder)}")
    return Start(path, before, takes_a_table, _patterns(given, folder) if given else [_usual(folder)])


def refuse_two_releases(found: Sequence[GateInput]) -> None:
    """The next release could be matched with neither."""
    for first, *others in grouped((one.name for one in found), PACKAGE_KEYS[1]).values():
        if others:
            raise UsageError(f"{first} and {others[0]} are two releases of one package; move the older one away")


def gpus_served(binary: Binary) -> list[str]:
    """If something else stops it on all that its code loads on, those, so that the gate then says what."""
    names = [whole.gpu for whole in summary(binary, cache=False).runs_on if loads(whole.verdict)]
    troubled = {gpu for finding in check(binary, names, cache=False).findings for gpu in finding.gpus} if names else ()
    return [name for name in names if name not in troubled] or names


def _usual(folder: str) -> str:
    for base, place in product((glob.escape(os.path.relpath(os.curdir, folder)), ""), _USUAL_PLACES):
        if glob.glob(pattern := os.path.normpath(os.path.join(base, place)), root_dir=folder):
            return pattern.replace(os.sep, "/")
    raise UsageError("there is no wheel here, in dist or in wheelhouse; build one, or give a PATH")


def _patterns(given: Sequence[object], folder: str) -> list[str]:
    """A shell has expanded the patterns, and a wheel's name will not be the same in the next release."""
    if not all(isinstance(one, str | os.PathLike) for one in given):
        raise UsageError("settings cannot name standard input; give --init a PATH")
    paths = [os.path.relpath(str(one), folder).replace(os.sep, "/") for one in given]

    def widest(path: str) -> str:
        place, name = os.path.split(path)
        if not (os.path.isfile(os.path.join(folder, path)) and wheel_fields(name)):
            return path
        project, version, *_, python, abi, platform = name.split("-")
        tags, local = f"-{python}-{abi}-{platform}", "".join(version.partition("+")[1:])
        names = ("*.whl", f"{project}-*.whl", f"{project}-*{tags}", f"{project}-*{local}{tags}")
        choices = [f"{glob.escape(place)}/" * bool(place) + own for own in names]
        found = {one: {match.replace(os.sep, "/") for match in glob.glob(one, root_dir=folder)} for one in choices}
        return next((one for one in choices if found[one] <= set(paths)), choices[-1])

    return list(dict.fromkeys(map(widest, paths)))

"""Spelling commands for one environment's shell and installers. A name that is not plainly one gets no command."""

import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

from gpubin.loading.host import EnvironmentRecord, PackageRecord
from gpubin.loading.linking.layouts import top_of

Action: TypeAlias = Literal["install", "alone", "upgrade", "reinstall", "compile", "uninstall"]
"""`alone` installs a package without its dependencies."""

PIPS, CONDAS = ("pip", "uv"), ("conda", "mamba", "micromamba")
_PIP: dict[Action, str] = {
    "install": "install",
    "alone": "install --no-deps",
    "upgrade": "install --upgrade",
    "reinstall": "install --force-reinstall --no-deps",
    "compile": "install --force-reinstall --no-deps --no-cache-dir --no-build-isolation --no-binary :all:",
    "uninstall": "uninstall -y",
}
_UV: dict[Action, str] = _PIP | {
    "reinstall": "install --reinstall --no-deps",
    "compile": "install --reinstall --no-deps --no-cache --no-build-isolation --no-binary :all:",
    "uninstall": "uninstall",
}
_CONDA: dict[Action, str] = {
    "install": "install -y -c conda-forge",
    "upgrade": "update -y",
    "reinstall": "install -y --force-reinstall",
    "uninstall": "remove -y --force",
}
_APT: dict[Action, str] = {"upgrade": "install -y --only-upgrade", "reinstall": "install -y --reinstall"}
_VERBS = {"pip": _PIP, "uv": _UV, "dpkg": _APT} | dict.fromkeys(CONDAS, _CONDA)
# An installer must take it for a package, and not for an option, a path or an address.
_REQUIREMENT = re.compile(r"\w[\w.+-]*(?:\[[\w,-]+\])?(?:[<>=!~][\w.*+!<>=~,:-]+)?", re.ASCII)


def joined(*commands: str | None) -> str | None:
    return None if None in commands else " && ".join(filter(None, commands))


def quoted(word: str, *, is_windows: bool) -> str:
    return f'"{word}"' if is_windows and not re.fullmatch(r"[\w.=-]+", word) else shlex.quote(word)


class Shell:
    def __init__(self, environment: EnvironmentRecord, *, is_private: bool = False) -> None:
        """A private one does not say where the environment lies."""
        self._environment = environment
        self._has_pip = environment.is_planned or any(package.name == "pip" for package in environment.packages)
        is_conda = any(package.installer in CONDAS for package in environment.packages)
        self._variable = "CONDA_PREFIX" if is_conda else "VIRTUAL_ENV"
        # A Windows environment may have been read from elsewhere.
        self._is_relative = (
            (is_private and not environment.is_image) or environment.is_windows or environment.is_planned
        )

    def in_prose(self, text: str) -> str:
        prefix = self._environment.prefix
        return text.replace(f"{prefix}/", "") if prefix and self._is_relative else text

    def spell_inside(self, path: str) -> str | None:
        """As one argument, if it lies in the environment's folder."""
        prefix = self._environment.prefix
        return f'"{self._path(path)}"' if prefix and path.startswith(f"{prefix}/") and self._can_spell([path]) else None

    def _path(self, path: str) -> str:
        """For use between double quotes."""
        top = self._environment.prefix or top_of(path)
        inner = (
            path.removeprefix(top) if self._is_relative and f"{path}/".startswith(f"{top}/") and top != path else None
        )
        inner = "" if self._is_relative and path == self._environment.prefix else inner
        if self._environment.is_windows:
            return (path if inner is None else f"%{self._variable}%{inner}").replace("/", "\\")
        text = re.sub(r'([$`"\\])', r"\\\1", path if inner is None else inner).replace("!", "\"'!'\"")
        return text if inner is None else f"${self._variable}{text}"

    def _can_spell(self, paths: Iterable[str], separators: str = "") -> bool:
        forbidden = separators + '"%!' * self._environment.is_windows
        return all(path.isprintable() and set(path).isdisjoint(forbidden) for path in paths)

    def search_first_in(self, folders: Sequence[str]) -> str | None:
        if not self._can_spell(folders, ";" if self._environment.is_windows else ":;"):
            return None
        if self._environment.is_windows:
            return f'set "PATH={";".join(map(self._path, folders))};%PATH%"'
        # An empty entry would stand for the working folder.
        return f'export LD_LIBRARY_PATH="{":".join(map(self._path, folders))}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"'

    def run(
        self, like: PackageRecord, action: Action, wanted: Iterable[str], *flags: str, target: str | None = None
    ) -> str | None:
        """With the installer of `like`."""
        wanted, prefix, verb = (
            list(dict.fromkeys(wanted)),
            self._environment.prefix,
            _VERBS.get(like.installer, {}).get(action),
        )
        is_safe = all(map(_REQUIREMENT.fullmatch, wanted)) and self._can_spell([target or "", like.site])
        if not (verb and wanted and is_safe):
            return None
        words = " ".join([verb, *(quoted(one, is_windows=self._environment.is_windows) for one in (*flags, *wanted))])
        if like.installer not in PIPS:
            return f"{like.installer if like.installer in CONDAS else 'apt-get'} {words}"
        if target := target or (None if like.site.endswith("-packages") else like.site):
            if action == "uninstall":
                return None
            words += f' --upgrade --target "{self._path(target)}"'
        if like.installer == "uv":
            return f"uv pip {words}"
        # With no pip of its own, the environment's `pip` is another's.
        return f'pip --python "{self._path(prefix)}" {words}' if prefix and not self._has_pip else f"pip {words}"

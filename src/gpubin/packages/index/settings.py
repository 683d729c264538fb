"""Where pip would look, and how it would get there.

pip has no interface for this, and need not be installed. Its rules: https://pip.pypa.io/en/stable/topics/configuration/
"""

import configparser
import os
import re
import sys
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta

import platformdirs
from msgspec import Struct
from unearth.finder import PackageFinder

from gpubin.errors import InputError
from gpubin.io.output import read_or_empty
from gpubin.io.span import escaped, saved_text

_OTHER_NAMES = {"default-timeout": "timeout", "pypi-url": "index-url"}


class Places(Struct, kw_only=True):
    """What a command line or a requirements file adds to pip's settings. Addresses may hold credentials."""

    index_url: str | None = None
    extra_index_url: list[str] = []
    find_links: list[str] = []
    trusted_host: list[str] = []
    only_binary: list[str] = []
    no_binary: list[str] = []
    replaces_all: bool = False
    """A file's `--index-url` also takes the place of every other index that was named before it."""
    no_index: bool = False
    pre: bool = False
    prefer_binary: bool = False

    def flags(self) -> list[str]:
        """Those that name its indexes again. They may hold credentials."""
        named = [("--index-url", self.index_url), *(("--extra-index-url", one) for one in self.extra_index_url)]
        named += (("--find-links", one) for one in self.find_links)
        return [word for flag, place in named if place for word in (flag, place)] + ["--pre"] * self.pre


class IndexSettings(Struct, frozen=True, kw_only=True):
    indexes: list[str]
    find_links: list[str]
    trusted_hosts: list[str]
    only_binary: list[str]
    no_binary: list[str]
    uploaded_before: datetime | None
    constraints: list[str]
    pre: bool
    prefer_binary: bool
    cert: str | None
    client_cert: str | None
    proxy: str | None
    timeout: float
    retries: int


def _files(prefix: str | None) -> Iterator[str]:
    """Later ones win."""
    named, name = os.environ.get("PIP_CONFIG_FILE"), "pip.ini" if sys.platform == "win32" else "pip.conf"
    if named == os.devnull:
        return
    folders = platformdirs.site_config_dir("pip", appauthor=False, multipath=True).split(os.pathsep)
    folders += ["/etc"] * (sys.platform == "linux")
    if not (named and os.path.exists(named)):
        folders.append(os.path.expanduser("~/pip" if sys.platform == "win32" else "~/.pip"))
        folders += [os.path.expanduser("~/.config/pip")] * (sys.platform == "darwin")
        folders.append(platformdirs.user_config_dir("pip", appauthor=False, roaming=True))
    yield from (os.path.join(folder, name) for folder in (*folders, prefix) if folder)
    yield from filter(None, [named])


def configured(prefix: str | None) -> dict[str, str]:
    """What `pip install` would go by, in the environment at `prefix`."""
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in _files(prefix):
        parser = configparser.RawConfigParser()
        try:
            parser.read_string(saved_text(read_or_empty(path)))
        except configparser.Error as error:
            # The parser's own message quotes the line, which may hold a password.
            line = getattr(error, "lineno", None) or getattr(error, "errors", [[1]])[0][0]
            raise InputError(f"{escaped(path)}: line {line}: pip's settings cannot be read") from None
        for section in filter(parser.has_section, sections):
            sections[section] |= _normal(dict(parser.items(section)))
    variables = _normal({name[4:]: value for name, value in os.environ.items() if name.startswith("PIP_")})
    return {name: value for own in (*sections.values(), variables) for name, value in own.items() if value}


def _normal(settings: Mapping[str, str]) -> dict[str, str]:
    names = (name.lower().replace("_", "-").removeprefix("--") for name in settings)
    return {_OTHER_NAMES.get(name, name): value for name, value in zip(names, settings.values(), strict=True)}


def _moment(written: str) -> datetime:
    try:
        days = re.fullmatch(r"P(\d{1,5})D", written.upper())
        return (datetime.now() - timedelta(int(days[1])) if days else datetime.fromisoformat(written)).astimezone()
    except ValueError:
        raise InputError("pip's setting uploaded-prior-to is neither a date nor a number of days") from None


def settings_for(named: Places, prefix: str | None) -> IndexSettings:
    own = configured(prefix)

    def words(name: str) -> list[str]:
        return own.get(name, "").split()

    def is_on(name: str) -> bool:
        return own.get(name, "").lower() in ("1", "y", "yes", "t", "true", "on")

    def number(name: str, default: float) -> float:
        if not (written := own.get(name, str(default))).replace(".", "", 1).isdecimal():
            raise InputError(f"pip's setting {name} is not a number")
        return float(written)

    first = named.index_url or own.get("index-url") or PackageFinder().sources[0]["url"]
    indexes = [first, *(() if named.replaces_all else words("extra-index-url")), *named.extra_index_url]
    cert = own.get("cert") or os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    return IndexSettings(
        indexes=[] if named.no_index or is_on("no-index") else list(dict.fromkeys(indexes)),
        find_links=list(dict.fromkeys(map(os.path.expanduser, [*words("find-links"), *named.find_links]))),
        trusted_hosts=[*words("trusted-host"), *named.trusted_host],
        only_binary=",".join([*words("only-binary"), *named.only_binary]).split(","),
        no_binary=",".join([*words("no-binary"), *named.no_binary]).split(","),
        uploaded_before=_moment(own["uploaded-prior-to"]) if "uploaded-prior-to" in own else None,
        constraints=words("constraint"),
        pre=named.pre or is_on("pre"),
        prefer_binary=named.prefer_binary or is_on("prefer-binary"),
        cert=cert and os.path.expanduser(cert),
        client_cert=os.path.expanduser(own.get("client-cert", "")) or None,
        proxy=own.get("proxy"),
        timeout=number("timeout", 15),
        retries=int(number("retries", 5)),
    )

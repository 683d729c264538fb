"""The files that the indexes have for a project, in the order in which pip prefers them.

Specification: https://packaging.python.org/en/latest/specifications/simple-repository-api/
"""

import contextlib
import ipaddress
import os
import re
from collections.abc import Callable, Iterator, Sequence
from email.parser import BytesHeaderParser
from functools import cache
from typing import NamedTuple

import httpx2
import msgspec
from msgspec import Struct
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import Tag
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version
from unearth import Link, TargetPython
from unearth.collector import IndexPage, parse_html_page, parse_json_response
from unearth.evaluator import Evaluator, FormatControl

from gpubin.errors import DamageError, InputError, ReadError
from gpubin.io.output import read_or_empty
from gpubin.io.span import escaped
from gpubin.model import Location, Progress
from gpubin.packages.index.addresses import as_address, host_of, is_address
from gpubin.packages.index.client import Client, body_of
from gpubin.packages.index.download import RemoteWheel, hash_of
from gpubin.packages.index.settings import IndexSettings
from gpubin.packages.index.target import InstallTarget
from gpubin.packages.pip import is_misnamed, is_plain
from gpubin.packages.tree import names_in

_JSON = "application/vnd.pypi.simple.v1+json"
_ACCEPT = {"Accept": f"{_JSON}, application/vnd.pypi.simple.v1+html; q=0.1, text/html; q=0.01"}
_JSON_FIELDS = list[tuple[str | None, dict[str, str | None] | None]]
# Storage services answer 403 for what they do not have.
_ABSENT = (403, 404, 410)
# A reason is optional, and the parser takes an attribute with no value for none.
_BARE_YANK = re.compile(rb"data-yanked(?=[\s/>])(?!\s*=)")

Remember = Callable[[str, str, str, Callable[[], bytes]], bytes]
"""Given a file's name, a kind of fact, a key and a way to learn it: the fact, from a cache if that has it."""


class ReleaseFile(Struct, frozen=True, eq=False, kw_only=True):
    """One file of one version."""

    project: str
    version: Version
    link: Link
    place: str = ""
    """The index that lists it."""
    wheel: RemoteWheel | None
    """None for source code."""
    rank: tuple[object, ...] = ()

    @property
    def title(self) -> str:
        return f"{self.project} {self.version}"

    @property
    def digest(self) -> str | None:
        return given[1] if (given := hash_of(self.link)) else None


class UnresolvableError(InputError):
    """pip would refuse to install it."""


class Metadata(NamedTuple):
    requirements: list[Requirement]
    extras: list[str]
    is_for_this_python: bool = True
    flaw: str | None = None
    """Why pip would pass over the wheel."""


class _Supported(TargetPython):
    def __init__(self, target: InstallTarget) -> None:
        super().__init__(target.python)
        self._tags = target.tags

    def supported_tags(self) -> list[Tag]:
        return self._tags


class Indexes:
    def __init__(
        self, settings: IndexSettings, target: InstallTarget, folder: str, remember: Remember, progress: Progress
    ) -> None:
        """Downloads go into `folder`."""
        self.settings, self.target, self.client = settings, target, Client(settings)
        self._folder, self._remember, self._progress = folder, remember, progress
        self._preference = {tag: -place for place, tag in reversed(list(enumerate(target.tags)))}
        self._wheels: dict[str, RemoteWheel] = {}
        self.refusals: dict[str, str] = {}
        """By project: a host that would not say whether it has it."""
        self._links, self.releases = cache(self._links_on), cache(self._releases)
        self.metadata, self.at = cache(self._metadata), cache(self._at)
        if not all(is_address(place) or os.path.isdir(place) for place in settings.indexes):
            raise InputError("an index is neither a folder nor an address, which would start with https://")
        for address in map(as_address, (*settings.indexes, *settings.find_links)):
            _refuse_unsafe(address, is_trusted=self.client.is_trusted(address))

    def _wheel(self, link: Link) -> RemoteWheel | None:
        if link.is_wheel and not link.is_vcs and link.url not in self._wheels:
            path = os.path.join(self._folder, f"{len(self._wheels)}.whl")
            self._wheels[link.url] = RemoteWheel(link, self.client, path, self._progress)
        return self._wheels.get(link.url)

    def forget_downloads(self) -> None:
        for wheel in self._wheels.values():
            wheel.forget()

    def _links_on(self, address: str, project: str | None) -> list[Link]:
        """`project` is None for a page or folder of links to any."""
        if (page := Link(address)).is_file:
            path = page.file_path
            if path.suffix in (".html", ".htm") or project:
                page = Link.from_path(path / "index.html" if project else path)
                return _parsed(IndexPage(page, read_or_empty(page.file_path), None, "text/html"))
            return [Link.from_path(path / name) for name in names_in(str(path))] or [page]

        def links(response: httpx2.Response) -> list[Link]:
            if response.status_code in _ABSENT:
                self.refusals |= {project or "": escaped(host_of(address))} if response.status_code == 403 else {}
                return []
            kind = response.headers.get("Content-Type", "")
            found = _parsed(IndexPage(Link(str(response.url)), body_of(response), response.encoding, kind))
            # What a server lists is never looked for on this machine.
            return [link for link in found if link.parsed.scheme in ("http", "https")]

        self._progress(f"asking {host_of(address)} for {project or 'its links'}")
        return self.client.get(address, f"the list of {project or 'links'}", links, _ACCEPT.copy)

    def _listed(self, project: str) -> Iterator[tuple[str, Link]]:
        for place in self.settings.find_links:
            yield from ((place, link) for link in self._links(as_address(place), None))
        for place in self.settings.indexes:
            yield from ((place, link) for link in self._links(f"{as_address(place).rstrip('/')}/{project}/", project))

    def _releases(self, project: str) -> list[ReleaseFile]:
        """Those that suit the target, the best first. Of equal ones pip takes the last."""
        formats = self.settings.only_binary, self.settings.no_binary
        control = FormatControl(*({canonicalize_name(name) for name in names} for names in formats))
        evaluator = Evaluator(project, _Supported(self.target), allow_yanked=True, format_control=control)
        found = []
        for place, link in self._listed(project):
            evaluator.exclude_newer_than = None if link.is_file else self.settings.uploaded_before
            if (package := evaluator.evaluate_link(link)) and is_plain(project, package.version or ""):
                version, worst = Version(package.version or ""), -len(self.target.tags)
                build, tags = parse_wheel_filename(link.filename)[2:] if link.is_wheel else ((), frozenset[Tag]())
                fit = max((self._preference.get(tag, worst) for tag in tags), default=worst)
                rank = (not link.is_yanked, self.settings.prefer_binary and link.is_wheel, version, fit, build)
                wheel = self._wheel(link)
                found.append(
                    ReleaseFile(project=project, version=version, link=link, place=place, wheel=wheel, rank=rank)
                )
        return sorted(found, key=lambda release: release.rank)[::-1]

    def _at(self, project: str, address: str) -> ReleaseFile:
        """What a requirement names by its address. The version of source code is not known."""
        if not _is_sound(link := Link(address)):
            raise UnresolvableError(f"the address of {project} cannot be read")
        version = Version("0")
        with contextlib.suppress(ValueError):
            _, version, _, tags = parse_wheel_filename(link.filename)
            if tags.isdisjoint(self._preference):
                raise UnresolvableError(f"{escaped(link.filename)} is not for {self.target.title}")
        return ReleaseFile(project=project, version=version, link=link, wheel=self._wheel(link))

    def matching(self, project: str, specifier: SpecifierSet, hashes: Sequence[str] = ()) -> list[ReleaseFile]:
        """Pre-releases count if they are asked for or are all there is, and yanked files if they are pinned."""
        own = [one for one in self.releases(project) if _is_allowed(one.link, hashes)]
        is_pinned = any(one.operator in ("==", "===") and not one.version.endswith("*") for one in specifier)
        for pool in ([one for one in own if not one.link.is_yanked], own * is_pinned):
            versions = set(specifier.filter({one.version for one in pool}, prereleases=self.settings.pre or None))
            if found := [one for one in pool if one.version in versions]:
                return found
        if host := self.refusals.get(project):
            raise ReadError(
                Location(f"the list of {project}"), f"{host} refuses it (403), and no other index has a match"
            )
        return []

    def _metadata(self, release: ReleaseFile) -> Metadata:
        if (wheel := release.wheel) is None:
            return Metadata([], [])

        def headers() -> bytes:
            return re.split(rb"\r?\n\r?\n", wheel.metadata(), maxsplit=1)[0]

        # With no hash, the key would cost more than the answer.
        is_keyed = release.digest and not wheel.is_local
        text = self._remember(wheel.name, "metadata", wheel.unchecked_key, headers) if is_keyed else headers()
        fields = BytesHeaderParser().parsebytes(text)
        name, version, python = (str(fields.get(field, "")) for field in ("Name", "Version", "Requires-Python"))
        # Not every index lists this.
        with contextlib.suppress(ValueError):
            if not SpecifierSet(python).contains("{}.{}.{}".format(*self.target.python)):
                return Metadata([], [], False, f"{release.title} needs Python {escaped(python)}")
        if release.place and is_misnamed(release.link.filename, name, version):
            return Metadata([], [], flaw=f"the metadata of {wheel.name} has another name or version")
        try:
            requirements = [Requirement(str(one)) for one in fields.get_all("Requires-Dist", ())]
        except InvalidRequirement:
            return Metadata([], [], flaw=f"{release.title} has a requirement that cannot be read")
        return Metadata(requirements, [str(one).lower() for one in fields.get_all("Provides-Extra", ())])

    def why_none(self, project: str, specifier: SpecifierSet, hashes: Sequence[str] = ()) -> str | None:
        """None if some file will do."""
        if matching := self.matching(project, specifier, hashes):
            return None if any(not self.metadata(one).flaw for one in matching) else self.metadata(matching[0]).flaw
        if self.matching(project, specifier):
            return f"no file of {project}{specifier} has one of the hashes that were given"
        if versions := sorted({one.version for one in self.releases(project) if not one.link.is_yanked}):
            span = f"{versions[0]} to {versions[-1]}" if versions[1:] else f"only {versions[0]}"
            return f"no index has {project}{specifier} for {self.target.title}; there is {span}"
        if self.releases(project):
            return f"every release of {project} for {self.target.title} has been yanked"
        is_listed = any(canonicalize_name(link.filename).startswith(f"{project}-") for _, link in self._listed(project))
        return f"no index has {project}" + f" for {self.target.title}" * is_listed


def _is_allowed(link: Link, hashes: Sequence[str]) -> bool:
    """Only a hash of a kind that the index gives can rule a file out."""
    given = {f"{name}:{digests[0]}".lower() for name, digests in (link.hash_option or {}).items()}
    comparable = {one for one in hashes if one.partition(":")[0] in (link.hash_option or ())}
    return not comparable or not comparable.isdisjoint(given)


def _is_sound(link: Link) -> bool:
    """Whether its parts can be taken apart."""
    try:
        return bool(link.file_path if link.is_file else link.parsed.hostname or link.is_vcs)
    except ValueError:
        return False


def _refuse_unsafe(address: str, *, is_trusted: bool) -> None:
    scheme, _, rest = address.partition("://")
    host = host_of(address)
    if scheme != "file" and host != re.split("[/?#]", rest)[0].rpartition("@")[2]:
        raise InputError(f"{escaped(host)}: escape the password in its address, as %2F for / and %23 for #")
    if not _is_sound(Link(address)):
        raise InputError(f"{escaped(host)}: the address of this index cannot be read")
    name = re.sub(r":\d+$", "", host).strip("[]")
    with contextlib.suppress(ValueError):
        is_trusted = is_trusted or name == "localhost" or ipaddress.ip_address(name).is_loopback
    if scheme not in ("https", "file") and not is_trusted:
        advice = "use https, or name the host in PIP_TRUSTED_HOST"
        raise InputError(f"{escaped(host)}: pip would pass over this index; {advice}")


def _parsed(page: IndexPage) -> list[Link]:
    try:
        if page.content_type.lower().startswith(_JSON):
            links = list(parse_json_response(page))
            msgspec.convert([(link.requires_python, link.hashes) for link in links], _JSON_FIELDS)
            return links
        return list(parse_html_page(page._replace(content=_BARE_YANK.sub(b'data-yanked=""', page.content))))
    except (ValueError, TypeError, AttributeError, LookupError, msgspec.ValidationError):
        raise DamageError(Location(escaped(host_of(page.link.url))), "its list of files cannot be read") from None

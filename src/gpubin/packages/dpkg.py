"""Debian's packages: installed, or with their control files in `DEBIAN`, as `dpkg-deb --raw-extract` leaves them."""

import posixpath
import re
from collections.abc import Iterator, Mapping

from gpubin.packages.package import FileChange, FileContents, Listed, Manager, Package
from gpubin.packages.tree import Readable, Tree, read_text, write_text

# dpkg installs a control file of this name as `PACKAGE.gpubin-prune`, and deletes it with the package.
_RECEIPT = "gpubin-prune"
_INSTALLED_SIZE = re.compile(r"(?im)^(Installed-Size:[ \t]*)([0-9]{1,20})")
_SUM = re.compile(r"(?m)^([0-9a-f]{32})  ([^\r\n]+)(\r?\n?)")
# Every path has the root above it, and reading dpkg's lists is worth it only where dpkg installs.
SYSTEM_PATH = re.compile(r"(usr(?!/local/lib/python)|opt|lib\w*|s?bin)(/|$)")


def _stanzas(text: str) -> Iterator[list[str]]:
    """The name, version, architecture and dependencies in each."""
    from email.parser import HeaderParser

    for stanza in re.split(r"\r?\n\r?\n", text):
        fields = HeaderParser().parsestr(stanza)
        values = [str(fields.get(key, "")).strip() for key in ("Package", "Version", "Architecture", "Depends")]
        if values[0]:
            yield values


def depends_in(control: bytes) -> str:
    return next((stanza[-1] for stanza in _stanzas(control.decode(errors="replace"))), "")


def named_in(control: bytes) -> list[str]:
    """The name and version, or nothing."""
    return next(_stanzas(control.decode(errors="replace")), [])[:2]


def oldest_needed(depends: str) -> dict[str, str]:
    """Each package that is named, with the oldest version that will do, or an empty one."""
    return dict(re.findall(r"(?:^|[,|])\s*([\w.+-]+)(?::\w+)?(?:\s*\(\s*(?:>=|>>|=)\s*([^\s)]+))?", depends))


def _installed(tree: Readable, folder: str) -> Iterator[Package]:
    inside, control = tree.names(folder), posixpath.join(folder, "DEBIAN")
    for name, version, _, depends in _stanzas(read_text(tree, f"{control}/control")) if "DEBIAN" in inside else ():
        paths = [found[2] for found in _SUM.finditer(read_text(tree, f"{control}/md5sums"))]
        yield Package(
            DPKG, name, version, folder, paths, f"{control}/control", f"{control}/{_RECEIPT}", depends=depends
        )
    state = posixpath.join(folder, "var/lib/dpkg")
    lists = set(tree.names(f"{state}/info")) if "var" in inside else set()
    for name, version, machine, depends in _stanzas(read_text(tree, f"{state}/status")) if lists else ():
        for stem in (f"{state}/info/{stem}" for stem in (name, f"{name}:{machine}") if f"{stem}.list" in lists):
            paths = [path.removeprefix("/") for path in read_text(tree, f"{stem}.list").splitlines()]
            yield Package(DPKG, name, version, folder, paths, f"{stem}.list", f"{stem}.{_RECEIPT}", depends=depends)


def _sums_of(package: Package) -> str:
    return re.sub(r"(?:list|control)$", "md5sums", package.record)


def _listed(tree: Readable, package: Package) -> dict[str, Listed]:
    return {found[2]: Listed("md5", found[1]) for found in _SUM.finditer(read_text(tree, _sums_of(package)))}


def _kibibytes(contents: FileContents | None) -> int:
    """As dpkg-gencontrol counts: each file is rounded up."""
    return -(-contents.size // 1024) if contents else 0


def _update(tree: Tree, package: Package, changes: Mapping[str, FileChange]) -> None:
    def line(found: re.Match[str]) -> str:
        if (change := changes.get(found[2])) is None:
            return found[0]
        return f"{change.new.hash('md5')}  {found[2]}{found[3]}" if change.new else ""

    known = set(package.paths or ())
    added = {path: change.new for path, change in changes.items() if change.new and path not in known}
    if sums := read_text(tree, _sums_of(package)):
        more = "".join(f"{new.hash('md5')}  {path}\n" for path, new in added.items())
        write_text(tree, _sums_of(package), more + _SUM.sub(line, sums))
    if package.record.endswith("/control"):
        saved = sum(_kibibytes(change.old) - _kibibytes(change.new) for change in changes.values())
        control = read_text(tree, package.record)
        control = _INSTALLED_SIZE.sub(lambda found: f"{found[1]}{max(int(found[2]) - saved, 1)}", control)
        write_text(tree, package.record, control)
    elif (gone := {path for path, change in changes.items() if change.new is None}) or added:
        paths = [*(package.paths or ()), *added]
        write_text(tree, package.record, "".join(f"/{path}\n" for path in paths if path not in gone))


DPKG = Manager(
    name="dpkg",
    records=rf"(?:^|/)(?:var/lib/dpkg/(?:status|info/[^/]+\.(?:list|md5sums|{_RECEIPT}))|DEBIAN/[^/]+)",
    installed=_installed,
    listed=_listed,
    update=_update,
)

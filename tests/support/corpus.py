"""Published packages with GPU code, pinned in corpus.toml and downloaded to a cache on first use."""

import hashlib
import shutil
import sys
import tempfile
import tomllib
import zipfile
from dataclasses import dataclass
from pathlib import Path

from tests.support import tools


@dataclass(frozen=True)
class Member:
    """A file in a package, or a glob of files, with the counts that corpus.toml explains."""

    path: str
    objects: dict[str, int]
    functions: int | None = None
    bundles: int | None = None
    with_search: dict[str, int] | None = None


@dataclass(frozen=True)
class Package:
    set: str
    name: str
    version: str
    file: str
    sha256: str
    members: tuple[Member, ...]
    oracle: str | None = None


def _load():
    pins = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    return tuple(
        Package(members=tuple(Member(**member) for member in entry.pop("member", ())), **entry)
        for entry in pins["package"]
    )


PACKAGES = _load()


def packages(*sets) -> list[Package]:
    """The packages of the sets `test`, `large` or `benchmark`."""
    return [package for package in PACKAGES if package.set in sets]


def find(package: Package | str) -> Package:
    """The one package with this name or, failing that, with this text in its file name."""
    if isinstance(package, Package):
        return package
    found = [p for p in PACKAGES if p.name == package] or [p for p in PACKAGES if package in p.file]
    if len(found) != 1:
        raise LookupError(f"{package!r} must select one corpus file, not {[p.file for p in found]}")
    return found[0]


def fetch(package: Package | str) -> Path:
    """The package's file. Its hash is checked once, before it counts as cached."""
    package = find(package)
    path = tools.CACHE / "corpus" / package.file

    def make():
        if path.exists() and _sha256(path) == package.sha256:
            return
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            tools.download(package.file, *_download_command(package), cwd=scratch)
            (fresh,) = Path(scratch).iterdir()
            assert _sha256(fresh) == package.sha256, f"{fresh.name} does not have the pinned hash of {package.file}"
            fresh.replace(path)

    return tools.cached(path, make)


def unpack(package: Package | str, member: str | None = None) -> Path:
    """One member as a file in the cache, under its own base name. The default is the first pinned member."""
    package = find(package)
    member = member or package.members[0].path
    path = tools.CACHE / "unpacked" / package.file / member

    def make():
        archive = fetch(package)
        if archive.suffix == ".deb":
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                tools.output(tools.need("dpkg-deb"), "--extract", archive, scratch)
                Path(scratch, member).replace(path)
        else:
            with zipfile.ZipFile(archive) as wheel, wheel.open(member) as source, path.open("wb") as copy:
                shutil.copyfileobj(source, copy, 1 << 20)

    return tools.cached(path, make)


def torch_environment() -> Path:
    """torch with its dependencies, and bitsandbytes, installed in a virtual environment of 5.7 GB."""
    folder = tools.CACHE / "torch-environment"

    def make():
        tools.output(sys.executable, "-m", "venv", "--clear", folder)
        pins = ("torch==2.14.1", "bitsandbytes==0.50.2")
        tools.download("torch", folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile", *pins)

    return tools.cached(folder, make)


def torch_releases() -> Path:
    """A folder of 10 GB, with the wheels of three releases of torch and of their dependencies."""
    folder = tools.CACHE / "torch-releases"

    def make():
        for version in ("2.7.1", "2.10.0", "2.14.1"):
            tools.download(
                "torch", sys.executable, "-m", "pip", "download", "--quiet", "-d", folder, f"torch=={version}"
            )

    return tools.cached(folder, make)


def _sha256(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _download_command(package):
    if package.file.endswith(".deb"):
        return [tools.need("apt-get"), "download", f"{package.name}:amd64={package.version}"]
    # The file's own tags make pip choose it whatever machine runs the tests.
    python, abi, platforms = package.file.removesuffix(".whl").split("-")[-3:]
    return [
        *(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"),
        f"--python-version={python.removeprefix('cp') if python.startswith('cp') else '312'}",
        f"--abi={abi}",
        *(f"--platform={platform}" for platform in platforms.split(".")),
        f"{package.name}=={package.version}",
    ]

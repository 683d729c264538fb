"""The records of an environment: its packages, and all that the host's loader could meet in it.

Paths are absolute in the environment's own file system, with `/` between their steps and no link among their folders.
"""

import posixpath
from typing import Literal, NamedTuple

from msgspec import Struct

from gpubin.model import Location


class Want(NamedTuple):
    """One symbol stands for all that a file takes from the same others, which keeps the records small."""

    symbol: str
    version: str
    """On Windows, the DLL that must have it."""
    definers: tuple[int, ...]
    """The identities of the files that have it."""


class HostFile(Struct, frozen=True, eq=False, kw_only=True, omit_defaults=True):
    """A library or program under one of its names. Its search path starts from where that name is."""

    path: str
    identity: int
    """The same for all names of one file."""
    location: Location | None = None
    """None for one that is not among the inputs."""
    own_name: str | None = None
    needed: tuple[str, ...] = ()
    rpath: tuple[str, ...] = ()
    runpath: tuple[str, ...] | None = None
    defines: tuple[str, ...] = ()
    """Its symbol versions."""
    versions: dict[str, list[str]] = {}
    """Those that it needs, by library."""
    wants: tuple[Want, ...] = ()
    is_opaque: bool = False
    """Its symbols cannot be read."""
    is_broken: bool = False
    """It has a library's name and is none, which ends a search."""
    string_abi: Literal["old", "new"] | None = None
    """Which of the C++ library's two kinds of string it uses."""
    is_module: bool = False
    """Python can import it."""
    code: tuple[str, ...] = ()
    """The vendors whose GPU code it has."""
    code_bytes: int = 0
    toolkit: int | None = None
    """The major version that built that code."""
    opens: tuple[str, ...] = ()
    """The known GPU libraries that a file with GPU code names among its constants."""

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.path)


class Need(Struct, frozen=True, omit_defaults=True):
    """A requirement that holds on the environment's platform."""

    name: str
    specifier: str = ""
    extras: tuple[str, ...] = ()
    for_extras: tuple[str, ...] = ()
    """It holds only if one of these was asked for."""


class PythonCode(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a package's Python can be seen to do."""

    module: str | None = None
    """What people import. None if the package has only libraries."""
    imports: tuple[str, ...] = ()
    """The modules of other packages that it always imports."""
    needs_modules: tuple[str, ...] = ()
    """The paths of its own extension modules that it always imports."""
    on_import: tuple[str, ...] = ()
    """The names of the libraries and modules that importing it loads."""
    has_loader: bool = False
    mentions: tuple[str, ...] = ()
    """The libraries that its loading code names."""
    composes_names: bool = False
    """That code may load others too."""
    searches_wheels: bool = False
    """It looks through the vendors' packages."""


class PackageRecord(Struct, frozen=True, eq=False, kw_only=True, omit_defaults=True):
    name: str
    """In its normal form."""
    version: str = ""
    aliases: tuple[str, ...] = ()
    """What pip calls a package that conda installed."""
    installer: str = ""
    """Empty for a folder of files that no package lists."""
    site: str = ""
    """The folder that its paths start from."""
    needs: tuple[Need, ...] = ()
    is_input: bool = True
    """False for one that is only within reach, as those of a base interpreter are."""
    python: PythonCode = PythonCode()
    places: tuple[Location, ...] = ()
    """Those of its rows."""
    code: tuple[str, ...] = ()
    """The vendors that those have code for, in libraries or in files of their own."""
    files: tuple[str, ...] = ()
    """Its libraries, as far as they bear on a GPU package."""
    gone: tuple[str, ...] = ()
    """Libraries that it lists, and that are not there."""
    overwritten: dict[str, str] = {}
    """Libraries that it lists, each with the package whose bytes are there."""
    lost: tuple[str, ...] = ()
    """The vendors that the overwritten libraries were for, as far as the two packages' names tell."""
    may_be_plugin: bool = False
    """It is a folder that no package lists, beside packages that may load it."""

    @property
    def title(self) -> str:
        return f"{self.name} {self.version}".strip()


class EnvironmentRecord(Struct, frozen=True, eq=False, kw_only=True, omit_defaults=True):
    """Packages that share a process, and the system around them."""

    prefix: str | None = None
    """The folder of a virtual or conda environment."""
    is_windows: bool = False
    is_image: bool = False
    is_planned: bool = False
    """It is what an installer would make, and so lies nowhere yet."""
    system: Literal["known", "bare", "unseen"] = "known"
    """A bare one has no C library, which is then taken for granted. Of an unseen one, nothing at all is known."""
    interpreter: str | None = None
    mapped: tuple[str, ...] = ()
    """What a running process has loaded already, or LD_PRELOAD will."""
    library_path: tuple[str, ...] = ()
    """LD_LIBRARY_PATH, or PATH on Windows."""
    cache: dict[str, str] = {}
    """The loader's, from a name to a path."""
    folders: tuple[str, ...] = ()
    """Where the loader looks last, or on Windows before PATH."""
    toolkit_folders: tuple[str, ...] = ()
    """Where a package that searches for itself looks last."""
    packages: tuple[PackageRecord, ...] = ()
    files: tuple[HostFile, ...] = ()

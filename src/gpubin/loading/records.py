"""What reading yields for judging: plain data that is the same for every GPU, and can be stored as JSON."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import msgspec
from msgspec import Struct

from gpubin import registry
from gpubin.errors import InputError
from gpubin.iterables import collected
from gpubin.loading.host import EnvironmentRecord
from gpubin.model import Kind, Location, Problem, Version, Versioned
from gpubin.packages.marker import Gap
from gpubin.vendors.history import History
from gpubin.vendors.interface import Image, Support
from gpubin.vendors.tools import Obstacle

VERSION = 1


class _Record(Struct, frozen=True, eq=False, kw_only=True, omit_defaults=True):
    """Compared by identity: two containers with the same images are still two."""


class ImageRecord(Image, frozen=True, kw_only=True, omit_defaults=True, cache_hash=True, gc=False):
    """Few are distinct, so what follows from one is worked out once."""

    vendor: str | None = None
    label: str | None = None
    """The target that its container gives, and its builder so meant, if the code itself says otherwise."""
    options: str | None = None
    """For code that is compiled at first use: the flags that its container keeps for the compiler."""
    obstacle: Obstacle | None = None
    """For such code: why no machine code can be put beside it."""

    @property
    def role(self) -> str:
        return registry.index().kinds[self.kind].role


class ContainerRecord(_Record, frozen=True, kw_only=True, gc=False):
    """Images of which one is loaded."""

    images: tuple[ImageRecord, ...] = ()
    sizes: tuple[int | None, ...] = ()
    """Of each image, decoded."""
    stored_bytes: int = 0
    searched: bool = False
    pooled: bool = False
    """Objects for one architecture each, among which the program itself chooses."""
    registered: bool = False
    """In a section of a library, whose runtime registers it. That section also shows that it awaits no link."""
    device_linked: bool = False
    is_string: bool = False
    """A module that the library keeps as text among its data."""
    is_bare: bool = False
    """In no container format, so the program hands it to the driver itself."""
    history: History | None = None
    is_small: bool = False
    """No more than the tables of an image with nothing in it might take."""
    is_empty: bool = False
    """Known to hold neither kernels nor data."""
    may_have_kernels: bool = True
    kernels: tuple[str, ...] = ()
    """The first few, if an image has been opened."""
    every_kernel: tuple[str, ...] | None = None
    needs_more_than: tuple[str, ...] | None = None
    """GPUs that lack instructions which its code uses. None if that was not searched."""

    @property
    def counts(self) -> bool:
        """Compilers leave a small empty container for each file with no device code."""
        return not (self.is_small and self.is_empty)

    def has_code_of(self, vendor: str) -> bool:
        return any(image.vendor == vendor for image in self.images)

    def built_for(self, vendor: str) -> list[tuple[Kind, str]]:
        """The kind and target of each image that a runtime could load before gpubin changed the container."""
        if self.history is None:
            own = (image for image in self.images if image.vendor == vendor)
            return [(image.kind, target) for image in own if (target := image.label or image.target)]
        index = registry.index()
        loadable = ((kind, target) for kind, target in self.history.images if index.kinds[kind].role != "link")
        return [(kind, target) for kind, target in loadable if index.vendor_of(target, kind) is index.vendors[vendor]]


class Removal(_Record, frozen=True, kw_only=True):
    """What a receipt says was pruned, where no container can: whole files, or code from before there were histories."""

    wanted: tuple[str, ...]
    """The GPUs or targets that it was pruned for."""
    removed: dict[str, str] | None
    """The kind of code, by target. None if that was not recorded."""
    of_whole_files: bool = False
    served: tuple[str, ...] = ()
    """The targets of the GPUs in `wanted`."""
    gaps: dict[str, Gap] | None = None
    """By GPU target: why some containers have nothing for it."""


class Provenance(_Record, frozen=True, kw_only=True):
    """A file or folder, the package that installed it, and what pruning took from it."""

    location: Location
    project: str | None = None
    version: str = ""
    removals: tuple[Removal, ...] = ()
    reinstall: str | None = None
    """The command that restores it, if gpubin has changed it."""

    @property
    def package(self) -> str | None:
        """As in `torch 2.14.1`."""
        return self.project and f"{self.project} {self.version}".strip()


class LibraryRecord(Provenance, frozen=True, kw_only=True, dict=True):
    """What gets one verdict: a file, or a set of files."""

    parts: tuple[Location, ...] = ()
    """The files and members that hold its code."""
    file_count: int = 1
    containers: tuple[ContainerRecord, ...] = ()
    unlinked: tuple[ContainerRecord, ...] = ()
    """Input for a device link, which no runtime loads."""
    is_set: bool = False
    """Files for one architecture each, among which a program chooses."""
    is_cache: bool = False
    """A compiler's cache, which is filled again on a miss, and so stops no GPU."""
    is_on_disk: bool = False
    """Whether a command can be given the file that it is in."""
    own_name: str | None = None
    needed: tuple[str, ...] = ()
    """The shared libraries that it links to."""
    stamps: tuple[ImageRecord, ...] = ()
    """Its smallest image of each kind, with all that this says about what it was built with."""

    @property
    def name(self) -> str:
        """What other libraries call it, which a copy under another name keeps."""
        return self.own_name or self.location.name

    def counted(self, vendor: str) -> Sequence[ContainerRecord]:
        return self._counted.get(vendor, ())

    @cached_property
    def _counted(self) -> dict[str | None, list[ContainerRecord]]:
        counting = (container for container in self.containers if container.counts)
        return collected((vendor, one) for one in counting for vendor in {image.vendor for image in one.images})

    @property
    def vendors(self) -> tuple[str, ...]:
        """Those whose GPUs it has something to load on."""
        return () if self.is_cache else tuple(vendor.name for vendor in registry.VENDORS if self.counted(vendor.name))

    def has_code_of(self, vendor: str) -> bool:
        return any(container.has_code_of(vendor) for container in (*self.containers, *self.unlinked))


class SupportRecord(Provenance, frozen=True, kw_only=True):
    vendor: str
    support: Support


class CompilerUser(Provenance, frozen=True, kw_only=True):
    """A library that compiles its kernels at run time, or the compiler itself."""

    vendor: str
    compiler: str = ""
    """The library that it links to for that, if any."""
    calls: tuple[str, ...] = ()
    """Its functions that give the results."""


class Damage(Provenance, frozen=True, kw_only=True):
    """A problem, at the location of the library that it lies in."""

    problem: Problem


class Soname(NamedTuple):
    """A shared library, whichever of its names it goes by: `libcudart.so.12` is also `libcudart.so.12.4.127`."""

    stem: str
    major: int | None


class InstalledRuntime(_Record, frozen=True, kw_only=True):
    vendor: str
    name: Soname
    release: Version | None = None


class Records(_Record, frozen=True, kw_only=True):
    version: int
    first_input: Provenance
    folders: tuple[str, ...] = ()
    """The inputs that are folders."""
    vendors: tuple[str, ...] = ()
    """Those that have code in it."""
    libraries: tuple[LibraryRecord, ...] = ()
    runtimes: tuple[InstalledRuntime, ...] = ()
    support: tuple[SupportRecord, ...] = ()
    compiler_users: tuple[CompilerUser, ...] = ()
    damage: tuple[Damage, ...] = ()
    environments: tuple[EnvironmentRecord, ...] = ()
    """Read only for the commands that judge packages."""


def images_in(containers: Iterable[ContainerRecord]) -> set[ImageRecord]:
    return {image for container in containers for image in container.images}


def to_json(records: Records) -> bytes:
    return msgspec.json.encode(records)


def from_json(data: bytes, name: str) -> Records:
    try:
        if (version := msgspec.json.decode(data, type=Versioned).version) != VERSION:
            raise InputError(f"{name}: this gpubin reads library records of version {VERSION}, not {version}")
        return msgspec.json.decode(data, type=Records)
    except msgspec.DecodeError as error:
        raise InputError(f"{name}: the library records are damaged ({error})") from None

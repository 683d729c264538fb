"""What a vendor, a container format and a kind of code each provide. The layers above ask only these records."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from msgspec import Struct

from gpubin import model
from gpubin.hosts.interface import Section
from gpubin.io.limits import Meter
from gpubin.io.pieces import Piece
from gpubin.io.span import Span
from gpubin.model import Cause, Contents, Debug, Detail, Fit, Gpu, Kernel, Kind, Loads, Location, Version
from gpubin.vendors.entry import Entry, Revision
from gpubin.vendors.tools import Listing, Precompiler, Run

if TYPE_CHECKING:
    from gpubin.vendors.machine import DriverAccess


class Signature(Struct, frozen=True):
    """How the search recognises a start among other bytes."""

    magic: bytes
    pattern: re.Pattern[bytes]
    """The magic number, and enough of what follows to reject most false hits before any parser runs."""


def signature(magic: bytes, following: bytes = b"") -> Signature:
    return Signature(magic, re.compile(re.escape(magic) + b"(?=" + following + b")", re.DOTALL))


class Bare(Struct, frozen=True):
    """A code object that no container surrounds."""

    entry: Entry
    relocatable: bool = False


class Finder(Struct, frozen=True):
    """One way in which the search finds bare objects."""

    signature: Signature
    read: Callable[[Span, Meter], Bare | None]
    """The object at the start of the span. None, or a `ReadError`, for a false hit."""
    deep: bool = False
    """So costly that it runs only with `--deep-search`."""
    lead_in: Callable[[bytes, bool], int | None] | None = None
    """For an object that can start before its signature: how many of the bytes before a hit belong to it, or None if
    they show a false hit. The flag says that they reach back to the start, or to the last object found."""


class CodeKind(Struct, frozen=True, eq=False, kw_only=True):
    name: Kind
    role: Literal["machine", "jit", "link", "other"]
    """Loaded as it is, compiled at first use, consumed by a device link, or with no published load rule."""
    extension: str = "bin"
    read: Callable[[Span, Detail, Meter], Contents] | None = None
    """None if its kernels cannot be read."""
    build: Callable[[Span, Entry, Meter], model.BuildInfo] | None = None
    debug: Callable[[Span, Entry, Meter], tuple[Debug | None, int]] | None = None
    """Only `debug` and `debug_bytes` of `build`, at almost no cost for a release build."""
    strip: Callable[[Span, Meter], bytes | str | None] | None = None
    """The object without its debug data, or a phrase for why it must keep that. None if there is nothing to gain."""
    as_file: Callable[[Span, bytes, Meter], Bare | None] | None = None
    """Given a file and its first 64 bytes: the object, if the file is one of this kind."""
    extent: Callable[[Span, Meter], int] | None = None
    """Where such a file's object ends, if more may follow it."""
    finders: tuple[Finder, ...] = ()
    starts_well: Callable[[bytes], bool] = lambda _: True
    """Whether the first 20 to 64 decoded bytes can be its start."""
    toolkit_from_start: Callable[[bytes], Version | None] | None = None
    """For a kind that records its toolkit: that version, from its first few kilobytes."""
    too_new_for: Callable[[Span, Sequence[str]], Sequence[str]] | None = None
    """Of some GPUs, oldest first: those that lack an instruction which the source of this code asked for."""
    own_target: Callable[[str, Callable[[int], bytes]], str] | None = None
    """Given a container's label for it, and a way to get its first bytes: the target that a loader goes by."""
    is_text: bool = False
    """Containers end it with NULs, which a file of its own does not have."""
    refusal: str | None = None
    """The driver's message when it is handed such an object for another GPU, with no container around it."""
    refusal_code: str | None = None
    undecodable: bool = False
    """Its bytes are handed out as stored."""
    listing: Callable[[Span, Kernel, str | None, Run], Listing] | None = None
    """The instructions of one of its kernels, given the target and a way to run the vendor's disassembler."""


class Reference(Struct, frozen=True):
    """What a library says about code that was moved out of it, into archives of their own."""

    vendor: str
    archive: str
    """The name of their format."""
    name: str
    search_paths: tuple[str, ...]


class Outsourcing(Struct, frozen=True):
    """How to tell that a library's containers were moved to an archive of some format."""

    marker: Callable[[Span, Sequence[Section]], Section | None]
    read: Callable[[Span], Reference]
    emptied_sections: frozenset[str]
    """These then hold only scraps."""
    search: Callable[[Reference, str], tuple[list[str], list[str]]]
    """Where the loader looks for a target's code: paths from the environment, and paths relative to the library."""
    replaced_by: Callable[[], str | None]
    """Names the setting of this environment, if any, that makes the loader ignore a library's own paths."""
    spellings: Callable[[str], list[str]]
    """The names under which the loader may ask for a target."""
    manifest_suffix: str
    read_manifest: Callable[[bytes], dict[str, str]]
    """The archive of each target, relative to the manifest. Raises `ValueError` if it is not one."""


class ContainerFormat(Struct, frozen=True, eq=False, kw_only=True):
    """Images of the same code for several targets, from which a runtime picks one."""

    name: str
    """As messages word it."""
    magic: bytes
    extent: Callable[[Span, Meter], int]
    entries: Callable[[Span, Meter], Iterator[Entry]]
    loaded_sections: tuple[str, ...] = ()
    link_sections: tuple[str, ...] = ()
    """Host sections whose containers await a device link."""
    link_symbol: re.Pattern[bytes] | None = None
    """The symbol that an object with such a container asks for, and that the result of its link defines."""
    link_mark: re.Pattern[bytes] | None = None
    """What a host file has only if it holds the result of such a link."""
    link_only: bool = False
    signature: Signature | None = None
    """With one, the search finds it anywhere, and reading can resume after a damaged one."""
    alignment: int = 8
    """The most that it ever needs in a section."""
    header_bytes: Callable[[Span, Meter], int] | None = None
    """How much is headers and tables. By default, everything but the images."""
    rewrite: Callable[[Span, Sequence[Entry], Revision, Meter], list[Piece]] | None = None
    """The container with images dropped, replaced, compressed again or added."""
    selects_by_label: bool = False
    """Whether `rewrite` can change only entries that have a label."""
    codecs: Callable[[Sequence["Image"]], Sequence[str]] | None = None
    """Given all the images of a library: the codecs that its runtime surely reads, best first. Without this, an entry
    can only be compressed again with the codec that it has."""
    registering_sections: tuple[str, ...] = ()
    """Host sections that hand containers to the runtime. A host file with none of them reads its containers itself."""
    comes_in_sets: bool = False
    """Whether programs keep one such file for each target, and choose among the files."""
    image_section_prefix: str | None = None
    """Objects may also hold each image in a section of its own, whose name starts with this."""
    from_image_sections: Callable[[Sequence[tuple[str, Span]]], Iterator[tuple[list[Entry], bool]]] | None = None
    """The entries of those sections, in groups, each with whether it awaits a device link."""
    outsourcing: Outsourcing | None = None
    """For an archive of code that was moved out of libraries. Each label then stands for one container."""


class Image(Struct, frozen=True):
    """What load rules need to know of one code object."""

    kind: Kind
    target: str | None
    version: str | None = None
    toolkit: Version | None = None
    codec: str = "none"
    grouped: bool = False
    """Whether it was compressed together with other images."""
    packaging: str | None = None
    """As in `Entry`."""
    registered: bool = False
    """Whether a runtime in its library registers it, as opposed to the program handing it to the driver."""


class DriverNeed(NamedTuple):
    at_least: int
    """A level of the vendor's `Software`. 0 if nothing is known."""
    exact: bool
    """False when the real floor may be higher."""
    cause: str
    error: str
    """What users see with an older driver."""


class Software(Struct, frozen=True, kw_only=True):
    """The driver or runtime that loads code. Its versions are whole numbers, called levels, that sort as they do."""

    name: str
    is_driver: bool
    """Whether its levels are driver branches, which `--driver` sets and `min_driver` shows."""
    spell: Callable[[int], str] = str
    installed: Callable[[Gpu], int | None]
    """The level that decides which code this machine loads."""
    need: Callable[[Image], DriverNeed]
    runtime_need: Callable[[Image], DriverNeed | None] = lambda _: None
    """What the runtime that came with the image needs. It fails first, so its message is the one that users see."""
    supporting: Callable[[str], tuple[int | None, int | None]] = lambda _: (None, None)
    """The first and the last level that support the GPU of this target."""
    doubt: Callable[[Gpu], str | None] = lambda _: None
    """Why this machine may load more than `installed` suggests."""
    bridge: Callable[[Gpu], str | None] = lambda _: None
    """A way to run newer code on this GPU without an update."""
    mismatch: Callable[[Gpu], "Finding | None"] = lambda _: None
    """Says so, if the GPU does not work with the software that it is said to have."""


class Finding(Struct, frozen=True, kw_only=True):
    """A verdict that does not come from a container's images."""

    verdict: Loads
    cause: Cause
    reason: str
    location: Location | None = None
    fix: str | None = None
    """For the builder."""
    workaround: str | None = None
    """For someone who cannot rebuild."""
    error: str | None = None
    floor: int | None = None
    """The oldest driver or runtime that would do."""


class Shelf(NamedTuple):
    """What one archive of moved code has for one target of a library."""

    archive: str
    target: str
    lacks: tuple[int, ...]
    """The numbers of the library's containers that only other archives or targets have."""


class Support(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a runtime needs beside the code, as far as names tell: a folder of indexes, or a compiler."""

    location: Location
    names: tuple[str, ...] = ()
    """The files in the folder."""
    owner: str = ""
    """The end of the folder's path, where that says whose it is."""
    releases: tuple[Version, ...] = ()
    """The oldest and the newest that the compiler may be."""
    shelves: tuple[Shelf, ...] = ()
    """For a library whose code was moved: those of each target, in the order in which the loader's paths reach them."""


class RuntimeNames(Struct, frozen=True, kw_only=True):
    """Regular expressions for lower-case names. A library's name here lacks `lib`, its version and its extension."""

    library: str
    """The runtime library, whose major version is that of its release."""
    compiler: str
    """The library that compiles at run time."""
    companions: str
    """Other libraries of a release, for programs that need only those."""
    package: str
    """Packages that hold the runtime library and are numbered as the releases are."""
    tag: str
    """What comes before a release's number in the name of a build for it."""


class Catalogue(Struct, frozen=True):
    """The GPUs that are known by name."""

    products: Sequence[model.Product]
    common: Sequence[str]
    """The names that the summary, and `check` with no GPU named, show."""
    more: Callable[[], Sequence[model.Product]] = tuple
    """Rarer products, which are read only when a name is not among the others."""
    ambiguous: Mapping[str, Sequence[str]] = {}
    """For a name that covers several architectures, the products that it can mean."""
    noise: Sequence[str] = ()
    """Regular expressions for the words of a name that never change the architecture."""
    series: Sequence[str] = ()
    """The words before a model number that people leave out."""


class Vendor(Struct, frozen=True, eq=False, kw_only=True):
    name: str
    """The value of `vendor` fields."""
    title: str
    platform: str
    kinds: tuple[CodeKind, ...]
    containers: tuple[ContainerFormat, ...] = ()
    runtime_names: RuntimeNames | None = None

    target_pattern: str
    """A regular expression for the start of any of its targets."""
    target_order: Callable[[str], tuple[object, ...]] = lambda target: (target,)
    architecture: Callable[[str], str] = lambda target: target
    """A target without its form and features, so that builds for one GPU compare equal."""
    generation: Callable[[str], str] = lambda target: target
    """The same for targets that are close kin, so that code for both is not yet general code."""
    is_newer: Callable[[str, str], bool] = lambda *_: False
    """Whether a target is for later GPUs than this one, where GPUs form a line."""
    home_gpu: Callable[[str], str] = lambda target: target
    """The GPU that a target is named after."""
    own_target: Callable[[str], str] = lambda device: device
    """The plain target that is named after a GPU."""
    built_targets: Callable[[str], Sequence[str]] = lambda _: ()
    """The targets that one lower-case word in a build system's list of architectures stands for."""
    kind_for: Callable[[str], Kind | None] = lambda _: None
    """The kind of code that a target stands for, if not the first of `kinds`. Snapshots record only targets."""
    conflict: Callable[[str, str], bool] = lambda listed, own: listed != own
    """Whether a container's target for an image contradicts the image's own."""

    catalogue: Callable[[], Catalogue]
    gpu_target: Callable[[str], str | None]
    """The GPU that a lower-case word such as `sm_90` stands for, when it is no product's name."""
    brands: tuple[str, ...] = ()
    """Words that do not matter in a product's name."""
    families: tuple[str, ...] = ()
    """Lower-case words for groups of its GPUs, after which files may be named."""
    spellings: Callable[[], Sequence[str]] = tuple
    """Names besides those of products, to suggest after a typing error."""
    local_gpus: Callable[[], tuple[list[Gpu], str]] | None = None
    """This machine's GPUs, and a clause that says why there are none."""
    driver: "Callable[[], DriverAccess] | None" = None
    """How to hand code to them."""

    fit: Callable[[Image, str], Fit]
    """Whether the image runs on the GPU of this target. An image for a device link fits if its result would."""
    dpkg_packaging: Callable[[Mapping[str, str], Mapping[str, str]], str | None] = lambda *_: None
    """The `packaging` of a Debian package's images, if its runtime has rules of its own. It is given the oldest version
    of each package that this one depends on, and the version of each that is installed."""
    is_specific: Callable[[str], bool] = lambda _: False
    """Whether a target may use instructions that its plain form lacks, so that a plain image is no stand-in."""
    tie_break: Callable[[str], bool] = lambda _: False
    """Among images that fit equally well, the runtime prefers those for which this is false."""
    settings: Callable[[str, Sequence[str]], list[str]] = lambda device, _: [device]
    """The GPU with each setting of the features that it leaves open and that code for these targets cares about."""
    software: Software | None = None
    occupancy: Callable[[Kernel, str, int | None, int], model.Occupancy | None] = lambda *_: None
    """Of machine code for a target, given a block size and dynamic shared memory. None where it is not known."""
    remoteness: Callable[[str, str], tuple[int, int]] = lambda *_: (0, 0)
    """Orders targets, so that those nearest to the GPU come first."""
    advice: Callable[[Sequence[str], str], str]
    """What to build, so that code for these targets runs on the GPU too."""
    build_flags: Callable[[str], str | None] = lambda _: None
    """The compiler's flags for a GPU, where `advice` may quote them."""
    other_build: Callable[[Sequence[str], str], str] = lambda _, device: f"for {device}"
    """Which build to look for, when one with these targets has nothing for the GPU."""
    workaround: Callable[[Sequence[str], Gpu], str | None] = lambda *_: None
    """How to run code for these targets on the GPU without rebuilding it, and at what risk."""
    no_image: Callable[[Gpu, bool], str]
    """The runtime's message when nothing fits. The flag says whether the code went through a device link."""
    support: Callable[[Sequence[Location]], Iterable[Support]] = lambda _: ()
    """What there is of that among all the files."""
    support_findings: Callable[[Sequence[Support], Sequence[Sequence[str]], Gpu], Iterable[Finding]] = lambda *_: ()
    """An index that the GPU needs and lacks, or a compiler that does not know it. It is given what each library that
    links to the compiler calls."""
    compiled_at_run_time: Callable[[str, Sequence[str], Sequence[Support], Gpu], Finding | None] = lambda *_: None
    """Given the compiler that a library links to, and its functions that it calls: whether the result loads."""
    compiles_twice: Callable[[Sequence[str]], bool] = lambda _: False
    """Whether a library with these calls gets only portable code from its compiler, which the driver must know."""
    interference: Callable[[Gpu, Sequence[Gpu]], Finding | None] = lambda *_: None
    """For a library that loads on a GPU of this machine: what its other GPUs, for which it has no code, do to that."""
    index_target: Callable[[str], str | None] = lambda _: None
    """For the name of a file that only describes the loose objects of one target: that target."""
    pruning_caveat: Callable[[Gpu], str | None] = lambda _: None
    """What can go wrong on a machine with this GPU once the code for all others is gone."""
    precompiler: Callable[[], Precompiler] | None = None
    """How to compile ahead of time what its driver would compile at first use."""

"""The records that every layer shares. They hold no file data, so they are cheap to keep and can be pickled."""

import re
from collections.abc import Callable
from typing import Annotated, Literal, TypeAlias

from msgspec import Struct, field, structs

Kind: TypeAlias = Literal[
    "cubin", "ptx", "relocatable-ptx", "ltoir", "tileir", "optixir", "amdgpu", "bitcode", "spirv", "sycl", "unknown"
]
FoundBy: TypeAlias = Literal["file", "section", "search"]
ProblemKind: TypeAlias = Literal["damaged", "unsupported", "limit", "unreadable", "mismatch", "missing", "crashed"]
Loads: TypeAlias = Literal["native", "jit", "partial", "none", "unknown"]
"""The five verdicts."""
REQUIREMENTS = ("native", "jit", "partial")
"""Those that can be named as the worst that passes."""
Cause: TypeAlias = Literal[
    "no-code", "jit", "driver", "no-rule", "settings", "pruned", "damaged", "wrong-vendor", "unlinked", "index",
    "compiler", "other-gpu", "missing-library", "unreachable-library", "missing-symbol", "overwritten", "cpu-build",
    "other-version", "refused", "crash", "hang", "load-error", "no-driver", "stub-driver", "container",
    "hidden-device", "machine",
]  # fmt: skip
"""Why a verdict is not `native`, or a package does not work."""
Debug: TypeAlias = Literal["none", "lineinfo", "full"]
Version: TypeAlias = tuple[int, int]
Triple: TypeAlias = tuple[int, int, int]
Progress: TypeAlias = Callable[[str], object]
Clues: TypeAlias = tuple[tuple[str, ...], ...]
"""For each glob, the words that a stored name must hold to match it."""


class Location(Struct, frozen=True):
    """A place in an input. Each offset says whose bytes it counts."""

    file: str
    member: str | None = None
    """The path inside a wheel or archive; nested ones are joined by `!`."""
    section: str | None = None
    offset: int | None = None
    """From the start of the member, or of the file when there is no member."""
    section_offset: int | None = None
    """From the start of the section."""
    decoded_offset: int | None = None
    """Set for a place inside compressed data: `offset` is then where the compressed stream starts."""

    def moved(self, distance: int) -> "Location":
        """The place `distance` bytes further on."""
        if self.decoded_offset is not None:
            return structs.replace(self, decoded_offset=self.decoded_offset + distance)
        in_section = None if self.section_offset is None else self.section_offset + distance
        return Location(self.file, self.member, self.section, (self.offset or 0) + distance, in_section)

    def inside(self, name: str) -> "Location":
        """The member `name` of the archive at this location."""
        return Location(self.file, name if self.member is None else f"{self.member}!{name}")

    @property
    def path(self) -> str:
        """The file and member as one string."""
        return self.file if self.member is None else f"{self.file}!{self.member}"

    @property
    def name(self) -> str:
        """Of the file or member, without its folders and archives."""
        return re.split(r"[/\\!]", self.path)[-1]

    @property
    def root(self) -> "Location | None":
        """The innermost archive around a member."""
        return None if self.member is None else Location(self.file, self.member.rpartition("!")[0] or None)

    @property
    def inner(self) -> str:
        """The path inside `root`, or else on disk."""
        return self.file if self.member is None else self.member.rpartition("!")[2]

    def __str__(self) -> str:
        text = self.path
        if self.section is not None:
            text += f": {self.section}+{self.section_offset or 0:#x}"
        elif self.offset is not None:
            text += f": offset {self.offset:#x}"
        if self.decoded_offset is not None:
            text += f": decoded offset {self.decoded_offset:#x}"
        return text


class Problem(Struct, frozen=True, omit_defaults=True):
    """Something that could not be read in full. The rest of the input still was."""

    location: Location
    kind: ProblemKind
    message: str
    room: int | None = None
    """For a range that does not fit: how many bytes there are from `location` on."""

    def __str__(self) -> str:
        return f"{self.location}: {self.message}"


class Versioned(Struct):
    """All that every version of a stored format has, so that a newer one can be told from damage."""

    version: int


class Param(Struct, frozen=True, gc=False):
    """One parameter in a kernel's argument buffer."""

    offset: int
    size: int
    hidden: bool = False
    """Filled in by the runtime, not by the caller."""
    name: str | None = None
    type: str | None = None
    """PTX's type (`u64`, `b8[24]`) or AMD's value kind (`global_buffer`). Cubins record none."""


class ConstantBank(Struct, frozen=True, gc=False):
    bank: int
    bytes: int


class VirtualRegisters(Struct, frozen=True, gc=False):
    type: str
    count: int


class Mix(Struct, frozen=True, gc=False):
    """How many instructions of each class a function holds. The counts are static, not of a run."""

    instructions: int
    tensor: int
    tma: int
    fp64: int
    atomic: int
    local: int
    unknown: int
    """Those with an opcode that is not in the tables, which may belong to any class."""


class Occupancy(Struct, frozen=True, kw_only=True):
    fraction: float
    """The share of a multiprocessor's warp or wave slots that the kernel can fill."""
    limited_by: tuple[str, ...]
    block: int
    """The block size that it was worked out for."""
    block_assumed: bool
    """Whether that came from neither the user nor the kernel's launch bounds."""
    blocks_per_sm: int | None = None
    waves_per_simd: int | None = None
    hint: str | None = None
    """The smallest change that would raise it, such as `8 fewer registers: 3 blocks`."""


class Use(Struct, frozen=True):
    """What the commands do with one field of a kernel. Every field is in rows, and every number can be sorted by."""

    label: str | None = None
    """With a label, snapshots hold the field and `diff` compares it, under this name."""
    rule: str | None = None
    """The kind of regression that its growth is."""
    column: str | None = None
    """Its title in the table of `kernels`."""
    optional_column: bool = False
    """The column is left out when no row has a value."""
    on_request: bool = False
    """Read only if asked for, and then left out of plain rows."""


# JSON leaves out a field that holds its plain default. With a factory the field stays, as null.
_UNKNOWN: None = field(default_factory=type(None))


class Kernel(Struct, frozen=True, gc=False, omit_defaults=True):
    """A kernel or device function in one code object. `None` means unknown or not applicable.

    This is the one table of kernel fields: rows, sorting, Parquet, snapshots and `diff` all follow from it.
    """

    name: str
    is_kernel: bool
    registers: Annotated[int | None, Use("registers", "registers", "regs")] = _UNKNOWN
    """AMD: VGPRs."""
    scalar_registers: Annotated[int | None, Use("SGPRs", column="sgprs", optional_column=True)] = _UNKNOWN
    accumulator_registers: Annotated[int | None, Use("AGPRs", "registers")] = _UNKNOWN
    stack_bytes: Annotated[int | None, Use("stack", "stack", "stack")] = _UNKNOWN
    dynamic_stack: Annotated[bool | None, Use("unbounded stack", "stack")] = _UNKNOWN
    shared_bytes: Annotated[int | None, Use("shared", "shared", "shared")] = _UNKNOWN
    spills: Annotated[int | None, Use("spills", "spills", "spills", optional_column=True)] = _UNKNOWN
    """Spilled vector and scalar registers together."""
    scalar_spills: Annotated[int | None, Use("SGPR spills")] = _UNKNOWN
    param_bytes: Annotated[int | None, Use("parameters", column="params")] = _UNKNOWN
    code_bytes: Annotated[int | None, Use("code", "code", "code")] = _UNKNOWN
    max_threads: Annotated[int | None, Use("max threads")] = _UNKNOWN
    required_threads: Annotated[Triple | None, Use("block")] = _UNKNOWN
    cluster_size: Annotated[Triple | None, Use("cluster")] = _UNKNOWN
    max_cluster_blocks: Annotated[int | None, Use("max cluster blocks")] = _UNKNOWN
    wavefront_size: Annotated[int | None, Use("wavefront")] = _UNKNOWN
    constant_banks: tuple[ConstantBank, ...] | None = _UNKNOWN
    virtual_registers: tuple[VirtualRegisters, ...] | None = _UNKNOWN
    params: Annotated[tuple[Param, ...] | None, Use(on_request=True)] = None
    code_hash: Annotated[str | None, Use("code hash", on_request=True)] = None
    spill_store_bytes: Annotated[int | None, Use("spill stores", "spills")] = _UNKNOWN
    spill_load_bytes: Annotated[int | None, Use("spill loads", "spills")] = _UNKNOWN
    static_shared_bytes: Annotated[int | None, Use("static shared", "shared")] = _UNKNOWN
    """Without the bytes that the compiler reserves."""
    barriers: int | None = _UNKNOWN
    masked_hash: Annotated[str | None, Use("masked hash", on_request=True)] = None
    """Read with `code_hash`. It leaves out the operands that only say where other code and data were placed."""
    mix: Annotated[Mix | None, Use("mix", on_request=True)] = None
    occupancy: Annotated[float | None, Use("occupancy", on_request=True)] = None
    limited_by: Annotated[tuple[str, ...] | None, Use(on_request=True)] = None
    blocks_per_sm: Annotated[int | None, Use(on_request=True)] = None
    waves_per_simd: Annotated[int | None, Use(on_request=True)] = None


class Detail(Struct, frozen=True):
    """What a kernel reader is asked for."""

    resources: bool = True
    """Without them a reader may leave out all but names, code sizes and hashes, where that saves time."""
    params: bool = False
    functions: bool = False
    code_hash: bool = False
    mix: bool = False
    occupancy: bool = False
    block: int | None = None
    """For occupancy. By default, each kernel's launch bounds."""
    dynamic_shared: int = 0
    runs_as: str | None = None
    """For occupancy: the target of the GPU that runs the code. By default, the code's own."""
    build: bool = False
    """Sets `Contents.debug` and `Contents.debug_bytes`."""
    clues: Clues | None = None
    """Kernels whose names these rule out may be left out."""


class BuildInfo(Struct, frozen=True):
    """How a code object was built. `None` means that it does not say."""

    toolkit: str | None = None
    build_flags: str | None = None
    debug: Debug | None = None
    register_cap: int | None = None
    """The limit that the flags set for the whole object."""
    sources: tuple[str, ...] = ()
    """The paths of the source files that it names."""
    debug_bytes: int | None = None
    """How many of its decoded bytes are debug data."""


class Contents(Struct):
    """What a kernel reader found in one code object."""

    target: str | None
    """The target that the object itself names."""
    kernels: list[Kernel]
    has_data: bool = False
    """Whether it defines device variables."""
    version: str | None = None
    """The PTX ISA version, or the AMD code object version."""
    toolkit: Version | None = None
    """The version of the CUDA toolkit that made a cubin."""
    relocatable: bool = False
    """Whether a cubin is input for a device link."""
    text_bytes: list[int] | None = None
    """For PTX, which has no code size: how much of the text each kernel takes."""
    debug: Debug | None = None
    debug_bytes: int = 0


class Product(Struct, frozen=True):
    name: str
    vendor: str
    target: str
    line: str
    source: str
    checked: str


class Instruction(Struct, frozen=True, gc=False):
    """One line of a kernel's disassembly."""

    address: int | None
    """From the start of the kernel. Code that is text has none."""
    text: str
    spill: bool = False
    labels: tuple[str, ...] = ()


class Gpu(Struct, frozen=True, omit_defaults=True):
    name: str
    vendor: str
    target: str
    """A compute capability such as `9.0`, or an AMD processor with the features that are known."""
    driver: int | None = None
    """The branch of NVIDIA's kernel driver."""
    release: Version | None = None
    """The CUDA version that the driver supports, or the ROCm release."""
    visible_as: int | None = None
    """For a GPU of this machine: its place among those of its vendor that programs see."""
    remark: str | None = None
    """What users should know about how it was detected, such as an override in their environment."""
    stated_release: Version | None = None
    """The release, if the user gave it. One that is detected says nothing about the runtime that a program brings."""


class Fit(Struct, frozen=True):
    """Whether one image can run on one GPU."""

    runs: bool | None
    """None when no published rule says."""
    why: str = ""
    """For an image that may not run: a clause that starts with its target."""
    distance: int = 0
    """Among images that run, the runtime prefers the smallest."""

"""The kernel metadata in a code object's notes: MessagePack since v3, YAML before.

Specification: https://llvm.org/docs/AMDGPUUsage.html#code-object-metadata
"""

import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from gpubin.errors import one_line
from gpubin.io.span import Span, align_up

Count = Annotated[int, Meta(ge=0, le=1 << 48)]
T = TypeVar("T")


def _dotted(name: str) -> str:
    return "." + name


class Argument(Struct, rename=_dotted, gc=False):
    offset: Count
    size: Count
    value_kind: str = ""
    name: str | None = None


class KernelNote(Struct, rename=_dotted, gc=False):
    """Hand-written assembly leaves some fields out. Those are unknown, not zero."""

    name: str
    symbol: str | None = None
    vgpr_count: Count | None = None
    sgpr_count: Count | None = None
    agpr_count: Count | None = None
    vgpr_spill_count: Count | None = None
    sgpr_spill_count: Count | None = None
    private_segment_fixed_size: Count | None = None
    group_segment_fixed_size: Count | None = None
    kernarg_segment_size: Count | None = None
    max_flat_workgroup_size: Count | None = None
    wavefront_size: Count | None = None
    uses_dynamic_stack: bool | None = None
    reqd_workgroup_size: tuple[Count, Count, Count] | None = None
    cluster_dims: tuple[Count, Count, Count] | None = None


class KernelNoteWithArguments(KernelNote, gc=False):
    args: tuple[Argument, ...] = ()


class TargetNote(Struct):
    target: str | None = msgspec.field(name="amdhsa.target", default=None)


class Note(TargetNote):
    # Leaving the arguments out of the type makes the decoder skip them, which is ten times quicker.
    kernels: tuple[KernelNote, ...] = msgspec.field(name="amdhsa.kernels", default=())


class NoteWithArguments(Note):
    kernels: tuple[KernelNoteWithArguments, ...] = msgspec.field(name="amdhsa.kernels", default=())


def unpack(span: Span, record: type[T], what: str) -> T:
    try:
        return msgspec.msgpack.decode(span.view(), type=record, strict=False)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError, MemoryError) as error:
        raise span.damage(f"{what} cannot be read ({error})") from None


_V2_FIELDS = {
    "NumVGPRs": ".vgpr_count",
    "NumSGPRs": ".sgpr_count",
    "NumSpilledVGPRs": ".vgpr_spill_count",
    "NumSpilledSGPRs": ".sgpr_spill_count",
    "PrivateSegmentFixedSize": ".private_segment_fixed_size",
    "GroupSegmentFixedSize": ".group_segment_fixed_size",
    "KernargSegmentSize": ".kernarg_segment_size",
    "MaxFlatWorkGroupSize": ".max_flat_workgroup_size",
    "WavefrontSize": ".wavefront_size",
    "IsDynamicCallStack": ".uses_dynamic_stack",
}


def unpack_v2(span: Span) -> list[KernelNoteWithArguments]:
    import yaml

    source = span.read().rstrip(b"\0")
    try:
        document = _yaml_document(source, span)
        kernels = [_from_v2(kernel) for kernel in document.get("Kernels") or ()]
        return msgspec.convert(kernels, list[KernelNoteWithArguments], strict=False)
    except (yaml.YAMLError, msgspec.ValidationError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise span.damage(f"metadata note cannot be read ({one_line(error)})") from None


def _yaml_document(source: bytes, span: Span) -> Any:
    """Built straight from the parser's events, since `yaml.load` takes several times the time and memory."""
    import yaml

    levels: list[list[Any]] = [[]]
    for event in yaml.parse(source, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
        if isinstance(event, yaml.ScalarEvent):
            levels[-1].append(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            levels.append([])
        elif isinstance(event, yaml.CollectionEndEvent):
            items = levels.pop()
            is_mapping = isinstance(event, yaml.MappingEndEvent)
            levels[-1].append(dict(zip(items[::2], items[1::2], strict=True)) if is_mapping else items)
        # The compiler writes no aliases and little nesting. Both multiply work.
        if len(levels) > 17 or isinstance(event, yaml.AliasEvent):
            raise span.damage("metadata note uses YAML aliases or deep nesting")
    if len(levels[0]) != 1:
        raise span.damage("metadata note is not one YAML document")
    return levels[0][0]


def _from_v2(kernel: Any) -> dict[str, Any]:
    properties = kernel.get("CodeProps") or {}
    # The writer leaves out these counts when they are zero.
    zeros = dict.fromkeys(("NumVGPRs", "NumSGPRs", "NumSpilledVGPRs", "NumSpilledSGPRs"), 0) if properties else {}
    fields = {_V2_FIELDS[key]: value for key, value in (zeros | properties).items() if key in _V2_FIELDS}
    arguments, offset = [], 0
    for argument in kernel.get("Args") or ():
        offset, size = align_up(offset, int(argument.get("Align", 1))), int(argument["Size"])
        kind = re.sub(r"(?<=.)(?=[A-Z])", "_", argument.get("ValueKind", "")).lower()
        arguments.append({".offset": offset, ".size": size, ".value_kind": kind, ".name": argument.get("Name")})
        offset += size
    required = (kernel.get("Attrs") or {}).get("ReqdWorkGroupSize")
    return fields | {".name": kernel["Name"], ".args": arguments, ".reqd_workgroup_size": required}

"""The fields of a kernel, as the commands see them. They are declared once, on `model.Kernel`."""

from collections.abc import Callable, Collection
from operator import attrgetter
from types import NoneType
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from msgspec import structs

from gpubin.model import Detail, Kernel, Mix, Occupancy, Use

# The kinds of kernel regression, worst first.
KERNEL_RULES = ("stack", "spills", "registers", "shared", "code")


class KernelField(NamedTuple):
    name: str
    type: Any
    """Of a known value."""
    use: Use


def is_record(kind: object) -> bool:
    return hasattr(kind, "__struct_fields__")


def _described(name: str, annotation: Any) -> KernelField:
    declared, use = get_args(annotation) if get_origin(annotation) is Annotated else (annotation, Use())
    choices = get_args(declared)
    return KernelField(name, choices[0] if NoneType in choices else declared, use)


KERNEL_FIELDS = {name: _described(name, annotation) for name, annotation in Kernel.__annotations__.items()}
ROW_FIELDS = tuple(name for name, field in KERNEL_FIELDS.items() if not field.use.on_request)
RECORD_LIST_FIELDS = tuple(name for name in ROW_FIELDS if any(map(is_record, get_args(KERNEL_FIELDS[name].type))))
COMPARED_FIELDS = tuple(name for name, field in KERNEL_FIELDS.items() if field.use.label)
# The fields that each rule watches. A flag comes first: no size compares with an unbounded one.
_FLAGS_FIRST = sorted(KERNEL_FIELDS.values(), key=lambda field: field.type is not bool)
WATCHED_FIELDS = {rule: tuple(field.name for field in _FLAGS_FIRST if field.use.rule == rule) for rule in KERNEL_RULES}
MIX_COUNTS = Mix.__struct_fields__
OCCUPANCY_FIELDS = ("occupancy", *(name for name in KERNEL_FIELDS if name in Occupancy.__struct_fields__))


def _mix_count(name: str) -> Callable[[Kernel], int | None]:
    def count(kernel: Kernel) -> int | None:
        mix = kernel.mix
        # Where no instruction was recognised, a count of 0 in a class says nothing.
        if mix is None or (0 < mix.instructions == mix.unknown and name not in ("instructions", "unknown")):
            return None
        return int(getattr(mix, name))

    return count


# Every number that kernels can be sorted or filtered by, and how to get it.
NUMBERS: dict[str, Callable[[Kernel], float | None]] = {
    **{name: attrgetter(name) for name, field in KERNEL_FIELDS.items() if field.type in (int, float)},
    **{name: _mix_count(name) for name in MIX_COUNTS},
}


def reading_for(names: Collection[str], detail: Detail) -> Detail:
    """`detail`, with the reading turned on that these numbers need."""
    mix, occupancy = (any(name in fields for name in names) for fields in (MIX_COUNTS, OCCUPANCY_FIELDS))
    return structs.replace(detail, mix=detail.mix or mix, occupancy=detail.occupancy or occupancy)


def row_fields(detail: Detail) -> tuple[str, ...]:
    """The fields of a row that was read with this detail."""
    return (*ROW_FIELDS, *("params",) * detail.params, *("mix",) * detail.mix, *OCCUPANCY_FIELDS * detail.occupancy)


SCAN_DETAIL = Detail(mix=True, occupancy=True)

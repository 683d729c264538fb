"""A row of a diff, and the rows about kernels: what differs, which regressions that is, and which cannot be judged."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from gpubin.analysis.snapshot.file import Record
from gpubin.fields import WATCHED_FIELDS
from gpubin.model import Mix


class Change(Struct, frozen=True, kw_only=True):
    change: str
    library: str | None = None
    target: str | None = None
    name: str | None = None
    old: Any = None
    new: Any = None
    regressions: tuple[str, ...] = ()
    """The kinds of regression that this is, by their `fail_on` names."""
    losses: tuple[dict[str, Any], ...] = ()
    """For a lost GPU: each `library`, with the `count` of kernels that stop loading and the first few `kernels`."""
    undecided: tuple[str, ...] = ()
    """The kinds of regression that it may be, as far as the bytes tell."""


Weighed = tuple[Change, float]
"""With the size of its worst regression."""


Values: TypeAlias = dict[str, Any]


def _growth(field: str) -> Callable[[Values, Values], float | None]:
    return lambda old, new: None if None in (old.get(field), new.get(field)) else new[field] - old[field]


def _in_mix(values: Values, name: str) -> int | None:
    return values["mix"][name] if values.get("mix") else None


def _spilled(values: Values) -> int | None:
    # Where the compiler does not record spills, a kernel with no stack still has nowhere to put them.
    has_no_stack = values.get("stack_bytes") == 0 and values.get("scalar_registers") is None
    return 0 if values.get("spills") is None and has_no_stack else values.get("spills")


def _more_spills(old: Values, new: Values) -> float | None:
    before, after = _spilled(old), _spilled(new)
    if after == 0:
        return 0
    if before is None or after is None:
        return None
    return max(after - before, *(_growth(field)(old, new) or 0 for field in WATCHED_FIELDS["spills"]))


def _more_shared(old: Values, new: Values) -> float | None:
    own = _growth("static_shared_bytes")(old, new)
    return _growth("shared_bytes")(old, new) if own is None else own


def _lost_tensor(old: Values, new: Values) -> float | None:
    before, after = _in_mix(old, "tensor"), _in_mix(new, "tensor")
    return 0 if before == 0 or after else None if before is None or after is None else before


def _more_fp64(old: Values, new: Values) -> float | None:
    before, after = _in_mix(old, "fp64"), _in_mix(new, "fp64")
    return 0 if after == 0 else None if before is None or after is None else after - before


def _watched(rule: str) -> Callable[[Values, Values], float]:
    return lambda old, new: max(_growth(field)(old, new) or 0 for field in WATCHED_FIELDS[rule])


# Worst first. Each says by how much a kernel got worse, or None if the bytes do not tell.
MEASURES: dict[str, Callable[[Values, Values], float | None]] = {rule: _watched(rule) for rule in WATCHED_FIELDS}
MEASURES |= {"spills": _more_spills, "shared": _more_shared}
MEASURES |= {"tensor": _lost_tensor, "fp64": _more_fp64, "occupancy": lambda old, new: _growth("occupancy")(new, old)}
MEASURES["code"] = MEASURES.pop("code")


def _values(record: Record, fields: Sequence[str]) -> Values:
    values = dict(zip(fields, record[1:], strict=True))
    if values.get("mix"):
        values["mix"] = dict(zip(Mix.__struct_fields__, values["mix"], strict=False))
    return values


def _same_code(old: Values, new: Values) -> bool:
    field = "masked_hash" if old.get("masked_hash") and new.get("masked_hash") else "code_hash"
    return old.get(field) == new.get(field)


def _differing(old: Values, new: Values) -> Iterator[str]:
    def same(field: str) -> bool:
        return old.get(field) is not None and old.get(field) == new.get(field)

    same_code = _same_code(old, new)
    # The masked hash also covers a kernel's literals, so it is named only where the code's own bytes are equal.
    incidental = {"masked_hash", "code_hash"} if same_code else set() if same("code_hash") else {"masked_hash"}
    if same("static_shared_bytes"):
        incidental.add("shared_bytes")
    if same_code:
        # One release of gpubin, or of the compiler, may record what another does not.
        optional = ("spills", "spill_store_bytes", "spill_load_bytes", "mix", "occupancy")
        incidental |= {field for field in optional if None in (old.get(field), new.get(field))}
    if same_code and "masked_hash" not in old:
        # Version 1 gave relocatable code no stack, and did not tell the reserved shared memory from the kernel's own.
        incidental |= {"stack_bytes"} if 0 in (old["stack_bytes"], new["stack_bytes"]) else set()
        incidental |= {"shared_bytes"} if {old["shared_bytes"], new["shared_bytes"]} == {0, 1024} else set()
    return (field for field in old if old[field] != new[field] and field not in incidental)


def kernel_change(
    library: str | None, name: str, was: Record | None, now: Record | None, fields: Sequence[str]
) -> Weighed | None:
    """None if the two builds are identical."""
    if was is None or now is None:
        return _added_or_removed(library, name, was or now or (), fields, added=was is None)
    old, new = _values(was, fields), _values(now, fields)
    old["target"], new["target"] = was[0], now[0]
    differing = list(_differing(old, new))
    if not differing:
        return None
    sizes = {rule: measure(old, new) for rule, measure in MEASURES.items()}
    worse = {rule: size for rule, size in sizes.items() if size and size > 0}
    if not {"shared_bytes", "static_shared_bytes"} & set(differing):
        worse.pop("shared", None)
    # Only machine code has resources to judge, and the same code has the same ones.
    can_differ = new.get("code_bytes") is not None and not _same_code(old, new)
    undecided = tuple(rule for rule, size in sizes.items() if size is None and can_differ)
    before, after = ({field: side[field] for field in differing} for side in (old, new))
    row = Change(change="kernel-changed", library=library, target=now[0], name=name, old=before, new=after)
    return replace(row, regressions=tuple(worse), undecided=undecided), next(iter(worse.values()), 0)


def _added_or_removed(library: str | None, name: str, record: Record, fields: Sequence[str], *, added: bool) -> Weighed:
    values = _values(record, fields)
    known = {field: value for field, value in values.items() if value is not None and field != "masked_hash"}
    row = Change(change="kernel-added" if added else "kernel-removed", library=library, target=record[0], name=name)
    if not added:
        return replace(row, old=known), 0
    # Any new kernel has registers and code. Only stack and spills are something that it should not have.
    sizes = {rule: max(known.get(field, 0) for field in WATCHED_FIELDS[rule]) for rule in ("stack", "spills")}
    worse = {rule: size for rule, size in sizes.items() if size}
    undecided = ("spills",) if "code_bytes" in known and _spilled(values) is None else ()
    return replace(row, new=known, regressions=tuple(worse), undecided=undecided), next(iter(worse.values()), 0)

"""The answer of `diff`, for people: on a terminal, or as a comment on a pull request."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from gpubin.analysis.diff.diff import Change, Diff
from gpubin.analysis.diff.worse import worse_kernels
from gpubin.analysis.kernel.asmdiff import AsmDiff
from gpubin.cli.output import formats, table, terminal
from gpubin.fields import COMPARED_FIELDS, KERNEL_FIELDS, WATCHED_FIELDS
from gpubin.inventory.names import readable_name, template_name
from gpubin.inventory.select import target_order
from gpubin.io.units import counted, format_size, listed
from gpubin.iterables import grouped

_LOSSES_SHOWN, _MOVES_SHOWN = 4, 3
INCOMPLETE = "a side could not be read in full, so nothing is reported as missing from it"
UNDECIDED = "a side does not record it, as with a snapshot of an earlier version or spills from before CUDA 12.6"
# The watched fields first, worst first. A hash is no figure to show: it stands behind "different code".
_IN_ORDER = [KERNEL_FIELDS[name] for name in chain(*WATCHED_FIELDS.values(), COMPARED_FIELDS)]
_FIELD_NAMES = {field.name: field.use.label for field in _IN_ORDER if field.type is not str}
_STYLES = {"-": "red", "+": "green", "@": "cyan"}


def show(
    result: Diff, form: str, top: int, flag_for_all: str, longest_name: int | None = None, *, by_gpu: bool = False
) -> None:
    kernels = [row for row in result.rows if row.change.startswith("kernel-")]
    # Whatever failed the run, or kept it from a verdict, must be on the screen.
    failed, undecided = set(result.failed), set(result.undecided)
    kernels.sort(key=lambda row: failed.isdisjoint(row.regressions) if failed else undecided.isdisjoint(row.undecided))
    several = len({row.library for row in result.rows if row.library}) > 1
    shown = [_kernel_line(row, with_library=several) for row in kernels[: top or None]]
    shown = [line | {"kernel": terminal.cut(line["kernel"], longest_name)} for line in shown]
    hidden = len(kernels) - len(shown)
    more = f"and {counted(hidden, 'more kernel')} ({flag_for_all} shows all)" if hidden else ""
    (_show if form == "table" else _show_markdown)(list(_headlines(result, by_gpu)), shown, more)


def _headlines(result: Diff, by_gpu: bool) -> Iterator[tuple[str, str]]:
    def rows(change: str) -> list[Change]:
        return [row for row in result.rows if row.change == change]

    def clauses(**named: Sequence[Any]) -> str:
        return "; ".join(f"{word} {listed(names, 12)}" for word, names in named.items() if names)

    # A pull-request comment is standard output alone, where "unchanged" would otherwise stand unqualified.
    if result.problems:
        yield "Warning", INCOMPLETE
    sizes = [
        f"{'download' if row.name == 'download_bytes' else 'on disk'} {format_size(row.old)} -> {format_size(row.new)} "
        f"({'+' if row.new > row.old else ''}{format_size(row.new - row.old)}, "
        f"{row.new / max(row.old, 1) - 1:+.1%})"
        for row in rows("size-changed")
    ]
    yield "Size", "; ".join(sizes) or "unchanged"
    words = {"added": "added", "removed": "removed", "emptied": "no GPU code left in"}
    if libraries := clauses(**{words[word]: [row.name for row in rows(f"library-{word}")] for word in words}):
        yield "Libraries", libraries
    targets = ([row.target for row in rows(f"target-{word}")] for word in ("added", "removed"))
    added, removed = (sorted(own, key=target_order) for own in targets)
    yield "Targets", clauses(added=added, removed=removed) or "unchanged"
    lost, gained, changed = (_gpu_moves(rows(f"gpu-{word}")) for word in ("lost", "gained", "changed"))
    yield "GPUs", clauses(lost=lost, gained=gained, changed=changed) or "unchanged"
    yield from _losses(rows("gpu-lost"))
    floors = [f"{_value(row.old)} -> {_value(row.new)} on {row.name}" for row in rows("driver-changed")]
    versions = dict.fromkeys(f"PTX version {row.old} -> {row.new}" for row in rows("ptx-version-changed"))
    yield "Driver", "; ".join([*(floors or ["floor unchanged"]), *versions])
    if debug := [f"{posixpath.basename(row.library or '')} ({row.old} -> {row.new})" for row in rows("debug-changed")]:
        yield "Debug", listed(debug, 4)
    scope = " as they load" if by_gpu else " on the targets in both" if added or removed else ""
    yield "Kernels", ", ".join(f"{count:,} {word}" for word, count in result.kernels.items()) + scope
    if worse := "; ".join(worse_kernels(result.rows)):
        yield "Worse", worse
    if result.failed:
        yield "Failed", ", ".join(result.failed)
    if result.undecided:
        yield "Unknown", f"{', '.join(result.undecided)}: {UNDECIDED}"


def _losses(rows: list[Change]) -> Iterator[tuple[str, str]]:
    """A line for each library, the worst first."""
    pairs = sorted(((row, loss) for row in rows for loss in row.losses), key=lambda pair: -pair[1]["count"])
    libraries = grouped(pairs, lambda pair: pair[1]["library"])
    for library, found in list(libraries.items())[:_LOSSES_SHOWN]:
        most = found[0][1]
        bound = "up to " if found[-1][1]["count"] < most["count"] else ""
        what = bound + counted(most["count"], "kernel") if most["kernels"] else "its code"
        names = dict.fromkeys(terminal.cut(template_name(name), 60) for name in most["kernels"])
        examples = f": {', '.join(names)}" + (", ..." if most["count"] > len(names) else "") if names else ""
        yield "Lost", f"{posixpath.basename(library)}, {what} on {listed([row.name for row, _ in found], 4)}{examples}"
    if len(libraries) > _LOSSES_SHOWN:
        yield "Lost", f"kernels of {len(libraries) - _LOSSES_SHOWN:,} more (--format json lists every library)"


def _gpu_moves(rows: list[Change]) -> list[str]:
    """A library is named where the verdict of the whole hides what happened to it."""
    found = []
    for place, row in enumerate(rows):
        is_repeated = place and rows[place - 1].library == row.library
        where = "" if not row.library else " there" if is_repeated else f" in {posixpath.basename(row.library)}"
        found.append(f"{row.name} ({row.target}: {row.old} -> {row.new}{where})")
    return found


def _moves(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    """What moved, the most telling first. A figure that another one spells out is left out."""
    if "target" in new:
        yield f"{old['target']} -> {new['target']}"
        # Portable code has few figures, and the rest would all read as unknown.
        new = {field: value for field, value in new.items() if None not in (value, old[field])}
    hidden = {"mix", "occupancy", *(["spills", "spill_load_bytes"] if "spill_store_bytes" in new else [])}
    if "shared_bytes" in new:
        hidden.add("static_shared_bytes")
    shown = (field for field in _FIELD_NAMES if field in new and field not in hidden)
    moves = {field: f"{_FIELD_NAMES[field]} {_value(old[field])} -> {_value(new[field])}" for field in shown}
    counts = {name: (old["mix"][name], count) for name, count in (new.get("mix") or {}).items() if old["mix"]}
    mix = {name: f"{name} {was:,} -> {now:,}" for name, (was, now) in counts.items() if was != now}
    yield from (mix.pop(name) for name in ("tensor", "fp64") if name in mix and 0 in counts[name])
    yield from (moves.pop(field) for rule in ("stack", "spills") for field in WATCHED_FIELDS[rule] if field in moves)
    if None not in (old.get("occupancy"), new.get("occupancy")):
        yield f"occupancy {old['occupancy']:.0%} -> {new['occupancy']:.0%}"
    yield from moves.values()
    yield from (text for name, text in mix.items() if name not in ("instructions", "unknown"))


def _kernel_line(row: Change, *, with_library: bool) -> dict[str, Any]:
    if row.change == "kernel-changed":
        moves = list(_moves(row.old, row.new))
        what = ", ".join(moves[:_MOVES_SHOWN]) + (", ..." if len(moves) > _MOVES_SHOWN else "") or "different code"
    else:
        new = row.new or {}
        costs = [f"{_FIELD_NAMES[field]} {new[field]:,}" for field in ("stack_bytes", "spills") if new.get(field)]
        what = ", ".join([row.change.removeprefix("kernel-"), *costs])
    line = {"target": row.target, "change": what, "kernel": readable_name(row.name or "")}
    return {"library": posixpath.basename(row.library or "")} | line if with_library else line


def _value(value: Any) -> str:
    if value is None:
        return "unknown"
    return ("no", "yes")[value] if isinstance(value, bool) else f"{value:,}" if isinstance(value, int) else str(value)


def _show(headlines: list[tuple[str, str]], kernels: list[dict[str, Any]], more: str) -> None:
    for label, text in headlines:
        terminal.say_wrapped(text, f"{label:<11}", "red" if label == "Failed" else None)
    if kernels:
        terminal.say()
        table.write_table(kernels, list(kernels[0]))
    if more:
        terminal.say(more)


def _show_markdown(headlines: list[tuple[str, str]], kernels: list[dict[str, Any]], more: str) -> None:
    lines = [f"- **{label}:** {formats.markdown_text(text.replace('->', '→'))}\n" for label, text in headlines]
    terminal.write("".join(["### GPU code changes\n\n", *lines]).encode())
    if kernels:
        terminal.write(b"\n")
        # A comment has a size limit, and one C++ name can take a good part of it.
        for row in kernels:
            row.update(change=row["change"].replace("->", "→"), kernel=terminal.cut(row["kernel"], 120))
        formats.write_rows("markdown", kernels, list(kernels[0]))
    if more:
        terminal.write(f"\n{more}\n")


def show_asm(diffs: Iterable[AsmDiff], form: str, left_out: Sequence[str] = ()) -> None:
    """`left_out` has the other targets on which the code changed."""
    changed = None
    for changed in diffs:
        if form == "markdown":
            # A name from the input must not close the fence.
            lines = [line.replace("````", "` ```") for line in changed.lines or ()]
            for line in ["", formats.markdown_text(_heading(changed)), *(lines and ["", "````diff", *lines, "````"])]:
                terminal.say(line)
        else:
            terminal.say_heading(_heading(changed))
            for line in changed.lines or ():
                terminal.say(line, _STYLES.get(line[:1]))
    if changed is None:
        terminal.say()
        terminal.say("No instructions to compare: no matching kernel is in both builds with different code.")
    elif left_out:
        terminal.say()
        text = f"The code also changed on {listed(left_out, 12)}. --gpu or --target selects others."
        terminal.say_wrapped(formats.markdown_text(text) if form == "markdown" else text, style="dim")


def _heading(changed: AsmDiff) -> str:
    if changed.lines is None:
        outcome = "could not be disassembled"
    elif changed.lines:
        signs = [line[:1] for line in changed.lines]
        outcome = f"{signs.count('-'):,} removed, {signs.count('+'):,} added"
    else:
        outcome = "the same instructions, apart from addresses and scheduling"
    name = readable_name(changed.name)
    targets = " -> ".join(dict.fromkeys(target or "an unknown target" for target in changed.targets))
    return f"{name} on {targets} in {changed.library}: {outcome}"

"""The answer of `check`, for people: a line for each GPU, then only what is wrong, each story told once."""

import os
from collections.abc import Sequence

from gpubin.analysis.check import remarks
from gpubin.analysis.check.result import Check, Explanation, Unmet, Verdict, are_installed, beyond_rows, explanations
from gpubin.analysis.check.stories import Story, deciding_on, details, headline, is_worth_telling, stake, stories_of
from gpubin.cli.output import formats, packages, table, terminal
from gpubin.cli.output.table import Column
from gpubin.io.units import counted, listed
from gpubin.iterables import grouped

_STYLES = {"native": "green", "jit": "cyan", "partial": "yellow", "none": "red", "unknown": "yellow"}
_STORIES_SHOWN, _PACKAGES_SHOWN, _GPUS_EXPLAINED = 4, 5, 3


def name_of(row: Verdict | Unmet, paths: Sequence[str]) -> str:
    """Without the input's name, and without the way down to an environment's packages."""
    name = table.short_library_name(row, paths)
    return name.rpartition(f"-packages{os.sep}")[2] or name


def show(result: Check, paths: Sequence[str], *, expected: Sequence[str] | None, everything: bool) -> None:
    deciding = [told for told in explanations(result) if told.row.decides]
    # With no GPU that works, that is the verdict.
    for finding in (finding for finding in result.findings if not finding.gpus):
        packages.show_cause(finding, result)
        terminal.say()
    for whole in result.gpus:
        own = deciding_on(whole, result)
        terminal.say_wrapped(headline(whole, own, result.packages, result.gpus), style=_STYLES[whole.verdict])
    if expected:
        lacking = counted(len(result.unmet), "library")
        verdict = f"not met by {lacking}" if result.unmet else "met by every container with kernels"
        terminal.say_wrapped(f"expected {' '.join(expected)}: {verdict}", style="red" if result.unmet else "green")
        list_unmet(result.unmet, paths, everything)

    failures, is_installed = set(result.failures), are_installed(result.packages)
    worth = [told for told in deciding if told.row in failures or is_worth_telling(told)]
    if is_installed:
        packages.show_lines(result)
    causes = result.findings if is_installed and not everything else beyond_rows(result)
    packages.show_causes([finding for finding in causes if finding.gpus], result, everything=everything)
    stories = stories_of(worth if everything or not is_installed else ())
    shown = stories if everything else stories[:_STORIES_SHOWN]
    for story in shown:
        _tell(story, paths, everything)
    if untold := [own[0].row for story in stories[len(shown) :] for own in story]:
        names = listed([os.path.basename(name_of(row, paths)) for row in untold], 3)
        terminal.say()
        terminal.say_wrapped(f"Other trouble, which --all shows: {names}")
    if everything:
        _list_all(result, paths)
    closing = remarks.about_packages(result, everything=everything)
    if is_installed and not (everything or result.findings) and worth:
        names = listed((os.path.basename(name_of(told.row, paths)) for told in worth), 3)
        closing.append(f"Compiling {names} at first use can take minutes; --all shows how to do it once.")
    closing += remarks.about_libraries(result, stories, everything=everything) if everything or not is_installed else ()
    if closing:
        terminal.say()
        for line in closing:
            terminal.say_wrapped(line, style="dim")


def _tell(story: Story, paths: Sequence[str], everything: bool) -> None:
    # The package with the most at stake leads: that is the one to replace, and the others often come with it.
    by_package = grouped(sorted(story, key=stake), lambda own: own[0].row.package or table.library_name(own[0].row))
    groups = list(by_package.values())
    lead = groups[0][0]
    terminal.say()
    terminal.say_wrapped(f"On {', '.join(told.row.gpu for told in lead)}:", style="bold")
    _name(groups[0], paths, everything)
    for label, values in details(lead if everything else lead[:_GPUS_EXPLAINED]).items():
        for place, value in enumerate(dict.fromkeys(filter(None, values))):
            terminal.say_wrapped(value, f"{'':11}{'' if place else label + ':':<9}")
        if label == "to run":
            _offer([told for own in groups[0] for told in own], everything)
            for command in dict.fromkeys(filter(None, (told.row.find for told in lead))):
                terminal.say(f"{'':11}{'to find:':<9}{command}")
    shown = groups if everything else groups[:_PACKAGES_SHOWN]
    for group in shown[1:]:
        _name(group, paths, everything)
    if hidden := sum(map(len, groups[len(shown) :])):
        terminal.say(f"{'':11}and {counted(hidden, 'more library')}, which --all shows")


def _offer(explained: list[Explanation], everything: bool) -> None:
    """Each command keeps to one line, however long, so that it can be pasted."""
    commands = list(dict.fromkeys(told.row.command for told in explained if told.offer))
    shown = commands if everything else commands[:_GPUS_EXPLAINED]
    for command in shown:
        terminal.say(f"{'':20}{command}")
    if hidden := len(commands) - len(shown):
        terminal.say(f"{'':20}and {counted(hidden, 'more command')}, which --all shows")


def _name(group: Story, paths: Sequence[str], everything: bool) -> None:
    first, *others = (own[0].row for own in group)
    names = [name_of(first, paths), *(os.path.basename(name_of(row, paths)) for row in others)]
    text = listed(names, len(names) if everything else 2) + (f"  (from {first.package})" if first.package else "")
    terminal.say_wrapped(text, f"  {first.verdict:<9}")


def list_unmet(unmet: Sequence[Unmet], paths: Sequence[str], everything: bool) -> None:
    shown = unmet if everything else unmet[:_PACKAGES_SHOWN]
    for library in shown:
        terminal.say_wrapped(f"{name_of(library, paths)}: {library.reason}", "  ")
    if len(shown) < len(unmet):
        terminal.say(f"  and {len(unmet) - len(shown):,} more, which --all shows")


def _list_all(result: Check, paths: Sequence[str]) -> None:
    lines = [
        formats.as_row(row) | {"library": name_of(row, paths) + ("" if row.decides else " (does not count)")}
        for row in result.rows
    ]
    how = [Column("uses", "uses", " ".join), Column("driver", "min_driver", optional=True)]
    where = [table.number("variants", "variants"), Column("library", "library", elastic=True)]
    terminal.say()
    table.write_table(lines, [Column("GPU", "gpu"), "verdict", *how, *where])

"""The answer of `check` about installed packages: a line for each, and a block for each root cause."""

from collections.abc import Sequence

from gpubin.analysis.check.result import Check, RootCause
from gpubin.analysis.check.stories import cause_details, cause_title, package_remark
from gpubin.cli.output import terminal
from gpubin.io.units import counted, listed
from gpubin.iterables import grouped

_STYLES = {"works": None, "fails": "red", "unknown": "yellow"}
_CAUSES_SHOWN, _WIDEST_NAME = 4, 32


def _gpu_count(result: Check) -> int:
    return len({(whole.gpu, whole.gpu_target) for whole in result.gpus})


def show_lines(result: Check) -> None:
    environments, gpus = {one.environment for one in result.packages} - {None, "/"}, _gpu_count(result)
    width = min(max(len(one.package) for one in result.packages), _WIDEST_NAME)
    terminal.say()
    for (package, environment), own in grouped(result.packages, lambda one: (one.package, one.environment)).items():
        # What fails on some GPUs works on the rest, and that goes without saying.
        status = next(status for status in ("fails", "unknown", "works") if any(one.status == status for one in own))
        worst = [one for one in own if one.status == status]
        clauses = [f"on {listed((one.gpu for one in worst), 6)}"] * (len(worst) < gpus)
        clauses += [f"in {environment}"] * (environment in environments and len(environments) > 1)
        remark = "; ".join(filter(None, [*clauses, package_remark(worst)]))
        start = f"  {status:<9}{package:<{width}}  "
        terminal.say_wrapped(remark, start, _STYLES[status]) if remark else terminal.say(
            start.rstrip(), _STYLES[status]
        )


def show_cause(finding: RootCause, result: Check) -> None:
    terminal.say_wrapped(f"{cause_title(finding, _gpu_count(result))}:", style="bold")
    for label, text in cause_details(finding).items():
        # A command keeps to one line, however long, so that it can be pasted.
        start = f"  {label + ':':<9}"
        terminal.say(start + text) if label in ("run", "to find") else terminal.say_wrapped(text, start)


def show_causes(findings: Sequence[RootCause], result: Check, *, everything: bool) -> None:
    shown = findings if everything else findings[:_CAUSES_SHOWN]
    for finding in shown:
        terminal.say()
        show_cause(finding, result)
    if hidden := len(findings) - len(shown):
        terminal.say()
        terminal.say(f"And {counted(hidden, 'more cause')}, which --all shows.")

"""Will this load on that GPU? Read the records, judge them, and put the judgements into words."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import cast

from msgspec import structs

from gpubin import registry
from gpubin.analysis.cached import opened_with_cache
from gpubin.analysis.check import expect as expectations
from gpubin.analysis.check.answer import Question, answer
from gpubin.analysis.check.environment import active_environment
from gpubin.analysis.check.ignore import Waivers
from gpubin.analysis.check.judgement import Judgement
from gpubin.analysis.check.result import Check
from gpubin.analysis.check.rounds import read_and_judge
from gpubin.errors import UsageError
from gpubin.inventory.binary import Binary, Inputs
from gpubin.inventory.select import Patterns, split_list
from gpubin.io.output import StrPath
from gpubin.loading.gpus import Drivers, common_gpus, resolve, with_software
from gpubin.loading.linking.reader import with_environments
from gpubin.loading.reader import vendors_in
from gpubin.loading.recall import RecallingReader
from gpubin.loading.records import LibraryRecord
from gpubin.loading.soundness import Verifier
from gpubin.model import REQUIREMENTS, Gpu, Loads

PROBE_SECONDS, _LONGEST_PROBE = 30, 86_400


def check(
    source: Inputs | Binary | None = None,
    gpu: Patterns = None,
    *,
    package: Patterns = None,
    driver: Drivers = None,
    cuda: str | None = None,
    rocm: str | None = None,
    require: str = "jit",
    strict: bool = False,
    expect: Patterns = None,
    ignore: Patterns = None,
    verify: bool = False,
    probe: bool = False,
    probe_timeout: float = PROBE_SECONDS,
    cache: bool = True,
    cache_dir: StrPath | None = None,
) -> Check:
    """Judge each package and library on each GPU: by default, on the common GPUs of the vendors whose code is there.

    With no source it judges the active environment, by default on this machine's GPUs. With `expect` and no `gpu` it
    only checks that list. `probe` then tries it on this machine, and so runs the libraries' code.
    """
    worst = required(require)
    expected = {} if expect is None else expectations.parse(expect)
    if source is None:
        source, gpu = active_environment(), gpu or (None if expected else "local")
    releases, waivers = {"cuda": cuda, "rocm": rocm}, Waivers(ignore)
    if not 0 < probe_timeout <= _LONGEST_PROBE:
        raise UsageError(
            f"the probe's timeout must be above 0 and at most {_LONGEST_PROBE} seconds, not {probe_timeout}"
        )
    machine, are_named = None, probe or gpu is not None
    if probe:
        # Importing these would add a tenth to the start of every other run.
        from gpubin.analysis.check.probe.machine import ThisMachine
        from gpubin.analysis.check.probe.probe import probed

        machine = ThisMachine(gpu)
    gpus = with_software([] if gpu is None or probe else resolve(gpu), driver, releases)
    with opened_with_cache(source, cache, cache_dir) as inventory:
        reader = RecallingReader(inventory, in_full=verify)
        if machine:
            gpus = with_software(machine.asked_about(reader), driver, releases)
        elif gpu is None and not expected:
            gpus = with_software(common_gpus(vendors_in(inventory) or registry.VENDORS), driver, releases)
        if verifier := Verifier(reader) if are_named and not verify else None:
            verifier.look_ahead(gpus)
        if expected:
            reader.look_closer(expectations.lacking(reader.read(), expected, waivers), waivers.covers_name)
        records, judgements = read_and_judge(reader, gpus, waivers, strict=strict)
        completed = partial(with_environments, inventory) if gpus or package else lambda records: records
        # Hashing goes on meanwhile.
        records = completed(records)
        if verifier and verifier.finds_damage(_used(judgements)):
            records, judgements = read_and_judge(reader, gpus, waivers, strict=strict)
            records = completed(records)
        question = Question(gpus, waivers, split_list(package), worst, strict, are_named=are_named)
        if machine:
            result = probed(reader, records, judgements, question, machine, probe_timeout)
        else:
            result, _ = answer(records, judgements, question)
    return structs.replace(result, unmet=tuple(expectations.unmet(records, expected, waivers)))


def required(verdict: str) -> Loads:
    if verdict not in REQUIREMENTS:
        raise UsageError(f"require must be native, jit or partial, not {verdict!r}")
    return cast(Loads, verdict)


def _used(judgements: Iterable[Judgement]) -> Iterator[tuple[LibraryRecord, Gpu]]:
    for row in judgements:
        if isinstance(row.origin, LibraryRecord) and (not row.aside or row.aside.why == "optional"):
            yield row.origin, row.gpu

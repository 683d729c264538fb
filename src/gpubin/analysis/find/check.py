"""Would these requirements work on that GPU, if they were installed?"""

from collections.abc import Iterable
from typing import Unpack

from msgspec import structs

from gpubin import registry
from gpubin.analysis.check.answer import Question, answer
from gpubin.analysis.check.check import required
from gpubin.analysis.check.ignore import Waivers
from gpubin.analysis.check.passes import judge
from gpubin.analysis.check.result import Check
from gpubin.analysis.find.lookup import IndexOptions, Lookup
from gpubin.errors import UsageError
from gpubin.inventory.select import Patterns, split_list
from gpubin.io.output import StrPath, path_list
from gpubin.io.span import escaped
from gpubin.io.units import listed
from gpubin.loading.gpus import Drivers, common_gpus, resolve, with_software
from gpubin.packages.index import requirements as written
from gpubin.packages.index.addresses import without_secrets
from gpubin.packages.index.resolve import resolve as resolved


def check_requirements(
    requirements: str | Iterable[str] = (),
    gpu: Patterns = None,
    *,
    files: StrPath | Iterable[StrPath] = (),
    package: Patterns = None,
    driver: Drivers = None,
    cuda: str | None = None,
    rocm: str | None = None,
    require: str = "jit",
    strict: bool = False,
    ignore: Patterns = None,
    **options: Unpack[IndexOptions],
) -> Check:
    """As `check`, for what pip would install into a new environment. `files` are requirements files."""
    wish = written.Wish(requirements=list(map(written.parse, path_list(requirements))))
    names = [*(one.name for one in wish.requirements), *path_list(files)]
    for path in path_list(files):
        written.read_file(path, wish)
    if not (wish.requirements or wish.sources):
        raise UsageError(f"there is no requirement to check{f' in {escaped(listed(names))}' * bool(names)}")
    worst, waivers, releases = required(require), Waivers(ignore), {"cuda": cuda, "rocm": rocm}
    gpus = with_software(common_gpus(registry.VENDORS) if gpu is None else resolve(gpu), driver, releases)
    with Lookup(wish, waivers, **options) as lookup:
        chosen = resolved(lookup.indexes, wish)
        records = lookup.records(chosen, wish, escaped(listed(names, 3)), gpus)
    gpus = [one for one in gpus if gpu is not None or one.vendor in (records.vendors or [one.vendor])]
    flags = [
        *map(without_secrets, wish.places.flags()),
        *(["--platform", platform] if (platform := options.get("platform")) else ()),
    ]
    flags += ["--python", str(python)] if (python := options.get("python")) else ()
    question = Question(gpus, waivers, split_list(package), worst, strict, are_named=gpu is not None, index_flags=flags)
    result, _ = answer(records, judge(records, gpus, waivers, strict=strict), question)
    installed = tuple(release.title if release.wheel or release.place else release.project for release in chosen)
    return structs.replace(result, would_install=installed, fetched_bytes=lookup.indexes.client.fetched_bytes)

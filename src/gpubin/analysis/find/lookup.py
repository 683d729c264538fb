"""One question's dealings with the indexes, and with the cache that saves the next from fetching again."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar, Unpack

import msgspec

from gpubin.analysis.check.ignore import Waivers
from gpubin.analysis.check.judgement import Containers, Judgement
from gpubin.analysis.check.passes import judge
from gpubin.analysis.find import sample, wheels
from gpubin.analysis.find.planned import planned
from gpubin.analysis.find.wheels import WheelRecord
from gpubin.errors import ReadError
from gpubin.inventory.inputs import ReadingOptions, options_in
from gpubin.io.output import StrPath, path_list, scratch_folder
from gpubin.io.span import escaped
from gpubin.loading.records import Records
from gpubin.model import Gpu, Location, Problem
from gpubin.packages.index import requirements
from gpubin.packages.index.addresses import without_secrets
from gpubin.packages.index.download import RemoteWheel
from gpubin.packages.index.index import Indexes, ReleaseFile
from gpubin.packages.index.requirements import Wish
from gpubin.packages.index.settings import settings_for
from gpubin.packages.index.target import active_interpreter, target_for
from gpubin.toolchain.cache.store import Store

T = TypeVar("T")
FROM_SOURCE = "it would be built from source, which gpubin never does"


class IndexOptions(ReadingOptions, total=False):
    """`platform` is that of the wheels."""

    python: str | None
    index_url: str | None
    extra_index_url: str | Iterable[str] | None
    find_links: StrPath | Iterable[StrPath] | None
    pre: bool
    cache: bool
    cache_dir: StrPath | None


class Lookup(contextlib.ExitStack):
    def __init__(self, wish: Wish, waivers: Waivers, **given: Unpack[IndexOptions]) -> None:
        """Adds the indexes that are given, and pip's own constraints, to `wish`."""
        super().__init__()
        places, self.active = wish.places, active_interpreter()
        first, others = given.pop("index_url", None), path_list(given.pop("extra_index_url", None) or ())
        if not places.replaces_all:
            places.index_url, places.extra_index_url = first, [*others, *places.extra_index_url]
        places.find_links += path_list(given.pop("find_links", None) or ())
        places.pre |= given.pop("pre", False)
        self.target = target_for(given.pop("python", None), given.pop("platform", None), self.active)
        store, is_cached = Store(given.pop("cache_dir", None)), given.pop("cache", True)
        self._store = store if is_cached else None
        self._options, self._jobs, self._waivers = options_in(given), given.get("jobs"), waivers
        self._progress = given.get("progress") or (lambda _: None)
        self._read: dict[tuple[RemoteWheel, ...], WheelRecord | ReadError] = {}
        settings = settings_for(places, self.active.prefix)
        for path in settings.constraints:
            requirements.read_file(path, wish, as_constraints=True)
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(scratch_folder())
            self.indexes = Indexes(settings, self.target, folder, self._remember, self._progress)
            self.push(stack.pop_all())
        self.callback(self.indexes.client.close)
        self.callback(self._trim)

    def _trim(self) -> None:
        if self._store:
            self._store.trim()

    def _remember(self, name: str, kind: str, key: str, learn: Callable[[], bytes]) -> bytes:
        if self._store is None or (data := self._store.recall(name, kind, key)) is None:
            data = learn()
            if self._store and (kind != "metadata" or without_secrets(text := data.decode("latin-1")) == text):
                self._store.remember(name, kind, key, data)
        return data

    def _learned(self, wheel: RemoteWheel, about: object, layout: type[T], learn: Callable[[], T]) -> T:
        key = f"{wheel.unchecked_key} {about!a}"
        data = self._remember(wheel.name, "sample", key, lambda: msgspec.msgpack.encode(learn()))
        return msgspec.msgpack.decode(data, type=layout)

    def _key(self, own: Sequence[RemoteWheel]) -> str:
        return f"{[wheel.key for wheel in own]} {self._options}"

    def known(self, *own: RemoteWheel) -> WheelRecord | None:
        """What is known without fetching them."""
        if (
            own not in self._read
            and self._store
            and (data := self._store.recall(own[0].name, "records", self._key(own)))
        ):
            self._read[own] = msgspec.msgpack.decode(data, type=WheelRecord)
        if isinstance(found := self._read.get(own), ReadError):
            raise found
        return found

    def whole(self, *own: RemoteWheel, again: bool = False) -> WheelRecord:
        """One that could not be read is not tried twice."""
        if (found := self.known(*own)) is None or again:
            try:
                self._read[own] = found = wheels.read(own, self._waivers, self._options, self._jobs, self._progress)
            except ReadError as error:
                self._read[own] = error
                raise
            # A full disk says nothing about the wheel.
            if self._store and all(damage.problem.kind != "unreadable" for damage in found.records.damage):
                self._store.remember(own[0].name, "records", self._key(own), msgspec.msgpack.encode(found))
        return found

    def sampled(self, release: ReleaseFile, gpus: Sequence[Gpu]) -> Iterator[Judgement]:
        """The rows that the start of its libraries is enough to fail."""
        wheel = release.wheel
        assert wheel is not None

        def portions() -> list[sample.Portion]:
            return [] if wheel.size and wheel.has_arrived else sample.portions(wheel)

        for portion in self._learned(wheel, "", list[sample.Portion], portions):
            start = self._learned(wheel, portion, sample.LibraryStart, lambda: sample.take(wheel, portion))  # noqa: B023
            yield from filter(None, (sample.stopped(release, portion, start, gpu) for gpu in gpus))

    def forget(self, kept: Iterable[ReleaseFile]) -> None:
        """Frees the disk, and the memory that other releases take."""
        self.indexes.forget_downloads()
        wanted = {release.wheel for release in kept}
        self._read = {own: one for own, one in self._read.items() if own[0] in wanted or isinstance(one, ReadError)}

    def records(self, releases: Sequence[ReleaseFile], wish: Wish, title: str, gpus: Sequence[Gpu]) -> Records:
        """Of the environment that has these installed."""
        read = {release.wheel: self.whole(release.wheel) for release in releases if release.wheel}
        for wheel in [wheel for wheel, record in read.items() if self._may_waive_more(record, gpus)]:
            read[wheel] = self.whole(wheel, again=True)
        ends = Counter(end for record in read.values() for end in record.open_ends)
        together = [wheel for wheel, record in read.items() if any(ends[end] > 1 for end in record.open_ends)]
        each = [record for wheel, record in read.items() if wheel not in together]
        each += [self.whole(*together)] if together else []
        sources = [one.link.filename if one.place else one.project for one in releases if not one.wheel]
        sources += (name for name, marker in wish.sources if self.target.meets(marker))
        unread = (Problem(Location(escaped(name)), "unsupported", FROM_SOURCE) for name in sources)
        return planned(each, unread, title, self.target, self._options.limits)

    def _may_waive_more(self, wheel: WheelRecord, gpus: Sequence[Gpu]) -> bool:
        """A container is waived by the names of all its kernels, and of those that no one asked about few are kept."""
        rows = judge(wheel.records, gpus, self._waivers) if self._waivers.globs else []
        failing = (
            row.grounds.culprits() for row in rows if isinstance(row.grounds, Containers) and row.verdict != "native"
        )
        unnamed = (container for own in failing for container in own if container.every_kernel is None)
        return any(one.kernels and all(map(self._waivers.covers_name, one.kernels)) for one in unnamed)

"""A wheel on an index, of which only the parts that are read are fetched, and none twice."""

import contextlib
import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any, BinaryIO

import httpx2
from unearth import Link

from gpubin.deferred import hashlib
from gpubin.errors import DamageError, ReadError, cause, one_line
from gpubin.io.output import discard, writing
from gpubin.io.span import escaped
from gpubin.io.units import format_size
from gpubin.model import Location, Progress
from gpubin.packages.index.addresses import without_secrets
from gpubin.packages.index.client import Client, Interruption, body_of, require_success
from gpubin.packages.pip import ALGORITHMS

_FIRST_BYTES = 1024
_END_BYTES = 16 << 10
_LARGEST_METADATA = 32 << 20
_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


def _strongest(hashes: object) -> tuple[str, str] | None:
    given = hashes if isinstance(hashes, dict) else {}
    return next(((name, str(given[name]).lower()) for name in ALGORITHMS if given.get(name)), None)


def hash_of(link: Link) -> tuple[str, str] | None:
    """The algorithm and the digest that the index gives."""
    return _strongest({name: digests[0] for name, digests in (link.hash_option or {}).items()})


class RemoteWheel:
    """What has been fetched lies in a file with holes. A wheel on this machine is read where it is."""

    def __init__(self, link: Link, client: Client, path: str, progress: Progress) -> None:
        self._link, self._client, self._progress = link, client, progress
        self.name, self.path = escaped(link.filename), str(link.file_path) if link.is_file else path
        self._title = " ".join(self.name.split("-")[:2])
        self._size: int | None = None
        self._held: list[tuple[int, int]] = []
        self._asks_for_ranges, self._has_ranges = True, False
        self.is_local = link.is_file

    @cached_property
    def key(self) -> str:
        """Stands for its contents. With no hash from the index, the checksums of its members have to."""
        if given := hash_of(self._link):
            return "=".join(given)
        with self.opened() as archive:
            members = [(one.filename, one.CRC, one.file_size) for one in archive.infolist()]
        return "members=" + hashlib.sha256(ascii(members).encode()).hexdigest()

    @property
    def unchecked_key(self) -> str:
        """For what was read in part, which no hash vouches for: another server may have other bytes."""
        return f"{self.key} {without_secrets(self._link.url_without_fragment)}"

    @property
    def size(self) -> int:
        if self.is_local:
            with self._reading():
                return os.path.getsize(self.path)
        if self._size is None:
            # Ranges that count from the end fail on some indexes, so this asks for the start, to learn the size.
            self._fetch(0, _FIRST_BYTES)
        return self._size or 0

    @property
    def has_arrived(self) -> bool:
        """Whether all of it is here, as it is after any request to a server that ignores ranges."""
        return self._size is not None and not any(self._holes(0, self._size))

    def _holes(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        for first, last in sorted(self._held):
            if start < min(first, end):
                yield start, min(first, end)
            start = max(start, last)
        if start < end:
            yield start, end

    def need(self, start: int, end: int, ahead: int = 0) -> None:
        """If anything has to be fetched, `ahead` more bytes come with it."""
        while not self.is_local and (hole := next(self._holes(start, min(end, self.size)), None)):
            self._fetch(*next(self._holes(hole[0], min(end + ahead, self.size))))

    def _fetch(self, start: int, end: int) -> None:
        def headers() -> dict[str, str]:
            first, _ = next(self._holes(start, end), (start, end))
            return {"Accept-Encoding": "identity"} | (
                {"Range": f"bytes={first}-{end - 1}"} if self._asks_for_ranges else {}
            )

        def receive(response: httpx2.Response) -> None:
            if response.status_code in (400, 416, 501) and self._asks_for_ranges:
                self._asks_for_ranges = False
                raise Interruption("it refuses ranges")
            require_success(response)
            part = _RANGE.fullmatch(response.headers.get("Content-Range", ""))
            self._has_ranges = response.status_code == 206
            if self._has_ranges and not (part and int(part[1]) <= next(self._holes(start, end))[0]):
                self._asks_for_ranges = False
                raise Interruption("it sends another range than was asked for")
            if self._has_ranges and part:
                if self._size not in (None, int(part[2])):
                    raise httpx2.DecodingError("it changed while it was being fetched")
                before, self._size = next(self._holes(start, end)), int(part[2])
                self._write(response, int(part[1]))
                if next(self._holes(start, end), None) == before:
                    raise Interruption("it sends nothing")
            else:
                self._held = []
                self._size = self._write(response, 0)

        self._client.get(self._link.url_without_fragment, self.name, receive, headers)

    def _write(self, response: httpx2.Response, start: int) -> int:
        """Gives where it ends. A range counts as far as it came, so a cut download goes on from there."""
        of_total = f" of {format_size(self._size)}" if self._size else ""
        held, end = sum(last - first for first, last in self._held), start
        with writing("a file in TMPDIR"), open(self.path, "r+b" if self._held else "wb") as file:
            file.seek(start)
            try:
                for chunk in response.iter_bytes():
                    end += file.write(chunk)
                    self._progress(f"fetching {self._title}: {format_size(held + end - start)}{of_total}")
            finally:
                self._held += [(start, end)] * self._has_ranges
        self._held += [(start, end)] * (not self._has_ranges)
        return end

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ReadError(Location(self.name), f"cannot read: {cause(error)}") from None
        # zipfile has an error of each kind for some damage.
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
            raise DamageError(Location(self.name), f"it is not a sound wheel: {escaped(one_line(error))}") from None

    @contextlib.contextmanager
    def opened(self, ahead: int = 0) -> Iterator[zipfile.ZipFile]:
        self.need(max(self.size - _END_BYTES, 0), self.size)
        with self._reading(), open(self.path, "rb", buffering=0) as file:
            view = _Fetching(self, file)
            with zipfile.ZipFile(view) as archive:
                view.ahead = ahead
                yield archive

    def metadata(self) -> bytes:
        """From beside the wheel, if the index has it there."""
        if (link := self._link.dist_info_link) and not link.is_file:
            with contextlib.suppress(ReadError):
                data = self._client.get(link.url, self.name, body_of)
                given = _strongest(self._link.dist_info_metadata)
                if not given or hashlib.new(given[0], data).hexdigest() == given[1]:
                    return data
        with self.opened(_END_BYTES) as archive:
            for name in filter(re.compile(r"[^/]+\.dist-info/METADATA").fullmatch, archive.namelist()):
                with archive.open(name) as member:
                    return member.read(_LARGEST_METADATA)
        raise DamageError(Location(self.name), "it is not a sound wheel: it has no METADATA")

    @contextlib.contextmanager
    def whole(self) -> Iterator[str]:
        """Its path, once its hash has been checked. What was fetched is deleted afterwards."""
        try:
            self.need(0, self.size)
            if given := hash_of(self._link):
                with self._reading(), open(self.path, "rb") as file:
                    if hashlib.file_digest(file, given[0]).hexdigest() != given[1]:
                        raise DamageError(Location(self.name), f"it does not have the {given[0]} that its index gives")
            yield self.path
        finally:
            self.forget()

    def forget(self) -> None:
        if not self.is_local:
            discard(self.path)
            self._held, self._size = [], None


class _Fetching(io.RawIOBase):
    ahead = 0

    def __init__(self, wheel: RemoteWheel, file: BinaryIO) -> None:
        self._wheel, self._file = wheel, file

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(*((self._wheel.size + offset,) if whence == os.SEEK_END else (offset, whence)))

    def read(self, size: int = -1) -> Any:
        start = self._file.tell()
        end = self._wheel.size if size < 0 else start + size
        self._wheel.need(start, end, self.ahead)
        return self._file.read(end - start)

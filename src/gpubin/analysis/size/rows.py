"""The rows of `size`."""

from collections.abc import Sequence

from msgspec import Struct

from gpubin.analysis.size.attribution import Cost


class SizeRow(Struct, kw_only=True):
    name: str
    stored_bytes: int = 0
    decoded_bytes: int = 0
    download_bytes: int = 0
    estimated: bool = False
    """Whether `stored_bytes` includes a share of something larger."""
    download_estimated: bool = False
    count: int | None = None
    """How many objects or kernels it sums. None for a row of overhead."""
    target: str | None = None
    """For duplicates."""

    def add(self, cost: Cost, *, estimated: bool = False, measured: bool = False, count: int | None = None) -> None:
        """`estimated` is about the stored bytes, and `measured` says that the download is no estimate."""
        self.stored_bytes += cost.stored
        self.decoded_bytes += cost.decoded
        self.download_bytes += cost.download
        self.estimated |= estimated
        self.download_estimated |= not measured
        if count is not None:
            self.count = (self.count or 0) + count


class PackageRow(SizeRow, kw_only=True):
    version: str | None = None
    place: str | None = None
    """The package's own file, or the folder that it is installed in."""
    host_bytes: int = 0
    gpu_bytes: int = 0
    """With `host_bytes` it makes `stored_bytes`. The next three make this, and are None if no GPU was named."""
    needed_bytes: int | None = None
    removable_bytes: int | None = None
    unremovable_bytes: int | None = None

    def divide(self, host: int, gpu: int, shares: Sequence[int | None]) -> None:
        self.host_bytes += host
        self.gpu_bytes += gpu
        for field, share in zip(_SHARES, shares, strict=False):
            if share is not None:
                setattr(self, field, (getattr(self, field) or 0) + share)


_SHARES = ("needed_bytes", "removable_bytes", "unremovable_bytes")


def summed(name: str, rows: Sequence[SizeRow], form: type[SizeRow]) -> SizeRow:
    total = form(name=name)
    for row in rows:
        cost = Cost(row.stored_bytes, row.decoded_bytes, row.download_bytes)
        total.add(cost, estimated=row.estimated, measured=not row.download_estimated)
        if isinstance(total, PackageRow) and isinstance(row, PackageRow):
            total.divide(row.host_bytes, row.gpu_bytes, [getattr(row, field) for field in _SHARES])
    return total

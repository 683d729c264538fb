"""The rows that `kernels` writes for programs. Where it can, the worker that reads a kernel also encodes its row."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from gpubin.cli import formats
from gpubin.cli.formats import Batch, Encoded
from gpubin.fields import row_fields
from gpubin.inventory import decoding
from gpubin.inventory.decoding import Payload
from gpubin.inventory.inventory import Inventory
from gpubin.inventory.objects import ORIGIN_FIELDS, CodeObject, has_readable_kernels, origin_row
from gpubin.model import Detail

_VENDOR_COUNTS = ("blocks_per_sm", "waves_per_simd")


def fields(detail: Detail) -> list[str]:
    return [*ORIGIN_FIELDS, *row_fields(detail)]


def encode(form: str, detail: Detail, batch: Batch) -> Encoded:
    return formats.encode(form, fields(detail), _with_nulls(batch, detail) if detail.mix or detail.occupancy else batch)


def of_every_kernel(
    inventory: Inventory, objects: Iterable[CodeObject], form: str, detail: Detail
) -> Iterator[Encoded]:
    readable = filter(has_readable_kernels, objects)
    steps = ((found, partial(_read_and_encode, form, detail, origin_row(found))) for found in readable)
    return (rows for _, rows in inventory.run(steps, parses=True) if rows)


def _read_and_encode(form: str, detail: Detail, origin: Mapping[str, Any], payload: Payload) -> Encoded:
    return encode(form, detail, Batch(decoding.contents(detail, payload).kernels, origin))


def _with_nulls(batch: Batch, detail: Detail) -> Batch:
    """A `Kernel` leaves out what was not read. A field that was asked for is in every row, known or not."""
    names = row_fields(detail)
    rows = [{name: getattr(kernel, name) for name in names} for kernel in batch.records]
    for row in rows:
        for name in _VENDOR_COUNTS:
            if row.get(name) is None:
                row.pop(name, None)
    return Batch(rows, batch.shared)

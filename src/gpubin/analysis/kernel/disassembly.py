"""The work on a decoded object that lists one of its kernels."""

from functools import partial

from gpubin import registry
from gpubin.errors import UnsupportedError
from gpubin.inventory.decoding import Payload, location_of
from gpubin.model import Kernel
from gpubin.toolchain import tools
from gpubin.vendors.listing import Listing


def disassemble(kernel: Kernel, payload: Payload) -> Listing:
    entry = payload.entry
    listing, location = registry.index().kinds[entry.kind].listing, location_of(entry)
    if listing is None:
        raise UnsupportedError(location, f"{entry.kind} code cannot be disassembled")
    return listing(payload.span.loaded(), kernel, entry.target, partial(tools.run_on, location))

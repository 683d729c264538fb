"""Small files that decode to enough bytes for gpubin to start worker processes."""

from functools import cache

from tests.support.builders import cuda, hosts

MODULES = 10
TARGETS = (80, 90)


@cache
def _fatbin(number):
    function = cuda.Function(f"kernel_{number}", code=bytes(16 << 20))
    return cuda.fatbin(*(cuda.entry(cuda.cubin(sm, [function]), sm, "zstd") for sm in TARGETS))


def library(copies=1, more=b""):
    """320 MB of cubins for each copy."""
    return hosts.elf({".nv_fatbin": b"".join(map(_fatbin, range(MODULES))) * copies + more})


def kernels(copies=1):
    """The name and target of each kernel of `library`, in order."""
    return [(f"kernel_{number}", f"sm_{sm}") for number in range(MODULES) for sm in TARGETS] * copies

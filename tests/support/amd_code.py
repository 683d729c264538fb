"""AMD code objects, compiled or published, and what gpubin's reader makes of them."""

import gpubin
from gpubin.model import Detail
from tests.support import compile


def kernels(path, **detail):
    """The functions of one code object, by name."""
    with gpubin.open(path) as binary:
        [(_, contents)] = binary._inventory.contents(binary.objects(), Detail(**detail))
    return {kernel.name: kernel for kernel in contents.kernels}


def code_object(out, target, source, *flags):
    return compile.bundle(out, target, source=source, flags=("--no-gpu-bundle-output", *flags))

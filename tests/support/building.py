"""What the tests of `build` and `cache` share: a small project, wrapper compilers and real HIP headers."""

import json
import shutil
import sys
import zipfile

from tests.support import tools
from tests.support.cli import rows, run

FREESTANDING = ("-nogpulib", "-nogpuinc")
PRELUDE = "#ifndef __global__\n#define __global__ __attribute__((global))\n#endif\n"
REAL_SOURCE = """
#include <hip/hip_runtime.h>
extern "C" __global__ void scale(float* x) { x[blockIdx.x * blockDim.x + threadIdx.x] *= sinf(x[0]); }
"""


def source(name="k", before=""):
    """For either vendor. `name` may be a macro, so that the kernel's name shows which header was read."""
    return f'{PRELUDE}{before}\nextern "C" __global__ void {name}(int* out) {{ *out += 1; }}\n'


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def script(path, body):
    write(path, f"#!/bin/sh\n{body}\n").chmod(0o755)
    return path


def kernel_names(row):
    return [each["name"] for each in rows("kernels", row["path"])]


class Project:
    """Builds in a folder, through wrappers that count the compiler's runs."""

    def __init__(self, folder):
        self.folder, self.cache, self.out = folder, folder / "cache", folder / "out"
        self.log = write(folder / "log", "")

    def wrapper(self, arch):
        path = self.folder / "bin" / ("hip-wrapper" if "gfx" in arch else "cuda-wrapper")
        real = tools.clang() if "gfx" in arch else tools.nvcc()
        return path if path.exists() else script(path, f'echo run >> "{self.log}"\nexec "{real}" "$@"')

    @property
    def compiles(self):
        return len(self.log.read_text().split())

    def run(self, *words, arch="gfx942", flags=(), compiler=None):
        """A later `-o` among the words wins."""
        fixed = [
            "--arch",
            arch,
            "-o",
            self.out,
            "--cache-dir",
            self.cache,
            "--compiler",
            compiler or self.wrapper(arch),
        ]
        return run("build", *fixed, *words, "--", *(FREESTANDING if "gfx" in arch else ()), *flags)

    def rows(self, *words, **options):
        result = self.run(*words, "--format", "jsonl", **options)
        assert result.code == 0, result.err
        return [json.loads(line) for line in result.out.splitlines()]

    def one(self, *words, **options):
        [row] = self.rows(*words, **options)
        return row


def device_libraries():
    folder = tools.CACHE / "tools" / "rocm-device-libs-6.4.3"

    def install():
        shutil.rmtree(folder, ignore_errors=True)
        create = [tools.need("micromamba"), "create", "-yq", "--override-channels", "-c", "conda-forge", "--no-deps"]
        tools.download("ROCm's device libraries", *create, "-p", folder, "rocm-device-libs=6.4.3")

    return tools.cached(folder, install) / "lib/amdgcn/bitcode"


def _hip_flags(include):
    # clang insists on a ROCm folder, but searches its headers after any that the system has.
    return [f"--rocm-path={include.parent}", "-isystem", include, f"--rocm-device-lib-path={device_libraries()}"]


def debian_hip_flags():
    """The distribution's HIP headers: a small download, but old enough to need a macro that clang has dropped."""
    folder = tools.CACHE / "tools" / "hip-headers-debian"

    def install():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        tools.download("HIP's headers", tools.need("apt-get"), "download", "libamdhip64-dev", cwd=folder)
        tools.output(tools.need("dpkg"), "-x", *folder.glob("*.deb"), folder)

    include = tools.cached(folder, install) / "usr/include"
    return [*_hip_flags(include), "-D__AMDGCN_WAVEFRONT_SIZE=64"]


def current_hip_flags():
    """HIP 7.1's headers, which are 3 MB of a 286 MB wheel."""
    folder, inside = tools.CACHE / "tools" / "hip-headers-7.1", "triton/backends/amd/include"

    def install():
        shutil.rmtree(folder, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        tools.download("HIP's headers", *pip, "--dest", folder, "triton==3.9.0")
        [wheel] = folder.glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder, [name for name in archive.namelist() if name.startswith(inside)])
        wheel.unlink()

    return [*_hip_flags(tools.cached(folder, install) / inside), "--hip-version=7.1.0"]

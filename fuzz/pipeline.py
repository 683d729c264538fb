"""What the fuzzer and the mutation tests run on each input, and the inputs they start from."""

import contextlib
import io

import gpubin
from tests.support.builders import amd, cuda, hosts, minimal, packages
from tests.support.builders.raw import compress

# Small enough that a false size costs microseconds, large enough for every seed.
LIMITS = gpubin.Limits(max_unit_bytes=4 << 20, max_input_bytes=16 << 20)


def exercise(data):
    """Walk `data` and make every lazy call. Anything but a GpubinError from a lazy call is a bug."""
    kernels = 0
    # A pipe has its own way through the readers. The length chooses, so that a finding can be replayed.
    source = io.BytesIO(data) if len(data) % 2 else data
    with gpubin.open(source, deep_search=True, limits=LIMITS, jobs=1) as binary:
        for obj in binary.objects():
            str(obj.location)
            with contextlib.suppress(gpubin.GpubinError):
                obj.read()
                obj.sha256()
            with contextlib.suppress(gpubin.GpubinError):
                kernels += len(obj.kernels())
            with contextlib.suppress(gpubin.GpubinError):
                obj.kernels(params=True, functions=True)
        return kernels, [str(problem) for problem in binary.problems]


def seeds():
    """One small, valid input for each format, by name."""
    sections = {".nv_fatbin": cuda.fatbin(), ".hip_fatbin": amd.bundle()}
    members = {"a_member_with_a_long_name.o": cuda.library(80), "k.ptx": cuda.ptx()}
    image = (1, "amdgcn-amd-amdhsa", "gfx900", amd.code_object())
    packed = {"lib/x.so#0": {"gfx900": amd.code_object()}}
    small = {"lib/k.fatbin": cuda.fatbin()}
    files = minimal.files()
    del files["repeated-records.cubin"]
    return files | {
        "k.ptx": cuda.ptx(),
        "lz4.fatbin": cuda.fatbin(cuda.entry(codec="lz4")),
        "group.fatbin": cuda.fatbin(cuda.group([(cuda.cubin(sm), sm, "") for sm in (75, 80)])),
        "big-endian.so": hosts.elf(sections, bits=32, order=">", extended=True),
        "coff.obj": hosts.coff(sections),
        "search.bin": b"data" + cuda.cubin() + amd.ccob() + cuda.fatbin() + compress(cuda.cubin(), "zstd"),
        **{f"{style}.a": hosts.ar(members, style) for style in ("gnu", "bsd", "windows")},
        **{f"method{method}.zip": hosts.zipped(members, method) for method in (0, 8, 12, 14)},
        **{f"offload{n}.bin": amd.offload_binary(image, version=n) for n in (1, 2)},
        **{f"{scheme}.kpack": amd.kpack(packed, scheme) for scheme in ("none", "zstd-per-kernel")},
        **{f"{codec}.tar": packages.packed(packages.tar(small), codec) for codec in packages.CODECS},
        **{f"k.cubin.{codec}": packages.packed(cuda.cubin(), codec) for codec in packages.CODECS},
        "links.tar": packages.tar(
            [("d" * 120, cuda.fatbin()), ("h", packages.Hard("d" * 120)), ("s", packages.Soft("h"))]
        ),
        "k.conda": packages.conda(small),
        "k.deb": packages.deb(small, None),
        "split.a": hosts.ar({"lib/x.so": amd.kpack_split("lib/x.so", ["x.kpack"]), "lib/x.kpack": amd.kpack(packed)}),
    }

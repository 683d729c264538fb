"""Compiled code: reading it back, and packing several targets into one file."""

import itertools
import re
from collections.abc import Sequence

from gpubin import registry
from gpubin.errors import ReadError, RefusedError, UsageError
from gpubin.inventory.binary import open as open_binary
from gpubin.io.limits import Limits
from gpubin.io.output import read_bytes
from gpubin.io.pieces import Piece, joined
from gpubin.io.span import Span
from gpubin.model import Kind, Location
from gpubin.toolchain.plan import CompileJob, vendor_of
from gpubin.vendors.amd import bundle, ccob, targets
from gpubin.vendors.nvidia import fatbin, tools

_HOST = "host-x86_64-unknown-linux-gnu-"
_ABI_VERSION_AT, _AMD_V4 = 8, 2
_KINDS: dict[str, Kind] = {"gf": "amdgpu", "sm": "cubin", "co": "ptx"}


def confirmed(job: CompileJob, output: bytes) -> tuple[bytes, str | None]:
    """The code for the job's target, out of a bundle if the compiler made one, and a warning if it cannot be told."""
    kind, processor = _KINDS[job.target[:2]], targets.split(job.target)[0]
    try:
        with open_binary(output, search=False, jobs=1) as outer:
            found = [(each.kind, each.target) for each in outer.objects()]
            images = [each.read() for each in outer.objects(kind=kind)]
        for image in images:
            image = image.rstrip(b"\0") if kind == "ptx" else image
            # Opened by itself, so that the target is the code's own and not a bundle's label.
            with open_binary(image, search=False, jobs=1) as inner:
                for each in inner.objects(kind=kind):
                    if each.target is None and kind == "amdgpu" and processor not in targets.PROCESSORS.values():
                        return image, f"warning: gpubin does not know {job.target}, so cannot confirm the target"
                    if each.target and _is_for(each.target, job.target, image):
                        each.kernels()
                        return image, None
                    found = [(each.kind, each.target)] if len(images) == 1 else found
    except ReadError as error:
        raise RefusedError(f"{job}: the compiler's output cannot be read: {error.problem.message}") from None
    if not found:
        raise RefusedError(f"{job}: the compiler made no GPU code")
    made = ", ".join(f"{name} for {target or 'an unknown target'}" for name, target in found)
    raise RefusedError(f"{job}: the compiler made {made}, not {kind} for {job.target}")


def is_code_for(target: str, path: str) -> bool:
    """Whether a file is one code object of the kind that this target gets."""
    as_file = registry.index().kinds[_KINDS[target[:2]]].as_file
    start = Span.of(read_bytes(path, 1 << 20), Location(path))
    return as_file is not None and as_file(start, start.peek(64), Limits().meter(start)) is not None


def is_bundle(path: str) -> bool:
    return read_bytes(path, 4096).startswith((bundle.MAGIC, ccob.MAGIC, fatbin.MAGIC))


def _is_for(own: str, wanted: str, image: bytes) -> bool:
    if own == wanted:
        return True
    if vendor_of(wanted) == "amd":
        # Before code object v4 the header has no features.
        return image[_ABI_VERSION_AT] < _AMD_V4 and not targets.conflict(own, wanted)
    # A cubin does not always record that it is for a family.
    return own.startswith("sm_") and own + "f" == wanted


def check_bundle(jobs: Sequence[CompileJob]) -> None:
    if len({vendor_of(job.target) for job in jobs}) > 1:
        raise UsageError("one bundle cannot hold both AMD and NVIDIA code; build each vendor's targets apart")
    for one, other in itertools.combinations(jobs, 2):
        if one.target == other.target:
            raise UsageError(f"a bundle holds one object for each target, so not both {one} and {other}")
        (processor, features), (other_processor, other_features) = map(targets.split, (one.target, other.target))
        if processor == other_processor and features.keys() != other_features.keys():
            why = "all or none must state each feature"
            raise UsageError(f"a bundle cannot hold both {one.target} and {other.target}: {why}")


def pack(images: Sequence[tuple[str, bytes]], *, compress: bool) -> bytes:
    """A bundle, CCOB or fatbinary of (target, code) pairs. Compression is of the kind that most runtimes read."""
    if vendor_of(images[0][0]) == "nvidia":
        codec = "lz4" if compress else "none"
        return joined(fatbin.write([piece for target, code in images for piece in _entry(target, code, codec)]))
    entries = [(f"hipv4-amdgcn-amd-amdhsa--{target}", code) for target, code in images]
    plain = joined(bundle.write([(_HOST, b""), *entries]))
    return joined(ccob.write(plain, 2 if len(plain) < 1 << 31 else 3)) if compress else plain


def _entry(target: str, code: bytes, codec: str) -> list[Piece]:
    if target.startswith("compute_"):
        match = re.search(rb"(?m)^\s*\.version\s+(\d+)\.(\d+)", code)
        return fatbin.write_entry(code, target, (int(match[1]), int(match[2])) if match else (0, 0), codec=codec)
    new = tools.addition(code, target, codec)
    return fatbin.write_entry(code, target, new.version, compat=new.attributes, codec=codec)

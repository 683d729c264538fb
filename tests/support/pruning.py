"""Steps that the tests of `prune` share."""

import base64
import csv
import hashlib
import json
import random
import struct
import zipfile

from tests.support import tools
from tests.support.builders import amd, cuda
from tests.support.cli import run
from tests.support.wrappers import HISTORY, entry_without_history

# Noise does not compress, so that pruning saves more than a receipt costs.
_NOISY = cuda.cubin(80, [cuda.Function(code=random.Random(0).randbytes(16384))])
FAT, THIN = cuda.fatbin(cuda.entry(_NOISY, sm=80), cuda.entry(sm=90)), cuda.fatbin(cuda.entry(sm=90))


def installed(files, name="k", version="1"):
    """These files, with the dist-info of a Python package that owns them."""
    info = f"{name}-{version}.dist-info"
    files = files | {f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n".encode()}
    lines = [f"{path},{record_hash(data)},{len(data)}\n" for path, data in files.items()]
    return files | {f"{info}/RECORD": "".join([*lines, f"{info}/RECORD,,\n"]).encode("utf-8", "surrogateescape")}


def prune(source, output, *flags):
    """The JSON document of a run that must succeed, with standard error under `err`."""
    result = run("prune", source, "-o", output, *flags, "--format", "json")
    assert result.code == 0, result.err
    return json.loads(result.out) | {"err": result.err}


def stripped(path, tool="strip"):
    copy = path.with_name(f"stripped-{path.name}")
    tools.output(tools.need(tool), path, "-o", copy)
    return copy


def record_hash(data):
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def assert_record_holds(path):
    tools.output(tools.need("unzip"), "-tq", path)
    with zipfile.ZipFile(path) as wheel:
        names = [name for name in wheel.namelist() if not name.endswith("/")]
        (record,) = (name for name in names if name.endswith(".dist-info/RECORD") and name.count("/") == 1)
        lines = [line for line in csv.reader(wheel.read(record).decode().splitlines()) if line]
        assert sorted(line[0] for line in lines) == sorted(names)
        for name, digest, size in lines:
            data = wheel.read(name)
            assert (digest, size) == (("", "") if name == record else (record_hash(data), str(len(data)))), name


def without_history(data, align=8):
    """A run of fatbinaries, or a bundle whose images are aligned so, as it would be with no history in it."""
    if data.startswith(b"__CLANG_OFFLOAD_BUNDLE__"):
        images, position = [], 32
        for _ in range(int.from_bytes(data[24:32], "little")):
            offset, size, id_size = struct.unpack_from("<QQQ", data, position)
            assert offset % align == 0
            images += [(data[position + 24 :][:id_size].decode(), data[offset : offset + size])] * bool(size)
            position += 24 + id_size
        assert data[position:].startswith(HISTORY)
        return amd.bundle(*images, align=align)
    if not data.strip(b"\0"):
        return b""
    end = 16 + int.from_bytes(data[8:16], "little")
    return cuda.fatbin(entry_without_history(data[16:end])) + without_history(data[end:])


def assert_installed_record_holds(site):
    (record,) = site.glob("*.dist-info/RECORD")
    lines = list(csv.reader(record.read_text(errors="surrogateescape").splitlines()))
    assert {site / line[0] for line in lines} >= set(record.parent.iterdir())
    for name, digest, size in lines:
        data = (site / name).read_bytes()
        assert (digest, size) == (("", "") if site / name == record else (record_hash(data), str(len(data)))), name

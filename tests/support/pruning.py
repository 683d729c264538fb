"""Steps that the tests of `prune` share."""

import base64
import csv
import hashlib
import json
import zipfile

from tests.support import tools
from tests.support.cli import run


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

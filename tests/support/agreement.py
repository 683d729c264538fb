"""Compare what the gpubin command reports with an oracle's records."""

import hashlib
from collections import defaultdict
from operator import itemgetter
from pathlib import Path

from tests.support.cli import rows


def read(path, folder):
    """gpubin's objects by member: each is its `extract` row, with its kernel rows under `functions`."""
    functions = defaultdict(list)
    for row in rows("kernels", path, "--functions", "--params"):
        # Oracles know the kernels of PTX and AMD objects, but not their device functions.
        if row["is_kernel"] or row["kind"] == "cubin":
            functions[row["object"]].append(row)
    members = defaultdict(list)
    for row in rows("extract", path, "-o", folder):
        members[row["member"]].append(row | {"functions": functions.pop(row["id"], [])})
    assert not functions, "kernels named objects that extract did not write"
    return members


def assert_same(ours, theirs):
    """The same objects byte for byte, each with the same functions. Order is free, since the bundler's is."""
    ours = sorted(((_identity(o["kind"], o["target"], o["path"]), o["functions"]) for o in ours), key=itemgetter(0))
    theirs = sorted(((_identity(o.kind, o.target, o.path), o.functions) for o in theirs), key=itemgetter(0))
    assert [identity for identity, _ in ours] == [identity for identity, _ in theirs]
    differences = defaultdict(list)
    for (identity, found), (_, expected) in zip(ours, theirs, strict=True):
        found, expected = (sorted(functions, key=itemgetter("name")) for functions in (found, expected))
        assert [row["name"] for row in found] == [record["name"] for record in expected], identity
        for row, record in zip(found, expected, strict=True):
            for field, value in (record | {"target": identity[1]}).items():
                if (got := _comparable(row, field)) != value:
                    differences[field].append(f"{identity[1]} {row['name'][:80]}: {got}, but the oracle has {value}")
    assert not differences, "\n".join(f"{f} differs in {len(d)} rows, first in {d[0]}" for f, d in differences.items())


def _identity(kind, target, path):
    data = Path(path).read_bytes()
    if kind == "ptx":
        data = data.partition(b"\0")[0]
    return kind, target, len(data), hashlib.sha256(data).hexdigest()


def _comparable(row, field):
    value = row[field]
    if field == "params" and value is not None:
        return [(param["offset"], param["size"], param["hidden"]) for param in value]
    if field == "constant_banks" and value is not None:
        return sorted((bank["bank"], bank["bytes"]) for bank in value)
    return value

"""Running `diff`, and inputs for it."""

import json

from tests.support.builders import cuda
from tests.support.cli import run, save

KERNEL_RULES = "lost-gpu,driver,stack,spills,registers,shared"


def compared(old, new, *flags):
    result = run("diff", old, new, *flags, "--format", "json")
    assert result.out, result.err
    document = json.loads(result.out)
    return document | document["summary"] | {"code": result.code}


def changes(result, change):
    return [row for row in result["rows"] if row["change"] == change]


def fatbins(*units, sm=80):
    return b"".join(cuda.fatbin(cuda.entry(cuda.cubin(sm, functions), sm)) for functions in units)


def pair(folder, old, new):
    return save(folder, old, "before.bin"), save(folder, new, "after.dat")

"""Published packages give their pinned counts, and the same records and bytes as the vendors' tools."""

import json
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from tests.support import agreement, corpus
from tests.support.cli import rows
from tests.support.oracles import cuobjdump, llvm


def each(*sets):
    packages = [package for package in corpus.packages(*sets) if package.members]
    return pytest.mark.parametrize("package", packages, ids=lambda package: package.file)


def holds(member, name):
    """Whether `name` is the pinned member, one of its glob, or a file inside it."""
    return fnmatchcase(name.partition("!")[0], member.path.replace("**/", ""))


@pytest.fixture
def scratch():
    """Unlike tmp_path it is removed at once: both sides extract every object."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def tally(package, *command):
    """Rows by member, kind and found_by. They stream from a process, since there can be 400,000."""
    deb = package.file.endswith(".deb")
    path = corpus.unpack(package) if deb else corpus.fetch(package)
    counts = defaultdict(Counter)
    argv = [sys.executable, "-m", "gpubin", *command, path, "--format", "jsonl"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as process:
        for row in map(json.loads, process.stdout):
            name = package.members[0].path if deb else row["member"]
            counts[name][row["kind"], row["found_by"] == "search"] += 1
    assert process.returncode == 0
    return counts


def total(counts, member, searched):
    kinds = Counter()
    for name, found in counts.items():
        if holds(member, name):
            for (kind, by_search), count in found.items():
                kinds[kind] += count if searched or not by_search else 0
    return kinds


def check_counts(package):
    objects = tally(package, "list")
    if package.oracle == "llvm":
        functions = tally(package, "kernels", "--relocatable")
    else:
        functions = tally(package, "kernels", "--relocatable", "--functions", "--kind", "cubin")
    for member in package.members:
        assert total(objects, member, searched=False) == Counter(member.objects), member.path
        assert total(objects, member, searched=True) == Counter(member.with_search or member.objects), member.path
        # Where the sections hold nothing, the oracle was given objects carved out by their signature.
        assert total(functions, member, searched=not member.objects).total() == member.functions, member.path


@each("test")
def test_counts(package):
    check_counts(package)


@pytest.mark.large
@each("large", "benchmark")
def test_large_counts(package):
    check_counts(package)


@pytest.mark.large
def test_search_can_be_turned_off():
    (member,) = corpus.find("nvidia-cusparse").members
    found = rows("list", corpus.fetch("nvidia-cusparse"), "--no-search")
    assert Counter(row["kind"] for row in found) == member.objects


def cuda_oracle(path, folder, version):
    found = cuobjdump.objects(path, folder, version)
    by_target = defaultdict(list)
    for item in found:
        if item.kind == "cubin" and item.functions:
            by_target[item.target].append(item)
    # Details of every cubin would take a minute. Take one for each target, each from another source file,
    # and those whose register counts -res-usage does not print.
    for turn, cubins in enumerate(by_target.values()):
        for index, cubin in enumerate(cubins):
            if index == turn % len(cubins) or any(function["registers"] == 0 for function in cubin.functions):
                cuobjdump.add_details(cubin, version)
    # PTX only declares its parameters. Where ptxas put them shows in a cubin of the same kernel.
    layouts = {f["name"]: f for item in found for f in item.functions if "params" in f}
    for entry in (f for item in found if item.kind == "ptx" for f in item.functions if f["name"] in layouts):
        entry.update({field: layouts[entry["name"]][field] for field in ("params", "param_bytes")})
    return found


def oracle(package, member, folder):
    path = corpus.unpack(package, member.path)
    if package.oracle == "llvm":
        assert len(llvm.bundles(path)) == member.bundles
        found = llvm.objects(path, folder)
    else:
        found = cuda_oracle(path, folder, package.oracle.removeprefix("cuobjdump "))
    # An oracle that silently read less would make the comparison worthless.
    assert Counter(item.kind for item in found) == Counter(member.objects)
    assert sum(len(item.functions) for item in found if item.kind != "ptx") == member.functions
    return found


@each("test")
def test_objects_and_kernels_equal_the_oracles(package, scratch):
    ours = agreement.read(corpus.fetch(package), scratch / "gpubin")
    assert [name for name in ours if not any(holds(member, name) for member in package.members)] == []
    for member in package.members:
        theirs = oracle(package, member, Path(tempfile.mkdtemp(dir=scratch)))
        agreement.assert_same([item for name in ours if holds(member, name) for item in ours[name]], theirs)

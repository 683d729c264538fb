"""The vendors' tools see exactly the kept kernels in every pruned library of the `test` set."""

import hashlib
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pefile
import pytest

from tests.support import corpus, wrappers
from tests.support.oracles import cuobjdump, llvm
from tests.support.pruning import assert_record_holds, prune, stripped

MEMBERS = [(package, member) for package in corpus.packages("test") for member in package.members]


@pytest.fixture
def scratch():
    """Unlike tmp_path it is removed at once."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def seen(package, path, scratch):
    folder = Path(tempfile.mkdtemp(dir=scratch))
    if package.oracle == "llvm":
        found = llvm.objects(path, folder)
    else:
        found = cuobjdump.objects(path, folder, package.oracle.removeprefix("cuobjdump "))
    return Counter(
        (each.target, hashlib.sha256(each.path.read_bytes()).digest(), repr(each.functions)) for each in found
    )


@pytest.mark.parametrize(("package", "member"), MEMBERS, ids=[f"{p.file}:{Path(m.path).name}" for p, m in MEMBERS])
def test_the_oracle_sees_the_kept_kernels_and_the_library_loads(package, member, scratch):
    old = corpus.unpack(package, member.path)
    new = scratch / old.name
    gpu, target = ("mi300x", "gfx942") if package.oracle == "llvm" else ("a100", "sm_80")
    prune(old, new, "--for", gpu)
    if package.name == "pennylane-lightning-amdgpu":
        # It was built for that GPU alone.
        assert new.read_bytes() == old.read_bytes()
        return
    expected = Counter({key: count for key, count in seen(package, old, scratch).items() if key[0] == target})
    assert expected and seen(package, new, scratch) == expected

    if old.suffix in (".dll", ".pyd"):
        assert new.stat().st_size == old.stat().st_size
        with pefile.PE(new, fast_load=True) as image:
            assert image.generate_checksum() == image.OPTIONAL_HEADER.CheckSum
    elif ".so" in old.suffixes:
        # _prng.so may free less than a page, and so may the aarch64 library, whose pages are 64 KiB.
        if "aarch64" not in package.file and old.name != "_prng.so":
            assert new.stat().st_size < old.stat().st_size
        wrappers.assert_same_layout(old, new)
        kept = wrappers.only(wrappers.in_file(old), target)
        assert wrappers.in_file(new) == kept
        try:
            # A copy, so that it has no more of its neighbours than the pruned one.
            wrappers.in_memory(shutil.copy(old, scratch / "original.so"))
        except wrappers.LoadError:
            assert package.oracle == "llvm" or "aarch64" in package.file or package.name == "torchvision"
        else:
            assert wrappers.in_memory(new) == wrappers.in_memory(stripped(new)) == kept


@pytest.mark.parametrize(
    ("package", "gpu"),
    [("torchvision", "h100"), ("jax-rocm7-plugin", "mi300x"), ("nvjpeg_cu11-11.9.0.86-py3-none-win", "t4")],
)
def test_published_wheels_shrink_and_keep_a_true_record(package, gpu, scratch):
    old = corpus.fetch(package)
    prune(old, scratch, "--for", gpu)
    assert (scratch / old.name).stat().st_size < old.stat().st_size
    assert_record_holds(scratch / old.name)

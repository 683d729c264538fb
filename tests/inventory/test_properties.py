"""Seeded properties: what the builders write is read back, and no mutation escapes as a foreign error."""

from functools import partial

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpubin
from fuzz.pipeline import exercise, seeds
from tests.support.builders import amd, cuda, hosts, packages
from tests.support.builders.raw import pad
from tests.support.cli import SAMPLES

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
SEEDS = seeds() | {
    name: (SAMPLES / name).read_bytes() for name in ("amd/cov2.hsaco", "amd/two_notes22.hsaco", "amd/pal22.o")
}

names = st.text("abcXYZ_$019", min_size=1, max_size=20).map("k{}".format)
counts = st.integers(0, 1 << 20)


@st.composite
def layouts(draw):
    params, end = [], 0
    for gap, size in draw(st.lists(st.tuples(st.integers(0, 7), st.integers(1, 2000)), max_size=5)):
        params.append((end + gap, size))
        end += gap + size
    return tuple(params)


functions = st.builds(
    cuda.Function,
    name=names,
    registers=st.integers(1, 255),
    shared=counts,
    stack=counts,
    params=layouts(),
    code=st.binary(min_size=16, max_size=64),
    is_kernel=st.booleans(),
    section_registers=st.integers(0, 255),
    banks=st.just(()),
    records=st.just(b""),
)
cubins = st.tuples(
    st.sampled_from([(50, ""), (80, ""), (90, "a"), (100, ""), (103, "f"), (120, "a")]),
    st.lists(functions, max_size=3, unique_by=lambda function: function.name),
    st.sampled_from(["none", "lz4", "zstd"]),
)
amd_kernels = st.tuples(names, st.integers(0, 512), st.integers(0, 108), counts, counts, layouts())
bundles = st.tuples(
    st.dictionaries(
        st.sampled_from([*amd.PROCESSORS, "gfx90a:xnack-"]), st.lists(amd_kernels, max_size=3), max_size=3, min_size=1
    ),
    st.none() | st.tuples(st.integers(1, 3), st.sampled_from(["zlib", "zstd"])),
)
host_files = st.sampled_from(
    [
        lambda sections: b"".join(sections.values()),
        hosts.elf,
        lambda sections: hosts.elf(sections, bits=32, order=">"),
        lambda sections: hosts.elf(sections, table=False),
        hosts.pe,
        hosts.coff,
    ]
)
archives = [hosts.ar, hosts.zipped, lambda members: hosts.ar(members, "bsd"), packages.conda, packages.deb]
archives += [partial(packages.tarball, codec=codec) for codec in (None, *packages.CODECS)]
wrappers = st.lists(st.sampled_from(archives), max_size=3)


def read_back(data, wraps, describe):
    for wrap in wraps:
        data = wrap({"member": data})
    with gpubin.open(data) as binary:
        found = [
            (obj.target, obj.read(), [describe(kernel) for kernel in obj.kernels(params=True, functions=True)])
            for obj in binary.objects()
        ]
        assert not binary.problems
    return found


def layout(kernel):
    return tuple((param.offset, param.size) for param in kernel.params)


@seeded
@given(st.lists(st.lists(cubins, min_size=1, max_size=3), min_size=1, max_size=2), host_files, wrappers)
def test_cuda_round_trip(fatbins, host, wraps):
    section, expected = b"", []
    for members in fatbins:
        entries = []
        for (sm, suffix), members_functions, codec in members:
            code = cuda.cubin(sm, members_functions, arch_specific=suffix == "a")
            entries.append(cuda.entry(code, sm, codec, suffix=suffix))
            kernels = [
                (f.name, f.shared, len(f.code), f.is_kernel and (f.registers, f.stack, f.params))
                for f in members_functions
            ]
            expected.append((f"sm_{sm}{suffix}", code, kernels))
        section += pad(cuda.fatbin(*entries), 16)

    def describe(k):
        return k.name, k.shared_bytes, k.code_bytes, k.is_kernel and (k.registers, k.stack_bytes, layout(k))

    assert read_back(host({".nv_fatbin": section}), wraps, describe) == expected


@seeded
@given(st.lists(bundles, min_size=1, max_size=2), host_files, wrappers)
def test_amd_round_trip(containers, host, wraps):
    section, expected = b"", []
    for objects, compression in containers:
        entries = []
        for target, kernels in objects.items():
            metadata = [
                amd.kernel(
                    name,
                    [(*param, "by_value") for param in params],
                    vgpr_count=vgprs,
                    sgpr_count=sgprs,
                    group_segment_fixed_size=shared,
                    private_segment_fixed_size=stack,
                )
                for name, vgprs, sgprs, shared, stack, params in kernels
            ]
            code = amd.code_object(target, metadata, version=6)
            entries.append((amd.entry_id(target), code))
            expected.append((target, code, kernels))
        plain = amd.bundle(*entries)
        section += pad(amd.ccob(plain, *compression) if compression else plain, 64)

    def describe(k):
        return k.name, k.registers, k.scalar_registers, k.shared_bytes, k.stack_bytes, layout(k)

    assert read_back(host({".hip_fatbin": section}), wraps, describe) == expected


@pytest.mark.parametrize("name", SEEDS)
def test_truncation(name):
    data = SEEDS[name]
    kernels, problems = exercise(data)
    assert not problems
    assert kernels or name == "amd/pal22.o"
    for length in [*range(min(len(data), 128)), *range(128, len(data), 7)]:
        assert exercise(data[:length])[0] <= kernels


extremes = [b"\0", b"\x01", b"\x7f", b"\x80", b"\xff", bytes(8), b"\xff" * 4, b"\xff" * 8, b"\xff\xff\xff\x7f"]
edits = st.tuples(st.randoms(use_true_random=True), st.sampled_from(extremes) | st.binary(min_size=1, max_size=8))


@pytest.mark.parametrize("name", SEEDS)
@settings(seeded, max_examples=40)
@given(st.lists(edits, min_size=1, max_size=4))
def test_mutation(name, changes):
    data = bytearray(SEEDS[name])
    for random, replacement in changes:
        # Hypothesis's own integers favour small values; damage must land anywhere.
        offset = random.randrange(len(data))
        data[offset : offset + len(replacement)] = replacement
    assert exercise(bytes(data)) == exercise(bytes(data))

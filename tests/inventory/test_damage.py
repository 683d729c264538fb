"""Damage costs only the damaged part: a located message, the rest printed, exit 3."""

import zipfile

import pytest

import gpubin
from tests.support.builders import amd, cuda, hosts
from tests.support.builders.cuda import entry, fatbin
from tests.support.builders.raw import noise, patch
from tests.support.cli import SAMPLES, pick, report, rows, run, save

CODE = cuda.cubin(86)
BAD_ENTRIES = {
    "zstd noise": entry(CODE, 86, "zstd", stored=noise(64)),
    "lz4 noise": entry(CODE, 86, "lz4", stored=b"\xff" * 64),
    "zstd longer than declared": entry(CODE, 86, "zstd", decoded=len(CODE) - 8),
    "zstd shorter than declared": entry(CODE, 86, "zstd", decoded=len(CODE) + 8),
    "lz4 longer than declared": entry(CODE, 86, "lz4", decoded=len(CODE) - 8),
    "lz4 shorter than declared": entry(CODE, 86, "lz4", decoded=len(CODE) + 8),
    "not an ELF file": entry(noise(256), 86),
    "section table outside the cubin": entry(patch(CODE, 40, "<Q", 1 << 40), 86),
    "record past its section": entry(cuda.cubin(86, [cuda.Function(records=b"\x04\x05\xff\x7f")]), 86),
}


def library_around(bad):
    return hosts.elf({".nv_fatbin": fatbin(entry(sm=80), bad, entry(sm=90))})


@pytest.mark.parametrize("fault", BAD_ENTRIES)
def test_a_bad_payload_loses_one_object(fault, tmp_path):
    data = library_around(BAD_ENTRIES[fault])
    path = save(tmp_path, hosts.wheel({"demo/lib.so": data}))
    assert pick(rows("list", path), "target") == ["sm_80", "sm_86", "sm_90"]
    code, kernels, [problem] = report("kernels", path)
    assert (code, pick(kernels, "target")) == (3, ["sm_80", "sm_90"])
    where = pick([problem], "file", "member", "section", "kind")
    assert where == [(str(path), "demo/lib.so", ".nv_fatbin", "damaged")]
    assert 0 <= problem["offset"] - data.index(BAD_ENTRIES[fault]) < len(BAD_ENTRIES[fault])


def test_every_command_that_decodes_reports_a_bad_payload(tmp_path):
    path = save(tmp_path, library_around(BAD_ENTRIES["zstd noise"]), "lib.so")
    for command in ([], ["kernels"], ["list", "--sha256"], ["extract", "-o", tmp_path / "out"]):
        result = run(*command, path)
        assert result.code == 3, command
        assert "lib.so: .nv_fatbin+0x" in result.err
    written = sorted(file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file())
    assert written == sorted([cuda.cubin(80), cuda.cubin(90)])


def test_filters_apply_before_decoding(tmp_path):
    path = save(tmp_path, library_around(BAD_ENTRIES["zstd noise"]))
    assert pick(rows("kernels", path, "--target", "sm_90"), "target") == ["sm_90"]


def test_the_library_raises_for_a_bad_payload():
    with gpubin.open(library_around(BAD_ENTRIES["zstd noise"])) as binary:
        _, bad, good = binary.objects()
        for call in (bad.read, bad.sha256, bad.kernels):
            with pytest.raises(gpubin.GpubinError, match=r"\.nv_fatbin\+0x"):
                call()
        assert good.read() == cuda.cubin(90)


@pytest.mark.parametrize(("offset", "layout", "value"), [(8, "<Q", 1 << 40), (4, "<I", 0), (4, "<I", 1 << 31)])
def test_a_bad_length_loses_the_rest_of_its_fatbinary(offset, layout, value, tmp_path):
    bad = patch(entry(sm=86, codec="zstd"), offset, layout, value)
    section = fatbin(entry(sm=80), bad, entry(sm=89, codec="zstd")) + fatbin(entry(sm=90))
    code, found, problems = report("list", save(tmp_path, hosts.elf({".nv_fatbin": section})))
    assert (code, pick(found, "target"), pick(problems, "kind")) == (3, ["sm_80", "sm_90"], ["damaged"])


def test_a_cut_fatbinary_keeps_its_whole_entries(tmp_path):
    data = fatbin(entry(sm=80), entry(sm=90))[:-100]
    code, kernels, _ = report("kernels", save(tmp_path, data))
    assert (code, pick(kernels, "target")) == (3, ["sm_80"])


@pytest.mark.parametrize(
    ("name", "good"), [(".nv_fatbin", fatbin()), (".hip_fatbin", amd.bundle())], ids=["cuda", "amd"]
)
def test_unknown_bytes_in_a_known_section_are_reported(name, good, tmp_path):
    code, found, problems = report("list", save(tmp_path, hosts.elf({name: good + b"not a container."})))
    assert (code, len(found), pick(problems, "section")) == (3, 1, [name])


@pytest.mark.parametrize(
    "bad",
    [
        amd.ccob(stored=noise(80)),
        amd.ccob(codec="zlib", stored=noise(80)),
        amd.ccob(decoded=len(amd.bundle()) + 1),
        amd.ccob(b"not a bundle" * 10),
        amd.bundle((amd.entry_id("gfx900"), amd.code_object(notes=[amd.note(b"\xc1\xc1")]))),
        amd.bundle((amd.entry_id("gfx900"), amd.code_object(notes=[amd.note(b"\x81\xa1x" + b"\x91" * 100_000)]))),
        amd.bundle((amd.entry_id("gfx900"), amd.code_object(kernels=[amd.kernel(vgpr_count="many")]))),
    ],
    ids=["zstd", "zlib", "size", "contents", "note", "deep note", "field type"],
)
def test_a_bad_bundle_keeps_its_neighbours(bad, tmp_path):
    data = hosts.elf({".hip_fatbin": amd.bundle("gfx906") + bad + amd.ccob(amd.bundle("gfx942"))})
    code, kernels, problems = report("kernels", save(tmp_path, data))
    assert (code, pick(kernels, "target")) == (3, ["gfx906", "gfx942"])
    assert set(pick(problems, "section")) == {".hip_fatbin"}


def test_a_library_cut_before_its_section_table_is_searched(tmp_path):
    code, kernels, problems = report("kernels", save(tmp_path, cuda.library(80, 90)[:-200]))
    assert (code, pick(problems, "kind")) == (3, ["damaged"])
    assert pick(kernels, "target", "found_by") == [("sm_80", "search"), ("sm_90", "search")]


def test_a_section_past_the_end_keeps_the_other_sections(tmp_path):
    sections = [hosts.Section(".hip_fatbin", amd.bundle()), hosts.Section(".nv_fatbin", bytes(8), size=1 << 30)]
    code, found, _ = report("list", save(tmp_path, hosts.elf(sections)))
    assert (code, pick(found, "target")) == (3, ["gfx900"])


def test_a_cut_archive_keeps_its_whole_members(tmp_path):
    data = hosts.ar({"a.o": cuda.library(80), "b.o": cuda.library(90)})[: -len(cuda.library(90)) + 8]
    code, found, _ = report("list", save(tmp_path, data))
    assert (code, pick(found, "member")) == (3, ["a.o"])


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_corrupt_zip_member_is_reported(method, tmp_path):
    data = hosts.zipped({"a.so": cuda.library(80), "b.so": cuda.library(90)}, method)
    code, kernels, problems = report("kernels", save(tmp_path, patch(data, 30 + len("a.so") + 100, "<Q", 12345)))
    assert (code, set(pick(problems, "member"))) == (3, {"a.so"})
    assert ("b.so", "sm_90") in pick(kernels, "member", "target")


def test_a_cut_wheel_is_not_called_free_of_gpu_code(tmp_path):
    result = run("list", save(tmp_path, hosts.wheel({"demo/a.so": cuda.library(80)})[:-60]))
    assert result.code == 3
    assert "input.bin" in result.err


def test_a_cubin_with_no_section_table_is_not_one_with_no_kernels(tmp_path):
    code, found, problems = report("kernels", save(tmp_path, patch(CODE, 40, "<Q", 0)))
    assert (code, found, pick(problems, "kind")) == (3, [], ["damaged"])


@pytest.mark.parametrize(
    "data",
    [
        b"#!/usr/bin/env python\n" + hosts.zipped({"a.so": cuda.library(80)}),
        amd.ccob(amd.bundle(("openmp-nvptx64-nvidia-cuda--sm_80", fatbin()))),
    ],
    ids=["zip behind a script", "fatbinary in a compressed bundle"],
)
def test_code_that_is_not_looked_into_is_reported(data, tmp_path):
    code, _, problems = report("kernels", save(tmp_path, data))
    assert (code, pick(problems, "kind")) == (3, ["unsupported"])


@pytest.mark.parametrize("jobs", [1, 4])
def test_damage_beyond_the_top_rows_does_not_depend_on_the_jobs(jobs, tmp_path):
    path = save(tmp_path, fatbin(*[entry()] * 10, BAD_ENTRIES["zstd noise"], *[entry()] * 600))
    code, found, problems = report("kernels", path, "--top", 1, "--jobs", jobs)
    assert (code, len(found), problems) == (0, 1, [])


def test_prune_keeps_the_size_of_a_library_whose_segment_address_is_damaged(tmp_path):
    data = (SAMPLES.parents[1] / "examples/libdemo.so").read_bytes()
    # The second program header is the segment that holds the GPU code.
    address = int.from_bytes(data[32:40], "little") + 56 + 16
    path, output = save(tmp_path, patch(data, address, "<Q", 1 << 48)), tmp_path / "pruned.so"
    assert run("prune", path, "--keep", "sm_80,gfx90a", "-o", output).code == 0
    assert output.stat().st_size == len(data)

"""`size --by package`: who pays for each file, and whether `--for` foretells what `prune` does."""

import json
import os

import pytest

import gpubin
from tests.support.builders import amd, cuda, hosts, images, packages, raw
from tests.support.cli import rows, run, save
from tests.support.pruning import installed

SITE = "lib/python3.12/site-packages/"
SHARES = ("needed_bytes", "removable_bytes", "unremovable_bytes", "host_bytes")
OLD, NEW = (cuda.entry(cuda.cubin(sm, [cuda.Function(code=raw.noise(40_000, sm))]), sm) for sm in (80, 90))
BOTH, ONLY_OLD = cuda.fatbin(OLD, NEW), cuda.fatbin(OLD)
HEADER = len(BOTH) - len(OLD) - len(NEW)


def under(folder, files):
    return {folder + name: data for name, data in files.items()}


def written(folder, files):
    for name, data in files.items():
        save(folder, data, name)
    return folder


def total(files):
    return sum(map(len, files.values()))


def costs(path):
    return {row["name"]: row["stored_bytes"] for row in rows("size", path, "--by", "package")}


def split(path, gpu="h100"):
    return {row["name"]: tuple(row[field] for field in SHARES) for row in rows("size", path, "--for", gpu)}


@pytest.mark.parametrize("form", ["folder", "tarball", "image", "wheels"])
def test_each_package_is_split_as_it_was_built(tmp_path, form):
    hiding = hosts.elf({".rodata": BOTH})
    kernels, text = installed({"k/a.fatbin": BOTH, "k/b.fatbin": ONLY_OLD}), installed({"t.py": b"pass"}, "Some_Text")
    searched = installed({"s/libs.so": hiding}, "s")
    files = under(SITE, kernels | text | searched) | {"notes": b"12345"}
    if form == "wheels":
        wheels = {"k": kernels, "some_text": text, "s": searched}
        files = {f"{name}-1-py3-none-any.whl": hosts.zipped(own) for name, own in wheels.items()} | {"notes": b"12345"}
    packed = {"tarball": packages.tarball, "image": lambda files: images.tar(images.oci([files]))}
    path = save(tmp_path, packed[form](files), "a.tar") if form in packed else written(tmp_path / "a", files)

    found = split(path)
    assert found["k"] == (HEADER + len(NEW), len(OLD), len(ONLY_OLD), total(kernels) - len(BOTH + ONLY_OLD))
    assert found["some-text"] == (0, 0, 0, total(text)) and found["(no package)"] == (0, 0, 0, 5)
    assert found["s"] == pytest.approx((len(NEW), 0, len(OLD), total(searched) - len(BOTH)), abs=HEADER)
    assert sum(map(sum, found.values())) == total(kernels | text | searched) + 5
    if form == "wheels":
        downloads = {row.place: row.download_bytes for row in gpubin.size(path, "package").rows if row.place}
        assert downloads == {str(wheel): wheel.stat().st_size for wheel in path.glob("*.whl")}


def test_the_saving_is_what_prune_takes_off_the_disk(tmp_path):
    """The two code objects are nearly the same, so in one compressed stream the second costs almost nothing."""
    twins = [(amd.entry_id(gpu), amd.code_object(gpu) + raw.noise(60_000)) for gpu in ("gfx900", "gfx942")]
    files = {"k/a.fatbin": BOTH, "k/c.hipfb": amd.ccob(amd.bundle(*twins))}
    for gpu in ("gfx900", "gfx942"):
        files[f"k/set/TensileLibrary_{gpu}.co"] = amd.code_object(gpu)
        files[f"k/set/TensileLibrary_lazy_{gpu}.dat"] = raw.noise(9000)
    site = written(tmp_path / "site", installed(files))
    removable = split(site, "h100,mi300x")["k"][1]
    assert run("prune", site, "--for", "h100,mi300x", "--in-place").code == 0
    left = sum((site / name).stat().st_size for name in files if (site / name).exists())
    assert 0 <= removable - (total(files) - left) < 400
    assert split(site, "h100,mi300x")["k"][1] == 0


def test_what_prune_leaves_alone_is_not_removable(tmp_path):
    files = {"conda-meta/history": b"", "a.fatbin": BOTH} | under("pkgs/", installed({"b.fatbin": BOTH}, "cached"))
    files |= installed({f"set/sm_{sm}/a.cubin": cuda.cubin(sm) for sm in (80, 90)}, "linked")
    written(tmp_path, files)
    os.symlink("set/sm_80/a.cubin", tmp_path / "link")
    assert {name: own[1] for name, own in split(tmp_path).items()} == {
        "(no package)": len(OLD),
        "cached": 0,
        "linked": 0,
    }


def test_an_input_that_prune_refuses_has_nothing_removable(tmp_path):
    older = cuda.fatbin(OLD, cuda.entry(sm=75))
    paths = [save(tmp_path, data, name) for name, data in (("a.fatbin", BOTH), ("b.fatbin", older))]
    assert run("prune", paths[1], "--for", "h100", "--dry-run").code == 1
    result = gpubin.size(paths, gpu="h100")
    assert (result.total.removable_bytes, result.total.unremovable_bytes) == (len(OLD), len(older))
    assert ["b.fatbin" in warning for warning in result.warnings] == [True]


def test_a_hidden_library_is_removable_whole(tmp_path):
    library = hosts.elf({".nv_fatbin": BOTH})
    layers = [{"lib.so": library}, {"lib.so": cuda.library(90)}]
    assert gpubin.size(images.tar(images.oci(layers)), gpu="h100").total.removable_bytes == len(library)


def test_windows_files_get_a_warning(tmp_path):
    result = run("size", save(tmp_path, hosts.pe({".nv_fatb": BOTH})), "--for", "h100")
    assert result.code == 0 and "only the download shrinks" in result.err


@pytest.mark.parametrize("last", ["a", "b"])
def test_an_overwritten_library_is_charged_to_the_last_install(tmp_path, last):
    builds = {"a": installed({"lib.fatbin": BOTH}, "a"), "b": installed({"lib.fatbin": ONLY_OLD}, "b")}
    assert costs(written(tmp_path, builds["a"] | builds["b"] | builds[last]))[last] == total(builds[last])


def test_a_package_pays_for_its_bytecode_and_what_it_vendors(tmp_path):
    wheel = installed({"w.py": b"pass"}, "bundled")
    own = under("k/_vendor/", installed({"v.py": b"pass"}, "vendored")) | {"k/m.py": b"pass"}
    files = installed(own) | {"k/__pycache__/m.cpython-312.pyc": b"bytecode"}
    assert costs(written(tmp_path / "a", files)) == {"k": total(files)}
    assert set(costs(written(tmp_path / "b", installed({"bundled-1-py3-none-any.whl": hosts.zipped(wheel)})))) == {"k"}


def test_conda_and_dpkg_pay_for_the_python_packages_that_they_install(tmp_path):
    conda = under(SITE, installed({"torch/a.fatbin": BOTH}, "torch")) | {"lib/b.fatbin": BOTH}
    record = json.dumps({"name": "pytorch", "version": "1", "files": list(conda)}).encode()
    debian = under("usr/lib/python3/dist-packages/", installed({"k.py": b"pass"})) | {"usr/lib/c.fatbin": BOTH}
    files = under("opt/conda/", conda | {"conda-meta/pytorch-1-0.json": record}) | debian
    files["var/lib/dpkg/status"] = b"Package: k\nVersion: 1\n"
    files["var/lib/dpkg/info/k.list"] = "\n".join(under("/", debian)).encode()
    for path in (written(tmp_path / "root", files), save(tmp_path, packages.tarball(files), "root.tar.gz")):
        found = {name: size for name, size in costs(path).items() if name[0] != "("}
        assert found == {"pytorch": total(conda), "k": total(debian)}


def test_packed_packages_are_charged_their_whole_download(tmp_path):
    conda = {"info/index.json": b'{"name": "c", "version": "2"}', "info/files": b"a.fatbin\n", "a.fatbin": BOTH}
    files = {"c-2-0.tar.bz2": packages.tarball(conda, "bz2"), "k.deb": packages.deb({"usr/lib/a.fatbin": BOTH})}
    found = {row.name: row.download_bytes for row in gpubin.size(written(tmp_path, files), "package").rows}
    assert found == {"c": len(files["c-2-0.tar.bz2"]), "k": len(files["k.deb"])}


def test_the_table_tells_builds_of_one_package_apart(tmp_path):
    names = [f"k-1-{python}-none-any.whl" for python in ("cp311", "cp312")]
    written(tmp_path, dict.fromkeys(names, hosts.zipped(installed({"a.fatbin": BOTH}))))
    assert all(name in run("size", tmp_path, "--by", "package").out for name in names)
    first, rest = rows("size", tmp_path, "--for", "h100", "--top", "1")
    assert first["removable_bytes"] == rest["removable_bytes"] == len(OLD)


@pytest.mark.parametrize("flags", [["--by", "kernel", "--for", "h100"], ["--for", "nonsense"], ["--for", ""]])
def test_meaningless_flags(tmp_path, flags):
    result = run("size", save(tmp_path, BOTH), *flags)
    assert (result.code, result.out) == (2, "")

"""The cache never changes an answer, whatever happens to the files between two runs."""

import os
import random
import shutil
import time

import pytest

import gpubin
from gpubin.analysis.cached import opened_with_cache
from gpubin.errors import ReadError
from gpubin.hosts.elf.read import Elf
from gpubin.inventory.walk import walk
from gpubin.loading import samples, survey
from gpubin.loading.linking import known
from gpubin.loading.linking.files import Disk
from gpubin.loading.linking.reader import with_environments
from gpubin.loading.reader import Reader
from gpubin.model import Location
from gpubin.toolchain.cache import store
from tests.support import compile
from tests.support.builders import amd, cuda, hosts, images
from tests.support.caching import AMPERE, HOPPER_ONLY, both_ways, contents, edit_unseen, settle
from tests.support.checking import code, cubin, hip_library, library, tree
from tests.support.cli import run, save
from tests.support.environments import MODULE, NVIDIA, loading, package, shared
from tests.support.gating import Project, damaged_library, wheel, wheel_name
from tests.support.libraries import GENERAL, HOPPER, SOUND, ZEROED, compiled, with_extra

QUESTIONS = [
    "check --gpu a100 --format json",
    "check --gpu t4,h100 --driver 535 --all",
    "check --gpu mi300x,gfx1100 --format json",
    "check --gpu h100 --strict --format json",
    "check --gpu t4 --ignore k1* --format json",
    "check --gpu h100 --verify --format json",
    "check --expect 8.0;9.0 --format json",
    "check",
    "summary --format json",
]


def install(site, name, chance):
    files = {path: chance.choice(own) for path, own in contents().items() if path.startswith(name)}
    for old in site.glob(f"{name}-*.dist-info"):
        shutil.rmtree(old)
    tree(site, package(f"{name}=={chance.randrange(1, 3)}", files, *chance.choice([[], ["b>=2"]])))


def edit(site, chance):
    name = chance.choice(list(contents()))
    path, data, how = site / name, chance.choice(contents()[name]), chance.randrange(8)
    if how < 3 and path.exists():
        edit_unseen(path, chance.choice([one for one in contents()[name] if len(one) == path.stat().st_size] or [b""]))
    elif how == 3:
        os.replace(save(site, data, "new"), path)
    elif how == 4:
        path.unlink(missing_ok=True)
    elif how == 5:
        path.unlink(missing_ok=True)
        path.symlink_to(save(site.parent, data, f"elsewhere/{chance.random()}"))
    elif how == 6:
        install(site, name[0], chance)
    else:
        for record in site.glob(f"{name[0]}-*.dist-info/RECORD"):
            record.write_text("".join(line for line in record.read_text().splitlines(True) if name not in line))


@pytest.mark.parametrize("seed", range(6))
def test_random_edits_of_an_environment(seed, env, monkeypatch):
    chance = random.Random(seed)
    # With so small a sample, these libraries have code left to verify and to look into, as large ones do.
    monkeypatch.setattr(samples, "_SAMPLE_BYTES", 100_000)
    for name in "ab":
        install(env.site, name, chance)
    answers = set()
    for _ in range(14):
        for question in chance.sample(QUESTIONS, 2):
            command, *flags = question.split()
            answers.add(both_ways(command, env.prefix, *flags))
        for _ in range(chance.randrange(3)):
            edit(env.site, chance)
    assert len(answers) > 14


@pytest.mark.parametrize("form", ["wheel", "layout", "saved image"])
def test_every_question_about_an_archive(form, tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "_SAMPLE_BYTES", 100_000)
    files = package("a", {name: own[0] for name, own in contents().items()})
    old = {"opt/lib/python3.11/site-packages/a/libone.so": AMPERE}
    image = images.oci([old, {f"opt/lib/python3.11/site-packages/{name}": data for name, data in files.items()}])
    if form == "layout":
        source = tree(tmp_path / "image", image)
    else:
        source = save(tmp_path, *((hosts.zipped(files), "a.whl") if form == "wheel" else (images.tar(image), "a.tar")))
    for question in QUESTIONS * 2:
        command, *flags = question.split()
        both_ways(command, source, *flags)
    assert len(gpubin.cache().rows) == 1


def test_a_layout_with_another_blob_under_the_same_name(tmp_path):
    first, second = (images.oci([{"lib.so": data}], "plain") for data in (AMPERE, HOPPER_ONLY))
    layout = tree(tmp_path / "image", first)
    assert both_ways("check", layout, "--gpu=a100").code == 0
    layer, other = (max(files, key=lambda name: len(files[name])) for files in (first, second))
    edit_unseen(layout / layer, second[other])
    assert both_ways("check", layout, "--gpu=a100").code != 0


def test_an_edit_that_keeps_the_size_and_the_time(tmp_path):
    path = save(tmp_path, AMPERE, "lib.so")
    assert both_ways("check", path, "--gpu=a100").code == 0
    edit_unseen(path, HOPPER_ONLY)
    assert both_ways("check", path, "--gpu=a100").code == 1


def test_a_link_to_a_folder_that_leads_to_an_older_twin(tmp_path):
    for name, data in (("old", HOPPER_ONLY), ("new", AMPERE)):
        os.utime(save(tmp_path, data, f"{name}/lib.so"), ns=(1, 1))
    for name, status in (("new", 0), ("old", 1)):
        (tmp_path / "next").symlink_to(name)
        os.replace(tmp_path / "next", tmp_path / "current")
        assert both_ways("check", tmp_path / "current", "--gpu=a100").code == status


@pytest.mark.parametrize("is_before_reading", [True, False])
def test_a_file_that_changes_while_it_is_read(is_before_reading, tmp_path, monkeypatch):
    path, open_part = save(tmp_path, AMPERE, "in/lib.so"), walk.open_part

    def meddling(opening, options):
        if is_before_reading:
            edit_unseen(path, library([code(86)]))
        part = open_part(opening, options)
        edit_unseen(path, HOPPER_ONLY)
        return part

    settle()
    with monkeypatch.context() as patch:
        patch.setattr(walk, "open_part", meddling)
        run("check", path, "--gpu=a100", "-j1")
    assert "sm_90" in both_ways("check", path, "--gpu=a100").out


def test_a_folder_that_is_swapped_while_it_is_read_and_back_afterwards(tmp_path, monkeypatch):
    """Renaming a folder leaves the times of its files as they were."""
    here, there, spare, open_part = tmp_path / "here", tmp_path / "there", tmp_path / "spare", walk.open_part
    tree(tmp_path, {"here/lib.so": AMPERE, "there/lib.so": HOPPER_ONLY})

    def swap():
        for old, new in ((here, spare), (there, here), (spare, there)):
            old.rename(new)

    settle()
    with monkeypatch.context() as patch:
        patch.setattr(walk, "open_part", lambda opening, options: swap() or open_part(opening, options))
        assert run("check", here, "--gpu=a100", "-j1").code == 1
    swap()
    assert both_ways("check", here, "--gpu=a100").code == 0


def test_another_gpubin_and_other_options_read_again(tmp_path, touched, monkeypatch):
    question = "check", save(tmp_path, AMPERE, "lib.so"), "--gpu=a100"
    assert [touched(*question)[0] for _ in range(2)] == [{"lib.so"}, set()]
    assert touched(*question, "--no-search")[0] == touched(*question, "--max-depth=3")[0] == {"lib.so"}
    code_folder = tree(tmp_path / "gpubin", {"toolchain/cache/store.py": b"", "vendors/gpus.toml": b"1"})
    monkeypatch.setattr(store, "__file__", str(code_folder / "toolchain/cache/store.py"))
    monkeypatch.setattr(store, "_own_code", store._own_code.__wrapped__)
    monkeypatch.setattr(store, "IMPORTED_AT", time.time_ns())
    assert [touched(*question)[0] for _ in range(2)] == [{"lib.so"}, set()]
    edit_unseen(code_folder / "vendors/gpus.toml", b"2")
    # The code that runs is still the old one, and must keep nothing under the new one's name.
    assert [touched(*question)[0] for _ in range(2)] == [{"lib.so"}] * 2
    monkeypatch.setattr(store, "IMPORTED_AT", time.time_ns())
    assert [touched(*question)[0] for _ in range(2)] == [{"lib.so"}, set()]


def test_damage_after_a_hash_was_remembered(tmp_path):
    size = max(len(SOUND), len(ZEROED))
    site = tree(tmp_path / "site", package("k", {"k/lib.so": SOUND.ljust(size, b"\0")}))
    assert both_ways("check", site, "--gpu=h100").code == 0
    edit_unseen(site / "k/lib.so", ZEROED.ljust(size, b"\0"))
    assert [both_ways("check", site, f"--gpu={gpu}").code for gpu in ("a100", "h100", "h100")] == [0, 3, 3]


@pytest.mark.parametrize("is_set", [False, True])
def test_a_record_that_no_longer_vouches_for_a_file(is_set, tmp_path):
    zeros = amd.bundle((amd.entry_id("gfx942"), amd.code_object("gfx942")[:64].ljust(40 << 20, b"\0")))
    loose = {"k/a_gfx942.co": amd.bundle("gfx942"), "k/b_gfx942.co": amd.ccob(zeros)}
    files, gpu = (loose, "--gpu=mi300x") if is_set else ({"k/lib.so": ZEROED}, "--gpu=h100")
    site = tree(tmp_path / "site", package("k", files))
    assert [both_ways("check", site, gpu).code for _ in range(2)] == [0, 0]
    (site / "k-1.0.dist-info/RECORD").write_text("".join(f"{name},,\n" for name in files))
    assert both_ways("check", site, gpu).code == 3


def test_a_library_is_searched_for_instructions_once_its_package_serves_older_gpus(tmp_path):
    site = with_extra(tmp_path / "site", HOPPER, HOPPER)
    compile.library(site / "a/extra.so", compiled(tmp_path, "fast", 'asm volatile("cp.async.commit_group;");'))
    assert both_ways("check", site, "--gpu=t4").code == 1
    (site / "a/general.so").write_bytes(library(GENERAL))
    assert "extra.so" in (answer := both_ways("check", site, "--gpu=t4")).out and answer.code == 0


def test_a_library_that_another_package_takes_over(tmp_path):
    site = with_extra(tmp_path, GENERAL, HOPPER)
    assert both_ways("check", site, "--gpu=a100", "--format=json").code == 0
    (site / "a-1.dist-info/RECORD").write_text("a/general.so,,\n")
    assert both_ways("check", site, "--gpu=a100", "--format=json").code == 1


def test_a_library_outside_the_inputs_that_loses_a_symbol(env, tmp_path, monkeypatch):
    outside = save(tmp_path, shared("libb.so", gives=["f"]), "system/libb.so")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(outside.parent))
    env.install("a", {"a/__init__.py": loading("libone.so"), "a/libone.so": contents()["a/libone.so"][0]})
    assert both_ways("check", env.prefix, "--gpu=a100").code == 0
    edit_unseen(outside, shared("libb.so", gives=["g"]))
    assert both_ways("check", env.prefix, "--gpu=a100").code == 1


def test_python_that_no_longer_loads_a_library_first(env):
    files = {f"a/ext{MODULE}": shared(takes={"libb.so": ["f"]}, gpu=NVIDIA, module="ext")}
    first = loading("libs/libb.so")
    files |= {"a/libs/libb.so": shared("libb.so", gives=["f"]), "a/__init__.py": first + "from . import ext\n"}
    env.install("a", files)
    assert both_ways("check", env.prefix, "--gpu=a100").code == env.shell("python -c 'import a'").returncode == 0
    edit_unseen(env.site / "a/__init__.py", b"\n" * len(first) + b"from . import ext\n")
    assert both_ways("check", env.prefix, "--gpu=a100").code == env.shell("python -c 'import a'").returncode == 1


def test_the_gate(tmp_path, touched, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = Project(tmp_path)
    project.configure('gpus = ["a100"]\nmax-download = "1MB"')
    project.build({wheel_name(): wheel(80)})
    assert [touched("gate")[0] != set() for _ in range(2)] == [True, False]
    assert "libdemo.so" in touched("gate", "--no-cache")[0]
    project.configure('gpus = ["a100"]\nmax-download = "100"\nbaseline = "base.json"\nignore = ["x*"]')
    assert run("gate", "--update").code == 1
    assert both_ways("gate", "--format=json") == both_ways("gate", "--format=json")
    project.build({wheel_name(): wheel(90)})
    assert "none on a100" in both_ways("gate").out


def test_an_open_input_still_decodes_after_a_check_from_the_cache(tmp_path, monkeypatch):
    path = save(tmp_path, hosts.wheel({"demo/a.so": library([code(80, "k1")]), "demo/b.so": HOPPER_ONLY}), "a.whl")
    monkeypatch.chdir(tmp_path)
    both_ways("check", path, "--gpu=a100")
    both_ways("check", "a.whl", "--gpu=a100")
    with gpubin.open("a.whl") as binary:
        gpubin.check(binary, "a100")
        monkeypatch.chdir("/")
        found = [(one.id, one.member, kernel.name) for one, kernels in binary.kernels() for kernel in kernels]
    assert found == [(1, "demo/a.so", "k1"), (2, "demo/b.so", "add_one")]
    with gpubin.open(path) as binary:
        gpubin.check(binary, "a100")
        edit_unseen(path, path.read_bytes())
        assert not list(binary.kernels()) and "changed while it was being read" in binary.problems[0].message


def test_two_members_of_one_name(tmp_path):
    with pytest.warns(UserWarning, match="Duplicate"):
        path = save(tmp_path, hosts.zipped([("lib.so", AMPERE), ("lib.so", HOPPER_ONLY)]), "a.zip")
    for question in (["summary"], ["check", "--gpu=a100,h100"]) * 2:
        assert "sm_80" in (out := both_ways(*question, path, "--format=json").out) and "sm_90" in out


def test_damage_that_only_decoding_shows_is_met_on_every_run(tmp_path):
    debug = cuda.fatbin(cuda.entry(cuda.cubin(80, [cuda.Function("k")]), sm=86))
    for data in (damaged_library(), hosts.elf({".nv_fatbin": debug})):
        path = save(tmp_path, data, "lib.so")
        assert [both_ways(command, path).code for command in ("summary", "check") * 2] == [3] * 4


def test_a_debian_runtime_that_is_upgraded(tmp_path):
    status = "Package: k\nVersion: 1\nDepends: libamdhip64-5 (>= 4.5.2)\n\nPackage: libamdhip64-5\nVersion: {}\n"
    lists = {"var/lib/dpkg/info/k.list": b"/usr/lib/libk.so\n", "var/lib/dpkg/info/libamdhip64-5.list": b"/.\n"}
    root = tree(tmp_path / "root", lists | {"usr/lib/libk.so": hip_library(["gfx1030"])})
    for version, expected in (("5.2.3-1", 1), ("5.7.1-6+deb13u1", 0)):
        save(root, status.format(version).encode(), "var/lib/dpkg/status")
        assert both_ways("check", root / "usr/lib/libk.so", "--gpu=gfx1031").code == expected


def test_moved_code_that_a_variable_sends_the_loader_past(tmp_path, monkeypatch):
    site = tree(
        tmp_path / "in", {name: own[0] for name, own in contents().items() if name.startswith(("b/k/", "b/lib/"))}
    )
    assert both_ways("check", site, "--gpu=gfx942").code == 0
    monkeypatch.setenv("ROCM_KPACK_PATH", str(site / "b/k/x_gfx1100.kpack"))
    assert both_ways("check", site, "--gpu=gfx942").code == 1


def test_loose_objects_that_turn_out_to_be_a_compilers_cache(tmp_path):
    key = tree(tmp_path / "in" / ("a" * 32), {"k.cubin": cubin(80), "j.cubin": cubin(80)})
    assert both_ways("check", key, "--gpu=h100").code == 1
    tree(key, {f"{name}.{ending}": b"{}" for name in "jk" for ending in ("json", "ttir")})
    assert both_ways("check", key, "--gpu=h100").code == 0


def test_a_library_that_leaves_a_package_which_is_known_to_choose(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "_SAMPLE_BYTES", 0)
    monkeypatch.setattr(samples, "MAYBE_EMPTY", 0)
    monkeypatch.setattr(survey, "MAYBE_EMPTY", 0)
    monkeypatch.setattr(known, "chooses_code", lambda location, name, owner: owner == "a")
    tuned = [[code(70, f"volta_sgemm_{size}x32_nn")] for size in (32, 64, 128)]
    site = tree(tmp_path / "site", package("a", {"a/lib.so": library([code(70), code(80)], *tuned)}))
    assert "known: 3" in both_ways("check", site, "--gpu=a100", "--format=json").out
    (site / "a-1.0.dist-info").rename(site / "b-1.0.dist-info")
    assert "tuned: 3" in both_ways("check", site, "--gpu=a100", "--format=json").out


def test_python_that_names_a_library_which_is_installed_later(env):
    loader = "import ctypes\nctypes.CDLL('libb.so')\n"
    env.install("a", {"a/__init__.py": loader, "a/libone.so": shared(gpu=NVIDIA)})
    both_ways("check", env.prefix, "--gpu=a100")
    env.install("c", {"c/libtwo.so": shared(takes={"libb.so": ["f"]}, gpu=NVIDIA)})
    settle()
    with gpubin.open(env.prefix) as binary, opened_with_cache(binary, True, None) as inventory:
        [environment] = with_environments(inventory, Reader(inventory).read()).environments
    assert [one.python.mentions for one in environment.packages if one.name == "a"] == [("libb.so",)]


@pytest.mark.parametrize("reader", [(Disk, "read"), (Elf, "symbols"), (Elf, "dependencies")], ids=lambda own: own[1])
def test_a_failure_to_read_for_the_loader_is_not_remembered(reader, env, monkeypatch):
    files = {f"a/ext{MODULE}": shared(takes={"libb.so": ["f", "g"]}, gpu=NVIDIA, module="ext")}
    files |= {"a/libs/libb.so": shared("libb.so", gives=["f"])}
    env.install("a", files | {"a/__init__.py": loading("libs/libb.so") + "from . import ext\n"})

    def failing(*arguments, read=Disk.read):
        if reader[0] is Elf:
            raise ReadError(Location("a file"), "cannot read: Input/output error")
        return None if arguments[1].endswith(".py") else read(*arguments)

    settle()
    with monkeypatch.context() as patch:
        patch.setattr(*reader, failing)
        failed = run("check", env.prefix, "--gpu=a100", "-j1")
    assert "undefined symbol: g" in both_ways("check", env.prefix, "--gpu=a100").out != failed.out


def test_a_set_that_has_an_archive_of_moved_code_among_its_files(tmp_path):
    files = {"a_gfx942.kpack": contents()["b/k/x_gfx942.kpack"][0], "z_gfx1100.hsaco": amd.code_object("gfx1100")}
    folder = tree(tmp_path / "set", files)
    assert both_ways("check", folder, "--gpu=gfx1100").code == 0
    edit_unseen(folder / "z_gfx1100.hsaco", amd.code_object("gfx1030"))
    assert both_ways("check", folder, "--gpu=gfx1100").code == 1

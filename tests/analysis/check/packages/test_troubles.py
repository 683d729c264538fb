"""Each cause, on a built environment: the real import fails, `check` says why, and its command mends that."""

import subprocess

import pytest

import gpubin
from tests.analysis.check.packages.stacks import (
    AT_FIRST_USE,
    CUBLAS,
    CUBLAS_FILE,
    TO_CUBLAS,
    cublas,
    extension,
    is_mended,
    only_finding,
    passes,
    python,
    torch,
)
from tests.support.checking import code, library, tree
from tests.support.cli import run
from tests.support.environments import AMD, MODULE, NVIDIA, Environment, answer, loading, package, shared, statuses


def test_a_library_that_is_nowhere(env):
    env.install("k", extension("k", {CUBLAS: ["create"]})).publish("nvidia-cublas-cu12==12.4", cublas())
    finding, said = is_mended(env, "import k", "missing-library")
    assert finding["error"] in said and finding["packages"] == ["k 1.0"] and finding["file"].endswith(f"k/_C{MODULE}")


def test_a_dependency_that_was_left_out(env):
    env.publish("dep", {"dep/libdep.so.1": shared("libdep.so.1")})
    env.install("k", extension("k", {"libdep.so.1": []}, runpath="$ORIGIN/../dep"), "dep", "absent; os_name == 'nt'")
    is_mended(env, "import k", "missing-library")


def test_installed_where_nothing_looks(env):
    env.install("k", extension("k", {CUBLAS: []}), "nvidia-cublas-cu12").install("nvidia-cublas-cu12==12.4", cublas())
    finding, said = is_mended(env, "import k", "unreachable-library")
    assert finding["error"] in said


def test_a_folder_with_any_name_stays_text(tmp_path):
    (folder := tmp_path / """a $(touch made) `touch made` "b" \\ !'""").mkdir()
    env = Environment(folder).install("k", extension("k", {"libdep.so.1": []}))
    env.install("dep", {"dep/libdep.so.1": shared("libdep.so.1")})
    is_mended(env, "import k", "unreachable-library")
    assert not list(tmp_path.rglob("made"))


def test_a_name_that_is_no_requirement_gets_no_command(env):
    env.install("torch", torch()).install("k+$(reboot)", vision("_ZN3c103newEv"))
    assert only_finding(env)["command"] is None


def test_its_own_python_may_load_it(env):
    files = extension("k", {CUBLAS: []}, first=loading(f"../{CUBLAS_FILE}"))
    env.install("k", files).install("nvidia-cublas-cu12==12.4", cublas())
    assert passes(env, "import k")["k"]["import_first"] is None


def test_python_that_puts_names_together_loads_what_the_package_requires(env):
    first = "import ctypes, glob, site; [ctypes.CDLL(p) for p in glob.glob(site.getsitepackages()[0] + '/d*/*.1')]"
    env.install("k", extension("k", {"libzz.so.1": []}, first=first), "dep")
    env.install("dep", {"dep/libzz.so.1": shared("libzz.so.1")})
    passes(env, "import k")
    # It may not know of what those require in turn.
    env.install("k", extension("k", {"libzz.so.1": []}, first=first), "between").install("between", {}, "dep")
    assert only_finding(env, code=3)["status"] == "unknown"


def test_another_package_loads_it_on_import(env):
    env.install("torch", torch(takes={CUBLAS: []})).install("nvidia-cublas-cu12==12.4", cublas())
    env.install("k", extension("k", {CUBLAS: []}))
    assert env.shell(python("import k")).returncode
    assert passes(env, "import torch, k")["k"]["import_first"] == "torch"
    assert "import torch first" in run("check", env.prefix, "--gpu=a100").out


def test_a_sibling_supplies_a_symbol(env):
    files = {
        "k/libhost.so": shared("libhost.so", gives=["get_host"]),
        "k/libgpu.so": shared(takes={None: ["get_host"]}, gpu=NVIDIA),
    }
    env.install("k", files | {"k/__init__.py": loading("libhost.so").replace("))\n", "), os.RTLD_GLOBAL)\n")})
    passes(env, "import ctypes, k; ctypes.CDLL(k.__path__[0] + '/libgpu.so')")


def test_a_name_that_a_known_package_opens_later(env):
    env.install("ctranslate2", extension("ctranslate2", texts=[CUBLAS, "libnccl.so.2"]))
    env.publish("nvidia-cublas-cu12==12.4", cublas())
    finding, _ = is_mended(env, AT_FIRST_USE, "missing-library")
    assert finding["error"] == f"Library {CUBLAS} is not found or cannot be loaded"


def test_a_name_that_any_other_package_has_is_a_doubt(env):
    env.install("k", extension("k", texts=[CUBLAS, "libcublas.so", "libnccl.so.2"]))
    assert only_finding(env, code=3)["reason"] == f"k may open {CUBLAS}, which is not installed"
    assert answer(env.prefix, "--ignore=libcublas*")[0] == 0


def test_cudnn_opens_its_parts(env):
    files = {"k/libcudnn-0123abcd.so.8": shared("libcudnn-0123abcd.so.8")}
    env.install("k", files | extension("k", {"libcudnn-0123abcd.so.8": []}, rpath="$ORIGIN"))
    assert "libcudnn_ops_infer.so.8" in only_finding(env)["reason"]


def test_a_version_that_another_package_pins_goes_into_a_folder_apart(env):
    env.install("torch", torch(), "nvidia-cudnn-cu12==9.1")
    env.install("nvidia-cudnn-cu12==9.1", {"nvidia/cudnn/lib/libcudnn.so.9": shared("libcudnn.so.9")})
    names = ("libcudnn.so.8", "libcudnn_ops_infer.so.8", "libcudnn_cnn_infer.so.8")
    env.publish("nvidia-cudnn-cu12==8.9", {f"nvidia/cudnn/lib/{name}": shared(name) for name in names})
    is_mended(env.install("k", extension("k", {"libcudnn.so.8": []})), "import k", "missing-library")
    assert (env.site / "nvidia/cudnn/lib/libcudnn.so.9").exists()


def too_old(env):
    env.install("k", extension("k", {CUBLAS: ["create_v2"]}, runpath=TO_CUBLAS), "nvidia-cublas-cu12")
    env.publish("nvidia-cublas-cu12==12.9", cublas("create", "create_v2"))
    env.publish("nvidia-cublas-cu12==13.0", {})
    return env.install("nvidia-cublas-cu12==12.1", cublas())


def test_a_library_that_is_too_old(env):
    finding, said = is_mended(too_old(env), "import k", "missing-symbol")
    assert finding["error"] in said and "nvidia-cublas-cu12 12.1" in finding["reason"]


def test_a_pinned_version_is_never_changed(env):
    finding = only_finding(too_old(env).install("other", {"other.py": "pass"}, "nvidia-cublas-cu12==12.1"))
    assert finding["command"] is None and "other 1.0 pins nvidia-cublas-cu12" in finding["advice"]


@pytest.mark.parametrize("kind", ["runpath", "rpath"])
def test_the_library_path_wins_only_against_a_runpath(env, tmp_path, monkeypatch, kind):
    env.install("k", extension("k", {CUBLAS: ["create_v2"]}, **{kind: TO_CUBLAS}))
    env.install("nvidia-cublas-cu12==12.9", cublas("create_v2"))
    env.variables["LD_LIBRARY_PATH"] = str(tree(tmp_path / "toolkit", {CUBLAS: cublas()[CUBLAS_FILE]}))
    monkeypatch.setenv("LD_LIBRARY_PATH", env.variables["LD_LIBRARY_PATH"])
    if kind == "rpath":
        assert passes(env, "import k")["k"]["outside"] == []
    else:
        assert is_mended(env, "import k", "missing-symbol")[0]["reason"].startswith("LD_LIBRARY_PATH makes")


def test_what_comes_from_this_machine_is_named(env, tmp_path, monkeypatch):
    env.variables["LD_LIBRARY_PATH"] = str(tree(tmp_path / "toolkit", {CUBLAS: cublas()[CUBLAS_FILE]}))
    monkeypatch.setenv("LD_LIBRARY_PATH", env.variables["LD_LIBRARY_PATH"])
    env.install("k", extension("k", {CUBLAS: [], "libc.so.6": []}))
    assert passes(env, "import k")["k"]["outside"] == [f"{tmp_path}/toolkit/{CUBLAS}"]
    assert f"{tmp_path}/toolkit:{CUBLAS}." in "".join(run("check", env.prefix, "--gpu=a100").out.split())


def test_a_glibc_that_is_too_old(env):
    env.install("k", extension("k", {"libc.so.6": ["later@GLIBC_2.99"]}))
    finding = only_finding(env)
    assert finding["cause"] == "missing-symbol" and finding["error"] in env.shell(python("import k")).stderr
    assert "needs GLIBC_2.99" in finding["reason"] and finding["command"] is None


def vision(symbol):
    return extension("vision", {"libc10.so": [symbol]}, first="import torch")


def test_an_extension_for_another_torch(env):
    env.install("torch==2.9", torch("_ZN3c103newEv")).install("vision==0.20", vision("_ZN3c103oldEv"), "torch==2.5")
    env.publish("vision==0.24", vision("_ZN3c103newEv"), "torch==2.9")
    env.publish("vision==0.25", vision("_ZN3c105laterEv"), "torch==3.0")
    env.publish("torch==3.0", torch("_ZN3c105laterEv"))
    assert statuses(answer(env.prefix)[1]) == {"torch": "works", "vision": "fails"}
    finding, _ = is_mended(env, "import vision", "missing-symbol")
    assert finding["reason"] == "vision 0.20 was built for torch 2.5, and torch 2.9 is installed"
    assert (env.site / "torch-2.9.dist-info").exists()


def test_torch_follows_an_extension_that_is_pinned(env):
    env.install("torch==2.9", torch("_ZN3c103newEv")).install("vision==0.20", vision("_ZN3c103oldEv"), "torch==2.5")
    env.install("app", {"app.py": "pass"}, "vision==0.20").publish("torch==2.5", torch())
    is_mended(env, "import vision", "missing-symbol")
    assert (env.site / "vision-0.20.dist-info").exists()


def test_an_extension_for_the_other_abi(env):
    old, new = "_ZNSs6appendEPKc", "_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE6appendEPKc"
    c10 = shared("libc10.so", gives=["_ZN3c104warnEv"], takes={"libstdc++.so.6": [new]})
    env.install("torch==2.9", torch() | {"torch/lib/libc10.so": c10})
    env.install("attn", extension("attn", {"libc10.so": ["_ZN3c104warnESs"], "libstdc++.so.6": [old]}), "torch")
    assert only_finding(env)["reason"] == "attn 1.0 was built for the old C++ ABI, and torch 2.9 for the new one"


def test_a_broken_framework_is_the_one_cause(env):
    env.install("torch", torch(takes={CUBLAS: []})).install("vision", vision("_ZN3c103oldEv"))
    assert only_finding(env)["packages"] == ["torch 1.0", "vision 1.0"]


def test_a_bridge_to_a_framework_that_is_absent_is_no_fault(env):
    env.install("k", extension("k") | {"k/libbridge.so": shared(takes={"libc10.so": ["_ZN3c103oldEv"]})})
    assert passes(env, "import k")["k"]["unavailable"] == []


def test_optional_parts_are_named_and_do_not_fail(env):
    plugins = {
        "k/libmpi_plugin.so": shared(takes={"libmpi.so.40": []}, gpu=NVIDIA),
        "k/libtool.so": shared(takes={"libq.so": []}),
    }
    env.install("k", extension("k", gpu=(NVIDIA[0], NVIDIA[1] * 2)) | plugins)
    assert passes(env, "import k")["k"]["unavailable"] == ["libmpi_plugin"]


def test_one_of_two_builds_is_enough(env):
    builds = {
        f"k/libk{major}.so": shared(takes={f"libcublas.so.{major}": []}, rpath=TO_CUBLAS, gpu=NVIDIA)
        for major in (11, 12)
    }
    env.install("k", builds | {"k/__init__.py": loading("libk12.so")}).install("nvidia-cublas-cu12==12.4", cublas())
    assert answer(env.prefix, "--strict")[0] == 0
    passes(env, "import k")


def builds_of(name):
    gpu = extension(name, gives=["on_gpu"])
    return gpu, extension(name, gpu=None), f"import ctypes, {name}; ctypes.CDLL({name}._C.__file__).on_gpu"


def test_a_cpu_build_installed_over_a_gpu_build(env):
    gpu, cpu, source = builds_of("k")
    env.install("torch", torch()).install("k-gpu", gpu).install("k", cpu).publish("k-gpu", gpu)
    assert is_mended(env, source, "overwritten")[0]["reason"].startswith("k 1.0 was installed over k-gpu 1.0")


def test_the_hash_tells_two_files_of_one_size_apart(env):
    one, other = (extension("k", gives=[symbol]) for symbol in ("aa", "bb"))
    assert len(one[f"k/_C{MODULE}"]) == len(other[f"k/_C{MODULE}"])
    env.install("k-cu12", one).install("k-cu11", other)
    assert only_finding(env)["reason"].startswith("k-cu11 1.0 was installed over k-cu12 1.0")


def test_a_gpu_build_installed_over_a_cpu_build_works(env):
    gpu, cpu, source = builds_of("onnxruntime")
    env.install("onnxruntime", cpu).install(
        "onnxruntime-gpu", gpu | {"onnxruntime/libcudnn.so.9": shared("libcudnn.so.9")}
    )
    assert statuses(answer(env.prefix, "--ignore=libcudnn*")[1]) == {"onnxruntime-gpu": "works"}
    assert env.shell(python(source)).returncode == 0


def test_a_file_that_was_stripped_is_not_overwritten(env):
    env.install("k", extension("k"))
    subprocess.run(["strip", env.site / f"k/_C{MODULE}"], check=True)
    passes(env, "import k")


def test_removing_one_of_two_builds_takes_the_files_of_the_other(env):
    gpu, cpu, source = builds_of("k")
    gpu |= {"k/libprovider.so": shared(gpu=NVIDIA)}
    env.install("k-gpu", gpu).install("k", cpu).publish("k-gpu", gpu)
    assert env.shell(f"pip --python {env.prefix} uninstall -y k").returncode == 0
    is_mended(env, source, "missing-library")


def test_a_cpu_build_that_a_gpu_package_needs(env):
    env.install("torch==2.9+cpu", torch(gpu=None)).install("k", extension("k"), "torch")
    env.publish("torch==2.9", torch() | {"torch/cuda.py": "pass"})
    env.publish("torch==2.9+cpu", torch(gpu=None))
    finding, _ = is_mended(env, "import torch.cuda", "cpu-build")
    assert finding["packages"] == ["torch 2.9+cpu", "k 1.0"]


def test_a_cpu_build_where_nothing_can_use_the_gpu(env):
    env.install("torch", torch(gpu=None)).install("nvidia-cublas-cu12==12.4", {CUBLAS_FILE: shared(CUBLAS, gpu=NVIDIA)})
    assert only_finding(env)["cause"] == "cpu-build"


def test_a_cpu_build_that_nothing_needs_is_ordinary(env):
    env.install("torch", torch()).install("onnxruntime", extension("onnxruntime", gpu=None))
    assert list(passes(env, "import torch, onnxruntime")) == ["torch"]
    assert "onnxruntime 1.0, a CPU build" in run("check", env.prefix, "--gpu=a100").out
    assert only_finding(env, "--package=onnxruntime")["cause"] == "cpu-build"


def test_the_other_vendors_build(env):
    both = {"k/libk_cuda.so": shared(gpu=NVIDIA), "k/libk_rocm.so": shared(gpu=AMD, takes={"libamdhip64.so.6": []})}
    env.install("torch", torch()).install("k", both | {"k/__init__.py": "pass"}, "torch")
    assert answer(env.prefix)[0] == 0
    finding = only_finding(env, gpu="mi300x")
    assert (finding["cause"], finding["packages"]) == ("wrong-vendor", ["torch 1.0", "k 1.0"])
    assert answer(env.prefix, gpu="mi300x")[1]["gpus"][0]["verdict"] == "none"


def test_a_part_that_the_table_calls_optional(env):
    env.install("torch", torch()).install("torchao", {"torchao/_C.so": library([code(70)]), "torchao/a.py": "pass"})
    assert passes(env, "import torchao.a")["torchao"]["unavailable"] == ["compiled kernels"]
    assert answer(env.prefix, "--strict")[0] == 1


def cupy(env, version):
    files = {"cupy/cublas.so": shared(takes={CUBLAS: []}), "cupy/libnvrtc.so.12": shared("libnvrtc.so.12")}
    return env.install(f"cupy-cuda12x=={version}", files | extension("cupy", first="# pathfinder"))


def test_a_package_that_requires_cupy_may_do_without_its_mathematics(env):
    assert only_finding(cupy(env, "14.0"))["cause"] == "missing-library"
    env.install("frames", extension("frames"), "cupy-cuda12x")
    assert "cuBLAS" in passes(env, "import frames")["cupy-cuda12x"]["unavailable"]


@pytest.mark.parametrize(("version", "causes"), [("13.6", ["unreachable-library"]), ("14.0", [])])
def test_only_newer_cupy_looks_in_the_wheels(env, version, causes):
    cupy(env, version).install("nvidia-cublas-cu12==12.4", cublas()).install("app", {"app.py": "pass"}, "cupy-cuda12x")
    assert [finding["cause"] for finding in answer(env.prefix)[1]["findings"]][-1:] == causes


def test_a_module_for_another_python_is_never_loaded(env):
    other = {"k/_C.cpython-38-x86_64-linux-gnu.so": shared(takes={CUBLAS: []}, gpu=(NVIDIA[0], NVIDIA[1] * 2))}
    passes(env.install("k", extension("k") | other), "import k")


def test_asking_about_some_packages(env):
    env.install("torch", torch()).install("k", extension("k", {CUBLAS: []})).install("app", {"app.py": "pass"}, "k")
    env.install("old", {"old/libold.so": library([code(70)])}).install("six", {"six.py": "pass"})
    assert statuses(answer(env.prefix)[1]) == {"torch": "works", "k": "fails", "old": "fails"}
    assert gpubin.check(env.prefix, "a100", package="Torch").passed
    assert only_finding(env, "--package=torch,app")["packages"] == ["app 1.0"]
    for name in ("six", "absent"):
        result = run("check", env.prefix, "--gpu=a100", f"--package={name}")
        assert result.code == 2 and "torch" in result.err


def test_a_vendors_library_counts_only_if_a_package_uses_it(env):
    env.install("nvidia-cublas-cu12==12.4", {CUBLAS_FILE: library([code(70)])})
    assert only_finding(env)["packages"] == ["nvidia-cublas-cu12 12.4"]
    assert list(passes(env.install("k", extension("k")), "import k")) == ["k"]
    assert answer(env.prefix, "--strict")[0] == 1
    assert only_finding(env.install("j", extension("j"), "nvidia-cublas-cu12"))["packages"] == ["j 1.0"]


def test_a_driver_that_is_too_old_is_one_cause(env):
    for name in "abcdef":
        env.install(name, {f"{name}/lib{name}.so": library([code(80, toolkit=130)])})
    for gpu, has_compat in (("a100", True), ("rtx3090", False)):
        finding = only_finding(env, "--driver=535", gpu=gpu)
        assert (finding["cause"], len(finding["packages"])) == ("driver", 6)
        assert ("cuda-compat" in finding["advice"]) == has_compat
    printed = run("check", env.prefix, "--gpu=a100", "--driver=535").out
    assert len(printed.splitlines()) <= 17, printed


def test_uv_gets_its_own_commands(env):
    env.install("k", extension("k", {CUBLAS: []}), installer="uv")
    assert only_finding(env)["command"].startswith("uv pip install 'nvidia-cublas-cu12==12.*' && export ")


def test_a_wheel_is_not_failed_for_what_it_would_be_installed_with(env, tmp_path):
    files = extension("k", {CUBLAS: ["create"]})
    env.publish("k", files)
    unpacked = tree(tmp_path / "unpacked", package("k", files, installer=None))
    env.install("k", files)
    for source in (*env.wheels.iterdir(), unpacked, env.site / f"k/_C{MODULE}", env.site / "k"):
        status, summary = answer(source)
        assert (status, statuses(summary)) == (0, {"k": "works"})


def test_numbered_libraries_that_need_different_ones_are_no_alternatives(env):
    parts = {
        f"k/libpart{number}.so": shared(takes={f"libdep{number}.so": []}, rpath="$ORIGIN", gpu=NVIDIA)
        for number in (1, 2)
    }
    env.install("k", parts | {"k/libdep1.so": shared("libdep1.so")})
    assert "libdep2.so" in only_finding(env)["reason"]


def test_of_two_copies_the_one_with_the_symbol_is_offered(env):
    for name, symbol in (("a", "old"), ("b", "new"), ("c", "old")):
        env.install(name, {f"{name}/libdep.so.1": shared("libdep.so.1", gives=[symbol])})
    is_mended(env.install("k", extension("k", {"libdep.so.1": ["new"]})), "import k", "unreachable-library")


def test_a_dependency_comes_without_changing_what_others_pin(env):
    env.publish("dep", {"dep/libdep.so.1": shared("libdep.so.1")}, "numpy>=2")
    env.publish("numpy==2.0", {})
    env.install("numpy==1.26", {}).install("old", {}, "numpy<2")
    env.install("k", extension("k", {"libdep.so.1": []}, runpath="$ORIGIN/../dep"), "dep")
    is_mended(env, "import k", "missing-library")
    assert (env.site / "numpy-1.26.dist-info").exists()


def test_a_file_that_is_no_library_ends_the_search(env):
    files = {f"k/first/{CUBLAS}": b"text", f"k/second/{CUBLAS}": shared(CUBLAS)}
    env.install("k", files | extension("k", {CUBLAS: []}, rpath="$ORIGIN/first:$ORIGIN/second"))
    assert "file too short" in env.shell(python("import k")).stderr
    assert "is no library" in only_finding(env)["reason"]


def test_a_required_library_must_fit_those_beside_it(env):
    sparse = shared("libcusparse.so.12", takes={"libnvJitLink.so.12": ["link_12_4"]}, runpath="$ORIGIN/../link")
    env.install("nvidia-cusparse-cu12==12.3", {"nvidia/sparse/libcusparse.so.12": sparse})
    env.install("nvidia-nvjitlink-cu12==12.1", {"nvidia/link/libnvJitLink.so.12": shared("libnvJitLink.so.12")})
    env.install("k", extension("k"), "nvidia-cusparse-cu12")
    assert only_finding(env)["command"].endswith("--upgrade 'nvidia-nvjitlink-cu12==12.*'")


def test_two_packages_that_both_need_the_file_get_no_command(env):
    for name in "ab":
        env.install(name, extension(name) | {"libs/libdep.so.1": shared(gives=[name])})
    finding = only_finding(env)
    assert (finding["cause"], finding["packages"], finding["command"]) == ("overwritten", ["a 1.0"], None)


def test_rows_for_programs_come_with_a_note_of_the_cause(env):
    result = run("check", env.install("k", extension("k", {CUBLAS: []})).prefix, "--gpu=a100", "--format=csv")
    assert result.code == 1 and CUBLAS in result.err


def test_an_extension_that_pins_another_release_is_a_doubt_though_it_links(env):
    env.install("torch==2.9.1", torch()).install("vision", vision("_ZN3c103oldEv"), "torch==2.9.0")
    assert answer(env.prefix)[0] == 0
    env.install("vision", vision("_ZN3c103oldEv"), "torch (==2.8.0)")
    assert only_finding(env, code=3)["cause"] == "other-version"


def test_torchaudio_goes_by_the_number_of_torch(env):
    def audio(symbol):
        return extension("torchaudio", {"libc10.so": [symbol]}, first="import torch")

    env.publish("torchaudio==2.9", audio("_ZN3c103oldEv"))
    env.publish("torchaudio==2.11", audio("_ZN3c103newEv"))
    is_mended(
        env.install("torch==2.9", torch()).install("torchaudio==2.11", audio("_ZN3c103newEv")),
        "import torchaudio",
        "missing-symbol",
    )


def test_cuda_13s_wheels_share_their_folder(env):
    env.install("nvidia-cublas==13.0", {"nvidia/cu13/lib/libcublas.so.13": shared("libcublas.so.13")})
    env.publish("nvidia-cufft==12.0", {"nvidia/cu13/lib/libcufft.so.12": shared("libcufft.so.12")})
    env.install(
        "k", extension("k", {"libcublas.so.13": [], "libcufft.so.12": []}, runpath="$ORIGIN/../nvidia/cu13/lib")
    )
    assert "--target" not in only_finding(env)["command"]


def test_jax_loads_cusparse_from_its_wheel_and_leaves_nvjitlink_to_the_loader(env, tmp_path, monkeypatch):
    link, sparse = "libnvJitLink.so.12", "nvidia/sparse/libcusparse.so.12"
    env.install(
        "nvidia-cusparse-cu12", {sparse: shared("libcusparse.so.12", takes={link: ["new"]}, runpath="$ORIGIN/../link")}
    )
    env.install("nvidia-nvjitlink-cu12", {f"nvidia/link/{link}": shared(link, gives=["new"])})
    env.install("jax", extension("jax", {"libcusparse.so.12": []}, first=loading(f"../{sparse}")))
    env.variables["LD_LIBRARY_PATH"] = str(tree(tmp_path / "toolkit", {link: shared(link)}))
    monkeypatch.setenv("LD_LIBRARY_PATH", env.variables["LD_LIBRARY_PATH"])
    assert "undefined symbol: new" in env.shell(python("import jax")).stderr
    assert only_finding(env, "--ignore=libcu[dfpb]*")["cause"] == "missing-symbol"


def test_a_library_that_is_preloaded(env, tmp_path, monkeypatch):
    env.variables["LD_PRELOAD"] = str(tree(tmp_path, {"libown.so": shared(CUBLAS)}) / "libown.so")
    monkeypatch.setenv("LD_PRELOAD", env.variables["LD_PRELOAD"])
    passes(env.install("k", extension("k", {CUBLAS: []})), "import k")


def test_dollar_lib_in_a_search_path(env):
    # Debian's loader takes the first, and Fedora's the second.
    copies = {f"k/{folder}/{CUBLAS}": shared(CUBLAS) for folder in ("lib/x86_64-linux-gnu", "lib64")}
    passes(env.install("k", copies | extension("k", {CUBLAS: []}, rpath="$ORIGIN/$LIB")), "import k")


def test_a_cpu_build_that_is_pinned_gets_no_command(env):
    env.install("torch==2.9+cpu", torch(gpu=None)).install("app", {}, "torch==2.9+cpu")
    assert only_finding(env)["command"] is None


def test_a_pinned_package_that_overwrote_another_version_is_not_removed(env):
    gpu, cpu, _ = builds_of("k")
    env.install("k-gpu==2", gpu).install("k==1", cpu).install("app", {}, "k==1")
    assert only_finding(env)["command"] is None


def test_a_library_of_its_dependency_was_overwritten(env):
    twelve, thirteen = ({"nvidia/nccl/libnccl.so.2": shared("libnccl.so.2", gives=[one])} for one in ("old", "newer"))
    env.install("torch", torch(), "nvidia-nccl-cu13").install("nvidia-nccl-cu13", thirteen)
    env.install("k", extension("k", {"libnccl.so.2": ["newer"]}, rpath="$ORIGIN/../nvidia/nccl"), "nvidia-nccl-cu13")
    env.install("nvidia-nccl-cu12", twelve).publish("nvidia-nccl-cu13", thirteen)
    assert is_mended(env, "import k", "overwritten")[0]["packages"] == ["k 1.0"]
    # Removing it would break a package that needs it.
    env.install("nvidia-nccl-cu12", twelve).install("j", extension("j"), "nvidia-nccl-cu12")
    assert only_finding(env)["command"] is None

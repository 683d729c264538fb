"""The package installs with its declared dependencies alone, and runs outside the checkout."""

import json
import shutil
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support import tools

ROOT = Path(__file__).parents[1]


@pytest.fixture
def source(tmp_path):
    """The files that a build reads, as they are now, so that uncommitted changes are tested too."""
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def pip(*args):
    # Tell a missing network from a package that does not install.
    tools.download("the build backend", sys.executable, "-m", "pip", "index", "versions", "hatchling")
    tools.output(sys.executable, "-m", "pip", "--quiet", *args)


def install_and_run(requirement, source, folder):
    venv.create(folder / "env", symlinks=True)
    python = folder / "env" / "bin" / "python"
    pip("--python", python, "install", "--no-compile", requirement)
    shutil.rmtree(source)
    shutil.copy(ROOT / "examples" / "libdemo.so", folder)

    location = tools.output(python, "-c", "import gpubin; print(gpubin.__file__)", cwd=folder)
    assert Path(location.strip()).is_relative_to(folder / "env")
    summary = tools.output(python.with_name("gpubin"), "libdemo.so", cwd=folder)
    assert "sm_90a" in summary and "gfx942" in summary
    assert "demo::axpy" in tools.output(python.with_name("gpubin"), "kernels", "libdemo.so", cwd=folder)
    listing = tools.output(python, "-m", "gpubin", "list", "libdemo.so", "--format", "json", cwd=folder)
    assert len(json.loads(listing)["rows"]) == 7


def test_from_a_wheel(source, tmp_path):
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path / "dist", source)
    (wheel,) = (tmp_path / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if name.startswith("gpubin/")}
    assert packed == {p.relative_to(source / "src").as_posix() for p in (source / "src").rglob("*") if p.is_file()}
    assert "gpubin/py.typed" in packed
    install_and_run(wheel, source, tmp_path)


def test_from_a_git_url(source, tmp_path):
    git = (tools.need("git"), "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    tools.output(*git, "init")
    tools.output(*git, "add", ".")
    tools.output(*git, "commit", "--no-gpg-sign", "--message", "Test")
    install_and_run(f"git+{source.as_uri()}", source, tmp_path)

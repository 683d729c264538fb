"""The examples in the README and the docs run, and print what the page shows.

A page's `console` and `python` blocks run in order, in one folder that holds a copy of `examples/`. In the output of a
`console` block, a line of `...` stands for any lines. Blocks in other languages, and `text` blocks, which show
packages too large to download here, are not run.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import tools

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```(console|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
ALL_PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [page for page in ALL_PAGES if BLOCK.search(page.read_text())]
COMPILERS = [
    ("nvcc", tools.nvcc, "build"),
    ("clang++", tools.clang, "build"),
    ("ptxas", lambda: tools.nvcc().with_name("ptxas"), "precompile"),
]
"""Each compiler's name, how to find it, and the gpubin command that runs it."""


def commands(block):
    """Each `$ ` line, with its continuation lines, and the output shown after it."""
    return re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE)


def environment(folder, text):
    """Puts this gpubin, and the compilers that the page calls by their usual names, on the PATH."""
    programs = folder / ".programs"
    programs.mkdir()
    for name, find, command in COMPILERS:
        if re.search(rf"^\$ .*({re.escape(name)}|gpubin {command})", text, re.MULTILINE):
            (programs / name).write_text(f'#!/bin/sh\nexec "{find()}" "$@"\n')
            (programs / name).chmod(0o755)
    path = os.pathsep.join([str(programs), os.path.dirname(sys.executable), os.environ["PATH"]])
    return os.environ | {"PATH": path, "COLUMNS": "110", "XDG_CACHE_HOME": str(folder / ".cache")}


def shell(command, folder, env):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "check": False}
    return subprocess.run(["bash", "-c", command], cwd=folder, env=env, **options).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    env = environment(tmp_path, page.read_text())
    for language, block in BLOCK.findall(page.read_text()):
        if language == "python":
            done = subprocess.run([sys.executable, "-c", block], cwd=tmp_path, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            continue
        for command, shown in commands(block):
            printed = shell(command, tmp_path, env)
            pattern = "".join(r"(?:.*\n)*" if line == "...\n" else re.escape(line) for line in shown.splitlines(True))
            assert re.fullmatch(pattern, printed), f"$ {command}\n{printed}"


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The fragment that GitHub gives each heading."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", sorted({*ALL_PAGES, *ROOT.glob("*.md")}), ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


def test_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ALL_PAGES[1:] if f"(docs/{page.name})" not in readme] == []

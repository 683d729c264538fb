"""Python for Windows, from conda-forge, run under Wine."""

import hashlib
import os
import shutil
import subprocess
import sys
import tomllib

from tests.support import ROOT, tools
from tests.support.cli import Result

_DECLARED = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
# NumPy 2 calls a function of the C library that Debian 12's Wine lacks.
_REQUIREMENTS = [*(each.partition(";")[0] for each in _DECLARED), "numpy<2"]
_HOME = tools.CACHE / "tools" / f"windows-{hashlib.sha256(repr(_REQUIREMENTS).encode()).hexdigest()[:8]}"


def _install():
    shutil.rmtree(_HOME, ignore_errors=True)
    create = ("create", "-yq", "--override-channels", "-c", "conda-forge", "--platform", "win-64")
    tools.download("Python for Windows", tools.need("micromamba"), *create, "-p", _HOME, "python=3.11")
    tools.download(
        "wheels for Windows",
        *(sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--no-compile", "--only-binary=:all:"),
        *("--platform=win_amd64", "--python-version=3.11", "--target", _HOME / "Lib/site-packages", *_REQUIREMENTS),
    )


def python(*args, cwd):
    wine = tools.need("wine")
    settings = {
        "WINEPREFIX": str(_HOME / "wine"),
        "WINEDEBUG": "-all",
        # Otherwise Wine offers to download its .NET runtime and its browser, and adds itself to the user's menus.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",
        "PYTHONPATH": f"Z:{ROOT / 'src'}",
        "PYTHONPYCACHEPREFIX": f"Z:{_HOME / 'bytecode'}",
        "PYTHONDONTWRITEBYTECODE": "",
    }
    command = [wine, tools.cached(_HOME, _install) / "python.exe", *args]
    done = subprocess.run(command, cwd=cwd, env=os.environ | settings, input="", capture_output=True, text=True)
    return Result(done.returncode, done.stdout, done.stderr)

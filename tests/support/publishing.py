"""Wheels that are built for an index, and the answers of `find` and `check` about them."""

import json
import random
import re

from tests.support.builders import hosts
from tests.support.checking import code, library
from tests.support.cli import run
from tests.support.environments import Environment, package
from tests.support.index import Index

PLATFORM = "py3-none-manylinux_2_17_x86_64"


def for_gpus(*sms, toolkit=124):
    """The files of a package whose one library has code for these."""
    return {"lib.so": library([code(sm, toolkit=toolkit) for sm in sms])}


def noise(size):
    return random.Random(size).randbytes(size)


class Shelf(Index):
    def publish(self, title, files=None, *requires, tag=PLATFORM, python=None):
        """Files go into the package's folder, unless they start with `/`. Gives the wheel's name."""
        name, _, version = title.partition("==")
        top = name.replace("-", "_")
        own = {path[1:] if path[0] == "/" else f"{top}/{path}": data for path, data in (files or {}).items()}
        members = package(title, {f"{top}/__init__.py": "x = 1\n", **own}, *requires, installer=None)
        fields = [f"Provides-Extra: {extra}\n" for extra in set(re.findall(r"extra == '(.*?)'", " ".join(requires)))]
        fields += [f"Requires-Python: {python}\n"] * bool(python)
        members[f"{top}-{version}.dist-info/METADATA"] += "".join(fields).encode()
        (path := self.folder / f"{top}-{version}-{tag}.whl").write_bytes(hosts.zipped(members))
        return path.name

    def size_of(self, name):
        return (self.folder / name).stat().st_size


def answered(*words):
    """The exit status, the summary and the rows."""
    result = run(*words, "--format=json")
    assert result.out, result.err
    document = json.loads(result.out)
    return result.code, document["summary"], document["rows"]


def found(requirement, gpu, *flags):
    """The exit status and the version."""
    status, summary, _ = answered("find", requirement, f"--gpu={gpu}", *flags)
    return status, summary["version"]


def installed(folder, command):
    """A new environment, after the real pip has run the command."""
    environment = Environment(folder)
    done = environment.shell(command.replace("pip", f"pip --python {environment.prefix}", 1), is_offline=False)
    assert done.returncode == 0, done.stderr
    return environment

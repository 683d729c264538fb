"""Describes what users can rely on, as seen through the public names and the command alone.

To record a release, run this from the repository's root with that release's source first on the path. It needs the
`dev` extra, clang and a WebGPU adapter.

    PYTHONPATH=RELEASE/src python -m tests.support.surface > tests/stored/surface.vN.json

Keep the files of earlier releases: `test_surface.py` holds them all.
"""

import argparse
import importlib
import inspect
import json
import re
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np

import gpubin
from gpubin import array, launch
from tests.support import ROOT, building, devices, tools
from tests.support.builders import cuda, hosts
from tests.support.cli import run, save

MODULES = ("gpubin", "gpubin.array", "gpubin.launch")
# Only gpubin makes these, from arguments that are private.
NOT_CONSTRUCTED = {"gpubin.Binary", "gpubin.CodeObject", "gpubin.launch.Binding"}
PROTOCOLS = {
    f"__{name}__"
    for names in ("enter exit getitem setitem len iter", "array array_interface buffer dlpack dlpack_device")
    for name in names.split()
}


def exported():
    modules = map(importlib.import_module, MODULES)
    return {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}


def signature(function):
    """Parameters as they are written, without annotations: `a`, `b=1`, `/`, `*`."""
    bare = [
        # A member of a StrEnum is the same default as its text.
        each.replace(
            annotation=each.empty, default=str(each.default) if isinstance(each.default, str) else each.default
        )
        for each in inspect.signature(function).parameters.values()
    ]
    words, kinds = [str(parameter) for parameter in bare], [parameter.kind.name for parameter in bare]
    if "KEYWORD_ONLY" in kinds and "VAR_POSITIONAL" not in kinds:
        words.insert(kinds.index("KEYWORD_ONLY"), "*")
    if "POSITIONAL_ONLY" in kinds:
        words.insert(kinds.count("POSITIONAL_ONLY"), "/")
    return words


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "gpubin"


class Objects:
    """Describes classes and values. A class that is not exported is known by the expression that gave a value of it."""

    def __init__(self):
        self.found = {}
        self._names = {thing: name for name, thing in exported().items()}

    def add_class(self, name, kind, instance=None):
        entry = self.found.setdefault(name, {})
        bases = [self._names.get(base, base.__name__) for base in kind.__mro__[1:-1] if self._is_public(base)]
        foreign = {attribute for base in kind.__mro__ if not is_ours(base) for attribute in vars(base)}
        attributes = {each for each in dir(kind if instance is None else instance) if each not in foreign}
        attributes = {each for each in attributes if not each.startswith("_") or each in PROTOCOLS}
        order = list(getattr(kind, "__match_args__", ()))
        others = sorted({*entry.get("attributes", ()), *attributes} - set(order))
        entry.update(
            {key: value for key, value in [("bases", bases), ("order", order), ("attributes", others)] if value}
        )
        for attribute in others:
            if not attribute.startswith("_") and inspect.isroutine(method := getattr(kind, attribute, None)):
                self.found[f"{name}.{attribute}"] = {"signature": signature(method)}

    def add_value(self, path, value):
        kind = type(value)
        if not is_ours(kind):
            if isinstance(value, list | tuple | dict):
                for item in value.values() if isinstance(value, dict) else value:
                    self.add_value(f"{path}[]", item)
            return
        if name := self._names.get(kind):
            self.found[path] = {"class": name}
        self.add_class(name or path, kind, value)
        entry = self.found[name or path]
        for attribute in [*entry.get("order", ()), *entry.get("attributes", ())]:
            # A view of a view would never end.
            if type(inner := getattr(value, attribute)) is not kind and not inspect.isroutine(inner):
                self.add_value(f"{name or path}.{attribute}", inner)

    def add_error(self, path, function, *arguments):
        try:
            function(*arguments)
        except gpubin.GpubinError as error:
            kinds = [self._names.get(kind, kind.__name__) for kind in type(error).__mro__[:-1] if self._is_public(kind)]
            self.found[f"error of {path}"] = {"bases": kinds, "attributes": sorted(vars(error))}

    def _is_public(self, kind):
        return kind in self._names or kind.__module__ == "builtins"


def make_inputs():
    """In the current folder."""
    here = Path()
    shutil.copy(ROOT / "examples/libdemo.so", here)
    shutil.copytree(ROOT / "tests/stored/build-cache", "cache")
    save(here, hosts.wheel({"p/libdemo.so": Path("libdemo.so").read_bytes()}), "demo.whl")
    save(here, cuda.fatbin(cuda.entry(), cuda.entry(version=0x0202)), "damaged.fatbin")
    save(here, cuda.ptx("sm_80"), "k.ptx")
    save(here, b"", "kernels/add_one.hsaco")
    save(here, b"def one(y):\n    y[:] = 1\n\n\ndef two(y):\n    y[:] = 2\n", "sides.py")
    save(here, building.source().encode(), "k.hip")
    for name, registers in [("old", 10), ("new", 64)]:
        functions = [cuda.Function("k", registers=registers), cuda.Function(name)]
        save(here, cuda.fatbin(cuda.entry(cuda.cubin(80, functions), 80)), f"{name}.fatbin")


def names():
    objects = Objects()
    for name, thing in exported().items():
        if inspect.isclass(thing):
            objects.add_class(name, thing)
        if name not in NOT_CONSTRUCTED and not (inspect.isclass(thing) and issubclass(thing, BaseException)):
            objects.found.setdefault(name, {})["signature"] = signature(thing)
    objects.found["gpubin.__version__"] = {"class": type(gpubin.__version__).__name__}
    return objects


def python():
    objects = names()
    with gpubin.open("demo.whl") as binary, gpubin.open("damaged.fatbin") as damaged:
        [(_, [kernel])] = damaged.kernels(params=True)
        layout, outputs = array.Layout("f32", (2,)), [launch.Out(np.zeros(2, "f4"))]
        values = {
            "open()": binary,
            "Binary.objects()": list(binary.objects()),
            "Binary.kernels()": list(binary.kernels(params=True)),
            "summary()": gpubin.summary(binary),
            "summary(damaged)": gpubin.summary(damaged),
            "extract()": gpubin.extract(binary, "objects"),
            "check()": gpubin.check(binary, "h100,mi300x,5.0"),
            "gpus()": gpubin.gpus(),
            "size()": gpubin.size(binary, "target"),
            "snapshot(damaged)": gpubin.snapshot(damaged, "snapshot.json"),
            "report(damaged)": gpubin.report(damaged, "report.html"),
            "diff()": gpubin.diff("old.fatbin", "new.fatbin"),
            "prune()": gpubin.prune("libdemo.so", None, gpu="h100"),
            "scan()": gpubin.scan(["damaged.fatbin"], "tables", jobs=1),
            "manifest()": gpubin.manifest("kernels", ["k.ptx"]),
            "cache()": gpubin.cache("cache"),
            "HostArray.zeros()": array.HostArray.zeros(layout),
            "bind()": launch.bind(kernel, [np.zeros(2, "f4"), np.uint32(1)]),
            "run()": launch.run(lambda y: y.fill(1), outputs),
            "compare()": launch.compare(lambda y: y.fill(1), lambda y: y.fill(2), outputs),
        }
        for path, value in values.items():
            objects.add_value(path, value)
    objects.add_error("a missing input", gpubin.summary, "absent")
    objects.add_error("a damaged input", gpubin.extract, "damaged.fatbin", "more-objects")
    objects.add_error("a bad type", array.Layout, "f4", ())
    objects.add_error("a bad index", array.HostArray.zeros(layout).__getitem__, 9)
    objects.add_error("a value out of range", array.HostArray.from_flat, array.Layout("u8", (1,)), [256])
    objects.add_error("a huge array", array.HostArray.empty, array.Layout("u8", (1 << 80,)))
    return objects.found


def device_arrays():
    objects, device = Objects(), devices.webgpu()
    with array.HostArray.zeros(array.Layout("f32", (2,))).to(device) as uploaded:
        objects.add_value("HostArray.to()", uploaded)
    objects.add_error("a destroyed array", uploaded.to_host)
    return objects.found


def flags():
    found = {}
    for command in re.findall(r"(?m)^  (\w+)  ", run("--help").out):
        with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
            run(command, "--help")
        actions = print_help.call_args.args[0]._actions
        positional = [action for action in actions if not action.option_strings]
        found[command] = {
            "required": sorted(each.option_strings[-1] for each in actions if each.option_strings and each.required)
        }
        for action in actions:
            entry = {"takes": 1 if action.nargs is None else action.nargs}
            if action.choices:
                entry["choices"] = list(action.choices)
            if action.nargs != 0 and action.default and isinstance(action.default, str | int):
                entry["default"] = action.default
            if isinstance(action, argparse._AppendAction):
                entry["repeats"] = True
            for flag in action.option_strings or [f"#{positional.index(action) + 1}"]:
                found[f"{command} {flag}"] = entry
    return found


def fields(value, path=""):
    """Where each field is, and with a `:`, the type of each that is not null."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from fields(inner, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for inner in value:
            yield from fields(inner, f"{path}[]")
    if path and not path.endswith("[]"):
        yield path
    if path and value is not None:
        yield f"{path}:{'number' if type(value) in (int, float) else type(value).__name__}"


def document(command, *words):
    result = run(command, "--format", "json", *words)
    if not result.out:
        return {"failed": result.err}
    return {"status": result.code, "fields": sorted(set(fields(json.loads(result.out))))}


COMMAND_LINES = [
    "summary demo.whl damaged.fatbin",
    "list demo.whl damaged.fatbin --sha256",
    "list libdemo.so --kind cubin,ptx,relocatable-ptx,amdgpu,ltoir,tileir,bitcode,spirv,sycl,unknown",
    "kernels demo.whl damaged.fatbin --params --functions",
    "kernels libdemo.so --sort registers --top 3",
    "extract demo.whl damaged.fatbin -o objects",
    "check demo.whl damaged.fatbin --gpu h100,mi300x,5.0 --driver 580",
    "gpus",
    "size demo.whl damaged.fatbin",
    "diff old.fatbin new.fatbin --fail-on lost-gpu,driver,stack,spills,registers,shared,size:+2%",
    "diff libdemo.so damaged.fatbin",
    "prune demo.whl --for h100 -o pruned/",
    "cache --cache-dir cache",
    "manifest kernels k.ptx",
    "compare sides.py:one sides.py:two y=out:f32:2",
    "scan libdemo.so damaged.fatbin -o tables --jobs 1",
]


def documents():
    return {line: document(*line.split()) for line in COMMAND_LINES}


def builds():
    objects, options = Objects(), {"arch": "gfx942", "compiler": tools.clang(), "cache_dir": "built"}
    words = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    objects.found["build k.hip"] = document("build", "k.hip", "-o", "out", *words, "--", *building.FREESTANDING)
    objects.add_value("build()", gpubin.build(["k.hip"], "out", flags=building.FREESTANDING, **options))
    return objects.found


PARTS = {part.__name__: part for part in (python, device_arrays, flags, documents, builds)}


def describe(part):
    """What each name, flag or command line offers now."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        make_inputs()
        return PARTS[part]()


def _stored(part):
    """One line for each entry. A field that has a type needs no other mention."""
    lines = []
    for key, entry in sorted(describe(part).items()):
        assert "failed" not in entry, entry
        if listed := entry.get("fields"):
            typed = {field.partition(":")[0] for field in listed if ":" in field}
            entry["fields"] = [field for field in listed if field not in typed]
        lines.append(f"{json.dumps(key)}: {json.dumps(entry, separators=(',', ':'))}")
    return f'"{part}": {{\n' + ",\n".join(lines) + "\n}"


if __name__ == "__main__":
    print("{\n" + ",\n".join(map(_stored, PARTS)) + "\n}")

"""Inputs for the report's tests, and selectors for its page."""

import gpubin
from tests.support.builders import cuda, hosts
from tests.support.builders.cuda import Function
from tests.support.builders.raw import noise
from tests.support.cli import save

SCALE_FLOAT, SCALE_DOUBLE = "_Z5scaleIfEvPT_", "_Z5scaleIdEvPT_"


def library(functions, *sms, host=b"", codec="none"):
    entries = [cuda.entry(cuda.cubin(sm, functions), sm, codec) for sm in sms]
    return hosts.elf({".rodata": host, ".nv_fatbin": cuda.fatbin(*entries)})


def demo_wheel():
    functions = [
        Function(SCALE_FLOAT, registers=9, code=bytes(20_000)),
        Function(SCALE_DOUBLE, registers=100, code=bytes(30_000)),
        Function("reduce", registers=32, stack=48, code=bytes(10_000)),
        Function("helper", code=bytes(5_000), is_kernel=False),
    ]
    return hosts.wheel(
        {
            "demo/libmain.so": library(functions, 80, 100, host=noise(40_000)),
            "demo/libsmall.so": library([Function("tiny", registers=None, code=bytes(9_000))], 100),
            "demo/weights.bin": noise(20_000, 1),
        }
    )


def crowded_wheel():
    """Enough libraries, targets and kernels that every table scrolls, with names that differ only near their ends."""
    functions = [Function(f"kernel_{number}", stack=8 * number, code=bytes(1600)) for number in range(3)]
    sms = (60, 61, 70, 75, 80, 86, 87, 89, 90, 100, 110, 120)
    names = [f"demo/libdemo_with_quite_a_long_name_part{number}.so" for number in range(100, 116)]
    return hosts.wheel({name: library(functions, *sms[index % 2 :]) for index, name in enumerate(names)})


def written(folder, data, name="demo.whl"):
    gpubin.report(save(folder, data, name), folder / "report.html")
    return folder / "report.html"


def column(page, number):
    return page.texts(f"#rows .row > :nth-child({number})")


def tile(name):
    """Its label, since its middle may belong to a tile inside it."""
    return f'.tile[data-step="{name}"] > .label'


def verdict(gpu, library="", package=""):
    return f'.verdict[data-gpu="{gpu}"][data-library="{library}"][data-package="{package}"]'


def lines(page, panel):
    """The labelled lines of an explanation."""
    return list(zip(page.texts(f"{panel} dt"), page.texts(f"{panel} dd > :first-child"), strict=True))

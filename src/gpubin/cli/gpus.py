"""List the GPUs that `--gpu` and `--for` know by name. Case, spaces, hyphens and brand names do not matter."""

import argparse

from gpubin.analysis.check.gpus import VENDOR_NAMES, Product, gpus
from gpubin.cli import common, formats, terminal

EXAMPLES = ["gpubin gpus", "gpubin gpus --format csv"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_format(parser)


def run(args: argparse.Namespace) -> int:
    products = gpus()
    if args.format != "table":
        formats.write_rows(args.format, [formats.Batch(products)], formats.field_names(Product))
        return common.DONE
    for vendor, title in VENDOR_NAMES.items():
        own = [product for product in products if product.vendor == vendor]
        terminal.say(f"{title} (as of {own[0].checked})", "bold")
        for target in dict.fromkeys(product.target for product in own):
            terminal.say_wrapped(
                ", ".join(each.name.replace(" ", terminal.GLUE) for each in own if each.target == target),
                f"  {target:<9}",
            )
    return common.DONE

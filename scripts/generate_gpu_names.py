"""Writes each vendor's more_products.toml: python scripts/generate_gpu_names.py PCI_IDS AMDGPU_IDS

The lists give a chip or a device id for each name, and the tables below give its target. A chip that they lack is
left out. Names in products.toml win, since the lists also have counterfeit cards and engineering samples.
"""

import json
import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

from gpubin import registry
from gpubin.vendors import tables

FOLDER = Path(__file__).parent.parent / "src" / "gpubin" / "vendors"

# Fermi is here only to show that a name such as GT 730 is ambiguous.
CHIPS = {
    "2.1": "GF10[468]|GF11[46789]", "3.0": "GK10[467]", "3.5": "GK110|GK180|GK208", "3.7": "GK210", "5.0": "GM10",
    "5.2": "GM20[046]", "6.0": "GP100", "6.1": "GP10[24678]", "7.0": "GV100", "7.5": "TU1", "8.0": "GA100",
    "8.6": "GA10[2-7]", "8.9": "AD10", "9.0": "GH100", "12.0": "GB20[2-7]",
}  # fmt: skip
# The chips before gfx8 are here for the same reason.
DEVICES = {
    "gfx602": "66[016].", "gfx700": "13..", "gfx801": "9874",
    "gfx802": "690.|69[23].", "gfx803": "67[C-F].|69[489].|6FDF|7300", "gfx810": "98E4", "gfx900": "68[67].",
    "gfx902": "15D[8D]", "gfx906": "66A.", "gfx908": "738C", "gfx90a": "740.", "gfx942": "74[AB].",
    "gfx950": "75[AB].", "gfx1010": "731.", "gfx1011": "736.", "gfx1012": "734.", "gfx1030": "73[AB].",
    "gfx1031": "73DF", "gfx1032": "73[EF].", "gfx1033": "1435|163F", "gfx1034": "74[23].", "gfx1035": "1681",
    "gfx1036": "164E|1506", "gfx1100": "74[45].", "gfx1101": "74[67].", "gfx1102": "74[89].",
    "gfx1103": "15BF|15C8|190[01]", "gfx1150": "150E", "gfx1151": "1586", "gfx1152": "1114", "gfx1200": "7590",
    "gfx1201": "755.",
}  # fmt: skip
ONLY_AMBIGUOUS = {"2.1", "gfx602", "gfx700"}
NOT_PRODUCTS = re.compile(
    r"Sample|FAKE|USM|vGPU|NVSwitch|Stella|IceCube|SKU|PROD|Rev\. 2|TITAN Ada|^\W*$|^(Pro|RX|Pro WX|RX Vega|Series)$"
    r"|Ryzen|Gfx|TDC|Vega \d{1,2}\b|^Vega 3|^R\dE?$|^[5]00$|\b[2-9]00$(?<!\d{4})"
)
CREDITS = {
    "nvidia": (
        "https://pci-ids.ucw.cz/",
        "pci.ids {}, copyright Martin Mares and Albert Pool, used under the 3-clause BSD licence",
    ),
    "amd": (
        "https://gitlab.freedesktop.org/mesa/libdrm/-/blob/main/data/amdgpu.ids",
        "amdgpu.ids of libdrm, by Advanced Micro Devices, Inc., used under the MIT licence",
    ),
}


def target_of(table, chip):
    return next((target for target, pattern in table.items() if re.match(pattern, chip)), None)


def nvidia_names(text):
    section = re.search(r"^10de .*\n((?:[\t#].*\n)+)", text, re.MULTILINE)[1]
    for chip, name in re.findall(r"^\t\w{4}  ([A-Z]{2}\d{3})\w* ?\[(.*)\]", section, re.MULTILINE):
        series = ""
        # In `GeForce 710M/820M / GT 620M/720M`, a bare model belongs to the series before it.
        for part in map(str.strip, re.sub(r"(?i)^geforce (?=[GRM])", "", name).split("/")):
            if re.fullmatch(r"\d{3,4}[AM]?X?(?: LE)?", part):
                yield series + part, target_of(CHIPS, chip)
            elif not series or re.match(r"(GTX?|Quadro) ", part):
                series = re.match(r"\D*", part)[0]
                yield part, target_of(CHIPS, chip)


def amd_names(text):
    for device, name in re.findall(r"^(\w{4}),\s*\w+,\s*(.*)", text, re.MULTILINE):
        first = re.sub(r"^(AMD |ATI )?(Radeon (?=[A-Z]))?(Instinct )?", "", name.split("/")[0].strip())
        yield first, target_of(DEVICES, device)


def write(vendor, listed, order, version=""):
    found = defaultdict(dict)
    for written, target in listed:
        name = tables.without_noise(vendor, written)
        unwanted = NOT_PRODUCTS.search(name) if vendor.name == "amd" else NOT_PRODUCTS.search(f"{written}.")
        if (
            target
            and tables.name_key(vendor, name)
            and not unwanted
            and not tables.find_products(vendor, name, more=False)
        ):
            found[tables.name_key(vendor, name)].setdefault(target, name)
    address, credit = CREDITS[vendor.name]
    lines = ["# Written by scripts/generate_gpu_names.py. A name under several targets is ambiguous."]
    lines += [f"# From {credit.format(version)}.", f'source = "{address}"', "", "[names]"]
    ambiguous = {tables.name_key(vendor, name) for name in vendor.catalogue().ambiguous}
    kept = [each for key, each in found.items() if set(each) - ONLY_AMBIGUOUS and key not in ambiguous]
    for target in order:
        if own := sorted(each[target] for each in kept if target in each):
            text = " ".join(json.dumps(name).replace(" ", "\0") + "," for name in own)
            lines += [f'"{target}" = [', *(f"    {line}" for line in textwrap.wrap(text, 116)), "]"]
    (FOLDER / vendor.name / "more_products.toml").write_text("\n".join(lines).replace("\0", " ") + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    pci_ids, amdgpu_ids = (Path(path).read_text(encoding="utf-8") for path in sys.argv[1:])
    vendors = registry.index().vendors
    write(vendors["nvidia"], nvidia_names(pci_ids), CHIPS, re.search(r"Version: (\S+)", pci_ids)[1])
    write(vendors["amd"], amd_names(amdgpu_ids), DEVICES)

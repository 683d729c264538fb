"""Instructions according to nvdisasm."""

import re
from collections import Counter

from tests.support import tools

CLASSES = {
    "tensor": "HMMA IMMA DMMA BMMA QMMA OMMA HGMMA IGMMA BGMMA QGMMA UTCHMMA UTCIMMA UTCQMMA UTCOMMA",
    "tma": "UTMALDG UTMASTG UTMAREDG UTMAPF UBLKCP UBLKRED UBLKPF",
    "fp64": "DADD DMUL DFMA DSETP",
    "atomic": "ATOM ATOMG ATOMS RED REDG REDAS UREDGR SUATOM SURED",
    "local": "LDL STL",
}


def mixes(cubin) -> dict[str, dict[str, int]]:
    """For each code section, how many instructions it has, in all and of each class."""
    listing = tools.output(tools.nvdisasm(), "--print-code", "--no-dataflow", cubin)
    parts = re.split(r"^\s*\.section\s+\.text\.([^,\s]+).*$", listing, flags=re.M)
    found = {}
    for name, code in zip(parts[1::2], parts[2::2], strict=True):
        seen = Counter(re.findall(r"/\*[0-9a-f]{4,}\*/ +(?:@!?\w+ +)?([A-Z]\w*)", code))
        found[name] = {title: sum(seen[each] for each in names.split()) for title, names in CLASSES.items()}
        found[name]["instructions"] = seen.total()
    return found

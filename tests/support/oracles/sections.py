"""Section contents through pyelftools and pefile, for the hosts that the vendor tools cannot open."""

import pefile
from elftools.elf.elffile import ELFFile


def section_bytes(path, name):
    with open(path, "rb") as file:
        if file.read(2) != b"MZ":
            return ELFFile(file).get_section_by_name(name).data()
    with pefile.PE(path, fast_load=True) as image:
        # A linked PE file keeps 8 bytes of a name, and pads the contents beyond their virtual size.
        (section,) = (s for s in image.sections if s.Name.rstrip(b"\0") == name.encode()[:8])
        return section.get_data()[: section.Misc_VirtualSize]

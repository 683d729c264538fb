"""The records of the environment that installing some wheels would give.

Specification: https://packaging.python.org/en/latest/specifications/binary-distribution-format/
"""

import os
import posixpath
import re
import zlib
from collections.abc import Iterable, Sequence
from typing import TypeVar

from msgspec import structs

from gpubin import registry
from gpubin.analysis.find.wheels import WheelRecord
from gpubin.archives.filetree import FileTree
from gpubin.inventory.objects import Part
from gpubin.io.limits import Limits
from gpubin.loading.linking.files import Disk, Members, Planned
from gpubin.loading.linking.layouts import System
from gpubin.loading.linking.reader import environments
from gpubin.loading.records import VERSION, Damage, InstalledRuntime, Provenance, Records
from gpubin.model import Location, Problem
from gpubin.packages.index.target import InstallTarget

P = TypeVar("P", bound=Provenance)
PREFIX = "/(a new environment)"
_DATA = re.compile(r'(?m)^("?)[^/,\n]+\.data/(\w+)/')


def planned(
    wheels: Sequence[WheelRecord], unread: Iterable[Problem], title: str, target: InstallTarget, limits: Limits
) -> Records:
    """`wheels` are in the order of installing. What is `unread` counts as a library that cannot be judged."""
    python = "python{}.{}".format(*target.python) + "t" * target.is_free_threaded
    site = f"{PREFIX}/Lib/site-packages" if target.is_windows else f"{PREFIX}/lib/{python}/site-packages"
    parts = {f"{PREFIX}/pyvenv.cfg": Part(Location("pyvenv.cfg"), 0)}
    replaced = set[Location]()
    for member in (member for wheel in wheels for member in wheel.members):
        path, part = posixpath.normpath(f"{site}/{_placed(member.location.inner, site)}"), member.part()
        if part.location.name == "RECORD" and (text := part.kept_text()):
            part.packed_text = zlib.compress(_placed(text.decode("latin-1"), site).encode("latin-1"), 1)
        if path.startswith(f"{PREFIX}/"):
            replaced.update([parts[path].location] if path in parts else ())
            parts[path] = part

    def kept(origins: Iterable[Iterable[P]]) -> tuple[P, ...]:
        return tuple(origin for own in origins for origin in own if origin.location not in replaced)

    each = [wheel.records for wheel in wheels]
    runtimes: tuple[InstalledRuntime, ...] = tuple(runtime for records in each for runtime in records.runtimes)
    records = Records(
        version=VERSION,
        first_input=Provenance(location=Location(title)),
        vendors=tuple(one.name for one in registry.VENDORS if any(one.name in records.vendors for records in each)),
        libraries=kept(records.libraries for records in each),
        runtimes=runtimes,
        support=kept(records.support for records in each),
        compiler_users=kept(records.compiler_users for records in each),
        damage=kept([*(own.damage for own in each), [Damage(location=one.location, problem=one) for one in unread]]),
    )
    links = {f"{PREFIX}/bin/{python}": target.interpreter} if target.interpreter and not target.is_windows else {}
    files = Planned(parts, links, Disk({}) if target.is_this_machine else Members({}, FileTree()))
    system = System(files, "planned", os.environ if target.is_this_machine else {})
    return structs.replace(records, environments=tuple(environments([system], records, limits)))


def _placed(names: str, site: str) -> str:
    """A member's name, or the lines of a RECORD, as paths from site-packages."""
    top = posixpath.relpath(PREFIX, site)
    homes = {"purelib": "", "platlib": "", "data": f"{top}/", "scripts": f"{top}/bin/"}
    return _DATA.sub(lambda found: found[1] + homes.get(found[2], f"{top}/include/"), names)

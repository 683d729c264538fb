"""How much work an input may ask for. Every limit is decided here; the readers only ask."""

from collections.abc import Sequence

from msgspec import Struct, structs

from gpubin.errors import LimitError, UsageError
from gpubin.io.span import Span
from gpubin.model import Location

# Small tables get this much for free, so that a tiny honest file never meets the ratio.
_FREE_TABLE_BYTES = 1 << 20
_FREE_MISSES = 30_000
_RECORD_BYTES = 512
_MEMBER_BYTES = 8 << 10
# The bytes of input that pay for one member. The densest real archives, of JavaScript packages under xz, have 81.
_BARE_MEMBER_PRICE, _FILE_PRICE = 24, 4
# Each level of nesting takes a few of Python's stack frames.
_GREATEST_DEPTH = 100


class Limits(Struct, frozen=True, kw_only=True):
    """The defaults admit the largest published libraries with room to spare."""

    max_unit_bytes: int = 2 << 30
    """The decoded size of one compressed stream."""
    max_input_bytes: int = 8 << 30
    """Everything decoded from one input file, unless `max_ratio` times its size is more."""
    max_ratio: int = 200
    max_depth: int = 8
    """Archives inside archives."""
    max_reread: int = 16
    """How many times over the tables of one object may cover its bytes."""
    max_members: int = 25_000
    """The archive members that one input may have, beyond those that its size pays for."""

    def __post_init__(self) -> None:
        for name, value in structs.asdict(self).items():
            if not isinstance(value, int) or value < 0:
                raise UsageError(f"{name} must be a whole number, 0 or more, not {value!r}")
        if self.max_depth > _GREATEST_DEPTH:
            raise UsageError(f"max_depth can be at most {_GREATEST_DEPTH}, not {self.max_depth}")

    def check_unit(self, location: Location, decoded: int) -> None:
        if decoded > self.max_unit_bytes:
            what = f"decodes to {decoded:,} bytes, over the limit of {self.max_unit_bytes:,}"
            raise _over(location, what, "--max-unit-bytes")

    def check_member(self, location: Location, stored: int, decoded: int) -> None:
        # A member goes to a temporary file, not to memory, so a huge one may pass at a believable ratio.
        if decoded > stored * self.max_ratio:
            self.check_unit(location, decoded)

    def check_depth(self, location: Location, depth: int) -> None:
        if depth >= self.max_depth:
            raise _over(location, f"archives are nested deeper than the limit of {self.max_depth}", "--max-depth")

    def meter(self, span: Span, size: int = 0) -> "Meter":
        """`size` is the length of the whole, where `span` is only its start."""
        return Meter(self, span, max(span.size, size) * self.max_reread + _FREE_TABLE_BYTES)


class Meter:
    """Counts the bytes that tables make us read. Entries that alias one another multiply work with no compression."""

    __slots__ = ("_misses", "_span", "left", "limits")

    def __init__(self, limits: Limits, span: Span, allowance: int) -> None:
        self.limits, self._span, self.left = limits, span, allowance
        self._misses = 0

    def spend_miss(self) -> None:
        """Charge for a search hit that took a parser to rule out. Honest files have a handful."""
        self._misses += 1
        self.spend(0 if self._misses <= _FREE_MISSES else 64 << 10)

    def spend_record(self) -> None:
        """Charge for one link of a chain whose links can be far smaller than honest ones are."""
        self.spend(_RECORD_BYTES)

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            what = "headers and tables ask for more reading than the limit allows"
            raise _over(self._span.location(), what, "--max-reread")


class MemberMeter:
    """Counts members against the bytes that they came from. Each takes time and memory, however little it holds."""

    def __init__(self, limits: Limits, size: float = 0) -> None:
        self._free, self.size, self._spent = limits.max_members, size, 0

    def spend(self, location: Location, *, files: int = 0, bare: int = 0, padding: int = 0) -> None:
        """`bare` members have no contents. `padding` is bytes of the input that say nothing, and so pay for nothing."""
        spent = self._spent + files * _FILE_PRICE + bare * _BARE_MEMBER_PRICE + padding
        if spent > self._free * _BARE_MEMBER_PRICE + self.size:
            what = f"too many empty or tiny members for its size, over the limit of {self._free:,}"
            raise _over(location, what, "--max-members")
        self._spent = spent


class Budget:
    """What one input may still decode. Declared sizes are charged before any work is done."""

    def __init__(self, limits: Limits, input_size: int) -> None:
        self.limits = limits
        self.members = MemberMeter(limits, input_size)
        self._total = self._left = max(limits.max_input_bytes, limits.max_ratio * input_size)

    def allow_for(self, input_size: int) -> None:
        """For an input whose size is known only as it arrives."""
        self.members.size = input_size
        more = max(self.limits.max_ratio * input_size - self._total, 0)
        self._total, self._left = self._total + more, self._left + more

    def spend(self, location: Location, decoded: int) -> None:
        """Charge for bytes whose size nothing declared."""
        if decoded > self._left:
            raise self.refusal(location)
        self._left -= decoded

    def spend_member(self, location: Location) -> None:
        """A tar's header packs into a few bytes, and costs far more time and memory than its size."""
        self.spend(location, _MEMBER_BYTES)

    def admit(self, units: Sequence[tuple[int, int]]) -> list[bool]:
        """Which of these (stored size, decoded size) siblings may be decoded.

        When they do not all fit, the ones that expand suspiciously are refused outright. Admitting them until the
        budget ran out would spend it on a bomb and turn away its honest siblings.
        """
        crowded = sum(decoded for _, decoded in units) > self._left
        verdicts = []
        for stored, decoded in units:
            fits = decoded <= self._left and not (crowded and decoded > stored * self.limits.max_ratio)
            self._left -= decoded if fits else 0
            verdicts.append(fits)
        return verdicts

    def refusal(self, location: Location) -> LimitError:
        what = f"not decoded: the input expands past the limit of {self._total:,} bytes"
        return _over(location, what, "--max-input-bytes")


def _over(location: Location, what: str, flag: str) -> LimitError:
    return LimitError(location, f"{what} ({flag} raises it)")

"""Addresses, which may hold credentials before the host and in the query."""

import re
from pathlib import Path


def is_address(text: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.-]+://", text) is not None


def as_address(place: str) -> str:
    return place if is_address(place) else Path(place).absolute().as_uri()


def without_secrets(text: str) -> str:
    """Any text, less the user, password and query of each address in it. A password may hold an unescaped `/`."""
    text = re.sub(r"(?<=://)(?:[^/\s]*|[^/\s:]*:(?!\d+/)\S*)@", "", text)
    return re.sub(r"(://[^\s?#]*)\?[^\s#]*", r"\1", text)


def host_of(address: str) -> str:
    """What messages call an index, since some services put a token in the path."""
    scheme, _, rest = without_secrets(address).partition("://")
    return rest if scheme == "file" else re.split("[/#]", rest)[0]

"""Joining the report's markup, styles, scripts and data into one file."""

import base64
import gzip
import hashlib
import json
from importlib import resources
from string import Template

_STYLES = ("page", "matrix", "treemap", "kernels")
_SCRIPTS = (
    *("common", "labels", "view", "focus", "panel", "summary"),
    *("verdict", "matrix", "tiles", "treemap", "rows", "columns", "curve", "kernel", "scroller", "kernels", "main"),
)
# Below this the data stays plain JSON, which can be searched and compared as text.
_COMPRESS_FROM = 256 << 10


def _asset(name: str) -> str:
    return (resources.files(__name__) / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def render(data: object) -> bytes:
    """Text from the input reaches the page through the data block alone."""
    text = json.dumps(data, separators=(",", ":"))
    if len(text) < _COMPRESS_FROM:
        # With no `<` in it, nothing can end the block or open a comment.
        encoding, text = "json", text.replace("<", "\\u003c")
    else:
        encoding, text = "gzip", base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
    style = "\n".join(_asset(f"{name}.css") for name in _STYLES)
    script = "\n".join(['"use strict";', *(_asset(f"{name}.js") for name in _SCRIPTS)])
    page = Template(_asset("page.html")).substitute(
        style=style, style_hash=_digest(style), script=script, script_hash=_digest(script), encoding=encoding, data=text
    )
    return page.encode()

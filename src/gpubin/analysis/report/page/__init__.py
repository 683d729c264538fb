"""Joining the report's markup, styles, scripts and data into one file."""

import base64
import gzip
import hashlib
import json
from importlib import resources
from string import Template

_SCRIPTS = ("common.js", "summary.js", "matrix.js", "treemap.js", "kernels.js", "main.js")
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
    style, script = _asset("page.css"), "\n".join(['"use strict";', *map(_asset, _SCRIPTS)])
    page = Template(_asset("page.html")).substitute(
        style=style, style_hash=_digest(style), script=script, script_hash=_digest(script), encoding=encoding, data=text
    )
    return page.encode()

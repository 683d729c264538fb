"""Nothing that a release offered may go: names, signatures, attributes, flags and JSON fields. More may be added.

`tests/stored/surface.v1.json` is the first release, commit 081b85d. `tests/support/surface.py` says how to record
another.
"""

import json

import pytest

from tests.support import ROOT, surface

RELEASES = sorted((ROOT / "tests/stored").glob("surface.*.json"))


def split(signature):
    """The parameters that can be given by position, with any `/` and `*args`, and then the others."""
    end = next((at for at, word in enumerate(signature) if word.startswith("*")), len(signature))
    end += end < len(signature) and signature[end][1:2] not in ("", "*")
    return signature[:end], [word for word in signature[end:] if word != "*"]


def takes_every_call(old, new):
    (old_positional, old_keywords), (new_positional, new_keywords) = split(old), split(new)
    added = [*new_positional[len(old_positional) :], *(word for word in new_keywords if word not in old_keywords)]
    return (
        len(new_positional) >= len(old_positional)
        # A parameter that was required may gain a default.
        and all(was in (now, now.partition("=")[0]) for was, now in zip(old_positional, new_positional, strict=False))
        and set(old_keywords) <= set(new_keywords)
        and all("=" in word or word.startswith("*") for word in added)
    )


def loss(aspect, old, entry):
    """How `entry` falls short of what a release had, or nothing."""
    new = entry.get(aspect, [])
    if aspect in ("attributes", "bases", "choices", "fields"):
        gone = [item for item in old if item not in [*new, *entry.get("order", ())]]
        return gone and f"lost from its {aspect}: {', '.join(gone)}"
    if aspect == "signature":
        kept = takes_every_call(old, new)
    elif aspect == "order":
        # A longer tuple can no longer be unpacked as before.
        kept = old == (new if "tuple" in entry.get("bases", ()) else new[: len(old)])
    elif aspect == "required":
        kept = set(new) <= set(old)
    elif aspect == "takes":
        kept = old == new or (old, new) == ("+", "*")
    else:
        kept = old == new
    return None if kept else f"{aspect} was {old}, and is {new}"


def losses(released, current):
    for key, old in released.items():
        if (entry := current.get(key)) is None or "failed" in entry:
            yield f"{key}: {entry['failed'] if entry else 'gone'}"
            continue
        # A class may have been exported since.
        entry = current.get(entry.get("class"), {}) | entry
        yield from (f"{key}: {lost}" for aspect, value in old.items() if (lost := loss(aspect, value, entry)))


@pytest.mark.parametrize("part", surface.PARTS)
def test_what_was_released_is_still_there(part):
    assert RELEASES
    current = surface.describe(part)
    found = [
        f"{release.name}: {lost}"
        for release in RELEASES
        for lost in losses(json.loads(release.read_text()).get(part, {}), current)
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, d=0, *, e=0, c=2: 0, True),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, b=3, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda a, b=1, /, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(new, allowed):
    assert takes_every_call(surface.signature(lambda a, b=1, *, c=2: 0), surface.signature(new)) == allowed

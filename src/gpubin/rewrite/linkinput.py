"""Emptying the relocatable device code that a linked file still carries.

A device link's wrapper lists these containers, so that a driver can link them again for a GPU that the linked code does
not suit. Each therefore stays, with no images, and only if each device link covers every target that they do.
"""

from gpubin.hosts.elf import Elf
from gpubin.inventory.objects import kind_of
from gpubin.inventory.parts import Container, Part
from gpubin.io.limits import Limits
from gpubin.io.pieces import Piece
from gpubin.io.span import Span
from gpubin.rewrite.elfrefs import device_links
from gpubin.rewrite.plan import Plan
from gpubin.vendors.revision import Revision


def emptied(part: Part, span: Span, plan: Plan) -> tuple[dict[Container, list[Piece]], list[str]]:
    """New contents for the containers, or else why they stay."""
    inputs = [each for each in part.containers if _is_link_input(each)]
    if not inputs:
        return {}, []
    loaded = {each.span.start - span.start: each for each in part.containers if not each.relocatable}
    offsets = device_links(Elf(span))
    # Where the wrappers do not say, any container may be the result of the link.
    links = [loaded[offset] for offset in offsets] if offsets and offsets <= loaded.keys() else loaded.values()
    linked = [
        {image.target for image in link.objects if image not in plan.dropped and kind_of(image).role == "machine"}
        for link in links
    ]
    for image in (image for each in inputs for image in each.objects):
        if image not in plan.dropped and not (linked and all(image.target in targets for targets in linked)):
            why = f"a driver may link its {image.target or image.kind} code when it loads the file"
            return {}, [f"{image.section}: {why}"]
    return {each: _empty(each) for each in inputs}, []


def _is_link_input(container: Container) -> bool:
    form = container.format
    if not (container.relocatable and container.objects and form and form.rewrite):
        return False
    return container.span.location().section in form.link_sections


def _empty(container: Container) -> list[Piece]:
    span, form = container.span, container.format
    assert form is not None and form.rewrite is not None
    return form.rewrite(span, container.entries, Revision([False] * len(container.entries)), Limits().meter(span))

"""Emptying the relocatable device code that a linked file still carries.

A device link's wrapper lists these containers, so that a driver can link them again for a GPU that the linked code does
not suit. Each therefore stays, with no images, and only if the linked code covers every target that they do.
"""

from gpubin import registry
from gpubin.inventory.parts import Container, Part
from gpubin.io.limits import Limits
from gpubin.io.pieces import Piece
from gpubin.rewrite.plan import Plan
from gpubin.vendors.revision import Revision


def emptied(part: Part, plan: Plan) -> tuple[dict[Container, list[Piece]], list[str]]:
    """New contents for the containers, or else why they stay."""
    inputs = [each for each in part.containers if _is_link_input(each)]
    loaded = (image for each in part.containers if not each.relocatable for image in each.objects)
    kinds = registry.index().kinds
    linked = {image.target for image in loaded if image not in plan.dropped and kinds[image.kind].role == "machine"}
    for image in (image for each in inputs for image in each.objects):
        if image not in plan.dropped and image.target not in linked:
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

"""The code objects that a GPU would load."""

from collections.abc import Iterator, Sequence, Set

from gpubin.inventory.objects import CodeObject
from gpubin.loading.reader import Reader
from gpubin.loading.records import ContainerRecord, LibraryRecord, images_in
from gpubin.loading.select import fits, load_in, settings
from gpubin.model import Gpu


def loaded_by(reader: Reader, libraries: Sequence[LibraryRecord], gpus: Sequence[Gpu]) -> Set[CodeObject]:
    """By any of the GPUs, under any setting of the features that one leaves open."""
    copies = {found for found in reader.inventory.objects() if found.relocatable_copy}
    # Code that awaits its link is what will load once it has had it.
    waiting = {one for library in libraries for one in library.unlinked if copies.isdisjoint(reader.objects[one])}
    return {
        reader.objects[container][place]
        for library in libraries
        for gpu in gpus
        for device in settings(gpu, images_in((*library.containers, *library.unlinked)))
        for container, place in _picks(library, waiting, device)
    }


def _picks(library: LibraryRecord, waiting: Set[ContainerRecord], gpu: Gpu) -> Iterator[tuple[ContainerRecord, int]]:
    for container in (*library.containers, *(one for one in library.unlinked if one in waiting)):
        if container.pooled:
            # The program chooses among these, so any that runs may be used.
            yield from ((container, one.place) for one in fits(container.images, gpu) if one.fit.runs)
        elif (outcome := load_in(library, container, gpu)).chosen and outcome.result != "none":
            yield from outcome.relinked or [(container, outcome.chosen.place)]

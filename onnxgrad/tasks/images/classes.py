"""Which of a model's scores each subfolder stands for."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence

from ...errors import DataError, notify
from ...graph.names import quoted
from .options import Images
from .records import OWN, ClassNames

_OR_NAME_THEM = "name the class of each score with Images(classes=[...]) or --classes"


def matched_classes(
    images: Images, subfolders: list[str], known: ClassNames | None, scores: int | None
) -> tuple[list[str], list[int]]:
    """The names in the order of the scores, and each subfolder's place among them."""
    if images.classes is not None:
        known = ClassNames([str(name) for name in images.classes], "the option `classes`", True)
    elif known and known.source != OWN and len(known.names) != scores:
        known = None  # a publisher's names are those of an output that the loss does not read
    count = len(subfolders)
    new_head = f"Head({count}, replace=True) or --head {count} --replace-head gives it {count}"
    if known:
        places = [_place(name, known.names) for name in subfolders]
        unknown = [name for name, place in zip(subfolders, places, strict=True) if place is None]
        if not unknown:
            if scores and len(known.names) > scores:
                raise DataError(
                    f"{known.source} has {len(known.names)} classes, but the model has {scores}"
                )
            return known.names, [place for place in places if place is not None]
        if known.binding:
            theirs = "those of the training had" if known.source == OWN else f"{known.source} has"
            raise DataError(
                f"the images in {images.folder} have the classes {quoted(unknown)}, and {theirs}"
                f" only {quoted(known.names)}: rename the subfolders, or {_OR_NAME_THEM}. For a"
                f" model with new classes, {new_head}"
            )
    if scores and count != scores:
        raise DataError(
            f"{images.folder} has {count} classes, {quoted(subfolders)}, but the model has"
            f" {scores}: {new_head}" + (f". Or {_OR_NAME_THEM}" if count < scores else "")
        )
    if known:
        notify(f"the model's classes {quoted(known.names)} become {quoted(subfolders)}")
    return subfolders, list(range(count))


def _place(name: str, names: Sequence[str]) -> int | None:
    """File systems differ in how they spell an accent, and in whether they keep case."""
    for spelled in (str, _folded):
        places = [place for place, each in enumerate(names) if spelled(each) == spelled(name)]
        if len(places) == 1:
            return places[0]
    return None


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()

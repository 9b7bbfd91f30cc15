"""The flags of `train` for a folder of images."""

import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option
from typer.core import TyperCommand

from ..errors import UsageError
from .trainer_flags import flag

if TYPE_CHECKING:
    from ..data.images import Images

_WITH_NUMBERS = ("--image-size", "--mean", "--std")


@dataclasses.dataclass
class ImageFlags:
    image_size: Annotated[
        str | None, flag("N|HxW", "For images: their size, if the model does not state it.")
    ] = None
    mean: Annotated[
        list[str] | None, flag("X|R,G,B", "For images: subtracted from pixels in 0..1.")
    ] = None
    std: Annotated[
        list[str] | None, flag("X|R,G,B", "For images: they are then divided by it.")
    ] = None
    flip: Annotated[
        bool, Option("--flip", help="For images: mirror half of them at random in training.")
    ] = False
    crop: Annotated[bool, Option("--crop", help="For images: train on a random part of each.")] = (
        False
    )

    def applied(
        self, data: Path, validation: Path | None
    ) -> tuple["Images | Path", "Images | Path | None"]:
        """The data and the validation data, whose images get no flips or crops."""
        from ..data.image_folders import is_image_folder
        from ..data.images import Images

        given = [name for name, value in vars(self).items() if value not in (None, False, [])]
        if not given:
            return data, validation
        if not is_image_folder(data):
            what = "holds no images" if data.exists() else "does not exist"
            raise UsageError(
                f"--{given[0].replace('_', '-')} is for a folder of images, and {data} {what}"
            )
        size = None if self.image_size is None else [self.image_size.lower().replace("x", ",")]
        plain = Images(data, *map(_numbers, _WITH_NUMBERS, (size, self.mean, self.std)))
        return (
            dataclasses.replace(plain, flip=self.flip, crop=self.crop),
            dataclasses.replace(plain, folder=validation)
            if validation and is_image_folder(validation)
            else validation,
        )


def _numbers(name: str, texts: list[str] | None) -> Any:
    if not texts:
        return None
    try:
        return [float(each) for each in re.split(r"[,\s]+", ",".join(texts).strip(", "))]
    except ValueError:
        raise UsageError(f"{name} takes numbers, not '{','.join(texts)}'") from None


class CommandWithNumbers(TyperCommand):
    """Reads `--mean 0.4 0.5 0.6` as `--mean 0.4,0.5,0.6`, since a flag takes only one value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined: list[str] = []
        for word in args:
            if len(joined) > 1 and joined[-2] in _WITH_NUMBERS and _are_numbers(word):
                joined[-1] += f",{word}"
            else:
                joined.append(word)
        return super().parse_args(ctx, joined)


def _are_numbers(word: str) -> bool:
    try:
        return bool(_numbers("", [word]))
    except UsageError:
        return False

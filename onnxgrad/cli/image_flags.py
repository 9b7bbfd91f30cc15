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
    from ..tasks.images.options import Images

_WITH_NUMBERS = ("--image-size", "--mean", "--std")


@dataclasses.dataclass
class ImageFlags:
    image_size: Annotated[
        str | None,
        flag("N|HxW", "For images: their size. Default: as the model or its records say."),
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
    aspect: Annotated[
        str | None, flag("stretch|crop", "For images: how one of another shape gets the size.")
    ] = None
    crop_pct: Annotated[
        float | None, flag("SHARE", "For images: what the centre crop keeps of the shorter side.")
    ] = None
    resample: Annotated[
        str | None, flag("FILTER", "For images: bilinear, bicubic, lanczos, nearest and so on.")
    ] = None
    channel_order: Annotated[
        str | None, flag("RGB|BGR", "For images: the order in which the model takes colours.")
    ] = None
    white_level: Annotated[
        float | None, flag("X", "For 16-bit, 32-bit and float images: the value of white.")
    ] = None
    classes: Annotated[
        str | None, flag("A,B,...", "For images: the subfolder that each score stands for.")
    ] = None
    preprocessor: Annotated[
        str | None, flag("FILE|none", "For images: a preprocessor_config.json to follow.")
    ] = None

    def applied(
        self, data: Path, validation: Path | None
    ) -> tuple["Images | Path", "Images | Path | None"]:
        """The data and the validation data, whose images get no flips or crops."""
        from ..tasks.images.folders import is_image_folder
        from ..tasks.images.options import Images

        given = [name for name, value in vars(self).items() if _is_given(value)]
        if not given:
            return data, validation
        if not is_image_folder(data):
            what = "holds no images" if data.exists() else "does not exist"
            raise UsageError(
                f"--{given[0].replace('_', '-')} is for a folder of images, and {data} {what}"
            )
        size = None if self.image_size is None else [self.image_size.lower().replace("x", ",")]
        training = Images(
            data,
            _numbers("--image-size", size),
            _numbers("--mean", self.mean),
            _numbers("--std", self.std),
            self.flip,
            self.crop,
            aspect=self.aspect,
            crop_pct=self.crop_pct,
            resample=self.resample,
            channel_order=self.channel_order,
            white_level=self.white_level,
            classes=None if self.classes is None else self.classes.split(","),
            preprocessor=False if self.preprocessor == "none" else self.preprocessor,
        )
        if validation is None or not is_image_folder(validation):
            return training, validation
        # The other options reach them through the record of the training images.
        return training, Images(validation, white_level=self.white_level)


def _is_given(value: object) -> bool:
    return value is not None and value is not False and value != []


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

"""onnxgrad train, export and apply"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..errors import UsageError
from . import options
from .image_flags import ImageFlags
from .loop_flags import Loop
from .output import say
from .trainer_flags import Setup, with_flags

_DATA = (
    "An .npz or .safetensors file or a folder of .npy files, with an array for each key of a batch."
    " Or a folder with a subfolder of images for each class."
)


@with_flags
def train(
    models: options.Models,
    data: Annotated[Path, Option(metavar="PATH", help=_DATA)],
    out: options.Outputs,
    setup: Setup,
    loop: Loop,
    images: ImageFlags,
) -> None:
    """Train a model's weights, and write the trained model."""
    with loop.on_every_rank():
        model = options.model_files(models)
        objective_file = Path(setup.objective.rpartition(":")[0]) if setup.objective else None
        loop.check_outputs(model, [data, objective_file], out)
        training, validation = images.applied(data, loop.validation)
        loop.train(setup, model, training, validation, lambda: _rows(model, data, setup), out)


def _rows(model: Path | dict[str, Path], data: Path, setup: Setup) -> int:
    from ..data.arrays import read_arrays
    from ..files.reader import load
    from ..runtime.feeds import require_keys
    from ..tasks.images.folders import is_image_folder, list_images

    if is_image_folder(data):
        return len(list_images(data, quiet=True).files)
    inputs = []
    if isinstance(model, Path) and not (setup.objective or model.is_dir()):
        inputs = [] if setup.loss == "next_token" else [x.name for x in load(model).inputs]
    arrays = read_arrays(data, lambda present: require_keys(present, inputs or present))
    return max((len(array) for array in arrays.values() if array.ndim), default=1)


@with_flags
def export(
    models: options.Models,
    folder: Annotated[
        Path, Option("-o", "--output", metavar="FOLDER", help="The folder to write.")
    ],
    setup: Setup,
    example: Annotated[
        Path | None,
        Option("--example", metavar="FILE", help="Data that shows an objective its batches."),
    ] = None,
    shared_weights: Annotated[
        bool, Option("--shared-weights", help="Store frozen weights once, for all three graphs.")
    ] = False,
) -> None:
    """Write a training step that any onnxruntime can run."""
    if setup.objective and example is None:
        raise UsageError("--objective needs --example, a data file with the keys that it reads")
    setup.trainer(options.model_files(models)).export(
        folder, example, shared_weights=shared_weights
    )
    say(
        f"wrote train.onnx, eval.onnx, predict.onnx, state.safetensors and manifest.json in {folder}"
    )


def apply(
    models: options.Models,
    state: Annotated[
        Path,
        Argument(metavar="STATE", help="A trained state.safetensors, its folder, or a checkpoint."),
    ],
    out: options.Outputs,
) -> None:
    """Write trained state back into the forward model."""
    from ..export.apply import apply_state

    apply_state(options.model_files(models), state, out)
    say(f"wrote {out}")

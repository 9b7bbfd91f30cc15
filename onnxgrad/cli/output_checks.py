"""Whether a run could write what it is asked to, without harming what it reads."""

import os
from pathlib import Path

from ..errors import UsageError


def check_outputs(
    model: Path | dict[str, Path], inputs: list[Path | None], out: Path, others: list[Path | None]
) -> None:
    """`out` is where the trained model goes."""
    from ..files.outputs import check_writable, real, write_errors
    from ..files.reader import load
    from ..files.writer import check_model_paths
    from ..model.language.writer import check_destination

    places = (
        {out / (key if path.is_dir() else f"{key}.onnx"): path for key, path in model.items()}
        if isinstance(model, dict)
        else {out: model}
    )
    files = {place: path for place, path in places.items() if not path.is_dir()}
    read = [*files.values(), *filter(None, inputs)]
    read += [file for path in read if os.path.isdir(path) for file in path.glob("*.npy")]
    if any(path and os.path.exists(path) for path in [out, *others]):  # it could be a data file
        read += [file for source in files.values() for file in load(source).files]
    if isinstance(model, dict):
        if os.path.isfile(out):
            raise UsageError(f"a dict of models is saved into a folder, and {out} is a file")
        with write_errors(out):  # made now, as the checkpoint and the plot may go in it
            real(out).mkdir(parents=True, exist_ok=True)
        check_model_paths(list(files), read)
    for place, folder in places.items():
        if place not in files:
            read += check_destination(folder, place, {})
            if any(path and real(path).parent == real(place) for path in others):
                real(place).mkdir(exist_ok=True)
    written = [real(check_writable(path, read)) for path in [*files, *others] if path]
    written += [real(place) for place in places if place not in files]
    if len(set(written)) < len(written):
        raise UsageError("the output, the checkpoint, the log and the plot must be different files")

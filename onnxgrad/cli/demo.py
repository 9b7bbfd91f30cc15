"""onnxgrad demo"""

from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from .check import report
from .loop_flags import describe_epoch
from .output import say, table

_HELD_OUT, _EPOCHS = 360, 12


def demo(
    folder: Annotated[
        Path, typer.Option("-o", "--output", metavar="FOLDER", help="Where to write the files.")
    ] = Path("onnxgrad-demo"),
) -> None:
    """Add gradients to the bundled digit classifier, check them, and train it."""
    import numpy as np

    from .._public import AdamW, Schedule, Trainer
    from ..files.reader import load
    from ..files.writer import save, written_aside
    from ..gradients.diagnostics.check import Check
    from ..gradients.traced import trace
    from ..gradients.transforms import reverse

    bundled = Path(str(resources.files("onnxgrad_models")))
    model, digits = load(bundled / "digits.onnx"), dict(np.load(bundled / "digits.npz"))
    order = np.random.RandomState(0).permutation(len(digits["target"]))
    held_out, training = (
        {name: array[rows] for name, array in digits.items()}
        for rows in np.split(order, [_HELD_OUT])
    )
    folder.mkdir(parents=True, exist_ok=True)
    save(model, folder / "digits.onnx")
    for name, arrays in (("train.npz", training), ("test.npz", held_out)):
        with written_aside(folder / name) as aside:
            np.savez(aside, **arrays)

    say("1. Adding gradients to an untrained classifier of 8x8 handwritten digits")
    built = reverse(trace(model, None, "split"), None, "cross_entropy")
    save(built.model, folder / "gradients.onnx")
    say(f"new outputs: loss, {', '.join(built.derivatives.values())}")

    say("\n2. Checking them against finite differences")
    if not report(Check(model, {"x": held_out["x"][:4].astype(np.float32)})):
        raise typer.Exit(1)

    say(f"\n3. Training on {len(training['target']):,} digits")
    steps = _EPOCHS * -(-len(training["target"]) // 32)
    trainer = Trainer(
        bundled / "digits.onnx",
        "cross_entropy",
        AdamW(Schedule(5e-3, 20, "cosine", steps)),
    )
    before = trainer.evaluate(held_out)["accuracy"]
    trainer.fit(training, _EPOCHS, 32, on_epoch=lambda entry: say(describe_epoch(entry, _EPOCHS)))
    trainer.save(folder / "trained.onnx")
    after = trainer.evaluate(held_out)["accuracy"]
    say(f"\nHeld-out accuracy: {after:.1%} on {_HELD_OUT} digits (before training: {before:.1%})")

    say("\nFiles written:")
    contents = {
        "digits.onnx": "the untrained model",
        "gradients.onnx": "the same, with a loss and its gradients",
        "trained.onnx": "the trained model",
        "train.npz": "the training digits",
        "test.npz": "the held-out digits",
    }
    table((folder / name, what) for name, what in contents.items())

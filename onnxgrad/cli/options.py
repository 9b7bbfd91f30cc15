"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..errors import UsageError

LOSSES = "mse, l1, huber, cross_entropy, bce, nll, cosine, kl_div, dice, focal, ctc or next_token"

Model = Annotated[Path, Argument(metavar="MODEL", help="An .onnx file.", show_default=False)]
ModelOrFolder = Annotated[
    Path,
    Argument(
        metavar="MODEL", help="An .onnx file or a language model's folder.", show_default=False
    ),
]
Models = Annotated[
    list[str],
    Argument(
        metavar="MODEL",
        help="An .onnx file, a language model's folder, or KEY=FILE for each of several.",
        show_default=False,
    ),
]
Outputs = Annotated[
    Path,
    Option(
        "-o",
        "--output",
        metavar="OUT",
        help="The .onnx file to write; a folder for a folder or KEY=FILE.",
    ),
]
Output = Annotated[Path, Option("-o", "--output", metavar="OUT", help="The .onnx file to write.")]
Of = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="An output or inner value to differentiate. Default: the float outputs.",
    ),
]
Wrt = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="An input, weight or inner value, or a glob. Default: float inputs and weights.",
    ),
]
StopGradient = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Let no gradient through this value: a name or a glob."),
]
Ties = Annotated[
    str,
    Option(
        metavar="all|split",
        help="Whether tied maxima each get the whole gradient, or split it as in PyTorch.",
    ),
]
Provider = Annotated[
    str, Option(metavar="P", help="cpu, cuda, cuda:1, webgpu or an onnxruntime provider.")
]
RandomSeed = Annotated[int, Option(metavar="N", min=0, help="Seeds everything that is random.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def model_files(given: list[str]) -> Path | dict[str, Path]:
    if len(given) == 1 and ("=" not in given[0] or Path(given[0]).exists()):
        return Path(given[0])
    files = {key: Path(file) for key, _, file in (each.partition("=") for each in given) if file}
    if len(files) < len(given):
        raise UsageError("give each of several models its own key, as in student=small.onnx")
    return files

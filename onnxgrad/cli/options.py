"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

LOSSES = "mse, l1, huber, cross_entropy, bce_with_logits, nll, cosine or kl_div"

Model = Annotated[Path, Argument(metavar="MODEL", help="An .onnx file.", show_default=False)]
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
Ties = Annotated[
    str,
    Option(
        metavar="all|split",
        help="Whether tied maxima each get the whole gradient, or split it as in PyTorch.",
    ),
]
Provider = Annotated[str, Option(metavar="P", help="cpu, cuda, cuda:1 or an onnxruntime provider.")]
RandomSeed = Annotated[int, Option(metavar="N", min=0, help="Seeds everything that is random.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

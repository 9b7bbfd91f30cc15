"""The commands, and how their errors and notices reach the terminal."""

import io
import os
import sys
import warnings
from typing import Annotated

import typer

from .. import __version__
from ..errors import Error, Notice
from . import check as checking
from . import demo
from . import finetune as finetuning
from . import grad as gradients
from . import inspect as inspecting
from . import train as training
from .image_flags import CommandWithNumbers
from .output import complain

BAD_INPUT = 2

app = typer.Typer(
    help="Gradients, training and training graphs for any ONNX model. Start with `inspect`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    inspecting.inspect,
    gradients.grad,
    checking.check,
    training.train,
    finetuning.finetune,
    training.export,
    training.apply,
    inspecting.ops,
    demo.demo,
):
    app.command(cls=CommandWithNumbers if command is training.train else None)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"onnxgrad {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("always", Notice)
        warnings.showwarning = lambda message, *_, **__: complain("note", message)
        try:
            app(prog_name="onnxgrad")
        except Exception as error:
            if os.environ.get("ONNXGRAD_DEBUG"):
                raise
            complain("error", _explained(error))
            sys.exit(BAD_INPUT)


def _explained(error: Exception) -> object:
    if isinstance(error, Error | OSError):
        return error
    if isinstance(error, MemoryError):
        return "out of memory"
    return f"unexpected {type(error).__name__}: {error} (ONNXGRAD_DEBUG=1 shows where)"

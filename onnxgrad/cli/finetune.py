"""onnxgrad finetune"""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

from typer import Argument, Option

from ..errors import UsageError, notify
from . import output
from .loop_flags import BatchSize, Loop
from .output import counted, say
from .trainer_flags import Names, Setup, flag, with_flags

if TYPE_CHECKING:
    from ..tasks.chat.examples import FileExamples, LineReader
    from ..tasks.chat.task import Indistinct

_USUAL_LENGTH = 1024
_RATE_WITHOUT_LORA = 5e-5  # the usual 0.001 would wreck pretrained weights


@dataclasses.dataclass
class TuningSetup(Setup):
    left_out: ClassVar[list[str]] = (
        "loss objective ignore_index class_weight class_axis time_axis from_logits soft_targets"
        " gamma alpha blank"
        " input_lengths head replace_head head_on pooling"
    ).split()

    loss: str | None = "next_token"
    lr: Annotated[
        float | None, flag("X", "The learning rate. Default: 0.001; with --no-lora 0.00005.")
    ] = None
    clip_norm: Annotated[
        float | None, flag("X", "Clip the gradient to this global norm; 0 for never.")
    ] = 1.0
    lora: Annotated[Names, flag("NAME", "The weights that get adapters. Default: all-linear.")] = (
        None
    )
    no_lora: Annotated[
        bool, Option("--no-lora", help="Train the float weights themselves, with no adapters.")
    ] = False

    def __post_init__(self) -> None:
        if self.no_lora and self.lora:
            raise UsageError("give either --lora or --no-lora")
        if self.no_lora and (self.lora_rank != Setup.lora_rank or self.lora_alpha is not None):
            raise UsageError("--lora-rank and --lora-alpha would have no effect with --no-lora")
        self.clip_norm = self.clip_norm or None
        if not self.no_lora:
            self.lora = self.lora or ["all-linear"]
        elif self.lr is None:
            self.lr = _RATE_WITHOUT_LORA


@dataclasses.dataclass
class TuningLoop(Loop):
    left_out = ("validation_split",)  # --hold-out keeps the turns of one chat together

    batch_size: BatchSize = 8
    checkpoint: Annotated[
        Path | None,
        flag(
            "PATH", "Save progress here, and resume from it. Default: OUT.checkpoint, until done."
        ),
    ] = None


@with_flags
def finetune(
    model: Annotated[
        Path,
        Argument(
            metavar="FOLDER", help="As onnxruntime-genai or Optimum wrote it, or a decoder's file."
        ),
    ],
    data: Annotated[
        Path, flag("FILE", "JSON lines with 'messages', 'prompt' and 'completion', or 'text'.")
    ],
    out: Annotated[
        Path,
        Option("-o", "--output", metavar="OUT", help="The folder to write; a file for a file."),
    ],
    loop: TuningLoop,
    setup: TuningSetup,
    max_length: Annotated[
        int | None,
        Option(metavar="N", min=2, help=f"Cut examples to N tokens. Default: {_USUAL_LENGTH}."),
    ] = None,
    hold_out: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            min=0,
            max=1,
            help="Validate on this share of the data. Default: 0.05, if it has 200 examples.",
        ),
    ] = None,
    tokenizer: Annotated[
        Path | None, flag("FOLDER", "Where the tokenizer is. Default: with the model.")
    ] = None,
    source_language: Annotated[
        str | None, flag("TAG", "For a model that translates: the prompts', such as eng_Latn.")
    ] = None,
    target_language: Annotated[str | None, flag("TAG", "And that of the completions.")] = None,
) -> None:
    """Fine-tune a language model on chats or text."""
    from ..files.outputs import real
    from ..tasks.chat.task import ChatTask
    from ..tasks.chat.translation import Languages

    with loop.on_every_rank():
        if loop.validation and hold_out is not None:
            raise UsageError("give either --validation or --hold-out")
        languages = Languages(source_language, target_language)
        task = ChatTask(model, tokenizer, max_length, _USUAL_LENGTH, languages)
        own_checkpoint = None if loop.checkpoint else Path(f"{real(out)}.checkpoint")
        loop.checkpoint = loop.checkpoint or own_checkpoint
        loop.check_outputs(model, [data], out)
        examples = _read_aloud(task.reader, data)
        training, held_out = examples.split(0 if loop.validation else hold_out)
        if loop.validation:
            held_out, _ = _read_aloud(task.reader, loop.validation).split(0)
        elif held_out:
            say(f"holding out {counted(len(held_out.examples), 'example')} for validation")
        elif hold_out is None:
            say("too few to hold any out, so no validation loss: see --validation and --hold-out")
        if indistinct := task.indistinct(examples):
            _adapt_output_layer(setup, indistinct, loop.checkpoint)
        files, settings = task.changed_files(examples, out)
        loop.train(setup, model, training, held_out, lambda: len(training.examples), out, files)
        for key, value in settings.items():
            say(f"set {key} to {json.dumps(value)} there, to suit the answers")
        if own_checkpoint and not output.silent:
            own_checkpoint.unlink(missing_ok=True)


def _read_aloud(reader: "LineReader", path: Path) -> "FileExamples":
    from ..model.language.inputs import TOKENS

    examples, longest = reader.read(path), reader.longest
    tokens = sum(len(each[TOKENS]) for group in examples.by_record for each in group)
    say(f"{path}: {counted(len(examples.by_record), 'example')}, {counted(tokens, 'token')}")
    if reader.tagging and reader.tagging.frames:
        say(f"languages: {', '.join(f'{a} to {b}' for a, b in reader.tagging.frames)}")
    for places, what in (
        (examples.cut, f"cut to {longest} tokens (see --max-length)"),
        (examples.empty, f"left out, with nothing to learn in the first {longest} tokens"),
        (examples.unwritable, "with an answer left out, whose text is unknown to the tokenizer"),
    ):
        if places:
            say(f"{counted(len(places), 'example')} {what}, first {places[0]}")
    return examples


def _adapt_output_layer(
    setup: TuningSetup, indistinct: "Indistinct", checkpoint: Path | None
) -> None:
    from ..graph.names import quoted
    from ..loop.checkpoints import Checkpoint

    if setup.no_lora and indistinct.is_float:
        return
    finding = f"the output layer cannot tell {quoted(indistinct.tokens, 3)} from other tokens"
    if not setup.lora:
        raise UsageError(f"{finding}, and it is quantized, so only LoRA trains it: drop --no-lora")
    if checkpoint and checkpoint.exists():
        recipe = Checkpoint.read(checkpoint).about.get("adaptation") or {}
        if (recipe.get("lora") or {}).get("targets") == setup.lora:
            notify(f"{finding}, and {checkpoint} has no adapter there: remove it to learn them")
            return
    say(f"{finding}, so it gets an adapter too")
    setup.lora = [*setup.lora, indistinct.weight]

"""Saving what LoRA has learnt apart from the model, and the base that takes such files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..errors import UsageError
from ..files.outputs import check_writable, real
from ..files.reader import PathLike
from ..files.writer import written_aside
from ..graph.names import quoted
from ..graph.types import Array
from ..model.adapters.adapted import Adapted
from ..model.adapters.lora import Adapter
from ..model.adapters.switchable import adapter_parameters, with_adapter_inputs
from ..model.language.folders import Folder
from ..model.opened import ALONE, Trained
from ..runtime.adapter_files import write_adapter


def save_adapter(
    adapted: Adapted,
    folder: Folder | None,
    trained: Mapping[str, Array],
    path: PathLike,
    base: PathLike | None,
) -> None:
    check_adapter_alone(adapted, folder, list(trained))
    path = check_writable(path, adapted.base.files)
    if base is not None and real(base) == real(path):
        raise UsageError("the adapter and its base must be different files")
    with written_aside(path) as aside:
        write_adapter(aside, adapter_parameters(adapted.adapters, adapted.merged(trained)[2]))
        if base is not None:
            _base(adapted, folder, as_one_file=Path(base).suffix == ".onnx").save(base)


def check_adapter_alone(adapted: Adapted, folder: Folder | None, trained: Sequence[str]) -> None:
    """Refuse a run of which an adapter file would hold only a part."""
    own = {name for adapter in adapted.adapters for name in (adapter.down, adapter.up)}
    if not own:
        raise UsageError("there is no adapter to save: give the trainer a LoRA")
    if others := [name for name in trained if name not in own]:
        raise UsageError(
            f"an adapter file cannot hold {quoted(others, 3)}, which trains too: use `save`"
        )
    if folder and 0 < len(_in_encoder(adapted, folder)) < len(adapted.adapters):
        raise UsageError(
            "an adapter file serves one graph, and there are adapters in the encoder and in the"
            " decoder: use `save`, or give LoRA targets in only one of them"
        )


def _in_encoder(adapted: Adapted, folder: Folder) -> list[Adapter]:
    encoder = folder.layout.encoder
    return folder.adapters_in(encoder, adapted.adapters) if encoder else []


def _base(adapted: Adapted, folder: Folder | None, as_one_file: bool) -> Trained:
    adapters = adapted.adapters
    if folder is None:
        return Trained({ALONE: with_adapter_inputs(adapted.base, adapters, adapters)}, None)
    layout, files = folder.layout, folder.trained_files(adapted.base, [], {})
    takers = layout.files[:1] if _in_encoder(adapted, folder) else layout.decoders
    for file in takers:
        files[file] = with_adapter_inputs(files[file], folder.adapters_in(file, adapters), adapters)
    if as_one_file:
        merged = [file for file in takers if "merged" in file]
        return Trained({ALONE: files[(merged or takers)[0]]}, None)
    return Trained(files, folder)

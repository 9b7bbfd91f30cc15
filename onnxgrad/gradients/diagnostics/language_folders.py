"""What a language model's folder holds, as plain data."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

from ...model.adapters.lora import layer_names
from ...model.language.fitness import why_unfit
from ...model.language.folders import open_language_model
from ...model.language.inputs import DECODER_TOKENS, cache_read_by, is_filled_in
from ...model.language.layouts import has_tokenizer, home_of
from .report import inspect_model

_ATTENTION_OR_EXPERTS = ("Attention", "MoE")  # ends of operators' names


def inspect_folder(path: Path) -> dict[str, Any]:
    """The report on its files joined into one graph, and `language`."""
    model, folder = open_language_model(path)
    layout = folder.layout
    inputs = dict.fromkeys(x.name for file in layout.decoders for x in folder.files[file].inputs)
    filled = [name for name in inputs if is_filled_in(name)]
    in_blocks = set(layer_names(model, in_subgraphs=True).in_blocks.values())
    operators = Counter(node.op_type for graph in model.graphs for node in graph.node)
    report = inspect_model(model)
    report["language"] = {
        "unfit": why_unfit(model),
        "exporter": layout.exporter,
        "kind": folder.config.kind,
        "encoder": layout.encoder,
        "decoders": layout.decoders,
        "longest": folder.config.longest,
        "tokenizer": has_tokenizer(home_of(path / layout.decoders[0])),
        "given": [x.name for x in model.inputs if x.name != DECODER_TOKENS],
        "caches": sum(cache_read_by(name) is not None for name in filled),
        "filled_in": [name for name in filled if cache_read_by(name) is None],
        "linear_layers": len(in_blocks),
        "quantized_layers": sum(each["name"] in in_blocks for each in report["quantized"]),
        "fused": {op: n for op, n in operators.items() if op.endswith(_ATTENTION_OR_EXPERTS)},
    }
    return report

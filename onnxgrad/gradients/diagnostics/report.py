"""What a model offers for training, as plain data."""

from __future__ import annotations

import warnings
from dataclasses import asdict
from typing import Any

import onnx

from ...compile.cuda.coverage import cpu_fallbacks
from ...compile.cuda.target import CudaTarget
from ...convert.stops import Stops
from ...errors import ModelError, NotDifferentiableError, Notice, UsageError
from ...files.model import Model, opsets_of
from ...graph.types import type_from_proto
from ...model.weights.convolutions import find_convolutions
from ...model.weights.copies import with_copies_undone
from ...model.weights.defaults import find_weights
from ...model.weights.detaches import StopGradient, find_stops
from ...model.weights.doubts import doubts_about
from ...model.weights.linear_layers import find_products
from ...model.weights.own_parameters import with_own_parameters
from ...model.weights.ties import find_tied_copies
from ..traced import trace
from ..transforms import reverse
from .outputs import what_outputs_hold


def inspect_model(model: Model) -> dict[str, Any]:
    model = with_copies_undone(with_own_parameters(model))
    weights = find_weights(model)
    tied = find_tied_copies(weights)
    listed = [
        {
            "name": weight.name,
            "alias": weight.alias,
            "dtype": str(weight.stored.dtype),
            "shape": list(weight.stored.shape),
            "size": weight.stored.size,
            "reason": weight.reason,
        }
        | ({} if weight.frozen else {"tied_to": tied.get(weight.name)})
        for weight in weights.values()
    ]
    trainable = [entry for entry in listed if "tied_to" in entry]
    products = [*find_products(model), *find_convolutions(model)]
    quantized = {
        product.weight: {
            "name": product.weight,
            "alias": product.alias,
            "shape": list(product.kernel_shape or (product.rows, product.columns)),
        }
        for product in products
        if product.weight not in weights
    }
    readings = what_outputs_hold(model)
    report = {
        "opset": opsets_of(model.proto).get(""),
        "ir_version": model.proto.ir_version,
        "nodes": sum(len(graph.node) for graph in model.graphs),
        "inputs": [_described(entry) for entry in model.inputs],
        "outputs": [
            _described(entry) | readings.get(name, {})
            for entry, name in zip(model.proto.graph.output, model.scores, strict=True)
        ],
        "parameters": sum(
            w.stored.size for w in weights.values() if not w.frozen and w.name not in tied
        ),
        "weights": trainable,
        "frozen": [entry for entry in listed if "tied_to" not in entry],
        "quantized": list(quantized.values()),
    }
    # With nothing else to differentiate in, a quantized model is asked for what LoRA needs.
    floats = [x.name for x in model.inputs if type_from_proto(x.type).dtype.kind == "f"]
    inputs = [product.x for product in products if product.weight in quantized][:1]
    found = _differentiated(model, None if trainable or floats or not inputs else inputs)
    trained = {name: w for name, w in weights.items() if not w.frozen and name not in tied}
    found["notes"] += [doubt.text for doubt in doubts_about(model, trained)]
    return report | found


def _differentiated(model: Model, wrt: list[str] | None) -> dict[str, Any]:
    found: dict[str, Any] = {"blockers": [], "notes": [], "cuda_fallbacks": []}
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always", Notice)
        recorded: StopGradient = None
        try:
            stops = find_stops(model, ())
        except ModelError as error:
            stops, recorded = Stops(), False
            found["notes"].append(str(error))
        found["stops"] = [
            *({"at": y, "reason": f"input {i} was detached"} for y, i in sorted(stops.reads)),
            *({"at": y, "reason": f"row {row} is padding"} for y, row in stops.padding.items()),
            *({"at": y, "reason": "a straight-through estimate"} for y in sorted(stops.values)),
        ]
        try:
            built = reverse(
                trace(model, wrt, "split", CudaTarget.device, stop_gradient=recorded),
                None,
                target=CudaTarget(),
            )
            found["cuda_fallbacks"] = [each._asdict() for each in cpu_fallbacks(built.model)]
        except NotDifferentiableError as error:
            found["blockers"] = [asdict(blocker) for blocker in error.blockers]
        except UsageError as error:
            found["notes"].append(str(error))
    found["notes"] += dict.fromkeys(
        str(each.message) for each in notices if each.category is Notice
    )
    return found


def _described(entry: onnx.ValueInfoProto) -> dict[str, Any]:
    if not entry.type.HasField("tensor_type"):
        kind = (entry.type.WhichOneof("value") or "unknown").removesuffix("_type")
        return {"name": entry.name, "dtype": kind, "shape": None}
    tensor = entry.type.tensor_type
    dims = [
        d.dim_value if d.HasField("dim_value") else d.dim_param or "?" for d in tensor.shape.dim
    ]
    dtype = type_from_proto(entry.type).dtype
    return {
        "name": entry.name,
        "dtype": "string" if dtype.kind == "O" else str(dtype),
        "shape": dims if tensor.HasField("shape") else None,
    }

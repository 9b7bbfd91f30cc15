"""Giving a file one tensor for each parameter again, where the dynamo exporter's optimizer
stored several as one, one several times, or a bias of zeros not at all.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx

from ...files.model import Model, make_stub
from ...graph.names import CONSTANT_PREFIX
from ...graph.stored import Stored
from ...graph.types import FLOATS
from .records import FOLDED_KEY, Call, Read, Records, is_detach

_LAYER = re.compile(r"aten\.(linear|addmm|conv\w+)\.")


def with_own_parameters(model: Model) -> Model:
    """An equivalent model with one tensor for each parameter, or `model` if it is so already."""
    if not Records(model).kinds or model.proto.ir_version < 4:
        return model
    return _joined(_separated(_with_biases(model)))


def is_uniform(stored: Stored) -> bool:
    values = stored.numpy().reshape(-1)
    return bool((values == values[:1]).all())


def _read_counts(model: Model) -> Counter[str]:
    """How many node inputs read each float initializer of the main graph."""
    own = {t.name for t in model.proto.graph.initializer if model.stored[t.name].dtype in FLOATS}
    own -= {*model.outputs, *(entry.name for entry in model.proto.graph.input)}
    return Counter(x for graph in model.graphs for n in graph.node for x in n.input if x in own)


def _strangers(call: Call, records: Records, counts: Counter[str]) -> list[Read]:
    """Where a call reads a shared tensor that is not among its arguments."""
    own = Counter(x for name in call.arguments for x in records.values.get(name, ()))
    found, seen = [], Counter[tuple[str, str]]()
    for read in call.reads:
        seen[read.node.output[0], read.name] += 1
        if counts[read.name] > 1 and seen[read.node.output[0], read.name] > own[read.name]:
            found.append(read)
    return found


def _owners(call: Call, records: Records, counts: Counter[str]) -> list[tuple[Read, str | None]]:
    """The parameter or buffer that each of `_strangers` stands for, or None for a constant."""
    strangers = _strangers(call, records, counts)
    gone = [name for name in dict.fromkeys(call.arguments) if name not in records.values]
    lost = [records.state[name] for name in gone if name in records.state]
    known = {x for name in call.arguments for x in records.values.get(name, ())}
    # A call that changes nothing, such as a clone, is gone too, and its input is read instead.
    renamed = {read.name for read in call.reads} - known - set(records.model.stored)
    if not lost and len(gone) <= len(renamed):
        # A fused node may read weights that its call does not name, but those are not uniform.
        uniform = (read for read in strangers if is_uniform(records.model.stored[read.name]))
        return [(read, None) for read in uniform if records.parameters(read.name)]
    if "addmm" in call.target:  # its bias comes first, and a Gemm's last
        strangers.reverse()
    for reads in ([read for read in strangers if records.sources(read.name)], strangers):
        # Other calls may take their arguments in another order than their nodes do.
        in_order = len(lost) == 1 or "norm" in call.target or _LAYER.search(call.target)
        if len(reads) == len(lost) and in_order:
            return list(zip(reads, lost, strict=True))
    return []


def _with_biases(model: Model) -> Model:
    """Put back the zero biases that the optimizer dropped from Gemm and convolution nodes."""
    copy, data = replace(model, proto=model.copy_of_proto()), list(model.data)
    records, names, made = Records(copy), model.taken_names(), dict[str, str]()
    for call in records.calls:
        place = 0 if "addmm" in call.target else 2
        node, argument = call.nodes[-1], "".join(call.arguments[place:][:1])
        bias = records.state.get(argument)
        if bias is None or argument in records.values or not _LAYER.search(call.target):
            continue
        settings = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        inputs = [name for name in node.input if name]
        if len(inputs) != 2 or inputs[1] not in model.stored or settings.get("beta", 1) != 1:
            continue
        weight = model.stored[inputs[1]]
        if node.op_type == "Conv" or (node.op_type == "Gemm" and settings.get("transB")):
            size = weight.shape[0]
        elif node.op_type in ("ConvTranspose", "Gemm"):
            size = weight.shape[1] * settings.get("group", 1)
        else:
            continue
        if bias not in made:
            made[bias] = names.claim(bias)
            zeros = Stored.of(np.zeros(size, weight.dtype))
            copy.proto.graph.initializer.append(make_stub(made[bias], zeros, data))
        node.input[:] = [*inputs, made[bias]]
    return replace(model, proto=copy.proto, data=data) if made else model


def _separated(model: Model) -> Model:
    """Give each parameter its own tensor, where the optimizer stored small equal ones once."""
    copy, data = replace(model, proto=model.copy_of_proto()), list(model.data)
    records, counts, names = Records(copy), _read_counts(model), model.taken_names()
    graph, made = copy.proto.graph, dict[tuple[str, str | None], str]()
    for read, owner in [each for c in records.calls for each in _owners(c, records, counts)]:
        if (key := (read.name, owner)) not in made:
            # A folded tensor may have another shape than its parameter, so it keeps no name.
            folded = read.name in records.folded
            wanted = CONSTANT_PREFIX if owner is None else f"val_{len(data)}" if folded else owner
            name = made[key] = names.claim(wanted)
            stored = model.stored[read.name]
            graph.initializer.append(make_stub(name, stored, data))
            if owner is not None and name != owner:
                kind = graph.initializer[-1].data_type
                graph.value_info.append(
                    onnx.helper.make_tensor_value_info(name, kind, stored.shape)
                )
                graph.value_info[-1].metadata_props.add(key=FOLDED_KEY, value=str([owner]))
        read.node.input[read.position] = made[key]
    return replace(model, proto=copy.proto, data=data) if made else model


def _joined(model: Model) -> Model:
    """Merge the transposed copies of a weight, which is stored once for each call of its layer."""
    records, alike, first = Records(model), dict[object, list[str]](), {}
    for name in _read_counts(model):
        if name in records.folded and (parameters := records.parameters(name)):
            stored = model.stored[name]
            earlier = alike.setdefault((*parameters, stored.dtype, stored.shape), [])
            same = (x for x in earlier if np.array_equal(model.stored[x].numpy(), stored.numpy()))
            # Equal numbers may be different parts of one parameter, as in a bias of zeros.
            if (twin := next(same, None)) and not is_uniform(stored):
                first[name] = twin
            else:
                earlier.append(name)
    if not first:
        return model
    copy = replace(model, proto=model.copy_of_proto())
    for node in (node for graph in copy.graphs for node in graph.node):
        node.input[:] = [first.get(name, name) for name in node.input]
    graph = copy.proto.graph
    for tensor in [tensor for tensor in graph.initializer if tensor.name in first]:
        graph.initializer.remove(tensor)
    for entry in [entry for entry in graph.value_info if entry.name in first]:
        graph.value_info.remove(entry)
    return replace(model, proto=copy.proto)


def still_merged(model: Model) -> dict[str, list[str]]:
    """Tensors that seem to stand for several parameters, and the parameters that are missing."""
    records = Records(model)
    missing = [
        name
        for argument, name in records.state.items()
        if records.kinds[name] == "PARAMETER" and argument not in records.values
    ]
    if not missing:
        return {}
    counts = _read_counts(model)
    if records.calls:
        # A weight that is read through a detach() is not named either.
        calls = [
            call
            for call in records.calls
            if not any(map(is_detach, call.arguments))
            or any(records.state.get(name) in missing for name in call.arguments)
        ]
        shared = [read.name for call in calls for read in _strangers(call, records, counts)]
    else:
        shared = [x for x, count in counts.items() if count > 1]
        shared = [x for x in shared if is_uniform(model.stored[x])]
    return {name: missing for name in shared if records.parameters(name)}

"""Where gradients stop: where the user says, and where the source program stopped them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Literal, TypeAlias

import onnx

from ...convert.exporter import STAND_IN_KEY, interface_of
from ...convert.importer import Importer
from ...convert.stops import Stops
from ...errors import ModelError, UsageError, notify
from ...files.model import Model
from ...graph.builder import Builder
from ...graph.names import Patterns, as_list, quoted, select, spellings
from ...graph.values import Tensor, ancestors
from .merged_calls import Merge, find_merges, hidden_users, parameters_of, stem
from .records import TRACE_KEY, Call, Read, Records, is_detach, note_of

# False gives the file's own derivative, whatever its exporter recorded.
StopGradient: TypeAlias = Patterns | Literal[False] | None

_FRAMEWORK = re.compile(r"torch|tf2onnx|tensorflow|keras|jax|paddle", re.I)
_FRAME = re.compile(r'File "[^\n]*\n([^\n#]*\.detach\(\)[^\n#]*)')
_PADDING = re.compile(r"\(%\w+, %\w+, (\d+)|.*padding_idx: (\d+)")
_IN_ORDER = re.compile(
    r"aten\.(add|sub|mul|div|pow|matmul|mm|bmm|linear|conv\w+|cat|where|m..imum|\w+_loss)\."
)
_STEPS = ("Round", "Floor", "Ceil", "Sign", "Hardmax")
_REDUCTION = re.compile(r"aten\.(mean|sum|\w*norm|\w*softmax)\.")


def stop_names(model: Model, aliases: Mapping[str, str]) -> dict[str, str]:
    """Each way to name a value that can be stopped."""
    inner = (y for graph in model.graphs for node in graph.node for y in node.output if y)
    return spellings([*(x.name for x in model.inputs), *model.stored, *inner], aliases)


def stop_patterns(given: StopGradient) -> list[str]:
    if given is None or given is False:
        return []
    patterns = as_list(given) if isinstance(given, Iterable) else None
    if patterns is None or not all(isinstance(pattern, str) for pattern in patterns):
        raise UsageError(f"stop_gradient takes names or globs, or False, not {given!r}")
    return patterns if given else []


def named_stops(given: StopGradient, known: Mapping[str, str]) -> list[str]:
    return select(stop_patterns(given), known, "input, weight or value to stop the gradient at")


def find_stops(
    model: Model, named: Collection[str], recorded: bool = True, inferred: bool = True
) -> Stops:
    """The `named` stops, the `recorded` ones, and those that can be `inferred` from the nodes."""
    if not recorded:
        return Stops(set(named))
    records = Records(model)
    merges = find_merges(records)
    reads, unclear = _recorded_reads(records, merges)
    blurred = list(dict.fromkeys(call.name for call in unclear))
    if blurred and not named:
        raise ModelError(
            f"a detach() before {quoted(blurred, 3)} could not be placed, since the exporter's"
            " optimizer has merged or dropped calls there, so gradients could differ from PyTorch's:"
            " export with optimize=False, name the value in stop_gradient (--stop-gradient), or"
            " pass stop_gradient=False for the file's own derivative"
        )
    stops = Stops(set(named), reads, dict(_padding_rows(records)))
    repeated = (merge.calls[0].name for merge in merges if _may_differ(merge, records, stops))
    if layers := [name for name in dict.fromkeys(repeated) if name not in blurred]:
        notify(
            f"the exporter merged two calls of a layer into {quoted(layers, 3)}. If only one had a"
            " detach() or a padding_idx, that could not be placed, and gradients differ from"
            " PyTorch's: export with optimize=False"
        )
    return stops if blurred else _with_lost_detaches(records, stops, inferred)


def _places(reads: Iterable[Read]) -> set[tuple[str, int]]:
    return {(read.node.output[0], read.position) for read in reads}


def _recorded_reads(
    records: Records, merges: list[Merge]
) -> tuple[set[tuple[str, int]], list[Call]]:
    """The reads that a detach stops, and the calls at which one cannot be placed."""
    hidden, merged = hidden_users(records), {c.name for merge in merges for c in merge.calls}
    reads, unclear, settled = set(), [], set()
    for call in records.calls:
        found = _detached_reads(call, records)
        if found is None:
            unclear.append(call)
        elif found and call.name in merged:
            # If the detach was the value's only dropped user, both merged calls read it detached.
            makers = [records.makers.get(read.name) for read in found]
            if all(maker and hidden[maker.name] == 1 for maker in makers):
                reads |= _places(found)
                settled |= _places(found)
                continue
            unclear.append(call)
            reads |= _places(_own_uses(call, records, merged))
        else:
            reads |= _places(found)
    unclear += [] if unclear else _merged_after(reads - settled, records)
    return reads, [*unclear, *_on_lines_that_lost_one(records)]


def _own_uses(call: Call, records: Records, merged: Collection[str]) -> Iterator[Read]:
    """For a merged call whose arguments are all detached: the reads of its result to stop.

    Those are in the calls that name it, and not its dropped twin, as their argument.
    """
    for reader in records.calls if all(map(is_detach, call.arguments)) else ():
        arguments = reader.arguments
        whole = call.name in arguments and all(name in records.values for name in arguments)
        if whole and reader.name not in merged:
            yield from (read for read in reader.reads if read.name in records.values[call.name])


def _may_differ(merge: Merge, records: Records, stops: Stops) -> bool:
    """Whether the two merged calls may have differed in a detach() or a padding_idx.

    There is little other reason to run one layer twice on one value.
    """
    if any(node.output[0] in stops.padding for call in merge.calls for node in call.nodes):
        return True
    own = {call.name for call in merge.calls}
    if any(is_detach(name) for call in merge.calls for name in call.arguments):
        return False
    read = (records.makers.get(read.name) for call in merge.calls for read in call.reads)
    layer = parameters_of(merge, records) and "aten.embedding." not in merge.calls[-1].target
    return bool(layer) and any(maker and maker.name not in own for maker in read)


def _on_lines_that_lost_one(records: Records) -> Iterator[Call]:
    """The calls near a source line that has more detach() calls than the metadata names.

    Only its readers name a detach, so the name is lost if the optimizer drops them. But each call
    also quotes its source line.
    """
    lines, readers = defaultdict[tuple[str, str], list[Call]](list), defaultdict(list)
    for call in records.calls:
        for frame in _FRAME.finditer(note_of(call.nodes[-1], TRACE_KEY)):
            lines[frame[0], frame[1]].append(call)
    for call in records.calls if lines else ():
        for read in call.reads:
            readers[read.name].append(call)
    returned = set(filter(is_detach, records.results))
    for (_, line), calls in lines.items():
        made = [name for call in calls for name in records.values[call.name]]
        near = [*calls, *(reader for name in made for reader in readers[name])]
        names = {name for call in near for name in (call.name, *call.arguments)} | returned
        for read in (read for call in calls for read in call.reads):
            names.update(records.folded.get(read.name, ()))
        # A line with a condition may not have run its detach.
        if sum(map(is_detach, names)) < line.count(".detach()") and not re.search(r"\bif\b", line):
            yield from (call for call in near if _reads_past_a_dropped_call(call, records))


def _reads_past_a_dropped_call(call: Call, records: Records) -> bool:
    gone = (x for x in call.arguments if x not in records.values and x not in records.state)
    computes = any(read.name not in records.model.stored for read in call.reads)
    return computes and not all(map(is_detach, gone))


def _padding_rows(records: Records) -> Iterator[tuple[str, int]]:
    for call in records.calls:
        if "aten.embedding." in call.target and (match := _PADDING.match(call.text)):
            row = int(match[1] or match[2])
            yield from ((node.output[0], row) for node in call.nodes if node.op_type == "Gather")


def _detached_reads(call: Call, records: Records) -> list[Read] | None:
    """The inputs of a call that came through a detach(), or None if that cannot be told.

    The optimizer removes the detach, but the calls that read it still name it.
    """
    arguments, model = call.arguments, records.model
    detached = [name for name in arguments if is_detach(name)]
    if not detached or "aten.detach" in call.target:
        return []
    reads = [
        read
        for read in call.reads
        if read.name not in model.stored or read.name in arguments or records.sources(read.name)
    ]
    if len(detached) == len(arguments):
        return reads
    if all(name in records.values for name in detached):
        return [r for r in reads if any(r.name in records.values[name] for name in detached)]
    plain = [records.values.get(name, set()) for name in arguments if name not in detached]
    others = [read for read in reads if not any(read.name in names for names in plain)]
    all_found = all(any(read.name in names for read in reads) for names in plain)
    if all_found and len({read.name for read in others}) == len(set(detached)):
        return others
    # In x * x.detach() both are one value, and only the order tells.
    for node in call.nodes if _IN_ORDER.search(call.target) else ():
        for each in (reads, call.reads):
            if len(each) == len(arguments) and all(read.node is node for read in each):
                return [r for r, name in zip(each, arguments, strict=True) if name in detached]
    return None


def _merged_after(reads: Collection[tuple[str, int]], records: Records) -> list[Call]:
    """The calls that read a result which may stand for two differently detached calls.

    Without their detach, f(a.detach(), b) and f(a, b.detach()) are alike, and one is dropped.
    """
    after, stems, found = {node for node, _ in reads}, dict[str, str](), []
    calls = records.calls if reads else []
    after |= {
        r.name for call in calls for r in call.reads if (r.node.output[0], r.position) in reads
    }
    for call in calls:
        read = {each.name for each in call.reads}
        gone = {stem(name) for name in call.arguments if name not in records.values}
        if gone & {stems.get(name) for name in read & after}:
            found.append(call)
        made = {name for node in call.nodes for name in node.output}
        if _IN_ORDER.search(call.target) or _REDUCTION.search(call.target):
            stems |= dict.fromkeys(made, stem(call.name))
        if after & (read | made):
            after |= made
    return found


def _cancelling(model: Model, stops: Stops) -> Iterator[tuple[str, str, str | None]]:
    """Find expressions such as x + (q - x), in which x cancels out.

    Each is given as its result, x, and the value to stop, if stopping one would restore a gradient.
    """
    makers = {n.output[0]: n for graph in model.graphs for n in graph.node if n.output}

    def operands(node: onnx.NodeProto | None, *op_types: str) -> list[str]:
        if node is None or node.op_type not in op_types or node.output[0] in stops.values:
            return []
        if any((node.output[0], position) in stops.reads for position in (0, 1)):
            return []
        return [] if any(e.key == STAND_IN_KEY for e in node.metadata_props) else list(node.input)

    def plain(name: str) -> str:
        while copied := operands(makers.get(name), "Identity"):
            name = copied[0]
        return name

    for result, node in makers.items():
        pair = [plain(name) for name in operands(node, "Add", "Sub", "Div")]
        if len(pair) != 2:
            continue
        a, b = pair
        inner = [[plain(x) for x in operands(makers.get(y), "Sub")] for y in pair]
        if node.op_type == "Add":
            yield from (
                (result, x, y)
                for x, y, of in zip(pair, (b, a), inner[::-1], strict=True)
                if of[1:] == [x]
            )
        elif a == b:
            yield result, a, None
        elif node.op_type == "Sub" and inner[1][:1] == [a]:
            yield result, a, b
        elif node.op_type == "Sub" and b in map(plain, operands(makers.get(a), "Add")):
            yield result, b, None


def _may_have_lost_one(result: str, records: Records) -> bool:
    """Whether a node comes from a framework with a detach(), by an exporter that hides it."""
    model = records.model
    if call := records.makers.get(result):
        return _reads_past_a_dropped_call(call, records)
    if records.results or records.calls or not _FRAMEWORK.search(model.proto.producer_name):
        return False
    # A gradient graph keeps its source's producer, and its rules may cancel a value on purpose.
    nodes = (node for graph in model.graphs for node in graph.node if result in node.output)
    return not any("/grad/" in node.name for node in nodes)


def _with_lost_detaches(records: Records, stops: Stops, inferred: bool) -> Stops:
    """Restore the detach() of straight-through estimators, x + (q - x).detach().

    The expression has no purpose without a detach. If q is a step function of x, the detached part
    must be q - x, so that is stopped. For any other q the file cannot tell, and a notice is issued.
    """
    model = records.model
    suspects = [
        (result, x, stop)
        for result, x, stop in _cancelling(model, stops)
        if x not in stops.values and _may_have_lost_one(result, records)
    ]
    if not suspects:
        return stops
    op = Builder()
    values = Importer(op, model, set(model.indices) - model.constant_nodes).run(
        interface_of(op, model).inputs
    )
    suspects = [
        (result, x, stop)
        for result, x, stop in suspects
        if x not in values or (values[x].is_float and values[x].const is None)
    ]
    certain = {
        stop
        for _, x, stop in suspects
        if inferred and stop and _rounds(op, values.get(x), values.get(stop))
    }
    if suspects := [each for each in suspects if each[2] not in certain]:
        names = [stop for _, _, stop in suspects if stop]
        ways = [f"pass stop_gradient={names} (--stop-gradient)"] if names else []
        if records.calls:
            ways.append("export with optimize=False")
        elif model.proto.producer_name == "pytorch":
            ways.append("export with dynamo=True, which records a detach()")
        notify(
            f"in {quoted((result for result, _, _ in suspects), 3)} a value cancels itself, as in a"
            " straight-through estimator whose detach() was lost on export, so its gradient"
            f" cancels too: {', or '.join(ways) or 'name the detached value in stop_gradient'}"
        )
    return replace(stops, values={*stops.values, *certain}, inferred=bool(certain))


def _rounds(op: Builder, x: Tensor | None, difference: Tensor | None) -> bool:
    """Whether the difference is between `x` and a value that follows it with a slope of 0."""
    if x is None or difference is None or (node := difference.made_by("Sub")) is None:
        return False
    others = [y for y in node.operands if y is not x]
    reached, sloped = {x}, {x}
    for each in ancestors(others, op.scope, {x}):
        if not reached.isdisjoint(each.sources):
            reached.update(each.outputs)
        if not sloped.isdisjoint(each.sources) and each.op_type not in _STEPS:
            sloped.update(y for y in each.outputs if y.is_float)
    return len(others) == 1 and others[0] in reached - sloped

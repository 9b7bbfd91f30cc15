"""Loop: the forward loop records each trip, and a second Loop runs the trips backwards."""

from collections.abc import Iterable, Sequence

from onnxgrad.rulekit import Body, Builder, Cotangents, Node, RuleSet, Site, Tensor, Trip

from ..math.matmul import rows_product, swap_last_axes
from ..nn.dropout import apply_draws
from .tape import Tape

rules = RuleSet()


rules.declare("Loop", unbounded=True)


@rules.vjp("Loop", all_outputs=True)
def loop(
    op: Builder, g: list[Tensor | None], y: list[Tensor], *_: Tensor, body: Body, site: Site
) -> Cotangents:
    initial = [x for x in site.node.inputs[2:] if x is not None]
    state, after = body.inputs[2:], body.outputs[1 : 1 + len(initial)]
    sliced = list(zip(body.outputs[1 + len(state) :], g[len(state) :], strict=True))
    carried, active = _what_flows(body, initial, g, site)

    tape = Tape(op, site.node)
    hoisted = [node for node in body.nodes if _can_hoist(node, tape, site)]
    products = [node for node in hoisted if node.op_type == "MatMul"]
    gates = [node for node in body.nodes if _is_gate(node, tape, active)]
    behind_gates = _read_only_by(gates, body.nodes)
    saved = [node for node in products if node not in behind_gates] + gates
    tape.record([*map(_varying_operand, hoisted), *(node.outputs[0] for node in saved)])
    # Only the held operand's gradient is hoisted, and the other may come from outside too.
    read_inside = {*body.outputs, *map(_varying_operand, products)}
    for node in set(body.nodes) - set(hoisted):
        read_inside.update(node.sources if active.intersection(node.outputs) else ())
    shared = [x for x in body.captures if site.needs(x) and x in read_inside]
    # Transposed once, out here, the matrices are quicker to multiply by on every trip back.
    transposed = {node: swap_last_axes(op, _held_operand(node)) for node in products}
    slots: dict[Node, int] = {}  # which stacked output holds each hoisted node's cotangents

    def backward(step: Tensor, current: list[Tensor]) -> Trip:
        index = tape.trips - 1 - step
        given = dict(zip(body.inputs, tape.inputs_at(index), strict=True))
        draws, taps, repeated = tape.draws_at(index), {}, {}

        def intercept(node: Node, inputs: list[Tensor | None]) -> list[Tensor] | None:
            if node in gates:
                repeated[node] = op.repeat(node, inputs)
                return repeated[node]
            if node not in hoisted:
                return apply_draws(op, node, inputs, draws)
            held = _held_operand(node)
            constant = op.stop_gradient(transposed.get(node, held), once=True)
            if node in transposed:
                constant = swap_last_axes(op, constant)
            (result,) = op.repeat(node, [constant if x is held else x for x in inputs])
            if node in saved:  # read back rather than multiplied again
                result = op.straight_through(tape.at(node.outputs[0], index), result, once=True)
            taps[node] = op.distinct(result)
            return [taps[node]]

        wanted = [after[k] for k in carried] + [value for value, own in sliced if own is not None]
        arriving = current[: len(carried)] + [
            op.Gather(own, index) for _, own in sliced if own is not None
        ]
        outputs = op.replay(body.nodes, wanted, given, intercept)
        seeds = [
            (v, op.assume(op.distinct(own), v)) for v, own in zip(outputs, arriving, strict=True)
        ]
        leaves = [given[state[k]] for k in carried]
        found = site.pull_back(seeds, [*leaves, *shared, *taps.values()], stop=given.values())
        for node, (again,) in repeated.items():
            if again.scope is op.scope:
                op.replace(again, tape.at(node.outputs[0], index))
        earlier = [
            op.zeros_like(x) if dx is None else dx for x, dx in zip(leaves, found, strict=False)
        ]
        sums = zip(current[len(carried) :], found[len(carried) :], strict=False)
        totals = [
            total if dx is None else op.assume(op.plus(total, dx), total) for total, dx in sums
        ]
        tapped = dict(zip(taps, found[len(carried) + len(shared) :], strict=True))
        stacked = list(dict.fromkeys(dx for dx in tapped.values() if dx is not None))
        places = {dx: place for place, dx in enumerate(stacked)}
        slots.update({node: places[dx] for node, dx in tapped.items() if dx is not None})
        return Trip(earlier + totals, stacked)

    last = [op.zeros_like(y[k]) if (own := g[k]) is None else own for k in carried]
    results = op.loop(tape.trips, last + [op.zeros_like(x) for x in shared], backward)
    dstate = dict(zip(carried, results, strict=False))
    dcaptured = dict(zip(shared, results[len(carried) :], strict=False))
    for node, slot in slots.items():
        per_trip = op.flip(results[len(carried) + len(shared) + slot], [0])
        held, total = _held_operand(node), _over_all_trips(op, node, per_trip, tape, site)
        dcaptured[held] = op.plus(dcaptured[held], total) if held in dcaptured else total
    return [None, None, *map(dstate.get, range(len(state))), *map(dcaptured.get, body.captures)]


def _is_gate(node: Node, tape: Tape, active: set[Tensor]) -> bool:
    """Whether the node is a Sigmoid or Tanh whose output is worth saving on each trip.

    Its derivative follows from its output, so the nodes before it need not be computed again.
    """
    y = node.outputs[0]
    return node.operator in ("Sigmoid", "Tanh") and y in active and tape.keeps_its_shape(y)


def _read_only_by(gates: Sequence[Node], nodes: Sequence[Node]) -> set[Node]:
    """The nodes that only gates read, through sums and splits. They need not be saved."""
    read: set[Tensor] = set()
    for node in reversed(nodes):
        passes_on = node.operator in ("Add", "Split") and read.isdisjoint(node.outputs)
        if not (passes_on or node in gates):
            read.update(node.sources)
    return {node for node in nodes if read.isdisjoint(node.outputs)}


def _what_flows(
    body: Body, initial: Sequence[Tensor], g: Sequence[Tensor | None], site: Site
) -> tuple[list[int], set[Tensor]]:
    """The state that both varies and matters, and the body's values that vary."""
    nodes, state, after = body.nodes, body.inputs[2:], body.outputs[1:]
    varying = {k for k, x in enumerate(initial) if site.needs(x)}
    while True:
        sources = [x for x in body.captures if site.needs(x)] + [state[k] for k in varying]
        active = site.active_values(nodes, sources)
        if not (more := {k for k in range(len(state)) if after[k] in active} - varying):
            break
        varying |= more
    useful = {k for k, own in enumerate(g) if own is not None}
    while True:
        needed = _needed_for(nodes, (after[k] for k in useful), active)
        if not (more := {k for k, x in enumerate(state) if x in needed} - useful):
            return sorted(varying & useful), active
        useful |= more


def _needed_for(
    nodes: Sequence[Node], outputs: Iterable[Tensor], active: set[Tensor]
) -> set[Tensor]:
    needed = active.intersection(outputs)
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            needed.update(active.intersection(node.sources))
    return needed


# A weight that every trip multiplies by, or a sequence that every trip takes one slice of, gets
# its gradient after the loop, in one operation over all trips. Inside the loop the first would
# be many thin products, and the second would add a full-size tensor on every trip.


def _held_operand(node: Node) -> Tensor:
    return node.operands[node.op_type == "MatMul"]


def _varying_operand(node: Node) -> Tensor:
    return node.operands[node.op_type != "MatMul"]


def _can_hoist(node: Node, tape: Tape, site: Site) -> bool:
    if node.operator not in ("MatMul", "Gather"):
        return False
    held, varying = _held_operand(node), _varying_operand(node)
    if not site.needs(held) or held.shape is None or not held.is_float or held is varying:
        return False
    if node.op_type == "Gather":
        return varying.shape == ()
    return held.rank == 2 and tape.keeps_its_shape(varying)


def _over_all_trips(op: Builder, node: Node, g: Tensor, tape: Tape, site: Site) -> Tensor:
    held, varying = _held_operand(node), _varying_operand(node)
    if node.op_type == "MatMul":
        # The sizes are spelled out, because after no trips the runtime has forgotten them.
        rows, columns = op.dims(held)
        inputs = op.reshape(tape.stacked(varying), [-1, rows])
        return rows_product(op, inputs, op.reshape(g, [-1, columns]))
    axis, trips = node.attributes.get("axis", 0) % held.rank, op.vector([tape.trips])
    others = [size for position, size in enumerate(op.dims(held)) if position != axis]
    g = op.move_axis(op.reshape(g, [trips, *others]), 0, axis)
    if varying is tape.iteration:
        return op.pad(g, axis, 0, op.dim(held, axis) - trips)
    positions = op.reshape(tape.stacked(varying), [trips])
    gathered = op.Gather(held, positions, axis=axis)
    (total,) = site.pull_back([(gathered, g)], [held], stop=[held, positions])
    assert total is not None
    return total

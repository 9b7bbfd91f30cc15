"""What a framework's training and evaluation modes mean for a file."""

from __future__ import annotations

from dataclasses import dataclass

from ...convert.exporter import interface_of
from ...convert.importer import Importer
from ...graph.builder import Builder
from ...graph.readers import Readers
from ...graph.traits import is_random, traits_of
from ...graph.values import Node, ancestors, with_nested
from ...model.networks import Network


@dataclass(frozen=True)
class Switches:
    """A file's Dropout and BatchNormalization nodes."""

    present: bool
    exported_on: bool
    obstacle: str | None  # why they cannot be on

    def mode_for(self, training: bool) -> bool | None:
        """The mode to force on all nodes, or None for a training export's own setting of each."""
        return None if training and self.exported_on else training


def switches_of(network: Network) -> Switches:
    op, model = Builder(), network.model
    importer = Importer(op, model, variables={*network.changing, *network.tied})
    values = importer.run(interface_of(op, model).inputs)
    nodes = list(with_nested(ancestors(values.values(), op.scope)))
    switches = [node for node in nodes if node.operator in ("Dropout", "BatchNormalization")]
    on = [node for node in switches if is_random(node) or node.attributes.get("training_mode")]
    readers = Readers(nodes)
    copied = {node.input[0] for node in model.nodes if node.op_type == "Identity"}

    def obstacle_in(node: Node) -> str | None:
        for position in traits_of(node.operator).statistics:
            x = node.operands[position]
            while copy := x.made_by("Identity"):
                x = copy.operands[0]
            if node.outputs[0].scope is not op.scope:
                return f"'{node.name}' has running statistics in a branch or a loop"
            if x.name not in network.statistics:
                return f"the running statistics of '{node.name}' are computed or trained"
            uses = list(readers.of(x))
            is_more = any(use.position != position for use in uses)
            if is_more or (x.name in copied and len(uses) > 1):
                return f"the exporter merged the statistic '{x.name}' with tensors of equal value"
        return None

    obstacle = next(filter(None, map(obstacle_in, on or switches)), None)
    return Switches(bool(switches), bool(on), obstacle)

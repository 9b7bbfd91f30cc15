"""Calls that the dynamo exporter's optimizer found alike, and of which it kept only the first.

It compares them after it has dropped each detach() and stored equal parameters once.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from .records import Call, Records

_LAYER = re.compile(r"aten\.(linear|addmm|conv\w+|embedding)\.")


@dataclass
class Merge:
    """A merge of two equal calls: the dropped one's name, and the calls that serve for both.

    The first of `calls` took the dropped one's place. The rest are merged calls that lead to it.
    """

    dropped: str
    calls: list[Call]


def stem(name: str) -> str:
    return name.rstrip("0123456789").rstrip("_")


def hidden_users(records: Records) -> dict[str, int]:
    """How many of each call's users are no longer in the file."""
    named = Counter(x for call in records.calls for x in set(call.arguments))
    named.update(set(records.results))
    return {call.name: call.users - named[call.name] for call in records.calls}


def find_merges(records: Records) -> list[Merge]:
    calls, hidden, merges = {call.name: call for call in records.calls}, hidden_users(records), {}
    for dropped, kept in _replacements(records):
        # A no-op such as a clone is dropped too. It shows as a missing user of the kept call.
        if dropped in merges or (hidden[kept.name] > 0 and not _LAYER.search(kept.target)):
            continue
        alike = {kept.name: kept}
        for call in (waiting := [kept]):
            # If this argument has lost no user, the dropped call read a duplicate of it.
            for name in call.arguments:
                if hidden.get(name) == 0 and name not in alike:
                    alike[name] = calls[name]
                    waiting.append(calls[name])
        merges[dropped] = Merge(dropped, waiting)
    return list(merges.values())


def _replacements(records: Records) -> Iterator[tuple[str, Call]]:
    """Each call that is named but gone, with a call of its kind that is read in its place."""
    makers = records.makers
    for call in records.calls:
        arguments = call.arguments
        if not (gone := [name for name in arguments if name not in records.values]):
            continue
        read = {makers[r.name].name: makers[r.name] for r in call.reads if r.name in makers}
        unnamed = [maker for name, maker in read.items() if name not in arguments]
        for name in gone:
            for maker in unnamed or read.values():
                if stem(maker.name) == stem(name):
                    yield name, maker
    graph, called = records.model.proto.graph, {call.name for call in records.calls}
    copies = {n.output[0]: n.input[0] for n in graph.node if n.op_type == "Identity" and n.input}
    for name, output in zip(records.results, graph.output, strict=False):
        kept = makers.get(copies.get(output.name, output.name))
        if kept and name not in called and stem(kept.name) == stem(name):
            yield name, kept


def parameters_of(merge: Merge, records: Records) -> list[str]:
    state = (records.state.get(name) for call in merge.calls for name in call.arguments)
    return [name for name in state if name and records.kinds[name] == "PARAMETER"]

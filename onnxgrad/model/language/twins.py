"""Which tensor of the joined graph each tensor of a folder's files is a copy of."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property

from ...files.model import Model
from ...files.wiring import Wiring, operator_of, wiring_of
from ...graph.stored import Stored
from ...graph.traits import traits_of
from ...graph.types import FLOATS
from ..weights.own_parameters import is_uniform
from .joined_graph import MERGED_SUFFIX


class Twins:
    """For the files of a decoder. Exporters number nameless tensors anew in each, so values tell."""

    def __init__(self, decoder: Model) -> None:
        self._decoder, self._wiring = decoder, wiring_of(decoder)
        self._by_identity = {stored: name for name, stored in decoder.stored.items()}
        self._by_size: dict[object, list[str]] = defaultdict(list)
        for name, stored in decoder.stored.items():
            self._by_size[stored.dtype, stored.shape].append(name)
        self._by_content: dict[object, dict[bytes, list[str]]] = {}

    def of(self, file: Model) -> dict[str, list[str]]:
        """A tensor has several twins if nothing tells which of them it stands for."""
        wiring, found = wiring_of(file), {}
        for name in file.indices:
            stored = file.stored[name]
            if stored in self._by_identity:
                found[name] = [self._by_identity[stored]]
            elif stored.size > 1 and (stored.dtype in FLOATS or len(stored.shape) > 1):
                found[name] = self._likeliest(name, wiring, self._equal_to(stored))
        return {name: twins for name, twins in found.items() if twins}

    def lookalikes(self, file: Model, twins: dict[str, list[str]]) -> dict[str, str]:
        """Each tensor with no copy in the file, but for which one that is taken for a constant could stand."""
        copied = {twin for several in twins.values() for twin in several}
        floats = (n for n in file.indices if n not in twins and file.stored[n].dtype in FLOATS)
        return {
            other: name
            for name in floats
            if file.stored[name].size > 1
            for other in self._equal_to(file.stored[name])
            if other not in copied
        }

    def _equal_to(self, stored: Stored) -> list[str]:
        if not (alike := self._by_size.get(size := (stored.dtype, stored.shape))):
            return []
        if size not in self._by_content:
            self._by_content[size] = defaultdict(list)
            for name in alike:
                self._by_content[size][_digest(self._decoder.stored[name])].append(name)
        return self._by_content[size].get(_digest(stored), [])

    def _likeliest(self, name: str, wiring: Wiring, equal: list[str]) -> list[str]:
        if not equal or (len(equal) == 1 and not is_uniform(wiring.stored[name])):
            return equal
        places = _modules_reading(name, wiring)
        near = [other for other in equal if places & self._modules[other]]
        if len(near) != 1 and (own := MERGED_SUFFIX.sub("", name)) in equal and not places:
            return [own]
        # A tensor of zeros that no parameter's module reads is just a constant.
        return near or ([] if is_uniform(wiring.stored[name]) else equal)

    @cached_property
    def _modules(self) -> dict[str, set[tuple[str, str, int]]]:
        return {name: _modules_reading(name, self._wiring) for name in self._decoder.stored}


def twins_of_encoder(file: Model, joined: Model, shared: Mapping[str, str]) -> dict[str, list[str]]:
    names = {stored: name for name, stored in joined.stored.items()}
    own = {name: names[file.stored[name]] for name in file.indices if file.stored[name] in names}
    return {name: [twin] for name, twin in (own | dict(shared)).items()}


def matrices_without_twin(file: Model, twins: dict[str, list[str]]) -> list[str]:
    wiring = wiring_of(file)
    places = ((i, traits_of(operator_of(node)).matrix) for i, node in enumerate(wiring.nodes))
    read = (wiring.inputs[index][position] for index, position in places if position is not None)
    return [name for name in read if name in file.indices and name not in twins]


def _digest(stored: Stored) -> bytes:
    digest = hashlib.sha256()
    for chunk in stored.chunks():
        digest.update(chunk)
    return digest.digest()


def _modules_reading(name: str, wiring: Wiring) -> set[tuple[str, str, int]]:
    """A node is named after its module, as in /decoder/layers.0/fc1/Add, in every file alike."""
    return {
        (module[0], wiring.nodes[index].op_type, wiring.inputs[index].index(name))
        for index in wiring.readers[name]
        if (module := wiring.nodes[index].name.rpartition("/"))[1]
    }

"""Names a Keras model's variables by their places in its tree of layers, such as `head/kernel`.

Keras numbers unnamed layers from a global counter, so those names differ from build to build.
Such a layer is called here as the attribute that holds it, or else by its class and its rank
among its unnamed siblings of that class.
"""

from __future__ import annotations

import collections
import re
import weakref
from collections.abc import Iterator, Sequence

from fedstate.state.keras_internals import KerasModel, Layer, Variable, children_of, own_variables

# For each model, its variables by `id` with their names. The variables keep their ids taken.
_KNOWN: weakref.WeakKeyDictionary[KerasModel, dict[int, tuple[Variable, str]]]
_KNOWN = weakref.WeakKeyDictionary()


def names_of(model: KerasModel, variables: Sequence[Variable]) -> tuple[str, ...] | None:
    """None if one of the variables belongs to none of the model's layers."""
    known, wanted = _KNOWN.get(model, {}), set(map(id, variables))
    if known.keys() != wanted:
        known = {}
        for variable, name in _walk(model, "", set()):
            if id(variable) in wanted:
                known.setdefault(id(variable), (variable, name))  # A tied weight has one name.
        _KNOWN[model] = known
    return tuple(known[id(v)][1] for v in variables) if len(known) == len(wanted) else None


def _walk(layer: Layer, path: str, seen: set[int]) -> Iterator[tuple[Variable, str]]:
    held_as = {id(part): key for key, part in [*vars(layer).items()][::-1] if key[0] != "_"}
    ranks: collections.Counter[str] = collections.Counter()

    def place(part: Layer | Variable, given: str, kind: str) -> str:
        if _is_generated(layer.name, type(layer).__name__):
            given = given.replace(layer.name, "").strip("_")
        name = held_as.get(id(part), kind) if not given or _is_generated(given, kind) else given
        ranks[name] += 1
        return f"{path}{name}_{ranks[name] - 1}" if ranks[name] > 1 else path + name

    for variable in own_variables(layer):
        given = variable.name.rpartition("/")[2].partition(":")[0]
        yield variable, place(variable, given, "variable")
    for child in children_of(layer):
        if id(child) not in seen:
            seen.add(id(child))
            kind = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(child).__name__).lower().strip("_")
            yield from _walk(child, f"{place(child, child.name, kind)}/", seen)


def _is_generated(name: str, kind: str) -> bool:
    """Whether Keras could have made the name from that of the class."""
    stem = re.sub(r"^(forward|backward)_|_\d+$|^private", "", name).replace("_", "").lower()
    kind = kind.replace("_", "").lower()
    return stem == kind or (stem, kind) == ("model", "functional")

"""Which labels Keras's losses take. Given others, they train on nonsense without an error."""

from __future__ import annotations

import math
from collections.abc import Mapping

from fedstate.backends import Nest
from fedstate.models.keras.packages import keras_of
from fedstate.models.label_rules import SLACK, LabelRule, binary_rule
from fedstate.state import nests
from fedstate.state.keras_internals import KerasModel, KerasObject, unwrapped


def rules_for(
    model: KerasModel, loss: Nest, outputs: Nest, labels: Nest
) -> tuple[LabelRule | None, ...]:
    """For each array of `labels` its rule, if its loss is one of Keras's that has one."""
    shapes = [tuple(output.shape) for output in nests.leaves_of(outputs)]
    names = sorted(outputs) if isinstance(outputs, Mapping) else getattr(model, "output_names", ())

    def by_output(nest: Nest) -> list[Nest]:
        if isinstance(nest, Mapping) and names and set(nest) <= set(names):
            return [nest.get(name) for name in names]
        return list(nest) if isinstance(nest, (list, tuple)) else [nest] * len(shapes)

    arrays, structure = nests.flatten(labels)
    rules: list[LabelRule | None] = [None] * len(arrays)
    losses, places = by_output(loss), by_output(structure.unflatten(range(len(arrays))))
    if len(losses) == len(places) == len(shapes):
        for one, place, shape in zip(losses, places, shapes, strict=True):
            if isinstance(place, int) and (isinstance(one, str) or callable(one)):
                rules[place] = _rule(keras_of(model).losses.get(one), shape)
    return tuple(rules)


def _rule(loss: KerasObject, shape: tuple[int, ...]) -> LabelRule | None:
    function, options = unwrapped(loss)
    # A user's subclass or function of the same name may give other labels a meaning.
    packages = {str(getattr(x, "__module__", "")).partition(".")[0] for x in (function, type(loss))}
    name = getattr(function, "__name__", "")
    if not packages <= {"builtins", "keras", "tf_keras"}:
        return None
    if name == "sparse_categorical_crossentropy" and (classes := shape[options.get("axis", -1)]):
        demand = (
            f"the model's classes are 0 to {classes - 1}. "
            "A label that marks padding needs the loss's ignore_class."
        )
        return LabelRule(0, classes - 1, True, options.get("ignore_class"), demand)
    if name in ("binary_crossentropy", "binary_focal_crossentropy"):
        return binary_rule(name)
    if name in ("categorical_crossentropy", "categorical_focal_crossentropy"):
        return LabelRule(-SLACK, math.inf, False, None, f"{name} takes no negative labels")
    return None

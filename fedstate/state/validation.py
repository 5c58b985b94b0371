"""The one validator, behind swaps, client updates and checkpoints."""

from __future__ import annotations

import functools
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedstate.backends import NUMPY, Array, Nest, backend_of, dtypes
from fedstate.backends.cpu.host_leaves import are_numpy, types_of
from fedstate.backends.tiles import Spec
from fedstate.state import leaves, nests
from fedstate.state.places import Places

_MOST_LINES = 12
_SPLIT_HINT = (
    "This looks like model.get_weights(), which mixes trainable and non-trainable weights (such "
    "as BatchNorm statistics) in layer order. ModelWeights.from_model(model) splits them."
)
_FROZEN_HINT = (
    "The total is right, so other layers may be frozen. Plain lists match by position; the weights "
    "of ModelWeights.from_model reach their own layers whatever is frozen."
)
_NAMES_HINT = (
    "Weights are matched by their layers' names. To match them by position, pass "
    "fs.ModelWeights(list(weights.trainable), list(weights.non_trainable))."
)


class WeightMismatchError(TypeError, ValueError):
    """Weights differ from the expected ones in dtype, shape, length or structure, or hold NaN."""

    __module__ = "fedstate"


class _Node(NamedTuple):
    """A container of the expected nest. A child is a node, or the `Spec` of a leaf."""

    kind: type
    keys: Sequence[Hashable]
    children: Sequence[_Node | Spec]
    fields: bool
    is_named: bool


class Template:
    """The structure and leaf types of a nest, against which others are checked."""

    def __init__(self, nest: Nest, name: str = "") -> None:
        self._name = name
        self.places: Places | None = getattr(nest, "places", None)
        self.leaves, self.structure = nests.flatten(nest)
        self._first_length = _first_length(self.structure)
        self.arrays: list[Array] = self.leaves
        # As `leaves.ties` gives them.
        self.ties: dict[int, int] = {}
        if are_numpy(self.leaves):
            self.specs = NUMPY.specs(self.leaves)
            if not any(dtype.hasobject for dtype, _ in self.specs):
                return
        self.arrays = [leaves.as_array(leaf) for leaf in self.leaves]
        for index, array in enumerate(self.arrays):
            if array is None:
                raise WeightMismatchError(
                    f"{self.paths[index]}: {_describe(self.leaves[index])} cannot be handled; "
                    "a leaf is an array, a variable, a number, bytes or a string"
                )
        self.specs = tuple(map(leaves.spec_of, self.arrays))
        self.ties = leaves.ties(self.arrays)

    @functools.cached_property
    def paths(self) -> list[str]:
        """A name for each leaf, such as `trainable[2]`."""

        def walk(node: Nest, path: str) -> Iterator[str]:
            if isinstance(node, _Node):
                for key, child in zip(node.keys, node.children, strict=True):
                    yield from walk(child, _extend(path, key, node))
            else:
                yield path or "value"

        return list(walk(_nodes(self.structure, itertools.repeat(None)), self._name))

    def match(self, nest: Nest, subject: str, *, refuse_nan: bool = False) -> list[Array]:
        """The arrays of `nest` in this template's order, uncopied; raises unless all fit.

        Args:
            nest: What to check.
            subject: Opens the error message.
            refuse_nan: Whether NaN is a mismatch too.
        """
        arrays: list[Array] = []
        problems: list[tuple[str, str]] = []
        if self.places and (by_name := self._by_name(nest)) is not None:
            theirs = Places(tuple(by_name), ())
            if difference := self.places.difference(theirs):
                raise WeightMismatchError(f"{subject}: {difference}")
            nest = self.places.arranged(list(by_name.values()), theirs)
        elif self.places and (theirs := getattr(nest, "places", self.places)) not in (
            None,
            self.places,
        ):
            if difference := self.places.difference(theirs):
                raise WeightMismatchError(f"{subject}: {difference}\n{_NAMES_HINT}")
            nest = self.places.arranged([*nest.trainable, *nest.non_trainable], theirs)
        _match(self._root, nest, self._name, arrays, problems)
        if refuse_nan and not problems:
            problems = [(self.paths[i], "holds NaN") for i, a in enumerate(arrays) if _has_nan(a)]
        if problems:
            raise WeightMismatchError(self._message(subject, problems, nest))
        return list(map(_guarded, arrays, self.paths)) if refuse_nan else arrays

    def match_plain(self, nest: Nest) -> list[Array] | None:
        """As `match`, in a fraction of the time, for arrays in host memory that fit: a flat list or
        mapping, or a model's two lists. It gives NumPy's views of tensors. None says only that
        `match` must look.
        """
        kind, first = nest.__class__, self._first_length
        if kind is OrderedDict or kind is dict:
            if not (self._keys and nest.keys() == self._keys.keys()):
                return None
            nest = list(map(nest.__getitem__, self._keys))
        elif kind is not self.structure.type or first is None:
            return None
        elif kind is not list:
            trainable, others, places = nest.trainable, nest.non_trainable, nest.places
            is_flat = type(trainable) is list and type(others) in (list, tuple)
            if not (is_flat and len(trainable) == first and places in (None, self.places)):
                return None
            nest = [*trainable, *others]
        arrays = nest if are_numpy(nest) else backend_of(nest[0]).views(nest)
        return arrays if arrays and types_of(arrays) == self.specs else None

    def build(self, arrays: Iterable[Array]) -> Nest:
        """A nest of this structure whose leaves are of the same kinds as this one's."""
        built = list(map(leaves.like, self.leaves, arrays))
        for index, first in self.ties.items():
            built[index] = built[first]
        return self.structure.unflatten(built)

    @functools.cached_property
    def _keys(self) -> dict[Hashable, None]:
        """Those of a flat mapping that fits, in the order of the leaves."""
        if self.places:
            return dict.fromkeys(self.places.names)
        is_flat = self.structure.type in (dict, OrderedDict) and self.structure.is_one_level()
        return dict.fromkeys(self.structure.entries() if is_flat else ())

    def _by_name(self, nest: Nest) -> dict[str, Nest] | None:
        """A `state_dict`, without the second names of its tied weights."""
        if not isinstance(nest, Mapping) or self._keys.keys().isdisjoint(nest):
            return None
        names = sorted(nest, key=lambda name: name not in self._keys)
        tied = leaves.ties([nest[name] for name in names])
        return {k: nest[k] for i, k in enumerate(names) if k in self._keys or i not in tied}

    @functools.cached_property
    def _root(self) -> Nest:
        return _root_of(self.structure, self.specs)

    def _message(self, subject: str, problems: list[tuple[str, str]], nest: Nest) -> str:
        names = dict(zip(self.paths, self.places.names, strict=True)) if self.places else {}
        shown = [
            (f"{path} {names[path]!r}:" if path in names else f"{path or 'value'}:", text)
            for path, text in problems[:_MOST_LINES]
        ]
        width = max(len(path) for path, _ in shown)
        count = "1 mismatch" if len(problems) == 1 else f"{len(problems)} mismatches"
        lines = [f"{subject} ({count} in {len(self.specs)} leaves)" if self.specs else subject]
        lines += [f"  {path:<{width}} {text}" for path, text in shown]
        if len(problems) > len(shown):
            lines.append(f"  and {len(problems) - len(shown)} more")
        if self._is_get_weights(nest):
            lines.append(_SPLIT_HINT)
        if self._is_split_otherwise(nest):
            lines.append(_FROZEN_HINT)
        return "\n".join(lines)

    def _is_get_weights(self, nest: Nest) -> bool:
        """Whether one list holds as many arrays as a model has weights of both kinds."""
        found = getattr(nest, "trainable", nest)
        is_whole = (
            self._is_model and isinstance(found, (list, tuple)) and len(found) == len(self.specs)
        )
        return is_whole and (found is nest or self.structure.child(1).num_leaves > 0)

    def _is_split_otherwise(self, nest: Nest) -> bool:
        """Whether a model's weights are all there, but not as many of them are trainable."""
        if not (self._is_model and hasattr(nest, "trainable")):
            return False
        is_whole = len(nests.leaves_of(nest)) == len(self.specs)
        return (
            is_whole and len(nests.leaves_of(nest.trainable)) != self.structure.child(0).num_leaves
        )

    @property
    def _is_model(self) -> bool:
        root = self._root
        return isinstance(root, _Node) and list(root.keys) == ["trainable", "non_trainable"]


def _first_length(structure: nests.Structure) -> int | None:
    """That of a flat list, or of the first of a model's two flat lists; else None."""
    lists = structure.children() if hasattr(structure.type, "places") else [structure]
    is_flat = lists[0].type is list and lists[-1].type in (list, tuple)
    is_flat = is_flat and lists[0].is_one_level() and lists[-1].is_one_level()
    return lists[0].num_leaves if is_flat else None


@functools.lru_cache(maxsize=64)
def _root_of(structure: nests.Structure, specs: tuple[Spec, ...]) -> Nest:
    return _nodes(structure, iter(specs))


def _nodes(structure: nests.Structure, specs: Iterator[Nest]) -> Nest:
    if structure.type is None:
        return next(specs)
    names = nests.field_names(structure.type)
    children = tuple(_nodes(child, specs) for child in structure.children())
    is_named = names is not None or issubclass(structure.type, Mapping)
    return _Node(
        structure.type, names or structure.entries(), children, names is not None, is_named
    )


def _match(
    node: Nest, found: Nest, path: str, arrays: list[Array], problems: list[tuple[str, str]]
) -> None:
    if type(node) is Spec:
        array = leaves.as_array(found)
        arrays.append(array)
        if problem := _leaf_problem(node, array, found):
            problems.append((path, problem))
        return
    children: Nest = _children(node, found)
    if isinstance(children, str):
        problems.append((path, children))
        return
    if are_numpy(children) and types_of(children) == node.children:
        arrays += children
        return
    for key, expected, child in zip(node.keys, node.children, children, strict=True):
        if type(child) is np.ndarray and (child.dtype, child.shape) == expected:
            arrays.append(child)
        else:
            _match(expected, child, _extend(path, key, node), arrays, problems)


def _extend(path: str, key: Hashable, node: _Node) -> str:
    if node.fields:
        return f"{path}.{key}" if path else str(key)
    return f"{path or 'value'}[{key!r}]"


def _leaf_problem(expected: Spec, array: Array | None, found: Nest) -> str | None:
    if array is None:
        return f"{_describe(found)} cannot be handled: expected {expected}"
    spec = leaves.spec_of(array)
    parts = [part for part in ("dtype", "shape") if getattr(spec, part) != getattr(expected, part)]
    if parts:
        problem = f"tensor type differs in {' and '.join(parts)}: expected {expected}, found {spec}"
        # Programs written for TFF match on this phrase, which it has for all but arrays.
        is_array = hasattr(found, "dtype") and not dtypes.is_text(expected.dtype)
        return problem if is_array else f"{problem}, which is not the same type"
    return None


def _children(node: _Node, found: Nest) -> Sequence[Nest] | str:
    """The children of `found` in the order of the node's, or what is wrong with it."""
    named, is_sequence = node.is_named, isinstance(found, (list, tuple))
    if is_sequence and not named and len(found) == len(node.keys):
        return found
    if node.fields and type(found) is node.kind:
        return [getattr(found, str(key)) for key in node.keys]
    if named and (parts := _named_parts(found)) is not None:
        missing = [key for key in node.keys if key not in parts]
        if not missing and len(parts) == len(node.keys):
            return [parts[key] for key in node.keys]
        known = set(node.keys)
        extra = [key for key in parts if key not in known]
        lengths = "" if len(parts) == len(node.keys) else f"; {_lengths(node, parts)}"
        return f"keys differ: missing {missing[:5]}, unexpected {extra[:5]}{lengths}"
    if not node.keys and (found is None or isinstance(found, Mapping)) and not found:
        return ()
    if is_sequence and (not named or not node.keys or issubclass(node.kind, (OrderedDict, tuple))):
        return found if len(found) == len(node.keys) else _lengths(node, found)
    problem = f"{_describe(found)} cannot be handled: expected {_describe_type(node.kind)}"
    if is_sequence and issubclass(node.kind, Mapping):
        problem += ", whose order TensorFlow and JAX do not keep; pass a mapping"
    return problem


def _named_parts(nest: Nest) -> Mapping[Hashable, Nest] | None:
    if isinstance(nest, Mapping):
        return nest
    names = nests.field_names(type(nest))
    return None if names is None else {name: getattr(nest, name) for name in names}


def _lengths(node: _Node, found: Nest) -> str:
    # Programs written for TFF match on either phrase.
    return f"different lengths. Lengths differ: expected {len(node.keys)}, found {len(found)}"


def _describe(value: object) -> str:
    if type(value) is np.ndarray and value.dtype.kind == "O":
        return "an array of Python objects"
    if type(value) is int and leaves.as_array(value) is None:
        return "an integer beyond 64 bits"
    return _describe_type(type(value))


def _describe_type(kind: type) -> str:
    if kind is type(None):
        return "None"
    return f"{'an' if kind.__name__[0] in 'AEIOUaeiou' else 'a'} {kind.__name__}"


def _guarded(array: Array, path: str) -> Array:
    """A traced array has no values yet, so its program looks for NaN when it runs."""
    ops = backend_of(array)
    if ops.is_traced(array) and dtypes.is_float(ops.dtype(array)):
        return ops.guarded(array, ops.all(ops.equal(array, array)), f"{path}: holds NaN")
    return array


def _has_nan(array: Array) -> bool:
    ops = backend_of(array)
    dtype = ops.dtype(array)
    if ops.is_traced(array) or not (dtypes.is_float(dtype) or dtype.kind == "c"):
        return False
    if type(array) is np.ndarray and dtype.kind == "f":
        return bool(np.isnan(array.min(initial=0)))  # Without a temporary of its size.
    return not ops.all(ops.equal(array, array))

"""A digest of any setting, which is the same in every process that is given the same values.

Users' own functions and classes count with their code and with what they read from outside it.
Those of installed libraries count with their names and the values that they were made with.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import random
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np
import xxhash

from fedstate.backends import NUMPY, backend_of
from fedstate.data.digests import of_arrays
from fedstate.fingerprints import bytecode
from fedstate.fingerprints.bytecode import is_users
from fedstate.state import keras_internals, leaves
from fedstate.state.keras_internals import KerasObject

_PLAIN = (type(None), bool, int, float, complex, str, bytes, type(...))
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# Keras's arguments that are numbered anew for each model, or only shape the first weights.
_KERAS_INCIDENTALS = frozenset(
    "self name seed dtype weights inputs outputs layers mean variance input_tensor".split()
)


class _NoValueError(Exception):
    """Met a lock, a file or the like. Its holder is a resource, such as a logger: no setting."""


class Fingerprint:
    """Describes values. Use one for each part of a run.

    Args:
        known: Objects, such as a model's layers, that count only by their place in this list.

    Attributes:
        variables: A digest of each variable that users' code reads, by name.
        versions: Those of Python and of the libraries whose insides were read. Under others the
            same settings may have another digest.
    """

    def __init__(self, known: Iterable[object] = ()) -> None:
        self.variables: dict[str, str] = {}
        self.versions: dict[str, str] = {}
        # The objects are kept, so that no other gets their ids.
        self._seen = {id(value): (value, f"#{place}") for place, value in enumerate(known)}

    def of(self, value: object) -> str:
        try:
            return self._of(value)
        except (_NoValueError, RecursionError):
            return type(value).__name__

    def of_keras_object(self, value: KerasObject) -> str:
        """A layer, a loss or the like: its arguments, and what a user's subclass computes."""
        stock = [kind for kind in type(value).__mro__ if _package_of(kind) in ("keras", "tf_keras")]
        self._depends_on(stock[0])
        names = {name for kind in stock for name in _arguments_of(kind)} - _KERAS_INCIDENTALS
        settings = {
            name: getattr(value, name, getattr(value, f"_{name}", None))
            for name in names.union(keras_internals.RENAMED_SETTINGS, ["activity_regularizer"])
            if not name.endswith("initializer")
        }
        if hasattr(value, "get_vocabulary"):
            settings["vocabulary"] = value.get_vocabulary()
        settings["policy"] = getattr(getattr(value, "dtype_policy", None), "name", None)
        methods = [
            name
            for name in _methods_of_users(type(value))
            if name in ("call", "__call__") or hasattr(stock[0], name)
            if name not in ("build", "get_config")
        ]
        code = [self._method(value, name) for name in methods]
        described = sorted((name, self.of(setting)) for name, setting in settings.items())
        return _digest(type(value).__name__, described, code)

    def _of(self, value: object) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"
            try:
                self._seen[id(value)] = value, self._first_time(value)
            except BaseException:
                del self._seen[id(value)]
                raise
        return self._seen[id(value)][1]

    def _first_time(self, value: Any) -> str:
        if isinstance(value, (np.number, np.bool_)):
            return repr(value.item())
        if isinstance(value, (list, tuple)):
            return _digest([*map(self.of, value)])
        if isinstance(value, (set, frozenset)):
            return _digest(sorted(map(self.of, value)))
        if isinstance(value, dict):
            items = [(self.of(key), self.of(item)) for key, item in value.items()]
            return _digest(items if isinstance(value, collections.OrderedDict) else sorted(items))
        if isinstance(value, (type, types.ModuleType)):
            return self._named(value)
        if isinstance(value, (np.random.Generator, np.random.RandomState, random.Random)):
            return _seed_of(value)
        if (array := _array_of(value)) is not None:
            content = self.of(array.tolist()) if array.dtype.hasobject else of_arrays([array])
            return _digest(array.dtype.name, array.shape, content)
        if isinstance(value, functools.partial):
            return _digest(*map(self.of, (value.func, value.args, value.keywords)))
        if isinstance(value, (types.MethodType, types.BuiltinMethodType)):
            owner = value.__self__
            if is_users(getattr(value, "__func__", None)):
                return self._function(value.__func__, owner)  # type: ignore[union-attr]
            return _digest(value.__name__, self.of(owner))
        if isinstance(value, types.FunctionType) and is_users(value):
            return self._function(value)
        if (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            return self.of(wrapped)  # As by `jax.jit`, `tf.function` or `functools.cache`.
        if isinstance(value, types.FunctionType):
            return self._library_function(value)
        return self._object(value)

    def _named(self, value: type | types.ModuleType) -> str:
        if not (isinstance(value, type) and is_users(value)):
            return value.__name__
        methods = (inspect.getattr_static(value, name) for name in _methods_of_users(value))
        return _digest(value.__name__, [*map(self.of, methods)])

    def _function(self, function: Any, *owner: object) -> str:
        """A user's function, or with `owner` a method, which reads that as its first argument."""
        self._depends_on(function)
        code, scope = function.__code__, dict(bytecode.scope_of(function))
        scope.update(zip(code.co_varnames[: code.co_argcount], owner, strict=False))
        read = {}
        for access in bytecode.accesses(code):
            if access[0] in scope and (found := self._follow(scope, access)) is not None:
                name, value = found
                self.variables[name] = read[name] = _digest(self.of(value))
        defaults = self.of((function.__defaults__, function.__kwdefaults__))
        return _digest(bytecode.steps(code), sorted(read.items()), defaults)

    def _method(self, owner: object, name: str) -> list[str]:
        """With the methods that it overrides, which it may call through `super`."""
        versions = (vars(kind).get(name) for kind in type(owner).__mro__)
        plain = (inspect.unwrap(found) for found in versions if inspect.isfunction(found))
        return [self._function(found, owner) for found in plain if is_users(found)]

    def _follow(
        self, scope: Mapping[str, object], access: bytecode.Access
    ) -> tuple[str, object] | None:
        """The text of an access and its value, as far as it can be followed safely."""
        name, value = str(access[0]), scope[str(access[0])]
        for part in access[1:]:
            if isinstance(value, types.ModuleType) and not is_users(value):
                return None
            if isinstance(part, tuple):
                if not (isinstance(value, Mapping) and part[0] in value):
                    break
                name, value = f"{name}[{part[0]!r}]", value[part[0]]
            elif part == ".name" and _is_keras(value):
                return None
            else:
                try:
                    name, value = name + part, getattr(value, part[1:])
                except Exception:  # A property may raise anything.
                    return None
        return name, value

    def _library_function(self, function: types.FunctionType) -> str:
        """One that another function made, such as a schedule, holds the values it was made with."""
        if "<locals>" not in function.__qualname__:
            return function.__name__
        self._depends_on(function)
        held = {k: v for k, v in bytecode.closure_of(function).items() if k != "name"}
        return _digest(function.__name__, self.of(held))

    def _object(self, value: Any) -> str:
        kind = type(value)
        if _is_keras(value):
            # A model that is not the trained one, such as a teacher, counts with its weights.
            layers = keras_internals.layers_of(value) or [value]
            weights = self.of(list(getattr(value, "weights", ())))
            return _digest([*map(self.of_keras_object, layers)], weights)
        if attrs.has(kind):
            # Settings at their defaults are left out, so that a release may add new ones.
            settings = {f.name: self.of(getattr(value, f.name)) for f in attrs.fields(kind) if f.eq}
            defaults = {f.name: repr(f.default) for f in attrs.fields(kind)}
            changed = [pair for pair in settings.items() if pair[1] != defaults[pair[0]]]
            return _digest(self._named(kind), changed)
        if dataclasses.is_dataclass(kind) and "flax" in map(_package_of, kind.__mro__):
            # A module's other attributes are Flax's own, such as a serial number.
            fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(kind) if f.repr}
            self._depends_on(kind)
            code = [self._method(value, name) for name in _methods_of_users(kind)]
            return _digest(kind.__name__, self.of(fields), code)
        if is_users(kind) and hasattr(value, "__dict__"):
            state = {
                name: part
                for name, part in vars(value).items()
                if not isinstance(getattr(kind, name, None), functools.cached_property)
            }
            code = [self._method(value, name) for name in _methods_of_users(kind)]
            return _digest(kind.__name__, self.of(state), code)
        self._depends_on(kind)
        try:
            reduced = value.__reduce_ex__(2)
        except Exception:  # Each library refuses pickling in its own way.
            raise _NoValueError from None
        parts = (
            [reduced] if isinstance(reduced, str) else [*reduced[1:3], *map(_listed, reduced[3:5])]
        )
        return _digest(self._named(kind), self._strictly(parts))

    def _strictly(self, part: object) -> str:
        """As `of`, but a resource anywhere within makes the whole a resource."""
        if type(part) is list or type(part) is tuple:
            return _digest([*map(self._strictly, part)])
        if type(part) is dict:
            return _digest(sorted((self.of(k), self._strictly(item)) for k, item in part.items()))
        return self._of(part)

    def _depends_on(self, code: type | types.FunctionType) -> None:
        package = _package_of(code)
        if package in sys.stdlib_module_names or is_users(code):
            self.versions["Python"] = _PYTHON
        else:
            self.versions[package] = str(getattr(sys.modules.get(package), "__version__", ""))


def _digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(parts).encode())


def _listed(items: Iterable[object] | None) -> list[object]:
    return list(items or ())


def _seed_of(generator: object) -> str:
    """Not its state, which drawing changes; nor the 128 bits that stand for no seed."""
    seeds = getattr(getattr(generator, "bit_generator", None), "seed_seq", None)
    seed = getattr(seeds, "entropy", None)
    return "a generator" if isinstance(seed, int) and seed >= 2**64 else _digest(seed)


def _array_of(value: object) -> np.ndarray | None:
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if backend_of(value) is NUMPY and not leaves.may_change(value):
        return None
    try:
        return leaves.to_numpy(leaves.as_array(value))
    except Exception:  # A value that a trace left behind, or that its framework has deleted.
        raise _NoValueError from None


def _package_of(code: object) -> str:
    return str(getattr(code, "__module__", None)).partition(".")[0]


def _is_keras(value: object) -> bool:
    return any(_package_of(kind) in ("keras", "tf_keras") for kind in type(value).__mro__)


def _methods_of_users(kind: type) -> list[str]:
    names = {
        name
        for base in filter(is_users, kind.__mro__)
        for name, member in vars(base).items()
        if inspect.isfunction(member) and (name == "__call__" or not name.startswith("__"))
    }
    return sorted(names)


@functools.cache
def _arguments_of(kind: type) -> list[str]:
    own = vars(kind).get("__init__")
    return list(inspect.signature(own).parameters) if inspect.isfunction(own) else []

"""Checks of users' settings, and of the optional packages that a feature needs."""

from __future__ import annotations

import importlib
import math
import numbers
import os
import pathlib
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import attrs

# With one slash, since `pathlib` drops the second. A drive on Windows has only one letter.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]")


def real(
    name: str, value: object, low: float = 0, high: float = math.inf, ends: str = "[)"
) -> float:
    """`value` as a float, if it lies in the interval whose brackets are `ends`."""
    if isinstance(value, (str, bytes, bool)) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, found {type(value).__name__}")
    number = float(value)
    above = number >= low if ends[0] == "[" else number > low
    below = number <= high if ends[1] == "]" else number < high
    if not (above and below):
        raise ValueError(f"{name} must lie in {ends[0]}{low:g}, {high:g}{ends[1]}, found {number}")
    return number


def whole(name: str, value: object, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, found {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, found {value}")
    return int(value)


def flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, found {value!r}")
    return bool(value)


def local_path(name: str, value: str | os.PathLike[str]) -> pathlib.Path:
    """A path on this machine. `~` is the user's home, unless a folder here has that name."""
    text = os.fsdecode(instance(name, value, (str, bytes, os.PathLike), '"run/state"'))
    if scheme := _URL.match(text):
        raise ValueError(
            f"{name} must be a local path, but is a URL ({scheme[0]}/...). Mount that storage as "
            "a folder, or copy the files to it afterwards."
        )
    path = pathlib.Path(text)
    is_home = path.parts[:1] == ("~",) and not os.path.isdir("~")
    return path.expanduser() if is_home else path


def checked(
    check: Callable[..., object], *limits: object, optional: bool = False, **field: Any
) -> Any:
    """An attrs field whose value passes through `check(name, value, *limits)`."""

    def validate(instance: object, attribute: attrs.Attribute[object], value: object) -> None:
        if not (optional and value is None):
            object.__setattr__(instance, attribute.name, check(attribute.name, value, *limits))

    return attrs.field(validator=validate, **field)


def instance(name: str, value: Any, kind: type | tuple[type, ...], example: str) -> Any:
    if not isinstance(value, kind):
        # Not the value itself, which may be weights or data.
        found = repr(value) if isinstance(value, (str, numbers.Number)) else type(value).__name__
        raise TypeError(f"{name} must be such as {example}, found {found}")
    return value


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is missing; in a checkout of fedstate, run: pip install '.[{extra}]'",
            name=error.name,
        ) from error


def imported_on_use(module: str) -> ModuleType:
    """Stands for a module that is slow to import, until one of its names is needed."""
    proxy = ModuleType(module)

    def find(name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(proxy).setdefault(name, getattr(importlib.import_module(module), name))

    vars(proxy)["__getattr__"] = find
    return proxy

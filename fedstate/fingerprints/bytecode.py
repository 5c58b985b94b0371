"""What a Python function does, and which values it reads from outside itself."""

from __future__ import annotations

import dis
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping

_NAME_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FAST")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_WITHOUT_EFFECT = ("EXTENDED_ARG", "NOP")

# A variable's name, then what is read of it: ".attribute", or (key,) for an item.
Access = tuple[str | tuple[object], ...]


def is_users(code: object) -> bool:
    """Whether a function, a class or a module comes from no installed library."""
    if isinstance(code, types.FunctionType):
        names = code.__globals__
    elif isinstance(code, (type, types.ModuleType)):
        module = sys.modules.get(code.__module__) if isinstance(code, type) else code
        names = vars(module) if module else {"__name__": code.__module__}
    else:
        return False
    package, path = str(names.get("__name__")).partition(".")[0], names.get("__file__") or ""
    is_installed = "site-packages" in path or "dist-packages" in path
    is_library = is_installed or path.startswith(_LIBRARY_FOLDERS)
    return package == "__main__" or not (
        is_library or package in ("fedstate", *sys.builtin_module_names)
    )


def steps(code: types.CodeType) -> list[object]:
    """The instructions, without the file's name, line numbers, comments or docstring."""

    def plain(value: object) -> object:
        if isinstance(value, types.CodeType):
            return steps(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else value

    return [(step.opname, plain(step.argval)) for step in _instructions(code)]


def accesses(code: types.CodeType) -> Iterator[Access]:
    """Each read of a variable, as far as it is spelled out: `args.lr` reads no other option."""
    found = _instructions(code)
    for index, step in enumerate(found):
        if isinstance(step.argval, types.CodeType):
            yield from accesses(step.argval)
        elif any(kind in step.opname for kind in _NAME_LOADS):
            # From Python 3.13 on, one instruction may load two variables.
            *others, name = step.argval if isinstance(step.argval, tuple) else [step.argval]
            yield from ((other,) for other in others)
            yield name, *_parts_read(found, index + 1)


def scope_of(function: types.FunctionType) -> Mapping[str, object]:
    """The variables that a function can read: those of its closure, and the global ones."""
    scope = dict(function.__globals__)
    for name in function.__code__.co_varnames + function.__code__.co_cellvars:
        scope.pop(name, None)
    return scope | closure_of(function)


def closure_of(function: types.FunctionType) -> dict[str, object]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if _is_filled(cell)}


def _is_filled(cell: types.CellType) -> bool:
    try:
        return cell.cell_contents is not cell
    except ValueError:
        return False


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _WITHOUT_EFFECT]


def _parts_read(found: list[dis.Instruction], index: int) -> Iterator[str | tuple[object]]:
    while index + 1 < len(found):
        step, following = found[index : index + 2]
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield f".{step.argval}"
        elif step.opname in _CONSTANT_LOADS and _takes_item(following):
            yield (step.argval,)
            index += 1
        else:
            return
        index += 1


def _takes_item(step: dis.Instruction) -> bool:
    """From Python 3.14 on, that is one of the binary operators."""
    return step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")

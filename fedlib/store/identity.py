"""Describe a piece of work so that different work never gets the same description.

The library's own specifications become readable dictionaries. A user's classes, functions,
models and arrays are followed to their bytecode and values, so editing any of them, in a file
or a notebook cell, changes the description.
"""

import contextlib
import dataclasses
import dis
import functools
import hashlib
import importlib.util
import json
import logging
import re
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

KNOWN_BY_NAME = {"fedlib", "torch", "torchvision", "numpy", "scipy", "sklearn", "pandas", "tqdm"}
GENERATED = {"__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__", "_abc_impl"}
HEAP_TYPE = 1 << 9  # set on every class that Python code has made
LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"))
Describer = Callable[[Any], Any]


def digest(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:20]


def array_digest(*arrays: np.ndarray) -> str:
    sha = hashlib.sha256()
    for array in arrays:
        sha.update(f"{array.dtype}{array.shape}".encode())
        sha.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return sha.hexdigest()[:20]


def describe(value: Any, seen: dict[int, tuple[Any, Any]] | None = None) -> Any:
    """A JSON value that stands for `value`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if value is None or isinstance(value, int | float | str):
        return value
    seen = {} if seen is None else seen
    if id(value) not in seen:
        seen[id(value)] = value, "cycle"  # holding the value keeps its id from being reused
        seen[id(value)] = value, _describe(value, functools.partial(describe, seen=seen))
    return seen[id(value)][1]


def _describe(value: Any, part: Describer) -> Any:
    if isinstance(value, list | tuple | dict | set | frozenset):
        return _describe_collection(value, part)
    if isinstance(value, torch.Tensor):
        raw = value.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
        return [str(value.dtype), list(value.shape), value.requires_grad, array_digest(raw)]
    if isinstance(value, np.ndarray):
        return part(value.tolist()) if value.dtype == object else array_digest(value)
    if isinstance(value, types.ModuleType | type | types.FunctionType):
        return _name_of_library_code(value, part) or _by_ingredients(value, part)
    if dataclasses.is_dataclass(value) and _is_library(type(value)):
        fields = {
            f.name: part(getattr(value, f.name))
            for f in dataclasses.fields(value)
            if not (f.metadata.get("later") and getattr(value, f.name) == f.default)
        }
        return {"type": type(value).__name__, **fields}
    return _by_ingredients(value, part)


def _describe_collection(value: list | tuple | dict | set | frozenset, part: Describer) -> Any:
    for plain in (list, tuple, dict, set):
        if isinstance(value, plain) and not _is_library(type(value)):  # a user's subclass
            return [part(type(value)), part(plain(value)), part(getattr(value, "__dict__", None))]
    if isinstance(value, dict):
        return [[part(key), part(item)] for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return sorted(digest(part(item)) for item in value)
    items = [part(item) for item in value]
    return items if len(items) <= 32 else digest(items)


def _name_of_library_code(code: Any, part: Describer) -> str | list | None:
    """For a module, class or function. None if it is the user's own."""
    if isinstance(code, types.ModuleType):
        if _known(code.__name__):
            return code.__name__
        sources = _installed(code.__name__)
        return sources and [code.__name__, sources]
    if _is_library(code):
        return [code.__module__, code.__qualname__]
    sources = _installed(str(code.__module__))
    return sources and [code.__module__, code.__qualname__, sources, part(_own_closure(code))]


def _by_ingredients(value: Any, part: Describer) -> dict[str, str]:
    name = getattr(value, "__name__", type(value).__name__)
    return {"type": name, "digest": digest(part(_ingredients(value)))}


def _known(module: str) -> bool:
    package = module.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in KNOWN_BY_NAME
    # A user's own statistics.py or trace.py is not Python's.
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or file.startswith(LIBRARY_FOLDERS)


def _installed(module: str) -> str | None:
    """A digest of an installed package's source files: too many to follow, name by name."""
    file = getattr(sys.modules.get(module.partition(".")[0]), "__file__", None)
    return _sources(Path(file)) if file and _is_installed(Path(file)) else None


@functools.cache
def _is_installed(file: Path) -> bool:
    folder = file.parents[1] if file.stem == "__init__" else file.parent
    return "site-packages" in file.parts or any(folder.glob("*.dist-info"))


@functools.cache
def _sources(file: Path) -> str:
    files = sorted(file.parent.rglob("*.py")) if file.stem == "__init__" else [file]
    return array_digest(*(np.frombuffer(path.read_bytes(), np.uint8) for path in files))


def _closure(code: Any) -> list[Any]:
    held = []
    for cell in getattr(code, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            held.append(cell.cell_contents)
    return held


def _own_closure(code: Any) -> list[Any]:
    """The user's functions and the numbers that an installed package's function was made from."""
    return [v for v in _closure(code) if isinstance(v, types.FunctionType | int | float | str)]


def _is_library(code: Any) -> bool:
    # Code made by exec() or type() also claims to come from the standard library.
    module = code.__module__ or ""
    if module == "builtins" and isinstance(code, type) and not code.__flags__ & HEAP_TYPE:
        return True
    outermost = code.__qualname__.partition(".")[0]
    return _known(module) and hasattr(sys.modules.get(module), outermost)


def _ingredients(value: Any) -> Any:
    """What a value is made of, to be described in its place."""
    match value:
        case type():
            return value.__bases__, _members(value)
        case types.ModuleType():  # held as a value, so any of it may be used
            return {name: item for name, item in sorted(vars(value).items()) if name[:2] != "__"}
        case types.FunctionType():
            defaults = value.__defaults__, value.__kwdefaults__
            return value.__code__, *defaults, _closure(value), _reached(value)
        case types.CodeType():
            return value.co_code.hex(), value.co_consts, value.co_names
        case types.MethodType():
            return value.__func__, value.__self__
        case functools.partial():
            return value.func, value.args, value.keywords
        case property():
            return value.fget
        case weakref.ref():
            return value()
        case torch.jit.ScriptFunction() | torch.jit.ScriptModule():
            return str(value.inlined_graph), getattr(value, "state_dict", dict)()
    return _object_state(value)


def _members(kind: type) -> dict[str, Any]:
    """Without those that Python adds to a class."""
    return {
        name: member
        for name, member in sorted(vars(kind).items())
        if name not in GENERATED
        and (not name.startswith("__") or isinstance(member, types.FunctionType))
    }


def _object_state(value: Any) -> Any:
    if hasattr(value, "__wrapped__"):
        return value.__wrapped__ if _is_library(type(value)) else (type(value), vars(value))
    if type(value).__module__.startswith("pandas") and hasattr(value, "to_dict"):
        return value.to_dict()
    if hasattr(value, "__dict__") and not isinstance(value, logging.Logger):
        # torch numbers the hooks of all modules in the order in which they were made.
        return type(value), {
            name: list(member.values()) if "_hooks" in name and isinstance(member, dict) else member
            for name, member in sorted(vars(value).items())
        }
    shown = re.sub(r"(?<=of type object) at 0x\w+", "", repr(value))  # as in torch.relu's
    if re.search(r"0x\w+|\.\.\.", shown) or not _is_library(type(value)):
        with contextlib.suppress(TypeError, RuntimeError):  # a lock has no such state
            return type(value), value.__reduce_ex__(4)[1:3]  # what pickle would store
    return re.sub(r"0x\w{6,}", "", shown)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _nested(inner)


def _reached(function: types.FunctionType) -> dict[str, Any]:
    """The globals that a function names, and the user's modules that it imports as it runs."""
    codes = list(_nested(function.__code__))
    scope = function.__globals__
    names = {name for code in codes for name in code.co_names}
    found = {}
    if {"globals", "eval"} & names:  # it may call any of them
        found = {name: value for name, value in scope.items() if callable(value)}
    found |= {name: scope[name] for name in sorted(names & scope.keys())}
    for module in _imported(codes, scope.get("__package__")):
        with contextlib.suppress(ImportError, ValueError):
            if not _known(module):
                found[f"import {module}"] = importlib.import_module(module)
    passed_on = "getattr" in names or "import_module" in names or _holds_a_module(codes, found)
    return found if passed_on else _narrowed(found, names, ())


def _imported(codes: list[types.CodeType], package: str | None) -> Iterator[str]:
    for code in codes:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME" and (package or not level.argval):
                module = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield from (module, *(f"{module}.{member}" for member in members.argval or ()))
        if {"import_module", "__import__"} & set(code.co_names):
            yield from (c for c in code.co_consts if isinstance(c, str) and c[:1].isidentifier())


def _holds_a_module(codes: list[types.CodeType], found: dict[str, Any]) -> bool:
    """Whether a module is used other than as `module.name`: as an argument, for instance."""
    steps = [step for code in codes for step in dis.get_instructions(code)]
    return any(
        step.opname == "LOAD_GLOBAL"
        and isinstance(found.get(step.argval), types.ModuleType)
        and following.opname not in ("LOAD_ATTR", "LOAD_METHOD")
        for step, following in zip(steps, steps[1:], strict=False)
    )


def _narrowed(found: dict[str, Any], names: set[str], within: tuple) -> dict[str, Any]:
    """With each of the user's modules cut down to the members that the code names."""
    narrowed = dict(found)
    for name, value in found.items():
        if isinstance(value, types.ModuleType) and not (
            _known(value.__name__) or _installed(value.__name__)
        ):
            members = {n: vars(value)[n] for n in sorted(names & vars(value).keys())}
            narrowed[name] = {} if value in within else _narrowed(members, names, (*within, value))
    return narrowed

"""Describe a piece of work so that different work never gets the same description.

The library's own specifications become readable dictionaries. A user's classes, functions,
models and arrays are followed to their bytecode and values, so editing any of them, in a file
or a notebook cell, changes the description.
"""

import dataclasses
import functools
import hashlib
import json
import logging
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

KNOWN_BY_NAME = {"fedlib", "torch", "torchvision", "numpy", "scipy", "sklearn", "pandas", "tqdm"}
KNOWN_BY_NAME |= sys.stdlib_module_names - {"__main__"}
GENERATED = {"__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__", "_abc_impl"}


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


def _describe(value: Any, part: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        items = [part(item) for item in value]
        return items if len(items) <= 32 else digest(items)
    if isinstance(value, set | frozenset):
        return sorted(digest(part(item)) for item in value)
    if isinstance(value, dict):
        return [[part(key), part(item)] for key, item in value.items()]
    if isinstance(value, torch.Tensor):
        raw = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return [str(value.dtype), list(value.shape), value.requires_grad, array_digest(raw)]
    if isinstance(value, np.ndarray):
        return part(value.tolist()) if value.dtype == object else array_digest(value)
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, type | types.FunctionType):
        if _is_library(value):
            return [value.__module__, value.__qualname__]
    elif dataclasses.is_dataclass(value) and _is_library(type(value)):
        fields = {f.name: part(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return {"type": type(value).__name__, **fields}
    name = getattr(value, "__name__", type(value).__name__)
    return {"type": name, "digest": digest(part(_ingredients(value)))}


def _known(module: str) -> bool:
    return module.partition(".")[0] in KNOWN_BY_NAME


def _is_library(code: Any) -> bool:
    # Code made by exec() or type() also claims to come from the standard library.
    module = code.__module__ or ""
    outermost = code.__qualname__.partition(".")[0]
    return _known(module) and hasattr(sys.modules.get(module), outermost)


def _ingredients(value: Any) -> Any:
    if isinstance(value, type):
        members = {
            name: member
            for name, member in sorted(vars(value).items())
            if name not in GENERATED
            and (not name.startswith("__") or isinstance(member, types.FunctionType))
        }
        return value.__bases__, members
    if isinstance(value, types.FunctionType):
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        used = _look_up(_names(value.__code__), value.__globals__)
        return value.__code__, value.__defaults__, value.__kwdefaults__, closure, used
    if isinstance(value, types.CodeType):
        return value.co_code.hex(), value.co_consts, value.co_names
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, property):
        return value.fget
    if hasattr(value, "__wrapped__"):
        return value.__wrapped__
    if hasattr(value, "__dict__") and not isinstance(value, logging.Logger):
        return type(value), dict(sorted(vars(value).items()))
    return re.sub(r"(?<=of type object) at 0x\w+", "", repr(value))  # as in torch.relu's


def _names(code: types.CodeType) -> set[str]:
    nested = (_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType))
    return set(code.co_names).union(*nested)


def _look_up(names: set[str], scope: dict[str, Any]) -> dict[str, Any]:
    """The globals that code refers to, with what it reaches as `their_module.name`."""
    found = {name: scope[name] for name in sorted(names & scope.keys())}
    for name, value in found.items():
        if isinstance(value, types.ModuleType) and not _known(value.__name__):
            found[name] = _look_up(names - {name}, vars(value))
    return found

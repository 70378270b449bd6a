"""Settings: declaring a new one, and reading them from text such as "resnet18:width=16"."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fedlib.errors import InputError, check_choice

Built = TypeVar("Built")


def later(default: Any) -> Any:
    """A setting that records predate. While it holds its default it is left out of their keys."""
    return dataclasses.field(default=default, metadata={"later": True})


def build(text: str, makers: Mapping[str, Callable[..., Built]], kind: str) -> Built:
    name, _, arguments = text.strip().lower().partition(":")
    check_choice(kind, name, makers)
    settings = [item.rpartition("=") for item in arguments.split(",") if item]
    positional = [scalar(value) for key, _, value in settings if not key]
    named = {key.strip(): scalar(value) for key, _, value in settings if key}
    try:
        return makers[name](*positional, **named)
    except TypeError as error:
        raise InputError(f"{kind} {text!r} has a setting that it does not take: {error}") from error


def scalar(text: str) -> Any:
    """A number, truth value or None where the text spells one, and otherwise the text."""
    text = text.strip()
    for convert in (int, float, json.loads):
        try:
            return convert(text.lower().replace("none", "null"))
        except ValueError:
            continue
    return text

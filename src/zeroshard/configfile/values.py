"""Readers of one value. Each raises `Invalid`, saying what it expected."""

from __future__ import annotations

import enum
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from zeroshard.configfile.document import Node
from zeroshard.errors import nearest

T = TypeVar("T")
Reader = Callable[[Node], Any]


class Auto(enum.Enum):
    """The type of a value that the file leaves to the framework."""

    AUTO = "auto"

    def __repr__(self) -> str:
        return "auto"


AUTO = Auto.AUTO

_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class Invalid(Exception):
    """Why a key is refused."""


def word(node: Node) -> str:
    return node.text.lower()


def is_auto(node: Node) -> bool:
    return word(node) == "auto"


def is_off(node: Node) -> bool:
    return not node.value or _FLAGS.get(word(node)) is False


def flag(node: Node) -> bool:
    if word(node) not in _FLAGS:
        raise Invalid("it must be true or false")
    return _FLAGS[word(node)]


def number(node: Node, least: float = 0.0) -> float:
    try:
        value = float(node.text)
    except ValueError:
        raise Invalid("it must be a number, written as 1000, 0.5 or 5e8") from None
    if not least <= value < math.inf:
        raise Invalid(f"it must be a finite number, at least {least:g}")
    return value


def whole(least: int = 0, most: int = 2**53) -> Callable[[Node], int]:
    def read(node: Node) -> int:
        value = number(node, least)
        if not value.is_integer() or value > most:
            raise Invalid(f"it must be a whole number from {least}" + (f" to {most}" if most < 2**53 else " up"))
        return int(value)

    return read


def numbers(node: Node) -> float | tuple[float, ...]:
    """One number, or one for each parameter group."""
    return tuple(map(number, node.value)) if isinstance(node.value, list) else number(node)


def choice(meanings: Mapping[str, T]) -> Callable[[Node], T]:
    by_word = {name.lower(): name for name in meanings}

    def read(node: Node) -> T:
        if word(node) not in by_word:
            guess = by_word[nearest(node.text[:100], by_word)]
            raise Invalid(f"it must be one of {', '.join(meanings)}. Did you mean `{guess}`?")
        return meanings[by_word[word(node)]]

    return read


def text(node: Node) -> str:
    if not isinstance(node.value, str) or not node.value.isprintable():
        raise Invalid("it must be one line of text, with any backslash doubled")
    return node.value


def path(node: Node) -> str:
    if "\ufffd" in text(node):
        raise Invalid("it has letters in an unknown encoding. Save the file as UTF-8")
    return os.path.expanduser(text(node))


def literal(node: Node) -> Any:
    """An argument of a torch class, whose type only its spelling tells."""
    if isinstance(node.value, list):
        return tuple(map(literal, node.value))
    if word(node) in ("true", "false"):
        return flag(node)
    try:
        value = float(text(node))
    except ValueError:
        return word(node)
    return int(value) if value.is_integer() else value

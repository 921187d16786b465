"""Checks that JSON from a file has the expected form, so that the code behind it need not."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zeroshard.checkpoint.files import damaged

ANYTHING = object()
_LARGEST = 2**62


class Malformed(Exception):
    """What is wrong with some JSON. `blaming` adds the file."""


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise damaged(path, str(error)) from error
    except RecursionError as error:
        raise damaged(path, "it is nested too deeply") from error


def parse(text: bytes | str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise Malformed(f"its JSON does not parse ({error})") from error


def expect(value: Any, form: Any, where: str = "") -> None:
    """A form is a type, `[item]`, `(first, second, ...)`, `{str: item}` or `{"field": form}`. An int is a count."""
    if form is ANYTHING:
        return
    kind: Any = form if isinstance(form, type) else dict if isinstance(form, dict) else list
    if kind is not type(value):
        raise Malformed(f"{where or 'its content'} is not of type {kind.__name__}")
    if form is int and not 0 <= value < _LARGEST:
        raise Malformed(f"{where} is out of range")
    if isinstance(form, tuple) and len(value) != len(form):
        raise Malformed(f"{where} does not have {len(form)} items")
    if isinstance(form, list | tuple):
        for index, item in enumerate(value):
            expect(item, form[index if isinstance(form, tuple) else 0], f"{where}[{index}]")
    elif isinstance(form, dict):
        for key in value if str in form else form:
            if key not in value:
                raise Malformed(f"{where or 'it'} lacks {key!r}")
            expect(value[key], form[str if str in form else key], f"{where}.{key}".lstrip("."))

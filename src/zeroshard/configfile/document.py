"""A JSON or YAML file, as people save it, turned into a tree that remembers its lines.

Scalars stay text: the key decides their type, so `"5e8"`, `5e8` and `'no'` need no guess here.
"""

from __future__ import annotations

import json
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from zeroshard.errors import ZeroshardError

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 10_000

_PASTED = str.maketrans({"\ufeff": None, "\u200b": None, "\x1a": None, "\u00a0": " ", "\u202f": " ", "\u3000": " "})
_JSON_TOKEN = re.compile(
    r"""(?P<gap>\s+|(?://|\#)[^\n]*|/\*.*?(?:\*/|\Z))
      | (?P<mark>[][{}:,])
      | "(?:[^"\\\n]|\\.)*"? | '[^'\n]*'? | (?P<curly>[\u201c\u201d][^\u201c\u201d\n]*[\u201c\u201d]?)
      | [^][{}:,\s](?:(?!//|/\*)[^][{}:,\s\#])*""",
    re.VERBOSE | re.DOTALL,
)
_CODE_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)
_COMMENT_KEY = re.compile(r"[_#$].*|//.*|(comments?|notes?|remarks?|description)[_\d]*", re.DOTALL)
_NOTHING = {"", "~", "null", "none"}


@dataclass(frozen=True)
class Node:
    """A value and where it stands. `key` is its dotted path, in lower case."""

    key: str
    value: str | list[Node] | dict[str, Node] | None
    path: Path
    line: int

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    @property
    def text(self) -> str:
        if isinstance(self.value, list):
            return f"[{', '.join(item.text for item in self.value)}]"
        if isinstance(self.value, dict):
            return "{" + ", ".join(f"{name}: {item.text}" for name, item in self.value.items()) + "}"
        return "none" if self.value is None else self.value

    def plain(self) -> Any:
        """As `json.load` would give it, for a script that looks into its config."""
        if isinstance(self.value, dict):
            return {name: item.plain() for name, item in self.value.items()}
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        try:
            return self.value and json.loads(self.value)
        except ValueError:
            return self.value

    def leaves(self) -> Iterator[Node]:
        if isinstance(self.value, dict) and self.value:
            for child in self.value.values():
                yield from child.leaves()
        else:
            yield self


def is_comment(name: str) -> bool:
    """JSON has no comments, so people write them as keys."""
    return _COMMENT_KEY.fullmatch(name) is not None


def parse(path: Path) -> dict[str, Node]:
    """The file's top-level keys."""
    return parse_text(_decode(_read(path)), path)


def parse_text(text: str, path: Path) -> dict[str, Node]:
    """`path` is only what messages call the text."""
    text = re.sub(r"\r+\n|\r", "\n", text).translate(_PASTED)
    text = _CODE_FENCE.sub("", text)
    try:
        source = _json_as_yaml(text, path) if _is_json(text) else text.expandtabs(4)
        documents = [root for root in yaml.compose_all(source, lambda s: _Composer(s, path)) if root.value]  # type: ignore[arg-type]
    except yaml.MarkedYAMLError as error:
        raise ZeroshardError(_syntax_message(error, path, text)) from None
    except yaml.reader.ReaderError as error:
        line = source.count("\n", 0, error.position) + 1
        raise ZeroshardError(f"{path}, line {line}: a control character. Save the file as plain text.") from None
    except (ValueError, OverflowError):  # PyYAML lets an escape past the last code point through as these.
        raise ZeroshardError(f"{path} has a backslash escape that names no character. Write \\\\ or /.") from None
    if len(documents) > 1:
        raise ZeroshardError(f"{path}, line {documents[1].start_mark.line + 1}: a second document begins. Keep one.")
    root = _Builder(path).build(documents[0], "", 1).value if documents else None
    if not isinstance(root, dict):
        raise ZeroshardError(f"{path} holds no keys. Give a DeepSpeed JSON file or an Accelerate YAML file.")
    return root


def _read(path: Path) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe could wait forever.
            raise ZeroshardError(f"{path} is not a regular file. Give the path of a JSON or YAML file.")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ZeroshardError(f"Cannot read the config file {path}: {reason}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise ZeroshardError(f"{path} is larger than 1 MB, which no config file is. Check the path.")
    return data


def _decode(data: bytes) -> str:
    # Keys and numbers are ASCII, so an old code page is confined to comments and paths. See `values.path`.
    return data.decode(json.detect_encoding(data), errors="replace")


def _is_json(text: str) -> bool:
    first = next((token for token in _JSON_TOKEN.finditer(text) if not token["gap"]), None)
    return first is not None and first[0] in ("{", "[")


def _json_as_yaml(text: str, path: Path) -> str:
    """Rewrite JSON as YAML's flow style, line for line, so that one parser gives the lines of both.

    DeepSpeed reads Hjson, so files in use have comments, and lack commas at the ends of lines.
    """
    pieces: list[str] = []
    line = 1
    depth = 0
    value_ended_on = None
    for match in _JSON_TOKEN.finditer(text):
        token = match[0]
        if match["gap"]:
            pieces.append("\n" * token.count("\n") + " ")
            line += token.count("\n")
            continue
        if match["curly"]:
            token = f'"{token[1:-1]}"'
        elif token[0] in "\"'" and (len(token) == 1 or token[-1] != token[0]):
            raise ZeroshardError(f"{path}, line {line}: a quotation mark is never closed. Close it.")
        if value_ended_on is not None and token not in ("]", "}", ":", ","):
            if value_ended_on == line or depth == 0:
                raise ZeroshardError(f"{path}, line {line}: {token[:40]} is not expected. Check commas and brackets.")
            pieces.append(",")
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        _check_size(path, line, depth, len(pieces) // 8)
        value_ended_on = None if token in ("[", "{", ":", ",") else line
        pieces.append(": " if token == ":" else token)
    return "".join(pieces)


def _check_size(path: Path, line: int, depth: int, count: int) -> None:
    if depth > MAX_DEPTH:
        raise ZeroshardError(
            f"{path}, line {line}: nested more than {MAX_DEPTH} levels deep, or an alias refers to itself in a cycle. "
            "Write the values out flat."
        )
    if count > MAX_VALUES:
        raise ZeroshardError(
            f"{path}, line {line}: more than {MAX_VALUES} values, with any aliases expanded, which no config file has. "
            "Check the file."
        )


def _syntax_message(error: yaml.MarkedYAMLError, path: Path, text: str) -> str:
    mark = error.problem_mark or error.context_mark
    context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
    mixed = "\n\t" in text and "\n " in text and not _is_json(text)
    fix = "Indent with spaces alone, not tabs and spaces" if mixed else "Correct it"
    return f"{path}, line {mark.line + 1 if mark else 1}: not JSON or YAML: {error.problem}{context}. {fix}."


class _Composer(yaml.BaseLoader):
    """Stops before a hostile file can exhaust the stack or the clock. It constructs no objects, whatever the tags."""

    def __init__(self, source: str, path: Path) -> None:
        super().__init__(source)
        self._path = path
        self._depth = 0
        self._count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        self._count += 1
        _check_size(self._path, self.line + 1, self._depth, self._count)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


class _Builder:
    """Expands aliases, counting as it goes: the composer saw each of them only once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._count = 0
        self._characters = 0

    def build(self, source: yaml.Node, key: str, line: int, depth: int = 0) -> Node:
        self._count += 1
        self._characters += len(key) + len(source.value)
        _check_size(self._path, line, depth, self._count)
        if self._characters > 2 * MAX_BYTES:
            raise ZeroshardError(f"{self._path}, line {line}: keys and aliases expand past 1 MB. Check the file.")
        value: str | list[Node] | dict[str, Node] | None
        if isinstance(source, yaml.MappingNode):
            value = self._mapping(source, key, depth)
        elif isinstance(source, yaml.SequenceNode):
            value = [self.build(item, key, item.start_mark.line + 1, depth + 1) for item in source.value]
        else:
            text = source.value.strip()
            value = None if text.lower() in _NOTHING else text
        return Node(key, value, self._path, line)

    def _mapping(self, source: yaml.MappingNode, prefix: str, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in source.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise ZeroshardError(f"{self._path}, line {line}: a key is not a name. Is a template left unfilled?")
            name = re.sub(r"[-\s]+", "_", key.value.strip().lower())
            if name == "<<":
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    items = self.build(base, prefix, line, depth + 1).value
                    if not isinstance(items, dict):
                        raise ZeroshardError(f"{self._path}, line {line}: `<<` merges only keys. Give it a mapping.")
                    merged = items | merged
                continue
            node = self.build(value, f"{prefix}.{name}" if prefix else name, line, depth + 1)
            if name in own and not is_comment(name):
                raise ZeroshardError(f"{node.where}: `{node.key}` is repeated from line {own[name].line}. Keep one.")
            own[name] = node
        return merged | own

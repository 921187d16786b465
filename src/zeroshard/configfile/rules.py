"""The words in which the key tables are written, and the state that they fill."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zeroshard.configfile import values
from zeroshard.configfile.account import Account, Entry, Verdict
from zeroshard.configfile.document import Node, is_comment
from zeroshard.configfile.values import AUTO, Invalid, Reader
from zeroshard.errors import nearest

_GROUP_USES = {
    "scaling": "part of loss_scale, in fp16",
    "optimizer": "an argument of the optimizer",
    "scheduler": "an argument of the scheduler",
    "fp8": "part of torchao's recipe",
    "launch": "used by zeroshard launch",
    "offload_optimizer": "part of offload_optimizer",
    "offload_params": "part of offload_params",
}


@dataclass(frozen=True)
class Setting:
    """A value under zeroshard's name for it. `origin` is None for a default, which any argument may replace."""

    value: Any
    origin: str | None


class Reading:
    """The settings and the account so far. An Accelerate file and the DeepSpeed file that it names share one."""

    def __init__(self, working_dir: Path) -> None:
        self.working_dir = working_dir
        self.settings: dict[str, Setting] = {}
        self._nodes: dict[str, Node] = {}
        self._absent: dict[str, tuple[Path, str]] = {}
        self._entries: dict[tuple[Path, str], Entry] = {}

    def get(self, name: str, default: Any = None) -> Any:
        return self.settings[name].value if name in self.settings else default

    def set(self, node: Node, name: str, value: Any, reason: str | None = None) -> None:
        earlier = self.settings.get(name, Setting(AUTO, None))
        stated = earlier.origin is not None and earlier.value is not AUTO
        if stated and value is not AUTO and value != earlier.value:
            raise Invalid(f"it contradicts {earlier.origin}. Make them agree, or remove one")
        if not stated:
            self.settings[name] = Setting(value, f"`{node.key}` = {_short(node.text)} ({node.where})")
            self._nodes[name] = node
        if name in self._absent:
            del self._entries[self._absent.pop(name)]
        self.note(node, Verdict.APPLIED, reason or _use(name, value))

    def default(self, path: Path, key: str, name: str, value: Any, reason: str) -> None:
        """Give an absent key the meaning that it has in the file's own framework."""
        if name in self.settings:
            return
        self.settings[name] = Setting(value, None)
        if (path, key) not in self._entries:
            self._entries[path, key] = Entry(key, "(absent)", Verdict.APPLIED, reason, str(path), None)
            self._absent[name] = path, key

    def drop(self, name: str, reason: str, verdict: Verdict = Verdict.NOT_NEEDED) -> None:
        """Take back a setting, in the light of other keys."""
        self.settings.pop(name, None)
        if name in self._nodes:
            self.note(self._nodes.pop(name), verdict, reason)

    def refuse(self, name: str, reason: str) -> None:
        self.drop(name, reason, Verdict.REFUSED)

    def note(self, node: Node, verdict: Verdict, reason: str) -> None:
        # A section that is let through lists each of its keys; a refused one is one mistake.
        for leaf in [node] if verdict is Verdict.REFUSED else node.leaves():
            entry = Entry(_short(leaf.key, 100), _short(leaf.text), verdict, reason, str(leaf.path), leaf.line)
            self._entries[leaf.path, leaf.key] = entry

    def follow(self, rule: Rule, node: Node) -> None:
        try:
            if node.value is None or node.value in ([], {}):
                self.note(node, Verdict.NOT_NEEDED, "it sets nothing")
            else:
                rule(node, self)
        except Invalid as error:
            self.note(node, Verdict.REFUSED, str(error))

    def account(self) -> Account:
        files = list(dict.fromkeys(entry.file for entry in self._entries.values()))
        order = sorted(self._entries.values(), key=lambda e: (files.index(e.file), e.line is None, e.line))
        return Account(tuple(order))


Rule = Callable[[Node, Reading], None]


@dataclass(frozen=True)
class Sets:
    """An applied key."""

    name: str
    read: Reader
    auto: bool = True

    def __call__(self, node: Node, reading: Reading) -> None:
        reading.set(node, self.name, AUTO if self.auto and values.is_auto(node) else self.read(node))


@dataclass(frozen=True)
class NotNeeded:
    """A key or a whole section that changes no result."""

    reason: str

    def __call__(self, node: Node, reading: Reading) -> None:
        reading.note(node, Verdict.NOT_NEEDED, self.reason)


def switched_on(node: Node) -> bool:
    if isinstance(node.value, dict) and "enabled" in node.value:
        node = node.value["enabled"]
    return not (values.is_off(node) or values.is_auto(node))


def enabled_anywhere(node: Node) -> bool:
    if not isinstance(node.value, dict):
        return switched_on(node)
    if "enabled" in node.value:
        return switched_on(node)
    return any(enabled_anywhere(child) for child in node.value.values() if isinstance(child.value, dict))


def above_one(node: Node) -> bool:
    return not values.is_auto(node) and values.whole(-1)(node) > 1


@dataclass(frozen=True)
class Unsupported:
    """A feature that changes the result. Files often carry it switched off, and then it does no harm."""

    reason: str
    is_on: Callable[[Node], bool] = switched_on
    harmless: str = "it is switched off"

    def __call__(self, node: Node, reading: Reading) -> None:
        if self.is_on(node):
            raise Invalid(self.reason)
        reading.note(node, Verdict.NOT_NEEDED, self.harmless)


def only(accepted: Callable[[Node], bool], reason: str) -> Unsupported:
    """A key with one value that zeroshard can honour."""
    return Unsupported(reason, lambda node: not accepted(node), "it is always so here")


@dataclass(frozen=True)
class Section:
    """A mapping of known keys. `shorthand` reads a plain value in its place, as in `"bf16": true`."""

    rules: Mapping[str, Rule]
    shorthand: Rule | None = None
    prefix: str = dataclasses.field(default="", kw_only=True)  # Keys may be written with it or without.
    ignored_by: str = dataclasses.field(default="", kw_only=True)  # The framework, if it passes over unknown keys here.

    def __call__(self, node: Node, reading: Reading) -> None:
        if isinstance(node.value, dict):
            self.walk(node.value, reading)
        elif self.shorthand is not None:
            self.shorthand(node, reading)
        elif values.is_off(node):
            reading.note(node, Verdict.NOT_NEEDED, "it is switched off")
        else:
            raise Invalid(f"it must be a section, with keys such as `{self.prefix}{next(iter(self.rules))}`")

    def walk(self, nodes: Mapping[str, Node], reading: Reading) -> None:
        for name, node in nodes.items():
            rule = self.rules.get(name.removeprefix(self.prefix))
            if rule is not None:
                reading.follow(rule, node)
            elif is_comment(name):
                reading.note(node, Verdict.NOT_NEEDED, "a comment")
            else:
                reading.note(node, *self._unknown(name))

    def _unknown(self, name: str) -> tuple[Verdict, str]:
        sections = {key: rule.rules for key, rule in self.rules.items() if isinstance(rule, Section)}
        homes = {key: rules[name] for key, rules in sections.items() if name in rules}
        if homes and all(isinstance(rule, NotNeeded) for rule in homes.values()):
            return Verdict.NOT_NEEDED, f"it belongs under `{next(iter(homes))}`, and is not needed there either"
        if homes:
            return Verdict.REFUSED, f"it has no effect at this level. Move it under `{next(iter(homes))}`"
        inner = [pair for rules in sections.values() for pair in rules.items()]
        that_matter = [key for key, rule in (*self.rules.items(), *inner) if not isinstance(rule, NotNeeded)]
        if self.ignored_by and not difflib.get_close_matches(name[:100], that_matter, 1, 0.7):
            return Verdict.NOT_NEEDED, f"{self.ignored_by} does not read it either"
        guess = self.prefix + nearest(name.removeprefix(self.prefix)[:100], self.rules)
        return Verdict.REFUSED, f"there is no such key. Did you mean `{guess}`? If not, remove it"


def not_needed(reason: str, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), NotNeeded(reason))


def _use(name: str, value: Any) -> str:
    """What a setting does, for the account."""
    if value is AUTO:
        return "filled from the framework's arguments"
    if name in ("fp16", "bf16"):
        return f"precision={name!r}" if value else f"the precision is not {name}"
    if name == "max_grad_norm" and not value:
        return "no clipping"
    group, _, member = name.partition(".")
    if group == "zeroshard":
        return f"{member}={value!r}"
    return _GROUP_USES[group] if member else f"{name}={value!r}"


def _short(text: str, limit: int = 60) -> str:
    """Fit for one line of a terminal, whatever the file held."""
    shown = "".join(character if character.isprintable() else "?" for character in text[:limit])
    return shown if len(text) <= limit else f"{shown}..."

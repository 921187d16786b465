"""Byte counts as people write and read them."""

import re

_PREFIXES = "kmgt"
_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_bytes(text: str) -> int | None:
    """Read "300MB" (powers of 1000) or "2GiB" (powers of 1024). None if it is no size."""
    match = _SIZE.fullmatch(text)
    if match is None:
        return None
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_bytes(count: float) -> str:
    """The count with the largest prefix that leaves a whole part, such as "1.9 GB"."""
    for power in range(len(_PREFIXES), 0, -1):
        if count >= 1000**power:
            return f"{count / 1000**power:.1f} {_PREFIXES[power - 1].upper()}B"
    return f"{count:.0f} B"

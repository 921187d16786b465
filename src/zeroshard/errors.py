"""The one error and the one warning that zeroshard raises."""

import difflib
from collections.abc import Iterable


class ZeroshardError(RuntimeError):
    """Something that zeroshard cannot do. The message names the cause and the fix."""


class ZeroshardWarning(UserWarning):
    """Something that gives the right result, but slowly or at a risk."""


def nearest(word: str, known: Iterable[str]) -> str:
    """The known name that `word` is most likely a misspelling of."""
    return difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0)[0]

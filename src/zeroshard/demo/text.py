"""The text to learn, and the batches cut from it."""

from pathlib import Path

import torch
from torch import Tensor

from zeroshard import ZeroshardError

CONTEXT = 64
# Sequences a step, over all ranks. It is fixed so that the losses are the same at any number of ranks.
BATCH_SIZE = 16
# Every rank holds the text, and the demo sees about a thousand bytes a step: more than this would only cost memory.
MAX_BYTES = 64_000_000


def builtin_text() -> bytes:
    """The Python language reference, which ships with the interpreter."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ZeroshardError("This Python ships without its reference text. Pass --text FILE.") from None
    return "\n".join(topics[name] for name in sorted(topics)).encode()


def read_text(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES)
    except OSError as error:
        raise ZeroshardError(f"Cannot read {path}: {error.strerror}. Give --text a text file.") from None
    if not text.strip():
        raise ZeroshardError(f"{path} is empty. Give --text a file of more than {CONTEXT} bytes.")
    if _is_binary(text):
        raise ZeroshardError(f"{path} holds binary data. Give --text a plain text file, in UTF-8.")
    if len(text) <= CONTEXT:
        raise ZeroshardError(f"{path} is too short, at {len(text)} bytes. The demo needs more than {CONTEXT}.")
    return text


def _is_binary(text: bytes) -> bool:
    # A few bytes that are not UTF-8, such as Latin-1 accents, do a byte-level model no harm.
    undecodable = text.decode(errors="replace").count("\N{REPLACEMENT CHARACTER}")
    return b"\0" in text or undecodable > len(text) / 4


def batch(tokens: Tensor, step: int, rank: int, ranks: int) -> tuple[Tensor, Tensor]:
    """This rank's inputs and targets. They depend on the arguments alone, so a run can start at any step."""
    starts = torch.randint(len(tokens) - CONTEXT, (BATCH_SIZE, 1), generator=torch.Generator().manual_seed(step))
    windows = tokens[starts.tensor_split(ranks)[rank] + torch.arange(CONTEXT + 1)].long()
    return windows[:, :-1], windows[:, 1:]

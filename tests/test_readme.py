"""The README's code runs as it says, and the docs' links lead somewhere."""

import os
import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent


@pytest.mark.ranks(2)
def test_the_example_trains_and_saves(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    earlier, names = os.getcwd(), {}
    os.chdir(tmp_path)
    try:
        exec(code, names)
    finally:
        os.chdir(earlier)
    torch.distributed.barrier()
    assert names["loss"].item() < 0.2
    torch.testing.assert_close(torch.load(tmp_path / "model.pt"), names["model"].state_dict())


def test_every_link_between_pages_exists():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []

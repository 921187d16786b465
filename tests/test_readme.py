"""The README's code runs as it says, and the docs' links lead somewhere."""

import os
import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent


@pytest.mark.ranks(2)
def test_the_example_trains_and_saves(tmp_path):
    *_, code = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    earlier, names = os.getcwd(), {}
    os.chdir(tmp_path)
    try:
        exec(code, names)
    finally:
        os.chdir(earlier)
    torch.distributed.barrier()
    assert names["loss"].item() < 0.2
    torch.testing.assert_close(torch.load(tmp_path / "model.pt"), names["model"].state_dict())


def anchors_of(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)}


def links_in(page):
    """Each as the file that it leads to, and the heading there."""
    found = re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text())
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def test_every_link_leads_to_a_file_and_to_a_heading_of_it():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("tests/*/README.md")]
    links = [(page.name, *link) for page in pages for link in links_in(page)]
    assert any(anchor for _, _, anchor in links)
    assert [link for link in links if not link[1].exists() or (link[2] and link[2] not in anchors_of(link[1]))] == []


def test_the_index_lists_every_page():
    assert {path for path, _ in links_in(ROOT / "docs" / "README.md")} == set(ROOT.resolve().glob("docs/*/*.md"))


def test_the_pages_and_messages_that_are_cited_exist():
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    assert [page for page in re.findall(r"docs/[\w/-]+\.md", source) if not (ROOT / page).exists()] == []

    table = (ROOT / "docs" / "guides" / "troubleshooting.md").read_text().partition("## By message")[2]
    quoted = re.findall(r"(?m)^\| `([^`]+)`", table)
    joined = re.sub(r'"\s+f?"', "", source)  # a message may take several lines
    assert len(quoted) > 10 and [words for words in quoted if words not in joined] == []

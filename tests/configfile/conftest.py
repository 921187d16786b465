import json
from pathlib import Path

import pytest


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write text, bytes or a dict (as JSON) to a file in the working folder."""
    monkeypatch.chdir(tmp_path)

    def write(content, name="config"):
        text = json.dumps(content, indent=1) if isinstance(content, dict) else content
        path = Path(tmp_path, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    return write

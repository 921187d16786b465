"""A platform on which zeroshard cannot run gets one message, as the package is imported."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.torch_version import TorchVersion

from zeroshard.process.platform import refuse_unsupported


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (os, "name", "nt", "does not run on Windows"),
        (torch, "__version__", TorchVersion("2.9.1+cu128"), "needs torch 2.11 or later, and this is 2.9.1"),
        (torch.distributed, "is_available", lambda: False, "was built without"),
    ],
)
def test_it_is_refused_by_name(owner, name, value, message):
    with pytest.raises(ImportError, match=message), mock.patch.object(owner, name, value):
        refuse_unsupported()


@pytest.mark.parametrize("version", ["2.12.0a0+eb65b36.nv26.05", "2.11.0+cu130", "2.15.0.dev20261201"])
def test_a_build_of_a_supported_version_is_accepted(version):
    with mock.patch.object(torch, "__version__", TorchVersion(version)):
        assert refuse_unsupported() is None


def test_the_message_comes_before_the_import_of_a_module_that_windows_lacks():
    code = "import os, sys, torch; os.name = 'nt'; sys.modules.update(fcntl=None, resource=None); import zeroshard"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100)
    assert "ImportError: zeroshard does not run on Windows" in done.stderr

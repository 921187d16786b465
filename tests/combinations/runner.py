"""Runs one seed on the tests' kept ranks."""

import pprint
import tempfile
import warnings

from combinations import data_parallel, meshes, plans

_SECONDS_A_PHASE = 120


def check(seed):
    """Raise an AssertionError, with the seed and its plan as a note, unless it gives plain PyTorch's results."""
    plan = plans.draw(seed)
    kind = meshes if isinstance(plan, plans.MeshPlan) else data_parallel
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            kind.check(plan, folder, _SECONDS_A_PHASE)
    except AssertionError as failure:
        failure.add_note(f"The plan of seed {seed}:\n{pprint.pformat(plan, width=240, compact=True)}")
        raise

"""Python imports this as it starts, since the launcher has put this folder first on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

import zeroshard_drop_in

zeroshard_drop_in.take_over()

# The module of this name that Python would have found otherwise.
_others = [entry for entry in sys.path if os.path.realpath(entry) != os.path.dirname(os.path.realpath(__file__))]
_spec = importlib.machinery.PathFinder.find_spec(__name__, _others)
if _spec is not None and _spec.loader is not None:
    sys.modules[__name__] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[__name__])

"""Loads the probe into each Python process under `rankwatch run`, then loads the job's own `sitecustomize`.

Every Python that a job starts reads this file, so its syntax must also work in 2.7.
"""

import os
import sys


def _load_probe(folder):  # type: (str) -> None
    import importlib.machinery
    import importlib.util

    spec = importlib.machinery.ModuleSpec("_rankwatch_probe", None, is_package=True)
    spec.submodule_search_locations = [folder]
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module(spec.name + ".startup").start_with_framework()


def _load_hidden():  # type: () -> None
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        # The import that runs this file expects to find a module of this name afterwards.
        sys.modules.setdefault(__name__, own)


_here = os.path.dirname(__file__)  # noqa: PTH120
sys.path[:] = [entry for entry in sys.path if entry != _here]
if sys.version_info >= (3, 9):  # noqa: UP036
    try:  # noqa: SIM105
        _load_probe(os.path.dirname(_here))  # noqa: PTH120
    except Exception:
        pass
_load_hidden()

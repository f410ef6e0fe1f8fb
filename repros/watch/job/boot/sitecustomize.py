"""Python imports this at its start when this folder is on its path. Any version of Python may, so it is plain."""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [each for each in sys.path if each != _folder]

if sys.version_info >= (3, 10):  # noqa: UP036
    import importlib.util

    try:
        _spec = importlib.util.spec_from_file_location(
            "_repros_startup", os.path.join(_folder, os.pardir, "startup.py")
        )
        assert _spec is not None and _spec.loader is not None
        _startup = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(_startup)
        _startup.start()
    except Exception:  # the collector notices a Python that has torch and never connected
        pass

# Now the sitecustomize that this one has hidden.
_this = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _this)

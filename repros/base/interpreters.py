"""Run this package's code in any Python, without putting the package's parent folder on `sys.path`.

For an installed package that folder is site-packages, with another torch in it.
"""

from __future__ import annotations

from pathlib import Path

_LOADER = """\
import importlib.util, sys
if "repros" not in sys.modules:
    spec = importlib.util.spec_from_file_location("repros", {init!r})
    sys.modules["repros"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["repros"])
"""
_LEAVE_WORKING_FOLDER = "import sys\nif sys.path and not sys.path[0]: del sys.path[0]\n"


def loader() -> str:
    """Source code that makes this copy of `repros` importable."""
    return _LOADER.format(init=str(Path(__file__).resolve().parents[1] / "__init__.py"))


def command(python: str | Path, module: str) -> list[str]:
    """The command that calls `module.main()` under `python`."""
    return [str(python), "-c", f"{_LEAVE_WORKING_FOLDER}{loader()}importlib.import_module({module!r}).main()"]

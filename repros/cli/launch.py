"""The command that runs what was typed after `repros explain`."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import shlex
import shutil
import sys
import sysconfig
import warnings
from importlib import metadata

from repros.base import files
from repros.base.errors import WrongCall

_PYTHON = (".py", ".pyw", ".pyc", ".pyz", ".zip")
_SHELL = (".sh", ".bash", ".slurm", ".sbatch")
_LONGEST_LOOK = files.MIB


def _module_exists(name: str) -> bool:
    """Without importing its parents, which would run the user's code twice."""
    top, *parts = name.split(".")
    path = list(sys.path)
    sys.path.insert(0, os.getcwd())
    spec, sys.path[:] = importlib.util.find_spec(top) if top else None, path
    for part in parts:
        spec = spec and importlib.machinery.PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec is not None


def _is_python(text: bytes) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return bool(compile(text, "", "exec", dont_inherit=True))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def _for_file(path: str, is_command: bool) -> list[str]:
    """A Python script gets this Python, unless it was given as a command and can run as one."""
    as_python = [sys.executable, "--", path] if path.startswith("-") else [sys.executable, path]
    if path.endswith(_PYTHON):
        return as_python
    try:
        with open(path, "rb") as file:
            text = file.read(_LONGEST_LOOK)
    except OSError as error:
        raise WrongCall(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    local, is_executable = os.path.join(os.curdir, path), os.access(path, os.X_OK)
    if text.startswith(b"#!") and (words := os.fsdecode(text[2:].partition(b"\n")[0]).strip().split(None, 1)):
        if "python" in " ".join(words) and not (is_command and is_executable):
            return as_python
        if not shutil.which(words[0]):
            raise WrongCall(f"The first line of {path} names {words[0]}, which does not exist. Fix that line.")
        return [*words, local]  # as the kernel would, but also without `chmod +x`
    if text.startswith(b"\x7fELF") and is_executable:
        return [local]
    if not path.endswith(_SHELL) and _is_python(text):
        return as_python
    if path.endswith(_SHELL) or (is_executable and b"\0" not in text):
        return [shutil.which("bash") or "/bin/sh", local]
    example = shlex.join(["repros", "explain", "--", "bash", path])
    raise WrongCall(f"Cannot tell what runs {path}. Give the whole command, as in `{example}`.")


def _for_program(name: str) -> list[str]:
    """What a package has installed beside this Python comes first, and its `python` last."""
    scripts = sysconfig.get_path("scripts")
    installed = os.path.join(scripts, name)
    if os.path.isfile(installed) and metadata.entry_points(group="console_scripts", name=name):
        return [sys.executable, installed]
    if found := shutil.which(name) or shutil.which(name, path=scripts):
        return [found]
    if os.path.isdir(name):
        raise WrongCall(f"{name} is a folder. Name a script in it, or use -m for a package.")
    if "/" in name or (name.endswith(_PYTHON + _SHELL) and " " not in name):
        raise WrongCall(f"There is no script at {name}. Check the path, or use -m for a module.")
    hint = "Check its name, or use -m for a module."
    if " " in name:
        hint = "Leave out the quotes, or put `bash -c` before it."
    elif "=" in name:
        hint = "To set a variable, put `env` before it."
    raise WrongCall(f"There is no script or command named {name!r}. {hint}")


def command_for(words: list[str]) -> list[str]:
    is_command = words[:1] == ["--"]
    first, *rest = words[is_command:] or [""]
    if not first or (first == "-m" and not rest):
        raise WrongCall("Name what to run: `repros explain train.py ARGS`, or `repros explain -- COMMAND ARGS`.")
    if first == "-m":
        if not _module_exists(rest[0]):
            raise WrongCall(f"There is no module named {rest[0]!r}. Check the name, or give a script's path.")
        return [sys.executable, first, *rest]
    return [*(_for_file(first, is_command) if os.path.isfile(first) else _for_program(first)), *rest]

"""Import torch once, and run each script that comes in a fork. This process computes nothing, so it has no threads."""

from __future__ import annotations

import importlib
import json
import os
import re
import signal
import socket
import sys
from typing import Any

import torch

from repros.reduce.trials import CHANNEL, SCRIPT

_SECONDS = 30  # for one script
_MOST_ELEMENTS = 4096
_LAZY = {"optim|checkpoint|compile|autograd.grad|parallel": "torch._dynamo"}  # what would be imported anew in each fork


def _outcome(script: str) -> tuple[list[str] | None, dict[str, Any]]:
    names: dict[str, Any] = {"__name__": "__main__"}
    try:
        exec(compile(script, SCRIPT, "exec"), names)
    except Exception as error:
        return [type(error).__name__, str(error)], {}
    return None, {name: list(map(_elements, names.get(name, ()))) for name in ("given", "observed")}


def _elements(tensor: torch.Tensor | None) -> list[float] | None:
    if tensor is None or tensor.is_complex() or tensor.layout is not torch.strided:
        return None
    return tensor.detach().flatten()[:_MOST_ELEMENTS].double().tolist()


def _in_a_fork(script: str, arguments: list[str]) -> bytes:
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            signal.alarm(_SECONDS)
            sys.argv[:] = SCRIPT, *arguments
            torch.set_num_threads(1)
            with open(writer, "w") as pipe:
                json.dump(_outcome(script), pipe)
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader, "rb") as answer:
        outcome = answer.read()
    return b'[["Death", ""], {}]' if os.waitpid(pid, 0)[1] else outcome


def main() -> None:
    with socket.socket(fileno=int(os.environ[CHANNEL])) as channel:
        for line in channel.makefile("rb"):
            script, arguments = json.loads(line)
            for module in (module for words, module in _LAZY.items() if re.search(words, script)):
                importlib.import_module(module)
            channel.sendall(_in_a_fork(script, arguments) + b"\n")

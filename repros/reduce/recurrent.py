"""Write a recurrent layer as its module. The function behind it takes every weight, and nobody calls that."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from repros.reduce import expressions
from repros.reduce.expressions import Namer, arguments
from repros.reduce.program import Program, Ref, Statement

CLASSES = {"torch.lstm": "LSTM", "torch.gru": "GRU", "torch.rnn_tanh": "RNN", "torch.rnn_relu": "RNN"}
_DEFAULTS = {"bias": True, "num_layers": 1, "dropout": 0, "train": None, "bidirectional": False, "batch_first": False}
_WEIGHTS = re.compile(r"weight_ih_l0 weight_hh_l0( (weight|bias)_[ih]h_l\d+(_reverse)?)*")


class Layer(NamedTuple):
    name: str  # to begin with
    construction: str
    weights: tuple[tuple[Ref, str], ...]  # each with its attribute


def layer_of(program: Program, statement: Statement) -> Layer | None:
    """There is none if a weight is more than a plain parameter, with any values."""
    if statement.function not in CLASSES or len(statement.args) != 3 + len(_DEFAULTS):
        return None
    _, _, refs, *settings = statement.args
    if not (isinstance(refs, list) and all(each in program.leaves for each in refs)):
        return None
    weights = [program.variables[each] for each in refs]
    attributes = [each.path.rpartition(".")[2] for each in weights]
    if not _WEIGHTS.fullmatch(" ".join(attributes)) or any(each.fill or each.owner for each in weights):
        return None
    given = zip(_DEFAULTS.items(), settings, strict=True)
    options: dict[str, Any] = {name: value for (name, default), value in given if default not in (None, value)}
    options |= {"nonlinearity": "relu"} if statement.function.endswith("relu") else {}
    sizes, kind = [each.shape[-1] for each in weights[:2]], CLASSES[statement.function]
    construction = f"nn.{kind}({arguments(sizes, options | expressions.placement(weights[0]), str)})"
    construction += ".requires_grad_(False)" * (not any(each.requires_grad for each in weights))
    return Layer(kind.lower(), construction, tuple(zip(refs, attributes, strict=True)))


def call(statement: Statement, layer: str, targets: list[str], name: Namer) -> str:
    text = f"{layer}({arguments([each for each in statement.args[:2] if each is not None], {}, name)})"
    if set(targets) <= {"_"}:
        return text
    output, *state = targets
    both = f"({', '.join(state)})"
    return f"{output}, {both if len(set(state)) > 1 else state[0]} = {text}"

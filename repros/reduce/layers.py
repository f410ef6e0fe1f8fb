"""Write recurrent and attention layers as modules. Nobody calls the functions behind them, which take every weight."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from repros.reduce import expressions
from repros.reduce.expressions import Namer, arguments
from repros.reduce.program import CLONE, Code, Program, Ref, Statement

RECURRENT = {"torch.lstm": "LSTM", "torch.gru": "GRU", "torch.rnn_tanh": "RNN", "torch.rnn_relu": "RNN"}
_RECURRENT_DEFAULTS = {
    "bias": True,
    "num_layers": 1,
    "dropout": 0,
    "": None,
    "bidirectional": False,
    "batch_first": False,
}
_RECURRENT_WEIGHTS = re.compile(r"weight_ih_l0 weight_hh_l0( (weight|bias)_[ih]h_l\d+(_reverse)?)*")
_ATTENTION = "torch.nn.functional.multi_head_attention_forward"
_ATTENTION_WEIGHTS = {5: "in_proj_weight", 6: "in_proj_bias", 11: "out_proj.weight", 12: "out_proj.bias"}
_ATTENTION_OPTIONS = {"key_padding_mask", "need_weights", "attn_mask", "average_attn_weights", "is_causal"}


class Layer(NamedTuple):
    name: str  # to begin with
    construction: str
    weights: tuple[tuple[Ref, str], ...]  # each with its attribute


def _layer(
    program: Program, kind: str, sizes: Sequence[int], options: dict[str, Any], weights: Mapping[Ref, str]
) -> Layer | None:
    """There is none if a weight is more than a plain parameter, with any values."""
    if not all(each in program.leaves for each in weights):
        return None
    own = [program.variables[each] for each in weights]
    if any(each.fill or each.owner or not each.is_parameter for each in own):
        return None
    construction = f"nn.{kind}({arguments(sizes, options | expressions.placement(own[0]), str)})"
    construction += ".requires_grad_(False)" * (not any(each.requires_grad for each in own))
    return Layer(kind.lower().removeprefix("multihead"), construction, tuple(weights.items()))


def _recurrent(program: Program, statement: Statement) -> Layer | None:
    if len(statement.args) != 3 + len(_RECURRENT_DEFAULTS) or not isinstance(refs := statement.args[2], list):
        return None
    weights = {each: program.variables[each].path.rpartition(".")[2] if isinstance(each, Ref) else "" for each in refs}
    if not _RECURRENT_WEIGHTS.fullmatch(" ".join(weights.values())):
        return None
    settings = zip(_RECURRENT_DEFAULTS.items(), statement.args[3:], strict=True)
    options = {name: value for (name, default), value in settings if name and value != default}
    options |= {"nonlinearity": "relu"} if statement.function.endswith("relu") else {}
    sizes = [program.variables[each].shape[-1] for each in refs[:2]]
    return _layer(program, RECURRENT[statement.function], sizes, options, weights)


def _attention(program: Program, statement: Statement) -> Layer | None:
    args = statement.args
    if len(args) != 13 or args[7:10] != (None, None, False) or statement.kwargs.keys() - _ATTENTION_OPTIONS:
        return None
    weights = {args[at]: name for at, name in _ATTENTION_WEIGHTS.items()}
    return _layer(program, "MultiheadAttention", args[3:5], {"dropout": args[10]} if args[10] else {}, weights)


def _without_clones(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_without_clones, value))
    return value.parts[0] if isinstance(value, Code) and value.text == CLONE else value


def _inputs(statement: Statement) -> int:
    """How many of its arguments the module's forward takes."""
    return 3 if statement.function == _ATTENTION else 2


def layer_of(program: Program, statement: Statement) -> Layer | None:
    statement = replace(statement, args=_without_clones(statement.args))
    if statement.function == _ATTENTION:
        return _attention(program, statement)
    return _recurrent(program, statement) if statement.function in RECURRENT else None


def call(statement: Statement, layer: str, targets: list[str], name: Namer) -> str:
    inputs, rest = statement.args[: _inputs(statement)], statement.args[_inputs(statement) :]
    layer = layer if _without_clones(rest) == rest else f"(copy.deepcopy({layer}) if fixed else {layer})"
    text = f"{layer}({arguments([each for each in inputs if each is not None], statement.kwargs, name)})"
    if set(targets) <= {"_"}:
        return text
    output, *state = targets
    both = f"({', '.join(state)})"
    return f"{output}, {both if len(set(state)) > 1 else state[0]} = {text}"

"""Write a program as the script that a person would."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence

from repros.reduce import expressions, layers
from repros.reduce.expressions import arguments, text_of
from repros.reduce.names import Names
from repros.reduce.program import CALLS, Code, Program, Ref, Statement, atoms

_WIDTH = 116
_IMPORTS = {
    r"\btorch\b": "import torch",
    r"\bdist\.": "import torch.distributed as dist",
    r"\bF\.": "import torch.nn.functional as F",
    r"(?<![\w.])nn\.": "from torch import nn",
    r"\(Function\)": "from torch.autograd import Function",
    r"\bcheckpoint\(": "from torch.utils.checkpoint import checkpoint",
}
_GAP = "\f"  # round a definition: two empty lines, or one where it is nested


def _indented(lines: Iterable[str]) -> list[str]:
    return ["" if each in ("", _GAP) else f"    {each}" for each in lines]


def _wrapped(line: str, width: int) -> list[str]:
    """A call's arguments go on lines of their own, and are broken at commas that are in no string."""
    if len(line) <= width or not (call := re.fullmatch(r"([^(]*\w\()(.*)(\))", line)):
        return [line]
    rows = [""]
    for part in re.findall(r'(?:"[^"]*"|[^,])+,? ?', call[2]):
        rows += [""] * (len(rows[-1] + part) + 4 > width and bool(rows[-1]))
        rows[-1] += part
    return [call[1], *_indented(each.strip() for each in rows), call[3]]


def _commented(line: str, statement: Statement) -> list[str]:
    comment, width = f"# {statement.mark}", _WIDTH - 4 * len(statement.within) - 4 * bool(statement.within)
    if statement.mark and len(line + comment) < width:
        return [f"{line}  {comment}"]
    return [*[comment] * bool(statement.mark), *_wrapped(line, width)]


class _Writer:
    def __init__(self, program: Program) -> None:
        self._program, self._names = program, Names(program)
        owners = dict.fromkeys(each.function for each in program.of_form("ddp"))
        self._models = {each: self._names.new("model") for each in owners}
        self._methods: dict[str, list[list[str]]] = {each: [] for each in owners}
        self._owned = {ref: owner for ref in program.leaves if (owner := program.variables[ref].owner) in owners}
        modules = dict.fromkeys(filter(None, (layers.layer_of(program, each) for each in program)))
        self._layers = {each: self._names.new(each.name) for each in modules}
        self._weights = {ref: f"{name}.{own}" for each, name in self._layers.items() for ref, own in each.weights}
        self._inside = ""  # the model whose forward is being written

    def _name(self, ref: Ref) -> str:
        if ref in self._names.inlined:
            return expressions.call(self._names.inlined[ref], self._name)
        if (owner := self._owned.get(ref)) is None:
            return self._weights.get(ref) or self._names.of[ref]
        return f"{'self' if owner == self._inside else f'{self._models[owner]}.module'}.{self._names.of[ref]}"

    def _listed(self, values: Iterable[object]) -> str:
        return arguments(list(values), {}, self._name)

    def _free(self, opener: Statement) -> list[Ref]:
        """What a region reads, and neither makes nor finds in a model."""
        read = self._program.read_from_outside(opener.number)
        return [each for each in read if each not in self._owned and each not in self._weights]

    def _function(
        self, opener: Statement, name: str, parameters: str, first: Sequence[str] = ()
    ) -> tuple[list[str], str]:
        """Its definition, and the start of the line that calls it."""
        read = {ref for each in self._program if opener.number not in each.within for ref in each.inputs}
        results = self._listed(ref for each in self._program.body(opener.number) for ref in each.results if ref in read)
        lines = [*first, *self.lines((*opener.within, opener.number))]
        if results and lines[-1].startswith(f"{results} = "):
            lines[-1] = f"return {lines[-1].removeprefix(f'{results} = ')}"
        elif results or not lines:
            lines.append(f"return {results}".strip())
        return [f"def {name}({parameters}):", *_indented(lines)], f"{results} = " * bool(results)

    def _passed(self, opener: Statement) -> tuple[list[Ref], list[Ref]]:
        """What a checkpoint gets directly, and in a tuple. Either may be the fault."""
        variables = self._program.variables
        given = [ref for ref in self._free(opener) if not variables[ref].is_parameter]
        if opener.kwargs["use_reentrant"] is False:  # a write to an argument raises, so only the job's own may be one
            later = (each for each in self._program if each.number > opener.number and opener.number not in each.within)
            written = self._program.storages(ref for each in later for ref in each.writes)
            return [each for each in given if each in opener.args or self._program.storage(each) not in written], []
        direct = [each for each in opener.inputs if each in opener.args and each not in self._owned]
        tucked = [each for each in given if each in atoms(opener.args) and each not in direct]
        constant = [ref for ref in given if ref not in direct + tucked and not variables[ref].requires_grad]
        return direct + constant, tucked

    def _checkpoint(self, opener: Statement) -> list[str]:
        direct, tucked = self._passed(opener)
        name, extra = self._names.new("block"), [self._names.new("extra")] if tucked else []
        first = [f"{text_of(tuple(tucked), self._name)} = {each}" for each in extra]
        definition, start = self._function(opener, name, ", ".join([*map(self._name, direct), *extra]), first)
        rest = arguments([*direct, *[tuple(tucked)] * len(extra)], opener.kwargs, self._name)
        return [_GAP, *definition, _GAP, *_commented(f"{start}checkpoint({name}, {rest})", opener)]

    def _compile(self, opener: Statement) -> list[str]:
        name, given = self._names.new("block"), self._listed(self._free(opener))
        definition, start = self._function(opener, name, given)
        compiled = f"torch.compile({arguments([Code(name)], opener.kwargs, self._name)})"
        return [_GAP, *definition, _GAP, *_commented(f"{start}{compiled}({given})", opener)]

    def _ddp(self, opener: Statement) -> list[str]:
        """A call of which nothing is left but DDP's own part repeats the first."""
        model, methods = self._models[opener.function], self._methods[opener.function]
        whole = [
            each
            for each in self._program.of_form("ddp")
            if each.function == opener.function and self._program.body(each.number)
        ]
        like = opener if opener in whole or not whole else whole[0]
        given, start = list(map(self._name, self._free(like))), ""
        name = f"part{whole.index(like) + 1}" if len(whole) > 1 else "forward"
        if like is opener:
            self._inside = opener.function
            definition, start = self._function(opener, name, ", ".join(["self", *given]))
            self._inside = ""
            methods += [definition] * (definition not in methods)
        return _commented(f"{start}{model}({', '.join([f'{name!r}'] * (len(whole) > 1) + given)})", opener)

    def _backward(self, statement: Statement) -> str:
        scalars = [not self._program.variables[each].shape for each in statement.args]
        terms = [self._name(each) + ".sum()" * (not own) for each, own in zip(statement.args, scalars, strict=True)]
        loss = terms[0] if len(terms) == 1 else f"({' + '.join(terms)})"
        return f"{loss}.backward({arguments((), statement.kwargs, self._name)})"

    def _step(self, step: Statement) -> list[str]:
        earlier = self._program.statements[: self._program.statements.index(step)]
        has_gradients = any(each.form == "backward" for each in earlier)
        lines = [f"{name}.grad = torch.randn_like({name})" for name in map(self._name, step.args) if not has_gradients]
        optimizer = f"{step.function}({arguments([list(step.args)], step.kwargs, self._name)})"
        return [*lines, *_commented(f"{optimizer}.step()", step)]

    def _call(self, statement: Statement) -> str:
        functions = {each for each in statement.within if self._program.by_number[each].form != "with"}
        definers = [self._program.definers.get(each) for each in statement.writes]
        is_local = not functions or all(each and functions <= set(each.within) for each in definers)
        text = expressions.call(statement, self._name, may_assign=is_local)
        read = {ref for each in self._program for ref in each.inputs}
        names = [self._name(each) if each and each in read else "_" for each in statement.outputs]
        if layer := layers.layer_of(self._program, statement):
            return layers.call(statement, self._layers[layer], names, self._name)
        if set(names) <= {"_"}:
            return text
        if statement.is_unpacked and len(names) - names.count("_") == 1 and len(names) != 2:
            at = next(at for at, each in enumerate(names) if each != "_")
            return f"{names[at]} = {text}[{at}]"
        return f"{', '.join(names)} = {text}"

    def lines(self, within: tuple[int, ...] = ()) -> list[str]:
        lines: list[str] = []
        for each in (
            each for each in self._program if each.within == within and each not in self._names.inlined.values()
        ):
            if each.form in CALLS:
                lines += _commented(self._call(each), each)
            elif each.form == "with":
                lines += ["# under any hooks, autograd does not check for writes"] * each.function.endswith("hooks")
                lines += _commented(f"with {expressions.call(each, self._name)}:", each)
                lines += _indented(self.lines((*within, each.number)))
            elif each.form == "backward":
                lines += _commented(self._backward(each), each)
            elif each.form == "code":
                lines += text_of(each.args[0], self._name).split("\n")
            else:
                writers = {"checkpoint": self._checkpoint, "compile": self._compile, "ddp": self._ddp}
                lines += writers.get(each.form, self._step)(each)
        return lines

    def _held(self, ref: Ref) -> str:
        variable, name = self._program.variables[ref], self._names.of[ref]
        values = expressions.leaf(variable, with_gradient=False)
        if not variable.is_parameter:
            return f'self.register_buffer("{name}", {values})'
        is_unused = not any(ref in each.inputs for each in self._program.of_form(*CALLS))
        frozen = ", requires_grad=False" * (not variable.requires_grad)
        return f"self.{name} = nn.Parameter({values}{frozen})" + "  # the loss does not depend on it" * is_unused

    def _class(self, owner: str) -> list[str]:
        held = [self._held(ref) for ref, each in self._owned.items() if each == owner]
        methods = [["def __init__(self):", *_indented(["super().__init__()", *held])], *self._methods[owner]]
        if len(methods) > 2:
            methods.append(["def forward(self, part, *inputs):", "    return getattr(self, part)(*inputs)"])
        return [_GAP, f"class {owner}(nn.Module):", *_indented(line for each in methods for line in (*each, "")), _GAP]

    def whole(self) -> list[str]:
        program, statements = self._program, self.lines()
        definitions = dict.fromkeys(each.definition for each in program if each.definition)
        parts = dict.fromkeys(part for each in definitions for part in each.split("\n\n\n"))
        lines = [line for each in parts for line in ((_GAP, *each.split("\n"), _GAP) if "\n" in each else [each])]
        lines += [line for each in self._models for line in self._class(each)]
        if self._models or any(each.function.startswith("torch.distributed.") for each in program):
            lines.append('dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)')
        for opener in {each.function: each for each in reversed(program.of_form("ddp"))}.values():
            options = "".join(f", {name}={text_of(value, str)}" for name, value in opener.kwargs.items())
            built = f"nn.parallel.DistributedDataParallel({opener.function}(){options})"
            lines.append(f"{self._models[opener.function]} = {built}")
        lines += [f"{name} = {each.construction}" for each, name in self._layers.items()]
        free = [each for each in program.leaves if each not in self._owned and each not in self._weights]
        lines += [f"{self._name(each)} = {expressions.leaf(program.variables[each], True)}" for each in free]
        return [*lines, "", *statements]


def _docstring(paragraphs: Sequence[str]) -> list[str]:
    first, *rest = (
        line for each in paragraphs for line in textwrap.wrap(each.replace("\\", "").replace('"', "'"), 110)
    )
    return [f'"""{first}', *[""] * bool(rest), *rest, '"""', ""]


def script(program: Program, about: Sequence[str] = ()) -> str:
    """`about` goes into its docstring."""
    body = "\n".join(_Writer(program).whole())
    has_fix = re.search(r"\bfixed\b", body)
    head = _docstring(about) if about else []
    head += [f"import {each}" for each in ("copy", "math") if re.search(rf"(?<![\w.]){each}\.", body)]
    head += [*["import sys"] * bool(has_fix), ""]
    head += [*(line for pattern, line in _IMPORTS.items() if re.search(pattern, f"torch {body}")), ""]
    head += ['fixed = sys.argv[1:] == ["fixed"]'] if has_fix else []
    head += (
        ["torch.manual_seed(0)"]
        if re.search(r"rand|uniform|normal|dropout|bernoulli|[Aa]ttention|LSTM|GRU|RNN", body)
        else []
    )
    text = re.sub(r"\n\n+", "\n\n", "\n".join([*head, body]))
    return re.sub(rf"\n*({_GAP}\n*)+", "\n\n\n", text).replace(":\n\n", ":\n").strip() + "\n"

"""Turn one trial into a script that needs nothing of this project, from the case's own source."""

from __future__ import annotations

import ast
import re
import sys
import textwrap
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from repros import catalog
from repros.catalog.declaration import Named
from repros.catalog.source import Source, used_by
from repros.catalog.trial import Trial
from repros.errors import WrongCall
from repros.harness.case import Training
from repros.harness.setups import Setup
from repros.harness.signatures import Overwritten, Raises
from repros.judging.tolerances import FLOOR, TOLERANCE
from repros.sharing.excerpt import Excerpt, lines_of, module_source
from repros.text import one_line

_RUN = "repros.harness.run"
_OWN_NAMES = frozenset({"SETUP", "Setup", "one_rank"})


def _expression(value: object) -> str:
    if isinstance(value, partial):
        return _call(value, None)
    text = repr(value)
    if "<" in text and not isinstance(value, str):
        raise WrongCall(f"Cannot export {text}. In CASE, use named functions, partial and plain values.")
    return text


def _call(training: Training, run: str | None) -> str:
    """Source text that calls `training` on `run`; with no run, that makes the partial again."""
    bound = training if isinstance(training, partial) else partial(training)
    if not isinstance(bound.func, Named):
        raise WrongCall("Cannot export a lambda. In CASE, use a named function or a partial of one.")
    arguments = [*map(_expression, bound.args), *filter(None, [run])]
    arguments += [f"{name}={_expression(value)}" for name, value in bound.keywords.items()]
    return f"{bound.func}({', '.join(arguments)})" if run else f"partial({', '.join([repr(bound.func), *arguments])})"


def _trimmed_run(setup: Setup, case_text: str) -> Source:
    """`Run`, less the methods that the case never calls and the branches that the setup never takes."""
    source = module_source(_RUN)
    dropped: set[int] = set()
    for node in ast.walk(source.tree):
        match node:
            case ast.FunctionDef(name=name) if name != "__init__" and not re.search(rf"\.{name}\b", case_text):
                dropped.update(lines_of(node), [lines_of(node).start - 1])
            case ast.If(test=test) if ast.unparse(test).startswith("self.setup."):
                if not eval(ast.unparse(test), {"self": SimpleNamespace(setup=setup)}):
                    dropped.update(lines_of(node))
            case ast.Expr(value=ast.Constant(value=str())) if node.col_offset:  # docstrings are for case authors
                dropped.update(lines_of(node))
    kept = [line for at, line in enumerate(source.text.split("\n")) if at not in dropped]
    return Source.parse(source.path, "\n".join(kept))


_DEVICE = """\
gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
device = torch.device(f"cuda:{rank % gpus}" if gpus else "cpu")
torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
"""
_JOIN = """\
if gpus:
    torch.cuda.set_device(device)
backend = "nccl" if gpus >= SETUP.ranks else "gloo"
torch.distributed.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=SETUP.ranks)
"""
_LEAVE = """\
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""
_COMPARE = """
# The same mathematics in one process, with no DDP and no checkpoint.
right = Run(Setup(**dict(vars(SETUP), ranks=0, checkpoint="none")), device, range(SETUP.ranks or 1))
{reference}
pairs = zip(run.models.named_parameters(), right.models.parameters())
checks = [(f"gradient of {{name}}", p.grad, q.grad) for (name, p), q in pairs if q.grad is not None]
floor = {floor} * sum(wanted.float().norm() ** 2 for _, _, wanted in checks) ** 0.5
checks += [(key[0], run.notes.get(key), wanted) for key, wanted in right.notes.items() if key[1] == rank]
for name, seen, wanted in checks:
    if torch.is_tensor(seen):
        error = (seen - wanted).float().norm() / max(wanted.float().norm(), floor)
        assert error <= {tolerance}, f"{{name}} is {{error:.1%}} off"
    else:
        assert seen is not None and seen == wanted, f"{{name}} is {{seen}}"
"""
_START = {
    0: "one_rank(0)",
    1: "with tempfile.TemporaryDirectory() as folder:\n        one_rank(0, folder)",
    2: "with tempfile.TemporaryDirectory() as folder:\n"
    "        torch.multiprocessing.spawn(one_rank, (folder,), SETUP.ranks)",
}


def _launcher(trial: Trial, compares: bool) -> str:
    setup = trial.setup
    training = f"run = Run(SETUP, device, [rank])\n{_call(trial.variant.train, 'run')}\n"
    body = _DEVICE + (_JOIN + training + _LEAVE if setup.ranks else training)
    if compares:
        body += _COMPARE.format(
            reference=_call(trial.reference, "right"), floor=FLOOR, tolerance=TOLERANCE[setup.dtype]
        )
    verdict = "matches the reference" if compares else "no error"
    body += f'print(f"torch {{torch.__version__}} on {{device}}: {verdict}")'
    parts = [
        f"SETUP = {setup!r}".replace("'", '"'),
        f"def one_rank({'rank, folder' if setup.ranks else 'rank'}):\n{textwrap.indent(body, '    ')}",
        f'if __name__ == "__main__":\n    {_START[min(2, setup.ranks)]}\n',
    ]
    return "\n\n\n".join(parts)


def _header(trial: Trial) -> list[str]:
    failures = [f"{f.releases}: {f.signature}" for f in trial.variant.fails if f.covers(trial.setup, "cpu")]
    texts = [f"{trial.case.title}.", f"Report: {trial.case.report}", "", trial.variant.summary]
    texts += [f"Fails on {each}" for each in failures] or ["Expected to run without error."]
    wrap = partial(textwrap.wrap, width=110, break_long_words=False, break_on_hyphens=False)
    return [f"# {line}".rstrip() for text in texts for line in wrap(one_line(text)) or [""]]


def script(trial: Trial) -> str:
    source = catalog.read(trial.path).source
    is_loud = all(isinstance(fails.signature, Raises | Overwritten) for fails in trial.variant.fails)
    compares = not (trial.variant.fails and is_loud)
    launcher = _launcher(trial, compares)
    calls = [_call(training, "run") for training in (trial.variant.train, trial.reference)[: 1 + compares]]
    names = used_by(ast.parse("\n".join(calls))) - {"run"}

    draft = Excerpt(lambda module: Source.parse(Path(module), ""), _OWN_NAMES)  # the case's own code alone
    draft.add(source, names)
    run = _trimmed_run(trial.setup, "\n".join(draft.blocks))
    excerpt = Excerpt(lambda module: run if module == _RUN else module_source(module), _OWN_NAMES)
    excerpt.add(run, ["Run"])
    excerpt.add(source, names)
    excerpt.imports.setdefault("", set()).update(["torch", *["tempfile"] * bool(trial.setup.ranks)])
    excerpt.imports.setdefault("types", set()).add("SimpleNamespace as Setup")

    imports = excerpt.import_lines()
    standard = [line for line in imports if line.split()[1].partition(".")[0] in sys.stdlib_module_names]
    text = "\n".join([*_header(trial), "", *standard, "", *(line for line in imports if line not in standard)])
    previous = ""
    for block in (*excerpt.blocks, launcher):
        both_constants = all(re.match(r"\w+ = ", each) for each in (previous, block))
        text, previous = text + ("\n" if both_constants else "\n\n\n") + block, block
    return re.sub(r"  # type: ignore\S*", "", text)

"""Write each use of `run` as the plain torch that it stands for in one setup.

`run.NAME` is left for a global of the script, and for a call that needs a function from `stand_ins`.
"""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace

from repros.harness.setups import LOSS_SCALE
from repros.suite.catalog.source import used_by
from repros.suite.export.editing import Code, Edit, rewritten
from repros.suite.export.plan import IS_REFERENCE, IS_TRIAL, Plan
from repros.suite.export.unthreading import CannotRewrite

_CONSTANT = (ast.Attribute, ast.Compare, ast.BoolOp, ast.UnaryOp, ast.Call)
_DEFAULT_OPTIMIZER = "torch.optim.SGD(run.models.parameters(), lr=0.1)"
NEW_SCALER = (
    f'torch.amp.GradScaler(run.device.type, {LOSS_SCALE:g}) if torch.__version__ >= "2.3" '
    f"else torch.cuda.amp.GradScaler({LOSS_SCALE:g})"
)


def member(node: ast.AST) -> str | None:
    """The name of the method of `run` that the node calls."""
    match node:
        case ast.Call(ast.Attribute(ast.Name("run"), name)):
            return name
    return None


def literal(value: object) -> str:
    """With double quotes, where that is safe."""
    text = repr(value)
    return text if '"' in text or "\\" in text else text.replace("'", '"')


def _call(function: str, *arguments: str) -> str:
    return f"{function}({', '.join(arguments)})"


def _leaves_early(loop: ast.For) -> bool:
    return bool(loop.orelse) or any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(loop))


@dataclass(frozen=True)
class _Inliner:
    plan: Plan

    def __call__(self, code: Code, node: ast.AST) -> Edit | None:
        if isinstance(node, ast.stmt):
            return self._statement(code, node)
        return self._constant(code, node) or self._expression(code, node) if isinstance(node, ast.expr) else None

    def _constant(self, code: Code, node: ast.expr) -> Edit | None:
        """Work out an expression on the setup alone."""
        if not isinstance(node, _CONSTANT) or not re.match(r"(not |len\()?run\.(setup|shard|steps_d)", code.of(node)):
            return None
        known: dict[str, object] = {"shard": 0, "shards": [0]} if self.plan.is_one_process else {}
        known |= {} if self.plan.has_steps else {"steps_done": 0}
        runs = [SimpleNamespace(setup=setup, **known) for setup in self.plan.setups]
        if used_by(node) - {"run", "len"} or isinstance(getattr(node, "ctx", None), ast.Store):
            return None
        try:
            values = [eval(ast.unparse(node), {"run": run}) for run in runs]
        except (AttributeError, ArithmeticError, TypeError):  # it needs more than the setup, or is never reached
            return None
        if getattr(code.parents[node], "test", None) is node:
            values = list(map(bool, values))
        ours, theirs = literal(values[0]), literal(values[-1])
        if "Setup(" in ours:
            raise CannotRewrite
        if "<" in ours:  # a method, whose call is worked out instead
            return None
        if code.quote_around(node) == '"':
            ours, theirs = ours.replace('"', "'"), theirs.replace('"', "'")
        if ours == theirs:
            return code.replace(node, ours)
        either = {"True": IS_TRIAL, "False": IS_REFERENCE}.get(ours, f"{ours} if {IS_TRIAL} else {theirs}")
        return code.replace_loosely(node, either)

    def _draw(self, code: Code, shape: list[ast.expr], seed: str) -> str:
        sizes = [*map(code.of, shape)] or ["()"]
        return _call("torch.randn", *sizes, f"generator=torch.Generator().manual_seed({seed})") + ".to(run.device)"

    def _batch(self, code: Code, shape: list[ast.expr], offset: str = "") -> str:
        """The same numbers as `Run` draws."""
        return self._draw(code, shape, ("1 + 1000 * run.steps_done" if self.plan.has_steps else "1") + offset)

    @property
    def _prepares_inline(self) -> bool:
        """Without `steps`, it is the stand-in for `prepare` that keeps the initial weights."""
        return self.plan.has_steps or not self.plan.measures_updates

    def _wrapped(self, code: Code, call: ast.Call, model: str) -> str | None:
        """`model` under the DDP and the compiler of `run.prepare`."""
        setup = self.plan.setups[0]
        if setup.fsdp or len(call.args) != 1:
            return None
        if setup.ranks:
            options = [code.of(each) for each in call.keywords if each.arg != "units"]
            model = _call(f"{self.plan.nn}.parallel.DistributedDataParallel", model, *options)
        return model if setup.compile == "none" else _call("torch.compile", model, f'backend="{setup.compile}"')

    def _checkpoint(self, code: Code, call: ast.Call) -> Edit | None:
        kind, other = self.plan.setups[0].checkpoint, self.plan.setups[-1].checkpoint
        plain = _call(code.operand(call.args[0]), *code.arguments(call, 1))
        if kind == "none":
            return code.replace(call, plain)
        is_taken = self.plan.mentions(r"(?<![.\w])checkpoint( ?[(=:.]|,| in )")
        name = "torch.utils.checkpoint.checkpoint" if is_taken else "checkpoint"
        text = _call(name, *code.arguments(call), f"use_reentrant={kind == 'reentrant'}")
        if kind == other:
            return code.replace(call, text)
        is_shorter = len(re.findall(r"\brun\.checkpoint\b", self.plan.code)) == 1
        return code.replace_loosely(call, f"{text} if {IS_TRIAL} else {plain}") if is_shorter else None

    def _expression(self, code: Code, node: ast.expr) -> Edit | None:
        plan, setup = self.plan, self.plan.setup
        match node:
            case ast.IfExp(ast.Constant(bool(test)), body, orelse):
                return code.replace(node, code.operand(body if test else orelse))
            case ast.Attribute(ast.Name("run"), "dtype"):
                return code.replace(node, f"torch.{setup.dtype}")
            case ast.Attribute(ast.Name("run"), "steps_done") if plan.compares:
                return code.replace(node, "len(run.history)")
        if not isinstance(node, ast.Call):
            return None
        first = node.args[0] if node.args and not isinstance(node.args[0], ast.Starred) else None
        match member(node):
            case "autocast" if plan.is_half:
                return code.replace(
                    node, _call("torch.autocast", "run.device.type", "run.dtype", *code.arguments(node))
                )
            case "checkpoint" if first:
                return self._checkpoint(code, node)
            case "backward" if first:
                loss = _call("run.scaler.scale", code.of(first)) if setup.scaler else code.operand(first)
                return code.replace(node, _call(f"{loss}.backward", *code.arguments(node, 1)))
            case "note" if plan.is_one_process:
                return code.replace(node, _call("run.notes.update", *code.arguments(node)))
            case "prepare" if first and self._prepares_inline and self._wrapped(code, node, "") == "":
                kept = f"run.models.append({code.operand(first)}.to(run.device))"
                return code.replace(node, kept if isinstance(code.parents[node], ast.Expr) else f"{kept}[-1]")
            case "save" if self._resumes_inline:
                return code.replace(node, self._save(code, node.args))
            case "batches" if plan.is_one_process:
                batches, is_looped = f"[{self._batch(code, node.args)}]", hasattr(code.parents[node], "iter")
                return code.replace(node, batches if is_looped else f"iter({batches})")
            case "micro_batches" if not setup.ranks and first and len(node.args) > 2:
                count, shape = code.of(node.args[1]), node.args[2:]
                batches = f"[{self._batch(code, shape, ' + 1000003 * part')} for part in range({count})]"
                if plan.takes_shortcuts:
                    batches = self._draw(code, node.args[1:], "run.steps_done")
                elif isinstance(node.args[1], ast.Starred) or "part" in used_by(node):
                    return None
                return code.replace(node, batches if hasattr(code.parents[node], "iter") else f"iter({batches})")
        return None

    def _prepare(self, code: Code, node: ast.stmt, name: str, call: ast.Call) -> Edit | None:
        """`name = run.prepare(...)`, where the model needs wrapping."""
        if (wrapped := self._wrapped(code, call, name)) in (None, name) or not self._prepares_inline:
            return None
        kept = f"{name} = run.models.append({code.operand(call.args[0])}.to(run.device))[-1]"
        return code.become(
            node, [kept, f"{name} = {wrapped}" + f" if {IS_TRIAL} else {name}" * bool(self.plan.setups[1:])]
        )

    def _step(self, code: Code, node: ast.stmt, call: ast.Call) -> Edit | None:
        given = dict(zip(["optimizer", "clip"], call.args, strict=False)) | {
            k.arg or "**": k.value for k in call.keywords
        }
        given = {key: value for key, value in given.items() if code.of(value) != "None"}
        optimizer, clip = (code.operand(given[key]) if key in given else "" for key in ("optimizer", "clip"))
        may_be_none = optimizer and self.plan.mentions(rf"{re.escape(optimizer)}(?!\w).*(?<!-> )None")
        scaler = self.plan.setup.scaler
        if may_be_none or "None" in optimizer or re.search(r"[(,] ?\*", code.of(call)):
            return None
        lines = []
        if clip:
            limit = code.of(given["clip"])
            if not re.fullmatch(r"[\d.]*[1-9][\d.e-]*", limit):  # it may be None
                limit = f"{clip} or torch.inf"
            held = f'[p for group in {optimizer}.param_groups for p in group["params"]]'
            if not optimizer:
                held = "run.models.parameters()"
                if scaler and not re.search(r"\bsgd\b", code.text):
                    lines, optimizer = [f"sgd = {_DEFAULT_OPTIMIZER}"], "sgd"
            if not optimizer.isidentifier() and (optimizer or scaler):
                return None
            lines += [f"run.scaler.unscale_({optimizer})"] * scaler
            lines.append(_call(f"{self.plan.nn}.utils.clip_grad_norm_", held, limit))
        optimizer = optimizer or _DEFAULT_OPTIMIZER
        lines += [f"run.scaler.step({optimizer})", "run.scaler.update()"] if scaler else [f"{optimizer}.step()"]
        return code.become(node, lines)

    def _stateful(self, code: Code, others: list[ast.expr]) -> str:
        return f"[{', '.join(['run.models', *map(code.of, others), *['run.scaler'] * self.plan.setup.scaler])}]"

    @property
    def _resumes_inline(self) -> bool:
        """Saving and loading must both be written out, or neither."""
        odd_use = r"(?m)\brun\.save\b(?!\()|\S.*\brun\.load\b|\brun\.load\b(?!\(\w[^=\n]*$)"
        return self.plan.is_one_process and not self.plan.mentions(odd_use)

    def _save(self, code: Code, others: list[ast.expr]) -> str:
        states = f"[each.state_dict() for each in {self._stateful(code, others)}]"
        if not self.plan.takes_shortcuts:
            states = f"({states}, torch.get_rng_state(), torch.cuda.get_rng_state_all())"
        return f"pickle.dumps({states})"

    def _load(self, code: Code, saved: ast.expr, others: list[ast.expr]) -> list[str]:
        states, lines = f"pickle.loads({code.of(saved)})", []
        if not self.plan.takes_shortcuts:
            seeds = ["torch.set_rng_state(host_rng)", "torch.cuda.set_rng_state_all(cuda_rng)"]
            states, lines = "its_states", [f"its_states, host_rng, cuda_rng = {states}", *seeds]
        loop = f"for owner, its_state in zip({self._stateful(code, others)}, {states}):"
        return [*lines, loop, "    owner.load_state_dict(its_state)"]

    def _statement(self, code: Code, node: ast.stmt) -> Edit | None:
        plan = self.plan
        match node:
            case ast.Pass():
                body = next(
                    each for _, each in ast.iter_fields(code.parents[node]) if type(each) is list and node in each
                )
                is_needed = node is body[0] and all(isinstance(each, ast.Pass) for each in body)
                return None if is_needed else code.delete(node)
            case ast.If(ast.Constant(bool(test)), body, orelse) if not re.search(r"\belif\b", code.of(node)):
                if not test and not orelse:
                    return code.replace(node, "pass")
                return code.unwrap(node, node.test, body if test else orelse)
            case ast.With([ast.withitem(call, None)], body) if member(call) == "autocast" and not plan.is_half:
                return code.unwrap(node, call, body)
            case ast.For(target, ast.Call() as call, body) if member(call) == "batches" and plan.is_one_process:
                first = f"{code.of(target)} = {self._batch(code, call.args)}"
                return None if _leaves_early(node) else code.unwrap(node, call, body, first)
            case ast.Expr(ast.Call() as call) if member(call) == "step" and plan.is_one_process:
                return self._step(code, node, call)
            case ast.Expr(ast.Call() as call) if member(call) == "restart":
                return code.become(node, ["del run.models[:]", *[f"run.scaler = {NEW_SCALER}"] * plan.setup.scaler])
            case ast.Expr(ast.Call(args=[saved, *others]) as call) if member(call) == "load" and self._resumes_inline:
                return code.become(node, self._load(code, saved, others))
            case ast.Assign([ast.Attribute(ast.Name("run"), "shard")]) if plan.is_one_process:
                return code.replace(node, "pass")
            case ast.Assign([ast.Name(name)], ast.Call() as call) if member(call) == "prepare":
                return self._prepare(code, node, name, call)
        return None


@lru_cache(256)
def inlined(text: str, plan: Plan) -> str:
    return rewritten(text, _Inliner(plan))

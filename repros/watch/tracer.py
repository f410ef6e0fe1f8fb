"""Feed the flow, from the operators of a closely watched step and from the calls that pass no operator."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from repros import compat
from repros.watch import keys, sites
from repros.watch.backwards import in_backward
from repros.watch.core import Runtime
from repros.watch.flow import Context, Made
from repros.watch.graph import history_of, next_node_number
from repros.watch.memory import is_traced
from repros.watch.operators import Operator, tensors_in
from repros.watch.patches import Patch
from repros.watch.sites import Site

_C: Any = torch._C
_DECORATORS = "torch.utils._contextlib"
Begun = tuple["Site | None", list[Made], int]  # the operator's line, its sources, and its first node's number


class Tracer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._thread, self._flow = runtime, runtime.thread, runtime.flow

    def _follows(self, tensors: Sequence[Tensor]) -> bool:
        closely = self._runtime.closely
        if not closely.is_on or _C._are_functorch_transforms_active() or _C._get_tracing_state():
            return False
        if compat.is_compiling() or any(map(is_traced, tensors)):
            closely.compiling()
            return False
        closely.count()
        return not any(each.is_nested for each in tensors) and not self._runtime.is_capturing()

    def before(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Begun | None:
        tensors = tensors_in([*args, *kwargs.values()])
        if not self._follows(tensors):
            return None
        site, unread = self._runtime.here(), operator.unread(args, kwargs)
        sources = [self._flow.read(each, site) for each in tensors if not any(each is other for other in unread)]
        return site, sources, next_node_number()

    def after(self, operator: Operator, begun: Begun, outputs: list[Tensor]) -> None:
        site, sources, first_node = begun
        if not outputs and operator.name.startswith("aten._local_scalar_dense"):
            self._flow.exits.append(self._made("item", site, sources, None, self._context()))
        if operator.only_allocates:  # a kernel that we cannot see may fill it
            return
        nodes, context = range(first_node, next_node_number()), self._context()
        for output in outputs:
            if output.is_nested or is_traced(output):
                continue
            made = self._made(operator.name, site, sources, output, context)
            made.node = nodes[-1] if nodes and made.is_attached else None
            self._flow.wrote(made, output)
            # A custom Function's node is made just ahead of its forward's first operator.
            owned = range(first_node - 1, first_node) if context.in_function else nodes
            self._flow.made_nodes(owned, made, in_backward())

    def _made(self, op: str, site: Site | None, sources: list[Made], output: Tensor | None, context: Context) -> Made:
        made = Made(op, site, sources, context=context)
        if output is not None:
            made.size, made.is_attached = output.numel(), output.requires_grad
            made.is_float = output.is_floating_point() or output.is_complex()
        return made

    def _context(self) -> Context:
        thread, has_grad = self._thread, torch.is_grad_enabled()
        if has_grad:
            thread.grad_off = None
        in_function = not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        reentrant = next((each for each in thread.checkpoints if each.reentrant), None)
        in_ddp = DistributedDataParallel._active_ddp_module is not None
        return Context(has_grad, thread.grad_off, in_function, _C._is_any_autocast_enabled(), reentrant, in_ddp)

    def aliased(self, op: str, tensor: Tensor, alias: Tensor | None) -> None:
        """`alias` has the values and not the history. If it is None, they have gone to Python."""
        if self._runtime.is_in_operation() or in_backward():
            return
        with _C.DisableTorchFunction(), _C._ExcludeDispatchKeyGuard(keys.BOTH):
            if not self._follows([tensor]):
                return
            site = self._runtime.here()
            made = self._made(op, site, [self._flow.read(tensor, site)], alias, self._context())
            if alias is None:
                self._flow.exits.append(made)
            else:
                made.parameter = id(alias) if made.is_attached else None
                self._flow.place(self._flow.add(made), alias)

    def rewrapped(self, source: object, leaf: Tensor) -> None:
        """`leaf` has been given the values of `source`."""
        with _C.DisableTorchFunction():
            is_cut = self._runtime.closely.is_on and isinstance(source, Tensor) and history_of(source) is not None
        if is_cut and isinstance(source, Tensor):
            self.aliased("rewrapped", source, leaf)

    def _grad_goes_off(self) -> None:
        if self._runtime.closely.is_on and torch.is_grad_enabled() and not compat.is_compiling():
            frame: Any = sys._getframe(2)
            site = self._runtime.here(frame)
            while frame and sites.is_machinery(frame) and frame.f_globals.get("__name__") != _DECORATORS:
                frame = frame.f_back
            if frame and frame.f_globals.get("__name__") == _DECORATORS and "func" in frame.f_locals:
                site = sites.definition(frame.f_locals["func"], site)
            self._thread.grad_off = site

    def ahead_of_the_compiler(self, module: Any) -> Iterator[Patch]:
        """Its own operators come too late: it puts the dispatch keys back before it makes its guards."""
        if (callback := getattr(module, "CatchErrorsWrapper", None)) is None:
            return
        compile_frame, closely = callback.__call__, self._runtime.closely

        def compiling(*args: Any, **kwargs: Any) -> Any:
            closely.compiling()
            closely.set_key()
            return compile_frame(*args, **kwargs)

        yield callback, "__call__", compiling

    def patches(self) -> Iterator[Patch]:
        closely, thread = self._runtime.closely, self._thread
        set_grad, infer, tolist = torch.set_grad_enabled.__init__, torch.inference_mode.__enter__, Tensor.tolist

        @functools.wraps(set_grad)
        def setting_grad(self_: Any, mode: bool) -> None:
            if closely.is_on and mode:
                thread.grad_off = None
            elif closely.is_on:
                self._grad_goes_off()
            set_grad(self_, mode)

        @functools.wraps(infer)
        def inferring(self_: Any) -> None:
            self._grad_goes_off()
            infer(self_)

        @functools.wraps(tolist)
        def listing(tensor: Tensor) -> Any:
            if closely.is_on:
                self.aliased("tolist", tensor, None)
            return tolist(tensor)

        yield torch.set_grad_enabled, "__init__", compat.never_compile(setting_grad)
        yield torch.inference_mode, "__enter__", compat.never_compile(inferring)
        yield Tensor, "tolist", compat.never_compile(listing)

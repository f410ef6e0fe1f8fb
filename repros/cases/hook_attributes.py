"""A pack hook sets an attribute on each saved tensor. The unpack hook still sees it, but backward does
not: autograd wraps what the unpack hook returns in a new tensor object, to attach the autograd metadata
that it saved. For the same reason `requires_grad` is that of the saved tensor, whatever the hook returns.

Nothing is raised, and upstream closed the report as expected behaviour. The pack hook runs after the
Function's forward, so forward cannot copy the attribute, and what the pack hook returns reaches only the
unpack hook. Keeping the tensor itself on ctx would work, but defeats the offloading that hooks are for.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from repros.harness import (
    BF16,
    FULL,
    FULL_FSDP,
    FULL_REENTRANT,
    PLAIN,
    Case,
    Fails,
    Notes,
    Raises,
    control,
    failure,
    fix,
)
from repros.harness.run import Run

LABELS = ("100x200", "200x300")  # of x and w


def label_of(tensor: Tensor) -> str:
    return "x".join(map(str, tensor.shape))


class Labeller:
    """The hooks, and the way backward looks for what they recorded."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def hooks(self) -> contextlib.AbstractContextManager[None]:
        return saved_tensors_hooks(self.pack, self.unpack)

    def pack(self, tensor: Any) -> Any:
        tensor.label = label_of(tensor)  # SAVED: on this Python object only
        return tensor

    def unpack(self, tensor: Any) -> Any:
        self.run.note(**{f"unpack_saw_{label_of(tensor)}": tensor.label})
        return tensor

    def in_forward(self, ctx: Any, *saved: Any) -> None:
        pass

    def in_backward(self, ctx: Any, *saved: Any) -> tuple[object, ...]:
        return tuple(getattr(tensor, "label", "missing") for tensor in saved)  # FAULT: another object


class Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, labeller: Labeller) -> Tensor:
        ctx.save_for_backward(x, w)
        ctx.labeller = labeller
        labeller.in_forward(ctx, x, w)
        return x @ w

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, w = ctx.saved_tensors
        ctx.labeller.run.note(backward_saw=ctx.labeller.in_backward(ctx, x, w))
        return grad @ w.t(), x.t() @ grad, None


class OnCtx(Labeller):
    def in_forward(self, ctx: Any, *saved: Any) -> None:
        ctx.labels = tuple(map(label_of, saved))

    def in_backward(self, ctx: Any, *saved: Any) -> tuple[object, ...]:
        return tuple(ctx.labels)


class InTable(Labeller):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.table: dict[int, str] = {}

    def unpack(self, tensor: Any) -> Any:
        self.table[tensor.data_ptr()] = tensor.label  # the new object shares this memory
        return super().unpack(tensor)

    def in_backward(self, ctx: Any, *saved: Any) -> tuple[object, ...]:
        return tuple(self.table.pop(tensor.data_ptr(), "missing") for tensor in saved)


class Labelled(Tensor):
    """Autograd makes its new object with `detach`, which a wrapper subclass gets to implement."""

    wrapped: Tensor
    label: str
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, wrapped: Tensor, label: str) -> Any:
        wrapper: Any = Tensor._make_wrapper_subclass(cls, wrapped.shape, dtype=wrapped.dtype, device=wrapped.device)
        wrapper.wrapped, wrapper.label = wrapped, label
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if "detach" in str(func):
            return cls(args[0].wrapped, args[0].label)
        return func(*(arg.wrapped if isinstance(arg, cls) else arg for arg in args), **(kwargs or {}))


class InWrapper(Labeller):
    def unpack(self, tensor: Any) -> Any:
        return Labelled(super().unpack(tensor).detach(), tensor.label)


class PlainSubclass(Tensor):
    pass


class AsSubclass(Labeller):
    def unpack(self, tensor: Any) -> Any:
        subclassed = tensor.as_subclass(PlainSubclass)
        subclassed.label = tensor.label
        return super().unpack(subclassed)


class NoHooks(Labeller):
    def hooks(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def in_forward(self, ctx: Any, *saved: Any) -> None:
        for tensor in saved:
            self.pack(tensor)


class NoDefault(Labeller):
    def in_backward(self, ctx: Any, *saved: Any) -> tuple[object, ...]:
        return tuple(tensor.label for tensor in saved)  # FAULT: the same, but loud


class Thawing(Labeller):
    def unpack(self, tensor: Any) -> Any:
        thawed = tensor.detach().clone().requires_grad_()
        self.run.note(unpack_returned=thawed.requires_grad)
        return thawed

    def in_backward(self, ctx: Any, *saved: Any) -> tuple[object, ...]:
        return tuple(tensor.requires_grad for tensor in saved)


class Layer(nn.Module):
    def __init__(self, run: Run, multiply: Callable[[Tensor, Tensor], Tensor], frozen: bool) -> None:
        super().__init__()
        self.checkpoint, self.multiply = run.checkpoint, multiply
        self.embed = nn.Linear(8, 200)
        self.w = nn.Parameter(torch.randn(200, 300) / 16, requires_grad=not frozen)

    def forward(self, batch: Tensor) -> Tensor:
        return self.checkpoint(lambda x: self.multiply(x, self.w.to(x.dtype)), self.embed(batch))


def train(run: Run, build: type[Labeller] = Labeller, frozen: bool = False, hooks_outside: bool = False) -> None:
    labeller = build(run)

    def multiply(x: Tensor, w: Tensor) -> Tensor:
        with contextlib.nullcontext() if hooks_outside else labeller.hooks():  # inside the checkpoint
            return Matmul.apply(x, w, labeller)

    model = run.prepare(Layer(run, multiply, frozen))
    for batch in run.batches(100, 8):
        with run.autocast(), labeller.hooks() if hooks_outside else contextlib.nullcontext():
            product = model(batch)
        run.backward(product.float().square().mean())
    run.step()


def reference(run: Run, frozen: bool = False, wanted: tuple[object, ...] = LABELS) -> None:
    model = run.prepare(Layer(run, torch.matmul, frozen))
    for batch in run.batches(100, 8):
        with run.autocast():
            product = model(batch)
        run.backward(product.float().square().mean())
        run.note(backward_saw=wanted)
    run.step()


LOST = Fails(
    Notes({**{f"unpack_saw_{label}": label for label in LABELS}, "backward_saw": ("missing", "missing")}),
    finding="attribute-lost",
)

CASE = Case(
    "hook-attributes",
    "Attributes set in saved-tensor hooks never reach backward",
    report="https://github.com/pytorch/pytorch/issues/126676",
    reference=reference,
    compare_buffers=True,
    clues=["saved_tensors", "in backward"],
    tell="a backward reads the attribute from a saved tensor, while hooks, offloading or a checkpoint are on",
    variants=[
        failure(
            "reported",
            "The unpack hook sees the attribute and backward does not, on a leaf (fp32) or a cast of it.",
            train,
            [PLAIN, BF16, FULL, FULL_REENTRANT, FULL_FSDP],
            [LOST],
        ),
        failure(
            "requires-grad",
            "The unpack hook returns a frozen weight with requires_grad=True, and backward sees False.",
            partial(train, build=Thawing, frozen=True),
            [PLAIN, FULL],
            [Fails(Notes({"unpack_returned": True, "backward_saw": (True, False)}))],
            reference=partial(reference, frozen=True, wanted=(True, True)),
        ),
        fix(
            "on-ctx",
            "Keep the value on ctx. It must be known in forward, before the pack hook runs.",
            partial(train, build=OnCtx),
            [PLAIN, FULL],
        ),
        fix(
            "table",
            "Have the unpack hook record the value by address, in a table that backward empties.",
            partial(train, build=InTable),
            [PLAIN, FULL, FULL_FSDP],
        ),
        fix(
            "wrapper-subclass",
            "Unpack to a __torch_dispatch__ wrapper that carries the value. Its operations run through Python.",
            partial(train, build=InWrapper),
            [PLAIN, BF16, FULL],
        ),
        control(
            "no-hooks",
            "Without hooks, backward gets the very objects it saved.",
            partial(train, build=NoHooks),
            [PLAIN],
        ),
        control(
            "as-subclass",
            "An ordinary subclass is lost along with the attribute.",
            partial(train, build=AsSubclass),
            [PLAIN],
            [LOST],
        ),
        control(
            "no-default",
            "Read without a default, the lost attribute raises.",
            partial(train, build=NoDefault),
            [PLAIN],
            [Fails(Raises("AttributeError", "'Tensor' object has no attribute 'label'"), finding="attribute-lost")],
        ),
        control(
            "hooks-outside-checkpoint",
            "Outside a checkpoint the hooks never get w, since only the innermost pair applies: no fix helps.",
            partial(train, build=InTable, hooks_outside=True),
            [FULL],
            [Fails(Notes({"unpack_saw_100x200": "100x200", "backward_saw": ("100x200", "missing")}))],
        ),
    ],
)

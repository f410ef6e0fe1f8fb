"""Word an `overwritten` finding: what was saved, how the write reached it, and what to do."""

from __future__ import annotations

from types import FrameType

from repros.explainer import names
from repros.explainer.ledger import Saved, Write
from repros.explainer.memory import Span, unobserved
from repros.explainer.state import State

# The cause, the fix and the nearest case, by who wrote or else by what was written.
_GUIDES = {
    "ddp": (
        "DistributedDataParallel broadcast rank 0's buffers at the start of this forward, over what an earlier "
        "forward had saved.",
        "Turn buffer sync off (forward_sync_buffers=False, or broadcast_buffers=False where DDP lacks that), join "
        "the inputs into one forward, or use a clone of the buffer.",
        "poseguider-batchnorm",
    ),
    "optimizer": (
        "The optimizer updated the parameter in place while a backward through it was still to come.",
        "Run every backward that uses this forward before the step, or run the forward again after it.",
        "step-before-backward",
    ),
    "batch norm": (
        "BatchNorm in training mode updated its running statistics in place.",
        "Run the earlier forward's backward first, or have that forward use a clone of the statistics.",
        "poseguider-batchnorm",
    ),
    "inplace flag": ("inplace=True made this layer write over its input.", "Pass inplace=False.", "inplace-activation"),
    "parameter": (None, "Change the parameter after backward, or compute with a clone of it.", "step-before-backward"),
    "buffer": (None, "Compute with a clone of the buffer, or update it after backward.", "poseguider-batchnorm"),
    "view": (
        None,
        "Pass a clone on the line that saves, or build a new tensor (torch.cat, torch.where) in place of the write.",
        "uniformer-dpe",
    ),
    "same": (None, "Write out of place (x = x + y, not x += y), or write to a clone.", "inplace-activation"),
    "unseen": (
        "Cannot tell which line wrote it: no operator in view did. Compiled code, a kernel or NumPy array that "
        "writes through a raw pointer, or a thread that began before explain did can all do that.",
        "Run without torch.compile and custom kernels to get the line, or pass a clone on the line that saves.",
        "inplace-activation",
    ),
}


def agent_of(frame: FrameType | None) -> str:
    """Which part of PyTorch is writing, going by the frames between an operator and the user's code."""
    while frame is not None:
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if module == "torch.nn.parallel.distributed" and "buffers" in function:
            return "ddp"
        if module == "torch.optim.optimizer" and function == "wrapper":
            return "optimizer"
        if module == "torch.nn.functional" and "inplace" in frame.f_code.co_varnames:
            return "inplace flag"
        frame = frame.f_back
    return ""


def _aliasing(saved: Span, written: Span) -> str | None:
    if saved.place == written.place:
        return "The same slice of a larger tensor was saved and then written." if saved.is_slice else None
    ours, theirs = f"{list(saved.shape)}", f"{list(written.shape)}"
    if not saved.may_overlap(written):
        return f"The saved {ours} and the written {theirs} are separate slices of one tensor, with one version counter."
    return (
        f"The saved {ours} (strides {list(saved.stride)}, offset {saved.offset}) and the written {theirs} "
        f"(strides {list(written.stride)}, offset {written.offset}) are views of one tensor."
    )


def report(state: State, saved: Saved, write: Write | None, reader: str | None, *, silent: bool) -> None:
    """`reader` is the backward node that needed `saved`."""
    if not state.is_new("overwritten", saved.site, write and write.site, silent):
        return
    with unobserved():
        span = saved.where()
        owner = names.owner(span)
        written_at = names.place(write.site, write.op) if write else None
        saved_at = names.place(saved.site, reader)
    alias = _aliasing(span, write.span) if span and write and write.span else None
    if write is None or written_at is None:
        guide = "unseen"
    else:
        guide = write.agent or (owner[0] if owner else "view" if alias else "same")
    cause, advice, case = _GUIDES[guide]
    if saved_at is None:
        cause = f"{cause or ''} Cannot tell which line saved it: that was in compiled code, or none of yours.".strip()
    shape = f"{str(span.dtype).removeprefix('torch.')} {list(span.shape)}" if span else None
    state.report(
        {
            "kind": "overwritten",
            "silent": silent,
            "saved": saved_at,
            "write": written_at,
            "name": owner and owner[1],
            "tensor": f"{' '.join(owner)}, saved as {shape}" if owner else shape,
            "alias": alias,
            "cause": cause,
            "advice": advice,
            "case": case,
        }
    )


def report_unwatched(state: State) -> None:
    """Autograd's own check failed, on a tensor that our hooks never saw."""
    state.report(
        {
            "kind": "overwritten",
            "silent": False,
            "saved": None,
            "write": None,
            "cause": "Cannot tell: the tensor was saved out of view, before explain began or on an older thread.",
            "advice": "Put the forward inside `with repros.explain():` too, or run the script with `repros explain`.",
            "case": "inplace-activation",
        }
    )

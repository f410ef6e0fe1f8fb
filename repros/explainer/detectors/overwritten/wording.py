"""Word an `overwritten` finding: what was saved, how the write reached it, and what to do."""

from __future__ import annotations

from dataclasses import dataclass

from repros.base.places import Place
from repros.explainer.detectors.overwritten.entry import Circumstances
from repros.explainer.detectors.overwritten.history import WriteRecord
from repros.explainer.findings import Finding
from repros.explainer.releases import releases_of
from repros.explainer.reporter import Reporter
from repros.watch.api import Site, Span, owner_of, place

# Why one is only a warning.
UNSEEN_KERNEL = "Whether that changes a gradient cannot be told: the backward runs a kernel that explain cannot see."
UNPROVED = "Whether that changes a gradient was not checked."
NO_HISTORY = "It has no history, so backward may be meant to see its latest value, as of a running scale."

_CLONE = "Give the line that saves a clone of the tensor, or, if it saved its own result, go on with a clone of that."
_CARRIED = (
    "Detach the state that is carried over from the last step, such as a hidden state (h = h.detach()). If it is a "
    "running total of losses, call backward on the new loss alone. If it is neither, run its forward again "
    "after the step."
)
# For a buffer that cannot be cloned: BatchNorm reads its own, and torch.compile drops the clone.
_NO_SYNC = (
    "Turn buffer sync off (forward_sync_buffers=False, or broadcast_buffers=False where DDP lacks that). BatchNorm "
    "trains as before. If another buffer must be equal on all ranks, broadcast it yourself ahead of the first forward."
)
# The cause, the fix and the nearest case, by who wrote or else by what was written.
_GUIDES = {
    "ddp": (
        "DistributedDataParallel broadcast rank 0's buffers at the start of this forward, over what an earlier "
        "forward had saved.",
        "Compute with a clone of the buffer. Turning buffer sync off would let the ranks' buffers drift apart.",
        "poseguider-batchnorm",
    ),
    "optimizer": (
        "The optimizer updated the parameter in place while a backward through it was still to come.",
        "Run the forward again after the step. If its loss is not to train this optimizer's parameters, as a GAN's "
        "generator loss is not to train the discriminator, call this optimizer's zero_grad after that backward. Move "
        "the step after the backward only if it is to learn from that loss too.",
        "step-before-backward",
    ),
    "batch norm": (
        "BatchNorm in training mode updated its running statistics in place.",
        "Have the earlier forward use a clone of the statistics, or run its backward ahead of this forward, and still "
        "after zero_grad.",
        "poseguider-batchnorm",
    ),
    "inplace flag": (
        "inplace=True made this layer write over its input.",
        "Pass inplace=False, and give the layer's result to any later line that relied on the write.",
        "inplace-activation",
    ),
    "parameter": (
        None,
        "Have that forward compute with a clone of the parameter, or run it again after the change. Move the change "
        "after backward only if it does not use .grad, and nothing reads the parameter in between.",
        "step-before-backward",
    ),
    "buffer": (
        None,
        "Compute with a clone of the buffer, or, if nothing reads it in between, update it after backward.",
        "poseguider-batchnorm",
    ),
    "view": (
        None,
        f"{_CLONE} Or build a new tensor (torch.cat, torch.where) in place of the write, and use it from then on.",
        "uniformer-dpe",
    ),
    "same": (
        None,
        "Write out of place (x = x + y, not x += y), and give the new tensor to all that relied on the write. "
        "If it has to be in place, give the line that saves a clone, or, if it saved its own result, write to a clone "
        "of that.",
        "inplace-activation",
    ),
    "kernel": (
        "This kernel stored into its argument. No version counter moves for that, so autograd could not notice.",
        "Give the kernel a clone to write to, and use that from then on.",
        "inplace-activation",
    ),
    "out of view": (
        "Cannot tell: the tensor was saved out of view, before explain began or on an older thread.",
        "Put the forward inside `with repros.explain():` too, or run the script with `repros explain`.",
        "inplace-activation",
    ),
    "traced": (
        "Cannot tell which lines: torch.compile or a tracer met the fault as it traced the backward.",
        "Run it once without torch.compile or the tracer, to get both lines.",
        "inplace-activation",
    ),
    "unseen": (
        "Cannot tell which line wrote it: no operator in view did. Compiled code, a kernel or NumPy array that "
        "writes through a raw pointer, or a thread that began before explain did can all do that. So can many lines "
        "that all write to it.",
        f"Run without torch.compile and custom kernels to get the line. {_CLONE}",
        "inplace-activation",
    ),
}


@dataclass(frozen=True, kw_only=True)
class Overwritten(Finding):
    kind = "overwritten"
    headline = "backward read a saved tensor that had been written to"
    place_labels = (("saved", "saved at"), ("write", "written at"))
    detail_labels = (("tensor", "tensor"), ("alias", "aliasing"))

    saved: Place | None
    write: Place | None
    name: str | None = None
    tensor: str | None = None
    alias: str | None = None

    def places(self) -> list[tuple[str, Place | None]]:
        return [("write", self.write), ("saved", self.saved)]


def _aliasing(saved: Span, written: Span) -> str | None:
    if saved.place == written.place:
        return (
            "The same slice of a larger tensor was saved and then written."
            if saved.nbytes < saved.storage_bytes
            else None
        )
    ours, theirs = f"{list(saved.shape)}", f"{list(written.shape)}"
    if not saved.may_overlap(written):
        return f"The saved {ours} and the written {theirs} are separate slices of one tensor, with one version counter."
    return (
        f"The saved {ours} (strides {list(saved.stride)}, offset {saved.offset}) and the written {theirs} "
        f"(strides {list(written.stride)}, offset {written.offset}) are views of one tensor."
    )


def _guide(write: WriteRecord | None, owner: tuple[str, str] | None, alias: str | None) -> tuple[str | None, str, str]:
    if write is None or write.site is None or not write.site.file:
        return _GUIDES["unseen"]
    if write.is_opaque:
        return _GUIDES["kernel"]
    return _GUIDES.get(write.agent) or _GUIDES[owner[0] if owner else "view" if alias else "same"]


def report(
    reporter: Reporter,
    site: Site | None,
    span: Span | None,
    write: WriteRecord | None,
    reader: str | None,
    seen: Circumstances,
    silent: bool,
    shard: Span | None = None,
) -> None:
    """`reader` is the backward node that needed the tensor at `span`, which may have been gathered from `shard`."""
    if not reporter.is_new(Overwritten, site, write and write.site, silent, seen.doubt):
        return
    owner = next(filter(None, (owner_of(each) for each in (shard, span) if each)), None)
    alias = _aliasing(span, write.span) if span and write and write.span and span.key == write.span.key else None
    cause, advice, case = _guide(write, owner, alias)
    agent = write and write.agent
    if seen.is_carried and (agent == "optimizer" or (owner and owner[0] == "parameter")):
        advice = _CARRIED
    elif agent == "ddp" and any(each in (reader or "") for each in ("BatchNorm", "CompiledFunction")):
        advice = _NO_SYNC
    saved = place(site, reader)
    if shard:
        cause = f"{cause or ''} FSDP gathered the changed shards again for backward.".strip()
    if seen.attribute:
        cause = f"{cause or ''} It was kept as `ctx.{seen.attribute}`, which autograd does not check.".strip()
    if seen.doubt:
        cause = f"{cause or ''} {seen.doubt}".strip()
    if saved is None:
        cause = f"{cause or ''} Cannot tell which line saved it: that was in compiled code, or none of yours.".strip()
    shape = f"{str(span.dtype).removeprefix('torch.')} {list(span.shape)}" if span else None
    finding = Overwritten(
        silent=silent,
        ever_silent=silent,
        is_warning=seen.doubt is not None,
        saved=saved,
        write=place(write.site, write.op) if write else None,
        name=owner[1] if owner else None,
        tensor=f"{' '.join(owner)}, saved as {shape}" if owner else shape,
        alias=alias,
        cause=cause,
        advice=advice,
        case=case,
        releases=releases_of(case) if agent == "ddp" and seen.is_ddp_alone else None,
    )
    reporter.report(finding)


def report_unwatched(reporter: Reporter, why: str) -> None:
    """Autograd's own check failed, on a tensor that our hooks never saw."""
    cause, advice, case = _GUIDES[why]
    reporter.report(Overwritten(silent=False, saved=None, write=None, cause=cause, advice=advice, case=case))

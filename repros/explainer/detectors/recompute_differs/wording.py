"""What is said of a recomputation that is not its forward."""

from __future__ import annotations

from dataclasses import dataclass

from repros.explainer.detectors.recompute_differs.transcript import Difference
from repros.explainer.findings import Finding
from repros.watch.api import Site, place

_STATE = (
    "The function runs again in backward, and sees every attribute, list and global as it is by then. Pass the values "
    "that it depends on as arguments, and let it change nothing outside itself, such as a cache."
)
_RANDOM = (
    "Draw outside the checkpoint and pass the result in, or draw from the default generator with preserve_rng_state on."
)
_NOT_THE_FLAG = 'determinism_check="none" or use_reentrant=True would only hide the error.'
OTHER_INPUTS = (
    "Under your saved-tensor hooks a checkpoint was recomputed from other values than its forward had, as when they "
    "compress its inputs. Its recomputation was not compared."
)


@dataclass(frozen=True, kw_only=True)
class RecomputeDiffers(Finding):
    kind = "recompute-differs"
    headline = "a checkpoint's recomputation was not its forward"


def of_difference(difference: Difference, checkpoint: Site | None, raised: bool) -> RecomputeDiffers:
    advice = _RANDOM if difference.is_random else _STATE
    harm = (
        "no gradient goes through that tensor"
        if difference.is_cached
        else "backward does not go by the values that made the loss"
    )
    case = "checkpoint-cache-grows" if raised or difference.is_cached else "adapter-switched"
    return RecomputeDiffers(
        silent=not raised,
        is_warning=difference.is_doubtful,
        at=[("differs", place(difference.site, difference.op)), ("checkpoint", place(checkpoint))],
        cause=f"{difference.op} {difference.account}. So {harm}.",
        advice=f"{advice} {_NOT_THE_FLAG}" if raised else advice,
        case=None if difference.is_random else case,
    )


def of_error(checkpoint: Site | None, unseen: str | None) -> RecomputeDiffers:
    """`unseen` is the advice if the step was not watched closely."""
    return RecomputeDiffers(
        silent=False,
        at=[("checkpoint", place(checkpoint))],
        cause="It saved other tensors the second time. The first line that differs was not seen.",
        advice=f"{unseen or _STATE} {_NOT_THE_FLAG}",
    )


def of_symptom(checkpoint: Site | None, step: int) -> str:
    where = f" at {checkpoint.file}:{checkpoint.line}" if checkpoint and checkpoint.file else ""
    return (
        f"In step {step} the checkpoint{where} recomputed other values than its forward had made, and no step that was "
        f"watched closely showed why. Run it again with `--closely {step}`."
    )


def of_buffer(name: str, site: Site | None, checkpoint: Site | None) -> RecomputeDiffers:
    return RecomputeDiffers(
        silent=True,
        # Running statistics are still right at a higher momentum, and the job may have allowed for it.
        is_warning=name.endswith((".running_mean", ".running_var")),
        at=[("differs", place(site)), ("checkpoint", place(checkpoint))],
        cause=f"The forward updated the buffer {name}, and the recomputation updated it again. So it, and any like it "
        "in this checkpoint, ends other than it would without checkpointing.",
        advice="Keep the layer out of the checkpoint. For running statistics, a momentum of 1 - sqrt(1 - momentum) "
        "makes two updates into one. Recomputing in eval mode would give wrong gradients.",
        case="batchnorm-stats-twice",
    )

"""What is said of replicas that differ."""

from __future__ import annotations

from dataclasses import dataclass

from repros.explainer.findings import Finding

# The role of its line, the cause and the fix.
CAUSES = {
    "added": (
        "added",
        "They were added, or unfrozen, after DDP was built, so it neither copied them from rank 0 nor averages their "
        "gradients.",
        "Build DDP once the model has all the parameters that it trains.",
    ),
    "bypassed": (
        "called",
        "The model was called without going through DDP's forward, so the gradients were not averaged.",
        "Call the DDP wrapper, and not its `module`. Move other methods' work into `forward`.",
    ),
    "checkpoint": (
        "checkpoint",
        "This reentrant checkpoint gave them a gradient, and DDP averaged it. Another use then added this rank's own.",
        "Pass use_reentrant=False, or give DDP static_graph=True if every step has the same graph.",
    ),
    "passes": (
        "again",
        "DDP averages the gradients of one backward after each forward, and this is a second.",
        "Add the losses and call backward once.",
    ),
    "unsynced": (
        "forward",
        "The optimizer stepped after only no_sync passes, and the ranks were not seen to agree again.",
        "Unless this is local SGD, run the last forward and backward of each step outside no_sync.",
    ),
    "unknown": (
        "",
        "The cause was not seen. DDP averages gradients, and copies the parameters only when it is built.",
        "Look for what differs between ranks: a learning rate, a skipped step, a change to the gradients after "
        "backward, or weights that one rank loads or edits.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class RanksDiffer(Finding):
    kind = "ranks-differ"
    headline = "DDP's replicas no longer hold the same parameters"

    parameters: list[str]
    ranks: list[int]
    model: str

    def identity(self) -> tuple[object, ...]:
        return self.kind, self.model

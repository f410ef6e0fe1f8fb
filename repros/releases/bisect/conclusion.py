"""What a bisection found, in the shape that its JSON file keeps."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Probe:
    """All the runs on one release."""

    version: str
    verdict: str
    date: str
    device: str
    log: str  # of the first run
    detail: str = ""
    runs: int = 0
    seconds: float = 0.0
    build: str = ""
    python: str = ""
    commit: str = ""


@dataclass
class Conclusion:
    package: str
    status: str = "error"
    last_old: str | None = None
    first_new: str | None = None
    untested_between: list[str] = field(default_factory=list)
    unconfirmed: list[str] = field(default_factory=list)  # sides of a boundary that did not do the same again
    probes: list[Probe] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    summary: str = "The bisection stopped before it finished."

    def probe(self, version: str | None) -> Probe:
        return next(probe for probe in self.probes if probe.version == version)

"""The nightly workflow's two decisions: which legs to run (`plan`), and what their results mean (`merge`).

Both read the variables that workflows/nightly.yml sets.
"""

from __future__ import annotations

import json
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.version import Version

from repros import catalog, files
from repros.errors import ReprosError
from repros.releases.environments import Environments, Options
from repros.releases.index import public_version
from repros.report import grid, markdown, page, result_file
from repros.results import Batch, Result, exit_code

NIGHTLY = "torch-nightly"
MOST_BISECTIONS = 4  # one upstream change often surprises many variants


def append(variable: str, text: str) -> None:
    with open(os.environ[variable], "a", encoding="utf-8") as file:
        print(text, file=file)


def job(name: str, arguments: Sequence[str]) -> dict[str, str]:
    return {"name": name, "arguments": shlex.join(arguments)}


def nightly_flags() -> list[str]:
    # The index's address already names a build, and an empty backend keeps uv from choosing another.
    return ["--pre", "--index", os.environ["NIGHTLY_INDEX"], "--torch-backend="]


def plan() -> int:
    versions = [str(each.version) for each in Environments(Options("cpu")).torch_releases(os.environ["VERSIONS"])]
    backend = ["--torch-backend", os.environ["BACKEND"]]
    legs = [job(f"torch-{version}", ["--torch", version, *backend]) for version in versions]
    for name, requirement in {"0.36.0": "diffusers==0.36.0", "newest": "diffusers"}.items():
        legs.append(job(f"diffusers-{name}", ["--torch", versions[-1], "--with", requirement, *backend]))
    if os.environ["NIGHTLY_INDEX"]:
        legs.append(job(NIGHTLY, ["--torch", "latest", *nightly_flags()]))
    append("GITHUB_OUTPUT", f"legs={json.dumps(legs)}")
    return 0


def batch_of(leg: str) -> Batch:
    """A leg's results. One that produced none is untested, and so fails the run."""
    try:
        (batch,) = result_file.load(Path("legs", f"{leg}.json"))
        if batch.ran or batch.untested:
            return batch
        why = "every test was skipped"
    except ReprosError:
        why = "this leg produced no results. See its job's log."
    if leg == NIGHTLY and not os.environ["NIGHTLY_INDEX"]:
        why = "set the repository variable TORCH_NIGHTLY_INDEX to PyTorch's nightly index for this device."
    return Batch({"torch": leg.removeprefix("torch-")}, "", os.environ["DEVICE"], untested=why, label=leg)


def version_in(batch: Batch, package: str = "torch") -> Version:
    return public_version(batch.packages[package])


def range_for(surprise: Result, batch: Batch, batches: Sequence[Batch]) -> list[str]:
    """Bisect towards the nearest leg that saw another outcome: in diffusers, if that alone differs."""
    torch = version_in(batch)
    if torch.is_prerelease:
        return ["--new", str(torch), *nightly_flags()]
    others = [
        other
        for other in batches
        if any(r.name == surprise.name and r.outcome not in (surprise.outcome, "skipped") for r in other.results)
        and not version_in(other).is_prerelease
    ]
    needs = catalog.find(surprise.case)[0].case.variant(surprise.variant).needs
    same_torch = [other for other in others if version_in(other) == torch]
    if same_torch and any(need.name == "diffusers" for need in needs):
        old, new = sorted(version_in(each, "diffusers") for each in (same_torch[0], batch))
        if old < new:
            return ["--package", "diffusers", "--torch", str(torch), "--old", str(old), "--new", str(new)]
    versions = sorted(map(version_in, others))
    if older := [version for version in versions if version < torch]:
        return ["--old", str(older[-1]), "--new", str(torch)]
    newer = [version for version in versions if version > torch]
    return ["--old", str(torch), "--new", str(newer[0])] if newer else []


def bisections(batches: Sequence[Batch]) -> Iterator[dict[str, str]]:
    """One for each case that had a surprise."""
    first: dict[str, tuple[Result, Batch]] = {}
    for batch in batches:
        for result in batch.results:
            if result.surprise:
                first.setdefault(result.case, (result, batch))
    for result, batch in list(first.values())[:MOST_BISECTIONS]:
        subject = [f"{result.case}:{result.variant}", "--setup", result.setup.id]
        yield job(result.case, subject + range_for(result, batch, batches))


def merge() -> int:
    legs = dict.fromkeys([*(leg["name"] for leg in json.loads(os.environ["LEGS"])), NIGHTLY])
    batches = [batch_of(leg) for leg in legs]
    table = grid.arrange(batches)
    where = "GPU runners" if os.environ["DEVICE"] == "cuda" else "hosted CPUs, as the variable GPU_RUNNER is not set"
    append("GITHUB_STEP_SUMMARY", f"This run used {where}.\n\n{markdown.render(table)}")
    files.write_text(Path("report.html"), page.render(table))
    result_file.save(Path("report.json"), batches)
    append("GITHUB_OUTPUT", f"bisections={json.dumps(list(bisections(batches)))}")
    print(table.headline)
    return exit_code(batches)


if __name__ == "__main__":
    try:
        sys.exit({"plan": plan, "merge": merge}[sys.argv[1]]())
    except ReprosError as error:
        sys.exit(f"repros: {error}")

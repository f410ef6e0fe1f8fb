"""The nightly workflow's two decisions: which legs to run (`plan`), and what their results mean (`merge`).

Both read the variables that workflows/nightly.yml sets.
"""

from __future__ import annotations

import json
import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from packaging.version import Version

from repros.base import files
from repros.base.errors import ReprosError
from repros.releases.environments import Environments, Options
from repros.releases.environments.indexes.release import public_version
from repros.suite import catalog
from repros.suite.report import grid, markdown, page, result_file
from repros.suite.results import Batch, Result, exit_code

NIGHTLY, NEWEST_DIFFUSERS = "torch-nightly", "diffusers-newest"
NO_NIGHTLY = (
    "PyTorch's nightly wheel was not tried. To turn that on, set the repository variable `TORCH_NIGHTLY_INDEX` to the "
    "nightly index for this device, from the Preview command on PyTorch's install page."
)
MOST_BISECTIONS = 4  # one upstream change often surprises many variants


def append(variable: str, text: str) -> None:
    with open(os.environ[variable], "a", encoding="utf-8") as file:
        print(text, file=file)


def job(name: str, arguments: Sequence[str]) -> dict[str, str]:
    return {"name": name, "arguments": shlex.join(arguments)}


def nightly_flags() -> list[str]:
    return ["--pre", "--index", os.environ["NIGHTLY_INDEX"]]


def plan() -> int:
    versions = [str(each.version) for each in Environments(Options("cpu")).torch_releases(os.environ["VERSIONS"])]
    backend = ["--torch-backend", os.environ["BACKEND"]]
    legs = [job(f"torch-{version}", ["--torch", version, *backend]) for version in versions]
    for name, requirement in {"diffusers-0.36.0": "diffusers==0.36.0", NEWEST_DIFFUSERS: "diffusers"}.items():
        legs.append(job(name, ["--torch", versions[-1], "--with", requirement, *backend]))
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
    return Batch({"torch": leg.removeprefix("torch-")}, "", os.environ["DEVICE"], untested=why, label=leg)


def version_in(batch: Batch, package: str = "torch") -> Version:
    return public_version(batch.packages[package])


def check_installed(batches: Mapping[str, Batch]) -> None:
    """A leg that fell back to older packages passes, and has not tested what it is there for."""
    versions = {leg: version_in(each, "diffusers") for leg, each in batches.items() if "diffusers" in each.packages}
    for leg in (NIGHTLY, NEWEST_DIFFUSERS):
        batch = batches.get(leg)
        if batch is None or batch.untested:
            continue
        if leg == NIGHTLY and not version_in(batch).is_devrelease:
            batch.untested = f"{leg} got torch {version_in(batch)}, which is no nightly. Check TORCH_NIGHTLY_INDEX."
        elif versions and versions.get(leg) != (newest := max(versions.values())):
            batch.untested = (
                f"{leg} got diffusers {versions.get(leg, 'not at all')}, and not {newest}. See its job's log."
            )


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
    legs = [leg["name"] for leg in json.loads(os.environ["LEGS"])]
    if os.environ["NIGHTLY_INDEX"]:
        legs.append(NIGHTLY)  # owed even if it was not planned
    by_leg = {leg: batch_of(leg) for leg in legs}
    check_installed(by_leg)
    batches = list(by_leg.values())
    table = grid.arrange(batches)
    where = "GPU runners" if os.environ["DEVICE"] == "cuda" else "hosted CPUs, as the variable GPU_RUNNER is not set"
    append(
        "GITHUB_STEP_SUMMARY",
        f"This run used {where}. {'' if NIGHTLY in legs else NO_NIGHTLY}\n\n{markdown.render(table)}",
    )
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

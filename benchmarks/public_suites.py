"""Other libraries' own tests must end the same way under `repros explain`. Run: python benchmarks/public_suites.py

The tests come from the sdist of the installed version. Those of torchmetrics and Lightning hold none.
"""

from __future__ import annotations

import argparse
import collections
import hashlib
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from measure import REPROS, ROOT, call
from pypi_simple import PyPISimple


@dataclass(frozen=True)
class Suite:
    name: str
    files: str  # each word names a file tests/test_WORD.py
    sample: dict[str, int]  # one in so many of the tests whose id has this pattern, or none for 0; the first fit counts
    needs: tuple[str, ...] = ()  # what the tests import, beyond the library's own dependencies


SUITES = [
    Suite(
        "timm",
        "optim layers layers_drop layers_pool task models",
        {
            "test_compiled|kron|capturable|cuda_graph": 0,  # minutes of compiling, or in need of CUDA
            r"test_optim_factory\[|test_optimizer_convergence|test_optimizer_foreach_parity": 5,
            r"test_model_backward(_fx)?\[2-(test_|mobilenetv[234]_.*0[35]|resnet1[048]|.*_(atto|femto|xxs)\b)": 1,
            "test_models.*(grad_checkpointing|attention_bias_gradients)": 1,
            "test_models": 0,
        },
    ),
    Suite(
        "peft",
        "custom_models",
        {
            "test_training_custom_models|test_only_params_are_updated|test_parameters_after_loading_model": 1,
            r"test_disable_adapters(_with_merging)?\[|TestFsdp2UnshardedParams": 1,
            "TestRequiresGrad|TestMultipleActiveAdapters": 2,
            "": 0,
        },
        needs=("datasets", "scikit-learn"),
    ),
    Suite(
        "accelerate",
        "accelerator cpu grad_sync hooks optimizer scheduler state_checkpointing",
        {},
        needs=("parameterized",),
    ),
]


def unpacked(name: str, folder: Path) -> Path:
    source = folder / f"{name}-{version(name)}"
    if not source.exists():
        with PyPISimple() as index, tempfile.TemporaryDirectory(dir=folder) as partial:
            files = index.get_project_page(name).packages
            sdist = next(each for each in files if (each.version, each.package_type) == (version(name), "sdist"))
            index.download_package(sdist, Path(partial, sdist.filename))
            with tarfile.open(Path(partial, sdist.filename)) as archive:
                archive.extractall(partial, filter="data")
            Path(partial, source.name, "tests/__init__.py").touch()  # peft's tests need it, and its sdist lacks it
            Path(partial, source.name).rename(source)
    return source


def run_tests(suite: Suite, source: Path, python: list[str], outcomes: Path) -> int:
    """pytest's output goes to a log beside `outcomes`."""
    packages = source / "needed-packages"
    if suite.needs and not packages.exists():
        call([sys.executable, "-m", "uv", "pip", "install", "--target", packages, *suite.needs])
    variables = os.environ | {
        "PUBLIC_SUITE": json.dumps({"sample": suite.sample, "packages": str(packages), "outcomes": str(outcomes)}),
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "benchmarks")]),
        "PYTHONHASHSEED": "0",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "TORCH_DEVICE": "cpu",  # timm's optimizer tests would ask for CUDA
        "HF_HUB_OFFLINE": "1",
    }
    tests = [f"tests/test_{word}.py" for word in suite.files.split()]
    command = [*python, "-m", "pytest", "-p", "public_suites_plugin", "-o", "addopts=", "--durations=20", *tests]
    outcomes.write_text("")
    with outcomes.with_suffix(".log").open("w") as log:
        return subprocess.run(command, cwd=source, env=variables, stdout=log, stderr=log).returncode


def read(outcomes: Path) -> dict[str, str]:
    """A test has several lines if it has subtests, or if its teardown fails."""
    lines = collections.defaultdict(list)
    for test, outcome in map(json.loads, outcomes.read_text().splitlines()):
        lines[test].append(outcome)
    return {test: ", then ".join(dict.fromkeys(each)) for test, each in lines.items()}


def plain_outcomes(suite: Suite, source: Path) -> dict[str, str]:
    """They are kept for as long as the selection and the versions stay the same."""
    versions = sys.version, *map(version, ["torch", "transformers", "pytest"])
    kept = source / f"plain-{hashlib.sha256(repr((suite, versions)).encode()).hexdigest()[:12]}.jsonl"
    if not kept.exists():
        partial = source / "plain.jsonl"
        if (code := run_tests(suite, source, [sys.executable], partial)) not in (0, 1):
            sys.exit(f"Without explain, pytest ended with {code}:\n{partial.with_suffix('.log').read_text()}")
        partial.rename(kept)
    return read(kept)


def print_counts(side: str, outcomes: dict[str, str]) -> None:
    counts = collections.Counter(outcomes.values()).most_common()
    print(f"{side}: {len(outcomes)} tests: " + ", ".join(f"{count} {outcome}" for outcome, count in counts), flush=True)


def print_explanation(explanation: dict) -> None:
    print(f"explain watched {explanation['steps']} steps")
    for group in ("findings", "warnings"):
        print(f"{group}: {len(explanation[group])}")
        for each in explanation[group]:
            places = (f"{place['role']} {Path(place['file']).name}:{place['line']}" for place in each["places"])
            print(f"  {each['kind']}: {', '.join(places)}")
    for note in explanation["notes"]:
        print(f"note: {note}")


def is_unchanged(suite: Suite, source: Path, plain: dict[str, str]) -> bool:
    outcomes, report = source / "watched.jsonl", source / "explanation.json"
    report.unlink(missing_ok=True)
    code = run_tests(suite, source, [*REPROS, "explain", "--json", str(report)], outcomes)
    watched = read(outcomes)
    print_counts("watched", watched)
    differences = [test for test in plain | watched if plain.get(test) != watched.get(test)]
    print(f"differences: {len(differences)}")
    for test in differences:
        print(f"  {test}: plain {plain.get(test, 'did not run')}, watched {watched.get(test, 'did not run')}")
    if code not in (0, 1):
        print(f"explain ended with {code}:\n{outcomes.with_suffix('.log').read_text()[-3000:]}")
        return False
    explanation = json.loads(report.read_bytes())
    print_explanation(explanation)
    return not differences and explanation["steps"] > 0  # a run that watched nothing proves nothing


def main() -> int:
    names = [suite.name for suite in SUITES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", default=names, help=f"of: {', '.join(names)}")
    parser.add_argument("--folder", type=Path, help="keep the sdists, plain results and logs here, and reuse them")
    parser.add_argument("--plain-only", action="store_true", help="only fill that folder")
    options = parser.parse_args()
    if unknown := sorted(set(options.suites) - set(names)):
        parser.error(f"there is no suite {unknown[0]}. Choose from: {', '.join(names)}")
    unchanged = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.folder or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        for suite in (suite for suite in SUITES if suite.name in options.suites):
            print(f"\n== {suite.name} {version(suite.name)}, torch {version('torch')}", flush=True)
            source = unpacked(suite.name, folder)
            plain = plain_outcomes(suite, source)
            print_counts("plain", plain)
            unchanged.append(options.plain_only or is_unchanged(suite, source, plain))
    return 0 if all(unchanged) else 1


if __name__ == "__main__":
    sys.exit(main())

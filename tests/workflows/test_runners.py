import re
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
WORKFLOWS = {path.name: yaml.safe_load(path.read_bytes()) for path in (ROOT / ".github/workflows").glob("*.yml")}
NEED_WRITE_ACCESS = {"push", "schedule", "workflow_dispatch", "workflow_call"}


def runners(workflow):
    """With those of the workflows that it calls."""
    for job in workflow["jobs"].values():
        yield from runners(WORKFLOWS[Path(job["uses"]).name]) if "uses" in job else [job["runs-on"]]


@pytest.mark.parametrize("name", sorted(WORKFLOWS))
def test_what_a_stranger_can_start_runs_on_hosted_machines_alone(name):
    events = set(WORKFLOWS[name][True])  # YAML reads `on` as a boolean
    assert events <= NEED_WRITE_ACCESS or set(runners(WORKFLOWS[name])) == {"ubuntu-24.04"}


def test_main_is_tested_on_a_gpu():
    on_push = [each for each in WORKFLOWS.values() if "push" in each[True]]
    assert any("GPU_RUNNER" in runner for each in on_push for runner in runners(each))


def test_every_part_of_the_script_has_a_job():
    parts = set(re.findall(r"^part_(\S+)\(\)", (ROOT / ".ci/run").read_text(), re.MULTILINE))
    assert set(WORKFLOWS["ci.yml"]["jobs"]["cpu"]["strategy"]["matrix"]["part"]) == parts - {"sweeps"}
    assert "sweeps" in WORKFLOWS["nightly.yml"]["jobs"]["own-tests"]["strategy"]["matrix"]["part"]

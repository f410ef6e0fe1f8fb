import shutil
from types import SimpleNamespace

import pytest

from repros.base.errors import NoAnswer
from repros.releases.environments.cache import Cache, disk_usage
from tests.host.variables import with_python_path
from tests.releases.opening import opened

pytestmark = pytest.mark.slow
MB = 10**6


@pytest.fixture(autouse=True)
def releases(index):
    for minor in range(3):
        index.add("torch", f"2.{minor}.0", "#" * MB)


def use(version, **options):
    with opened(version, **options) as environment:
        return environment.path


def kept():
    return [entry.notes["requirements"] for entry in Cache().entries()]


def test_the_least_recently_used_goes_first_and_its_download_with_it():
    for version in ("2.0.0", "2.1.0", "2.0.0"):
        use(version)
    budget = disk_usage(Cache().root) + 3.5 * MB  # an install is reckoned at four times its wheel
    use("2.2.0", cache_gb=budget / 1e9)
    assert kept() == [["torch==2.0.0"], ["torch==2.2.0"]]
    assert disk_usage(Cache().root) < budget - 3 * MB


def test_a_half_built_environment_is_built_anew():
    path = use("2.0.0")
    (path / "leftover").touch()
    assert (use("2.0.0") / "leftover").exists()
    (path / "repros.json").unlink()
    assert not (use("2.0.0") / "leftover").exists()


def test_free_space_is_checked_before_an_install(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=MB))
    with pytest.raises(NoAnswer, match="Free some space"):
        use("2.0.0")
    assert kept() == []


@pytest.mark.end_to_end("cache")
def test_clean_spares_what_is_in_use_and_what_is_not_ours(repros, cli):
    theirs = cli.write("cache/envs/theirs", "")
    use("2.0.0")
    with opened("2.1.0"):
        assert "2 environments" in repros("cache", "list").stdout
        assert "Kept 1 environment" in repros("cache", "clean").stdout
        assert kept() == [["torch==2.1.0"]]
    repros("cache", "clean")
    assert (disk_usage(Cache().root), theirs.exists()) == (0, True)


@pytest.mark.end_to_end("bisect", "matrix")
def test_two_commands_run_at_once_and_neither_imports_torch(cli):
    cli.write("shadow/torch.py", "raise SystemExit('torch was imported')")
    cli.variables = with_python_path(cli.variables, cli.folder / "shadow")
    subject = ["--", "python", "-c", "import torch; assert torch.__version__ < '2.1'"]
    commands = [cli.start("bisect", "--new", "2.1.0", *subject), cli.start("matrix", "--torch", "<2.2", *subject)]
    outputs = [command.communicate()[0] for command in commands]
    assert b"changed between torch 2.0.0 and 2.1.0" in outputs[0]
    assert b"2 environments on cpu: 1 clean, 1 surprise" in outputs[1]
    assert len(kept()) == 2

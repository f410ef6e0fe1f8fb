"""The package as a user gets it: built, and installed far from this checkout. Only its dependencies are borrowed."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from uv import find_uv_bin

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source):
    call(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=source)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    if shutil.which("git") is None:
        pytest.skip("needs git")
    settings = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "--message", "All of it"]):
        call("git", *settings, *words, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("way", [wheel, git_url])
def test_another_project_can_use_it(way, tmp_path):
    source, environment, project = (tmp_path / name for name in ("source", "environment", "project"))
    shutil.copytree(ROOT / "repros", source / "repros", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    venv.create(environment)
    python = environment / "bin/python"
    borrowed = [each for each in sys.path if each and not (Path(each) / "repros").exists()]
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(borrowed))
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "PYTHONPATH"))}
    variables |= {"CUDA_VISIBLE_DEVICES": "", "UV_CACHE_DIR": str(tmp_path / "cache")}
    offline = ["--no-config", "--no-index", "--no-deps", "--no-build-isolation"]
    call(find_uv_bin(), "pip", "install", "--python", python, *offline, way(source), env=variables)
    shutil.rmtree(source)

    project.mkdir()
    call(environment / "bin/repros", "new", "my-case", cwd=project, env=variables)
    (project / "test_project.py").write_text(f"""
import pytest, repros, torch

def test_it_is_the_installed_one():
    assert repros.__file__.startswith({str(environment)!r})

@pytest.mark.repros_case("my_case.py:reported")
def test_my_case(repros_result):
    assert repros_result.outcome == "reproduced"

@pytest.mark.xfail(raises=pytest.fail.Exception, strict=True)
def test_with_a_silent_fault():
    saved = torch.ones(2, requires_grad=True).exp()
    saved.data.add_(1)
    saved.sum().backward()
""")
    flags = ["--repros-explain", "--repros-cases", "-k", "test_project or (uniformer-dpe and failure-reported)"]
    printed = call(python, "-m", "pytest", *flags, "-v", cwd=project, env=variables)
    assert "test_my_case[failure-reported-fp32] PASSED" in printed
    assert "repros::uniformer-dpe[failure-reported-fp32] PASSED" in printed
    assert "test_with_a_silent_fault XFAIL" in printed

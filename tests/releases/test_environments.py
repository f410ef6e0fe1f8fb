"""Real uv against the local index."""

import os
import platform
import subprocess
import sys

import pytest

from repros.base.errors import NoAnswer
from repros.harness.case import Package
from repros.releases.environments import Environments, Options, pythons
from repros.releases.environments.device import Device
from tests.releases.opening import contents, opened

pytestmark = pytest.mark.slow


def test_companions_are_of_the_releases_day_unless_the_user_named_them(index):
    index.add("torch", "2.0.0", date="2023-01-01")
    for name in ("numpy", "timm", "helper"):
        index.add(name, "1.0", date="2022-01-01")
        index.add(name, "2.0", date="2025-01-01", requires=["helper>=2"] * (name == "timm"))
    index.add("diffusers", "1.0", date="2025-01-01")
    needs = [Package("timm"), Package("diffusers")]
    assert contents("2.0.0", needs) == {"torch": "2.0.0", "numpy": "1.0", "timm": "1.0"}
    assert contents("2.0.0", needs, named=["timm"]) == {
        "torch": "2.0.0",
        "numpy": "1.0",
        "timm": "2.0",
        "helper": "2.0",
    }


def test_a_dated_pre_release_gets_its_own_companion(index):
    for day in ("01", "02"):
        version = f"2.9.0.dev202501{day}"
        index.add("torch", version, date=f"2025-01-{day}")
        index.add("torchvision", f"0.24.0.dev202501{day}", date=f"2025-01-{day}", requires=[f"torch=={version}"])
    found = contents("2.9.0.dev20250101", [Package("torchvision")], pre=True)
    assert found == {"torch": "2.9.0.dev20250101", "torchvision": "0.24.0.dev20250101"}


def test_the_python_suits_the_companions_too(index):
    uv = Environments(Options()).cache.uv
    other = next((p for p in pythons.candidates(uv) if p.minor != sys.version_info[:2] and "/" in p.request), None)
    if other is None:
        pytest.skip("needs a second Python of 3.10 or later")
    index.add("torch", "2.0.0")
    index.add("torchvision", "0.15.0", tag=f"cp3{other.minor[1]}-none-any")
    with opened("2.0.0", [Package("torchvision")]) as environment:
        assert environment.python.startswith(f"3.{other.minor[1]}.")


@pytest.mark.parametrize(
    ("wheel", "cause"),
    [
        ({"source": None}, "does not install"),
        ({"requires": ["absent"]}, "does not resolve"),
        ({"tag": "cp27-none-any"}, "no Python at hand has a wheel"),
        ({"source": "__version__ = '1.0'"}, "gives version 1.0, not 2.0.0"),
        ({"source": "raise OSError('libcudnn.so')"}, "does not import: OSError: libcudnn.so"),
        ({"source": "import os; os._exit(4)"}, "importing it crashed"),
        ({"source": "raise ImportError('libtorch_cpu.so: cannot enable executable stack')"}, "glibc 2.41 and later"),
    ],
)
def test_a_release_that_cannot_be_used_is_untestable_with_its_cause(index, wheel, cause):
    index.add("torch", "2.0.0", **wheel)
    with pytest.raises(NoAnswer, match=cause):
        contents("2.0.0")


def test_a_release_with_no_kernel_for_the_gpu_does_not_fall_back(index):
    index.add("torch", "2.0.0", "def ones(*shape, device): raise RuntimeError('no kernel image')")
    assert contents("2.0.0") == {"torch": "2.0.0"}
    with pytest.raises(NoAnswer, match="cannot run a kernel on this GPU: no kernel image"):
        contents("2.0.0", device=Device("cuda", "a card"))


def test_nothing_of_the_callers_leaks_in(index, cli, monkeypatch):
    index.add("torch", "2.0.0")
    monkeypatch.setenv("PYTHONPATH", str(cli.write("elsewhere/stray.py", "").parent), prepend=os.pathsep)
    look = "from importlib.util import find_spec as f; print([n for n in ('torch', 'stray', 'pytest') if f(n)])"
    with opened("2.0.0") as environment:
        assert subprocess.check_output(["python", "-c", look], env=environment.variables) == b"['torch']\n"
    cli.write("torch/__init__.py", "")  # as in a checkout of PyTorch
    with pytest.raises(NoAnswer, match="Run from another folder"):
        contents("2.0.0")


def test_an_amd_card_is_not_passed_over_in_silence(index, repros, cli, monkeypatch):
    index.add("torch", "2.0.0")
    monkeypatch.setattr("repros.releases.environments.device.AMD_DRIVER", cli.write("kfd", ""))
    done = repros("matrix", "--torch", "latest", "--", "true")
    assert "has an AMD GPU" in done.stdout
    assert "has an AMD GPU" in done.json["runs"][0]["warnings"][0]
    assert "AMD" not in repros("matrix", "--torch", "latest", "--device", "cpu", "--", "true").stdout


def test_a_bisection_gives_each_warning_once(history, repros, cli, monkeypatch):
    history("pass", "pass")
    monkeypatch.setattr("repros.releases.environments.device.AMD_DRIVER", cli.write("kfd", ""))
    done = repros("bisect", "--", "true")
    assert (done.stdout.count("has an AMD GPU"), len(done.json["warnings"])) == (1, 1)


@pytest.mark.parametrize("request_", [sys.executable, "{}.{}".format(*sys.version_info), platform.python_version()])
def test_a_python_is_named_by_its_path_or_version(index, request_):
    index.add("torch", "2.0.0")
    with opened("2.0.0", python=request_) as environment:
        assert environment.python.startswith("{}.{}.".format(*sys.version_info))


@pytest.mark.parametrize("request_", ["3.9", "3.99", "true", "absent"])
def test_what_is_no_usable_python_is_a_wrong_call(index, repros, request_):
    done = repros("matrix", "--torch", "latest", "--python", request_, "--", "true")
    assert (done.returncode, "is not a Python 3.10 or later" in done.stdout) == (2, True)


def test_an_environment_that_a_command_has_changed_is_built_anew(index):
    index.add("torch", "2.0.0")
    with opened("2.0.0") as environment:
        (info,) = environment.path.glob("lib/*/site-packages/torch-*.dist-info")
        info.rename(info.with_name("torch-2.5.0.dist-info"))
    with pytest.raises(NoAnswer, match=r"holds torch 2\.5\.0"):
        contents("2.0.0")
    assert contents("2.0.0") == {"torch": "2.0.0"}


def test_the_next_environment_is_built_while_the_subject_runs(index, repros, cli):
    for version in ("2.0.0", "2.1.0"):
        index.add("torch", version)
    both = f"[ $(ls {cli.folder}/cache/repros-store/envs/*/repros.json | wc -l) = 2 ]"
    done = repros(
        "matrix", "--torch", "minors", "--timeout", "120", "--", "sh", "-c", f"until {both}; do sleep 0.05; done"
    )
    assert done.returncode == 0

"""Real uv against indexes that behave as PyTorch's, a company's and a mirror do, under a user's own settings."""

from pathlib import Path

import pytest

from repros.harness.case import Package
from repros.releases.environments import Environments, Options
from tests.releases.opening import contents, opened

pytestmark = pytest.mark.slow

NEEDS = [Package("torchvision"), Package("diffusers")]


@pytest.fixture
def numpys(index):
    index.add("numpy", "1.0", date="2022-01-01")
    index.add("numpy", "2.0", date="2025-01-01")


def installed(version, needs=(), **options):
    with opened(version, needs, **options) as environment:
        return environment.distributions, " ".join(environment.warnings)


def test_dates_are_read_from_html(numpys, another_index):
    pytorch = another_index(html=True, missing=403, path="whl/cpu")
    pytorch.add("torch", "2.0.1+cpu", date="2023-05-08")
    pytorch.add("numpy", "2.0", date=None)
    assert installed("2.0.1", indexes=[pytorch.url]) == ({"torch": "2.0.1+cpu", "numpy": "1.0"}, "")


def test_a_mirror_with_no_dates_borrows_the_default_indexs(index, numpys, another_index):
    index.add("torch", "2.0.1", date="2023-05-08")
    mirror = another_index(html=True)
    for name, version in (("torch", "2.0.1+mine"), ("numpy", "1.0"), ("numpy", "2.0")):
        mirror.add(name, version, date=None)
    assert installed("2.0.1", indexes=[mirror.url]) == ({"torch": "2.0.1+mine", "numpy": "1.0"}, "")


def test_a_late_copy_on_pytorchs_index_gets_the_earlier_date(index, numpys, another_index):
    pytorch = another_index(html=True, missing=403, path="whl/cpu")
    for name, version in (("torch", "2.0.1"), ("torchvision", "0.15.2")):
        index.add(name, version, date="2023-05-08")
    pytorch.add("torch", "2.0.1+cpu", date="2025-06-01", requires=["pytorch-triton==2.0.0+git1"])
    pytorch.add("torchvision", "0.15.2+cpu", date="2025-06-01", requires=["torch==2.0.1"])
    pytorch.add("pytorch-triton", "2.0.0+git1", date="2025-06-01")
    index.add("pytorch-triton", "0.0.1")
    assert installed("2.0.1", [Package("torchvision")], indexes=[pytorch.url]) == (
        {"torch": "2.0.1+cpu", "torchvision": "0.15.2+cpu", "pytorch-triton": "2.0.0+git1", "numpy": "1.0"},
        "",
    )


def test_a_mirrors_late_copies_get_the_earlier_dates_and_hide_no_dependency(index, numpys, another_index):
    index.add("torch", "2.0.1", date="2023-05-08")
    mirror = another_index(password="s3cret")
    for name, version in (("torch", "2.0.1+mine"), ("numpy", "1.0"), ("numpy", "2.0"), ("sympy", "1.0")):
        mirror.add(name, version, date="2025-06-01", requires=["sympy"] * (name == "torch"))
    found = installed("2.0.1", indexes=[mirror.url.replace("://", "://me:s3cret@")])
    assert found == ({"torch": "2.0.1+mine", "numpy": "1.0", "sympy": "1.0"}, "")


def test_a_nightly_is_no_later_than_the_day_in_its_version(numpys, another_index):
    pytorch = another_index(html=True, missing=403)
    pytorch.add("torch", "2.3.0.dev20240102+cpu", date="2025-06-01")
    assert contents("latest", indexes=[pytorch.url], pre=True)["numpy"] == "1.0"


def test_with_no_dates_at_all_there_is_a_warning(index, repros):
    index.html = True
    for name, version in (("torch", "2.0.1"), ("torch", "2.1.0"), ("numpy", "2.0")):
        index.add(name, version, date=None)
    for command in (["matrix", "--torch", "2.0.1"], ["bisect"]):
        assert "No index has a date for torch 2.0.1, so it got today's numpy" in repros(*command, "--", "true").stdout


@pytest.mark.parametrize("version", ["2.0", "3.0"], ids=["too new", "unknown"])
def test_an_undated_extra_index_does_not_break_resolution(index, numpys, another_index, version):
    index.add("torch", "2.0.1", date="2023-05-08", requires=["sympy"])
    extra = another_index(html=True)
    extra.add("numpy", version, date=None)
    extra.add("sympy", "1.0", date=None)
    found, warning = installed("2.0.1", indexes=[extra.url])
    assert found == {"torch": "2.0.1", "numpy": version, "sympy": "1.0"}
    assert "No numpy on the index is dated to the day of torch 2.0.1" in warning


@pytest.fixture
def nightly(index, another_index):
    """`publish(day, torchvisions_torch)` adds a day's torch, and a torchvision built on that of the given day."""
    index.add("torch", "2.8.0")
    index.add("torchvision", "0.23.0", requires=["torch==2.8.0"])
    index.add("torchvision", "0.2.2")
    index.add("pytorch-triton", "0.0.1")
    index.add("nvidia-nccl", "1.0")
    for hub, diffusers in (("0.30", "0.36.0"), ("1.0", "0.40.0")):
        index.add("huggingface-hub", hub)
        index.add("diffusers", diffusers, requires=[f"huggingface-hub>={hub}"])
    pytorch = another_index(html=True, missing=403)
    pytorch.add("huggingface-hub", "0.30", date=None)
    pytorch.add("pytorch-triton", "3.5.0+git1")
    pytorch.add("nvidia-nccl", "2.0", date=None)

    def publish(day, torchvisions_torch=None):
        requires = ["pytorch-triton==3.5.0+git1", "nvidia-nccl==2.0"]
        pytorch.add("torch", f"2.9.0.dev2025010{day}+cpu", date=f"2025-01-0{day}", requires=requires)
        if torchvisions_torch:
            pin = f"torch==2.9.0.dev2025010{torchvisions_torch}"
            pytorch.add("torchvision", f"0.24.0.dev2025010{day}+cpu", date=f"2025-01-0{day}", requires=[pin])
        return {"indexes": [pytorch.url], "pre": True}

    return publish


def test_only_torchs_own_packages_come_from_its_index(nightly):
    assert contents("latest", NEEDS, **nightly(1, 1)) == {
        "torch": "2.9.0.dev20250101+cpu",
        "torchvision": "0.24.0.dev20250101+cpu",
        "pytorch-triton": "3.5.0+git1",
        "nvidia-nccl": "2.0",
        "diffusers": "0.40.0",
        "huggingface-hub": "1.0",
    }


@pytest.mark.parametrize("how", ["--index", "UV_INDEX"])
def test_a_backend_does_not_take_a_nightly_from_another_index(nightly, monkeypatch, how):
    options = nightly(1, 1)
    if how == "UV_INDEX":
        monkeypatch.setenv("UV_INDEX", *options.pop("indexes"))
    environments = Environments(Options(torch_backend="cu126", **options))
    recipe = environments.recipe(environments.one_torch("latest"))
    assert recipe.uv_options == []
    with environments.open(recipe.subject) as environment:
        assert environment.distributions["torch"] == "2.9.0.dev20250101+cpu"
        assert "The torch backend cu126 is not used" in environment.warnings[0]


def test_the_backends_warning_is_only_for_the_release_that_it_concerns(index):
    for version in ("2.8.0", "2.9.0rc1"):
        index.add("torch", version)
    environments = Environments(Options(torch_backend="cu126", pre=True))
    candidate, stable = (environments.recipe(environments.one_torch(each)) for each in ("2.9.0rc1", "2.8.0"))
    assert (len(candidate.warnings), stable.warnings, environments.warnings) == (1, (), [])


@pytest.mark.parametrize(("package", "options"), [("torch", []), ("mine", ["--torch-backend", "cpu"])])
def test_a_backend_gives_way_only_to_an_index_that_has_torch(index, another_index, package, options):
    index.add("torch", "2.0.0")
    private = another_index()
    private.add(package, "2.0.0+mine")
    environments = Environments(Options(indexes=[private.url], torch_backend="cpu"))
    assert environments.recipe(environments.one_torch("2.0.0")).uv_options == options


@pytest.mark.parametrize("torchvisions_torch", [None, 1], ids=["none yet", "built on the day before"])
def test_the_latest_nightly_is_the_newest_with_a_torchvision(nightly, repros, torchvisions_torch):
    nightly(1, 1)
    options = nightly(2, torchvisions_torch)
    assert contents("latest", NEEDS, **options)["torch"] == "2.9.0.dev20250101+cpu"
    by_name = repros(
        "matrix",
        "--torch",
        "2.9.0.dev20250102",
        "--pre",
        "--index",
        *options["indexes"],
        "uniformer-dpe",
        "poseguider-batchnorm",
    )
    assert "untested: it does not resolve" in by_name.stdout  # and does not settle for torchvision 0.2


def test_a_private_index_still_comes_first_and_a_library_held_back_is_told(nightly, another_index):
    private = another_index()
    private.add("huggingface-hub", "0.30")
    found, warning = installed("2.8.0", NEEDS, indexes=[private.url])
    assert found["diffusers"] == "0.36.0"
    assert "diffusers 0.36.0 was installed, not 0.40.0" in warning


def test_a_private_index_that_refuses_is_not_passed_over(index, another_index, repros):
    for name in ("torch", "corp"):
        index.add(name, "2.0.0")
    done = repros(
        "matrix", "--torch", "latest", "--index", another_index(missing=403).url, "--with", "corp", "--", "true"
    )
    assert (done.returncode, done.json["runs"][0]["results"]) == (3, [])


def test_pips_extra_index_adds_its_releases_and_hides_none(index, another_index, repros, monkeypatch):
    extra, gone = another_index(), another_index()
    gone.stop()
    index.add("torch", "2.0.0")
    extra.add("torch", "2.1.0", requires=["mine>=2"])
    index.add("mine", "1.0")
    extra.add("mine", "2.0")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{extra.url} {gone.url} /absent")
    done = repros("matrix", "--torch", "minors", "--", "true")
    assert (done.returncode, [run["label"] for run in done.json["runs"]]) == (0, ["2.0.0", "2.1.0"])
    assert "Going on without an extra index" in done.stdout


@pytest.mark.parametrize("place", ["uv.toml", "pyproject.toml", "variables"])
def test_the_users_own_uv_settings_do_not_leak_in(index, numpys, cli, monkeypatch, elsewhere, place):
    index.add("torch", "2.0.0", date="2025-02-01")
    index.add("helper", "1.0", date="2025-02-01")
    monkeypatch.delenv("UV_NO_CONFIG")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(elsewhere))
    settings = 'exclude-newer = "2023-01-01"\nlink-mode = "symlink"\nconstraint-dependencies = ["numpy<2"]\n'
    if place == "variables":
        monkeypatch.setenv("UV_RESOLUTION", "lowest")
    else:  # in a folder that the cache lies in
        cli.write(place, settings if place == "uv.toml" else f"[project]\nname='p'\nversion='1'\n[tool.uv]\n{settings}")
    with opened("2.0.0", named=["helper"]) as environment:
        assert environment.distributions == {"torch": "2.0.0", "numpy": "2.0", "helper": "1.0"}
        (module,) = environment.path.glob("lib/*/site-packages/numpy/__init__.py")
    assert (module.is_symlink(), module.stat().st_nlink) == (False, 2)


@pytest.mark.parametrize("how", ["uv.toml", "UV_INDEX", "in the URL"])
def test_credentials_reach_the_index_and_nothing_that_is_kept(index, another_index, repros, cli, monkeypatch, how):
    private = another_index(html=True, missing=403, path="whl/cpu", password="s3cret")
    private.add("torch", "2.0.0+cpu")
    flags = ["--index", private.url.replace("://", "://me:s3cret@")] if how == "in the URL" else []
    if how == "uv.toml":
        monkeypatch.setenv(
            "UV_CONFIG_FILE", str(cli.write("uv.toml", f'index = [{{name = "my-corp", url = "{private.url}"}}]'))
        )
    elif how == "UV_INDEX":
        monkeypatch.setenv("UV_INDEX", f"my-corp={private.url}")
    monkeypatch.setenv("UV_INDEX_MY_CORP_USERNAME", "me")
    monkeypatch.setenv("UV_INDEX_MY_CORP_PASSWORD", "s3cret")
    done = repros("matrix", "--torch", "latest", *flags, "--", "python", "-c", "import torch")
    assert (done.returncode, done.json["runs"][0]["packages"]) == (0, {"torch": "2.0.0+cpu"})
    assert "s3cret" not in done.stdout
    assert not [path for path in Path(cli.folder).rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]

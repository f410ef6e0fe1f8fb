"""Which index is read, and which of its releases a user's words choose."""

import pytest

from repros.base.errors import WrongCall
from repros.releases.environments.indexes import pages, settings

NIGHTLIES = ["2.11.0.dev20250101", "2.11.0.dev20250102"]


@pytest.fixture
def stocked(index):
    for version in ["1.10.0", "2.4.0", "2.4.1", "2.9.0", "2.10.0", *NIGHTLIES]:
        index.add("torch", version)
    index.add("torch", "2.9.1", yanked=True)
    return index


@pytest.mark.parametrize(
    ("arguments", "chosen"),
    [
        (["minors"], ["2.4.1", "2.9.0", "2.10.0"]),
        (["latest"], ["2.10.0"]),
        (["latest", "--pre"], NIGHTLIES[1:]),
        ([">= 2.9"], ["2.9.0", "2.10.0"]),
        (["2.4.*"], ["2.4.0", "2.4.1"]),
        (["minors,<2.10,2.4.0"], ["2.4.0", "2.4.1", "2.9.0"]),
        (["2.10 2.9.1+cpu,2.10.0"], ["2.9.1", "2.10.0"]),
    ],
)
@pytest.mark.end_to_end("releases")
def test_choosing_releases(stocked, repros, arguments, chosen):
    assert repros("releases", "--torch", *arguments).stdout.split() == chosen


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2.5.0", "The nearest are 2.4.0, 2.4.1, 2.9.0, 2.9.1"),
        ("newest", "is not a version"),
        (">=x", "is not a version specifier"),
        (">2.10", "or add --pre"),
    ],
)
def test_a_wrong_choice_says_what_there_is(stocked, repros, text, message):
    done = repros("releases", "--torch", text)
    assert done.returncode == 2
    assert message in done.stdout


def test_an_index_that_is_down_is_no_answer_and_keeps_its_password(index, repros):
    index.stop()
    done = repros("matrix", "--torch", "latest", "--index", index.url.replace("://", "://me:secret@"))
    assert done.returncode == 3
    assert f"Cannot read torch from the index {index.url}" in done.stdout
    assert "secret" not in done.stdout


def test_a_hiccup_of_the_index_is_retried(stocked, repros):
    stocked.hiccups = 2
    assert repros("releases", "--torch", "latest").stdout.split() == ["2.10.0"]


def test_a_page_over_the_limit_is_refused(stocked, repros, monkeypatch):
    monkeypatch.setattr(pages, "PAGE_LIMIT", 100)
    assert "over the limit" in repros("releases").stdout


@pytest.fixture
def unconfigured(index, monkeypatch, cli):
    for name in ("UV_DEFAULT_INDEX", "UV_NO_CONFIG", "PIP_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(cli.folder / "pip.conf"))
    monkeypatch.setenv("UV_CONFIG_FILE", str(cli.write("uv.toml", "")))


def index_urls(given=()):
    found = settings.read(given)
    return tuple(each.url for each in (*found.first, *found.pooled))


def test_pips_standing_extras_count_where_its_file_is_in_force(unconfigured, cli, monkeypatch):
    cli.write("pip.conf", "[global]\nindex-url = https://pip.example\nextra-index-url = https://more.example")
    assert index_urls() == ("https://pip.example", "https://more.example")
    monkeypatch.setenv("UV_DEFAULT_INDEX", "https://env.example")
    assert index_urls() == ("https://env.example",)


def test_the_strongest_setting_names_the_index(unconfigured, cli, monkeypatch):
    text = "[global]\r\nindex-url = https://pip.example\r\nextra-index-url = /absent\r\n"  # and not the host's
    (cli.folder / "pip.conf").write_text(text, encoding="utf-16")
    assert index_urls() == ("https://pip.example",)
    cli.write("uv.toml", 'index = [{url = "https://extra.example"}, {url = "https://uv.example", default = true}]')
    assert index_urls() == ("https://extra.example", "https://uv.example")
    monkeypatch.setenv("UV_DEFAULT_INDEX", "https://env.example")
    assert index_urls(["https://a.example"]) == ("https://a.example", "https://extra.example", "https://env.example")


@pytest.mark.parametrize("name", ["uv.toml", "pip.conf"])
def test_a_broken_setting_names_its_file(unconfigured, cli, name):
    cli.write(name, "not = = settings")
    with pytest.raises(WrongCall, match=name):
        index_urls()

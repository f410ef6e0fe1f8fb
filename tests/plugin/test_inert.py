"""Every pytest in an environment loads the plugin, so unasked it must change nothing."""

import pytest


def test_it_imports_nothing_heavy_and_says_nothing(project, run):
    project.makepyfile("""
        import os, subprocess, sys

        def test_it(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("repros.pytest_plugin")
            assert not {"torch", "numpy", "typer", "rich", "requests", "repros.watch.session"} & set(sys.modules)
            assert not {"repros.harness", "repros.suite.results", "repros.suite.catalog"} & set(sys.modules)
            assert "REPROS_EXPLAIN" not in os.environ
            assert not hasattr(subprocess.Popen._execute_child, "__wrapped__")
    """)
    done = run("-q", "-W", "error")
    assert done.outcomes == {"test_it": "passed"}
    assert "repros" not in done.text.replace(str(project.path), "")


@pytest.mark.parametrize(
    ("tests", "status"),
    [("", 5), ("def test_it(): pytest.skip('no')", 0), ("def test_it(): assert False", 1), ("def test_it(): pass", 0)],
)
def test_the_exit_status_is_pytests_own(tests, status, project, run):
    project.makepyfile(f"import pytest\n{tests}")
    assert run().ret == status


def test_a_project_keeps_the_short_names_for_itself(project, run):
    project.makeconftest("""
        import pytest

        def pytest_addoption(parser):
            for name in "device size json explain torch with index pre processes candidates cases".split():
                parser.addoption(f"--{name}")

        @pytest.fixture
        def result(pytestconfig):
            return pytestconfig.getoption("device")
    """)
    project.makeini("[pytest]\nmarkers =\n  case\n  candidate")
    project.makepyfile("""
        import pytest

        @pytest.mark.case("theirs")
        @pytest.mark.candidate
        def test_it(result):
            assert result == "tpu"
    """)
    assert run("--device=tpu", "--strict-markers").outcomes == {"test_it": "passed"}


def test_every_name_is_our_own(run, monkeypatch):
    def offered():
        lines = [line for option in ("--help", "--markers", "--fixtures") for line in run(option).outlines]
        return {line.split()[0] for line in lines if line.startswith(("  --", "@")) or " -- " in line}

    with_ours = offered()
    monkeypatch.setenv("PYTEST_PLUGINS", "xdist.plugin")
    ours = with_ours - offered()
    assert {"--repros-explain", "--repros-cases", "repros_result"} < ours
    assert [name for name in ours if not name.startswith(("--repros-", "@pytest.mark.repros_", "repros_"))] == []


@pytest.mark.parametrize("flags", [(), ("--repros-explain",)])
def test_the_projects_own_workers_and_scheduler_stay(flags, project, run):
    project.makeconftest("def pytest_xdist_auto_num_workers(): return 3")
    project.makepyfile("def test_it(): pass")
    done = run("-n", "auto", "-v", *flags)
    assert done.ret == 0
    done.stdout.fnmatch_lines(["3 workers*", "scheduling tests via LoadScheduling"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--repros-ignore=overwritten"], "need --repros-explain"),
        (["--repros-with=timm"], "need --repros-torch VERSION"),
        (["--repros-explain", "--repros-ignore=overwriten"], "overwriten"),
        (["--repros-explain", "--repros-closely=soon"], "soon"),
        (["--repros-cases", "--repros-setup-timeout=-1"], "above 0"),
        (["--repros-cases", "--repros-json=/dev/null/results.json"], "results.json"),
    ],
)
def test_a_wrong_call_ends_the_run_with_its_cause(flags, cause, run):
    done = run(*flags)
    assert done.ret == pytest.ExitCode.USAGE_ERROR
    assert cause in done.text
    assert "Traceback" not in done.text

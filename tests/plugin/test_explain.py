"""`pytest --repros-explain`, in somebody else's project."""

import pytest

pytestmark = pytest.mark.slow

MODEL = """
    import torch
    from torch.utils.checkpoint import checkpoint

    def block(x):
        gate = x.sigmoid()  # SAVED
        gate *= 2  # FAULT
        return gate.sin()

    def ones():
        return torch.ones(2, requires_grad=True)

    def silent():
        checkpoint(block, ones(), use_reentrant=False).sum().backward()

    def loud():
        block(ones()).sum().backward()

    def sound():
        ones().sigmoid().sum().backward()

    def doubtful():
        checkpoint(torch.nn.BatchNorm1d(2), torch.randn(4, 2, requires_grad=True), use_reentrant=False).sum().backward()
"""

# A test's name says how it must end.
TESTS = """
    import multiprocessing, subprocess, sys, threading, unittest
    import pytest, torch
    from model import doubtful, loud, ones, silent, sound

    def test_fails_in_silence(): silent()
    def test_sound_between(): sound()
    def test_fails_at_the_same_line(): silent()
    def test_fails_loudly(): loud()
    def test_without_training(): pass

    def test_expects_the_error():
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loud()

    def test_expects_anomaly_modes_error():
        with pytest.raises(RuntimeError, match="returned nan"), torch.autograd.set_detect_anomaly(True):
            (-ones()).sqrt().sum().backward()

    def test_fails_in_silence_after_an_expected_error():
        test_expects_the_error()
        silent()

    def test_fails_for_its_own_reason_too():
        silent()
        assert "its own" == "reason"

    @pytest.fixture
    def trained(): silent()
    def test_fails_in_its_fixture(trained): pass

    @pytest.fixture(scope="module")
    def shared():
        silent()
        return object()
    def test_fails_in_a_shared_fixture(shared): pass
    def test_beside_a_shared_fixture(): sound()
    def test_fails_in_the_same_shared_fixture(shared): sound()

    class TestOverriding:
        @pytest.fixture
        def shared(self): return object()
        def test_another_fixture_of_that_name(self, shared): sound()

    def test_fails_on_a_thread():
        (thread := threading.Thread(target=silent)).start()
        thread.join()

    def test_fails_in_a_fork():
        (process := multiprocessing.get_context("fork").Process(target=silent)).start()
        process.join()

    def test_fails_in_a_child():
        subprocess.run([sys.executable, "-c", "import model; model.silent()"], check=True)

    @pytest.mark.repros_allow("overwritten")
    def test_allowed(): silent()

    @pytest.mark.repros_allow
    def test_all_allowed(): silent()

    @pytest.mark.repros_allow("non-finite", "no-gradient")
    def test_fails_with_others_allowed(): silent()

    def test_with_a_warning(): doubtful()

    def test_transform(): torch.func.grad(lambda x: x.sin().sum())(torch.ones(2))

    def test_gradcheck():
        assert torch.autograd.gradgradcheck(torch.sin, torch.ones(2, dtype=torch.double, requires_grad=True))

    class Old(unittest.TestCase):
        def test_fails_under_unittest(self): silent()
        def test_fails_loudly_under_unittest(self): loud()
        def test_expects_under_unittest(self): self.assertRaises(RuntimeError, loud)
"""


@pytest.mark.parametrize("workers", [pytest.param("0", marks=pytest.mark.end_to_end("--repros-explain")), "2"])
def test_just_the_tests_that_hold_a_fault_fail(workers, project, run, subtests):
    project.makepyfile(model=MODEL, test_model=TESTS)
    done = run("--repros-explain", "-n", workers, "--strict-markers", "-W", "error::UserWarning:model")
    assert (done.ret, len(done.outcomes)) == (1, TESTS.count("def test_"))
    for name, outcome in done.outcomes.items():
        with subtests.test(name):
            assert outcome == ("failure" if "fails" in name else "passed"), done.reports.get(name)
            if outcome == "failure":
                assert "overwritten: backward read a saved tensor" in done.messages[name].splitlines()[0]
                assert "gate *= 2  # FAULT" in done.messages[name]
    assert "assert 'its own' == 'reason'" in done.reports["test_fails_for_its_own_reason_too"]
    assert "modified by an inplace operation" in done.reports["test_fails_loudly"]
    done.stdout.fnmatch_lines(
        ["*warnings summary*", "test_model.py::test_with_a_warning", "*ReprosWarning: recompute*"]
    )
    done.stdout.fnmatch_lines(
        [
            f"* tests ran a backward, and {TESTS.count('def test_fails')} failed with a fault.",
            "1 test went unwatched, by repros_allow.",
            "Expected, caught or skipped by the test: overwritten*",
            "  in *test_model.py::test_expects_the_error*",
            "Allowed: overwritten*",
            "  in test_model.py::test_allowed",
            "Note: *torch.func*",
            "  in test_model.py::test_transform",
        ]
    )


def test_the_usual_ways_to_end_a_test_still_work(project, run):
    project.makepyfile(
        model=MODEL,
        test_model="""
        import os, pytest, torch
        from model import doubtful, loud, silent, sound

        BEFORE = os.environ["PYTHONPATH"], os._exit, torch.optim.Optimizer.__init__

        @pytest.mark.xfail(strict=True)
        def test_known(): silent()

        def test_skips():
            silent()
            pytest.skip("not here")

        @pytest.fixture
        def broken(): loud()
        def test_setup(broken): pass

        @pytest.fixture(scope="module")
        def shared(): loud()
        def test_shared_setup(shared): pass

        def test_parts(subtests):
            with subtests.test(): sound()
            with subtests.test(): silent()

        def test_a_warning_is_no_error(): doubtful()

        @pytest.mark.repros_allow("overwriten")
        def test_typo(): pass

        @pytest.mark.repros_allow(kinds="non-finite")
        def test_keyword(): silent()

        @pytest.fixture
        def guard():
            before = dict(os.environ, PYTEST_CURRENT_TEST="")
            yield
            assert dict(os.environ, PYTEST_CURRENT_TEST="") == before

        def test_saves_and_restores(guard, monkeypatch):
            monkeypatch.setenv("PYTHONPATH", "/theirs", prepend=":")
            monkeypatch.setattr(os, "_exit", print)
            monkeypatch.setattr(torch.optim.Optimizer, "__init__", print)

        @pytest.mark.repros_allow
        def test_nothing_is_left_behind():
            assert "REPROS_EXPLAIN" not in os.environ
            assert (os.environ["PYTHONPATH"], os._exit, torch.optim.Optimizer.__init__) == BEFORE
            torch.ones(2, requires_grad=True).exp().grad_fn._raw_saved_result.register_hooks(lambda x: x, lambda x: x)
        """,
    )
    done = run("--repros-explain", "-W", "error::UserWarning")
    assert done.outcomes == {
        "test_known": "skipped",
        "test_skips": "skipped",
        "test_setup": "error",
        "test_shared_setup": "error",
        "test_parts": "failure",
        "test_a_warning_is_no_error": "passed",
        "test_typo": "error",
        "test_keyword": "error",
        "test_saves_and_restores": "passed",
        "test_nothing_is_left_behind": "passed",
    }
    assert "gate *= 2  # FAULT" in done.messages["test_setup"]
    assert "gate *= 2  # FAULT" in done.messages["test_shared_setup"]
    assert "overwriten" in done.messages["test_typo"]


def test_a_nan_fails_a_test_only_if_it_harms_the_training(project, run):
    project.makepyfile("""
        import torch

        def after_a_nan():
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            (loss := model(torch.ones(2)).mul(0).log().mul(0).sum()).backward()
            return loss, optimizer

        def test_a_loss_passes_it_on(): assert after_a_nan()[0].isnan()
        def test_a_loss_should_not(): assert after_a_nan()[0].isfinite()
        def test_it_reaches_the_weights(): after_a_nan()[1].step()

        def test_an_empty_batch():
            for _ in range(3):
                torch.nn.Linear(2, 1)(torch.ones(0, 2)).mean().backward()
    """)
    done = run("--repros-explain")
    assert set(done.messages) == {"test_a_loss_should_not", "test_it_reaches_the_weights"}
    assert all("non-finite: a NaN or inf" in each for each in done.messages.values())
    done.stdout.fnmatch_lines(["*::test_a_loss_passes_it_on", "*ReprosWarning: non-finite*"])


def test_a_child_that_escapes_earns_no_all_clear(project, run):
    project.makepyfile("""
        import os, subprocess, sys, pytest, torch

        PROGRAM = "import sys, torch; print(flush=True); sys.stdin.read()"

        @pytest.fixture(scope="module")
        def server():
            with subprocess.Popen([sys.executable, "-c", PROGRAM], stdin=-1, stdout=-1) as process:
                yield process.stdout.readline()

        def test_with_a_server(server): pass

        def test_it():
            torch.ones(1, requires_grad=True).backward()
            os.system(f"env -u REPROS_EXPLAIN {sys.executable} -c '{PROGRAM}' dropped < /dev/null")
    """)
    done = run("--repros-explain")
    assert "1 test ran a backward, but not everything could be watched. See the notes." in done.outlines
    notes = [line for line in done.outlines if line.startswith("Note:")]
    assert len(notes) == 2
    done.stdout.fnmatch_lines(["*dropped` loaded torch and was not watched*", "  in *::test_it"], consecutive=True)
    done.stdout.fnmatch_lines(["*a fixture that tests share.", "  in *::test_with_a_server"], consecutive=True)


@pytest.mark.parametrize("scope", ["function", "class"])
def test_a_fixture_may_hold_a_context_open(scope, project, run):
    project.makepyfile(f"""
        import pytest, repros, torch

        @pytest.fixture(scope="{scope}")
        def packed():
            seen = []
            with torch.autograd.graph.saved_tensors_hooks(lambda x: seen.append(x) or x, lambda x: x):
                yield seen

        @pytest.fixture(scope="{scope}")
        def explanation():
            with repros.explain(quiet=True) as explanation:
                yield explanation
            assert explanation.findings

        def spoil():
            (saved := torch.ones(2, requires_grad=True).exp()).data.add_(1)
            saved.sum().backward()

        class TestInside:
            def test_their_hooks_run(self, packed):
                torch.ones(2, requires_grad=True).exp()
                assert len(packed) == 1

            def test_fails(self, packed, explanation): spoil()

        def test_fails_afterwards(): spoil()

        @pytest.mark.repros_allow
        def test_no_hooks_are_left():
            with torch.autograd.graph.disable_saved_tensors_hooks("there are some"):
                pass
    """)
    done = run("--repros-explain")
    done.assert_outcomes(passed=2, failed=2)
    assert set(done.messages) == {"test_fails", "test_fails_afterwards"}
    assert all("overwritten" in each for each in done.messages.values())


def test_a_fixture_that_an_unwatched_test_set_up_earns_no_all_clear(project, run):
    project.makepyfile("""
        import pytest

        @pytest.fixture(scope="module")
        def trained(): return object()

        @pytest.mark.repros_allow
        def test_first(trained): pass
        def test_second(trained): pass
    """)
    run("--repros-explain").stdout.fnmatch_lines(["Note: The fixture trained was not watched*", "  in *::test_second"])


@pytest.mark.parametrize("fixtures", ["", "tmp_path_factory", "monkeypatch"])
def test_a_project_that_forbids_sockets_is_told_what_to_allow(fixtures, project, run):
    project.makeconftest("""
        import socket

        def forbidden(*args): raise RuntimeError("no network in tests")
        def pytest_runtest_setup(): socket.socket = forbidden
    """)
    project.makepyfile(f"def test_it({fixtures}): pass\ndef test_next({fixtures}): pass")
    done = run("--repros-explain")
    assert (done.ret, set(done.outcomes.values())) == (3, {"passed"})
    done.stdout.fnmatch_lines(["Note: *--allow-unix-socket): RuntimeError: no network in tests", "  in *::test_it, *"])


@pytest.mark.parametrize(("workers", "check", "code"), [("0", True, 3), ("1", True, 3), ("0", False, 1)])
def test_a_session_that_could_not_be_watched_exits_with_3_unless_it_fails(workers, check, code, project, run):
    project.makepyfile(torch="__version__ = '2.0.1'", test_model=f"import torch\ndef test_it(): assert {check}")
    done = run("--repros-explain", "-n", workers)
    assert (done.ret, done.outcomes) == (code, {"test_it": "passed" if check else "failure"})
    done.stdout.fnmatch_lines(["No answer: *", "Note: * was not watched: *this Python has 2.0.1*", "  in *::test_it"])


def test_a_kind_can_be_ignored_everywhere(project, run):
    project.makepyfile(model=MODEL, test_model="def test_it():\n    import model\n    model.silent()")
    assert run("--repros-explain").outcomes == {"test_it": "failure"}  # torch is first imported inside the test
    done = run("--repros-explain", "--repros-ignore=overwritten")
    assert (done.ret, done.outcomes) == (0, {"test_it": "passed"})


def test_a_run_with_no_training_claims_nothing_and_imports_no_torch(project, run):
    project.makepyfile("import sys\ndef test_it(): assert 'torch' not in sys.modules")
    done = run("--repros-explain")
    assert done.ret == 0
    assert "No watched test ran a backward, so nothing was checked." in done.outlines


def test_ranks_that_a_test_spawns_are_watched(project, run):
    project.makepyfile("""
        import os, torch
        from torch import distributed, nn

        def rank(number, store):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            distributed.init_process_group("gloo", f"file://{store}", rank=number, world_size=2)
            model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(3):
                model.module(torch.full((1, 2), number + 1.0)).sum().backward()  # FAULT
                optimizer.step()
            distributed.barrier()
            distributed.destroy_process_group()

        def test_it(tmp_path):
            torch.multiprocessing.spawn(rank, (tmp_path / "store",), nprocs=2)
    """)
    message = run("--repros-explain").reports["test_it"]
    assert "ranks-differ" in message
    assert "# FAULT" in message


def test_the_command_names_each_test_that_holds_the_fault(project, cli):
    project.makepyfile(
        model=MODEL, test_model="from model import *\ntest_a, test_b, test_c = silent, sound, lambda: silent()"
    )
    done = cli("explain", "-m", "pytest", f"--rootdir={project.path}", project.path / "test_model.py")
    summary = done.stderr.rpartition("repros explain:")[2]
    assert done.returncode == 1
    assert ("::test_a" in summary, "::test_b" in summary, "::test_c" in summary) == (True, False, True)
    assert "pytest --repros-explain" in summary


@pytest.mark.slow
def test_a_fault_in_an_attempt_that_was_run_again_still_denies_the_all_clear(project, run):
    project.makepyfile("""
        import torch

        additions = [0, 1]

        def test_it():
            y = torch.ones(3, requires_grad=True).exp()
            y.data.add_(additions.pop())
            y.sum().backward()
    """)
    done = run("-p", "pytest_rerunfailures", "--reruns=1", "--repros-explain")
    assert (done.ret, done.parseoutcomes()["rerun"]) == (0, 1)
    assert "no fault was found" not in done.text
    done.stdout.fnmatch_lines(["Found in an attempt that was run again: overwritten (silent)*", "  in *::test_it"])


@pytest.mark.parametrize(("flag", "workers"), [("--repros-explain", "1"), ("--repros-strict", "0")])
def test_a_warning_is_no_all_clear_and_fails_its_test_when_strict(flag, workers, project, run):
    project.makepyfile(
        model=MODEL,
        test_model="""
        import pytest
        from model import doubtful, sound

        def test_doubtful(): doubtful()
        def test_sound(): sound()

        @pytest.mark.repros_allow("recompute-differs")
        def test_allowed(): doubtful()
        """,
    )
    done, is_strict = run(flag, "-n", workers, "-p", "no:warnings"), flag == "--repros-strict"
    assert (done.ret, list(done.messages)) == (is_strict, ["test_doubtful"] * is_strict)
    assert all("warning: recompute-differs" in each for each in done.messages.values())
    verdict = f"3 tests ran a backward, and 1 {'failed with' if is_strict else 'got'} a warning."
    done.stdout.fnmatch_lines([verdict, "Warning: recompute-differs*", "  in test_model.py::test_doubtful"])

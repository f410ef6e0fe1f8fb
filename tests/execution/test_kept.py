import os
import random
import signal
from dataclasses import replace

import psutil
import pytest

from repros.suite import catalog
from repros.suite.report import grid, markdown, page
from repros.suite.results import Batch, exit_code
from repros.suite.runner import Suite
from repros.suite.runner.side_by_side import run_side_by_side
from tests.execution.untidy import look, run_kept, trial

PUT_BACK = """seeds dtype device no-grad anomaly autocast saved-hooks module-hook optimizer-hook function-mode
dispatch-mode deterministic mkldnn attention denormals threads future environment path folder collector
compiled compiler-config"""
REPLACED = "inference patch thread memory group-destroyed group-added"


def shuffled(seed, stride=1):
    trials = catalog.select()[::stride]
    return random.Random(seed).sample(trials, len(trials))


@pytest.mark.slow
@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.sweep)], ids=["sample", "whole"])
def test_the_catalogue_gets_the_verdicts_of_fresh_ranks_in_any_order(cpu_suite, stride):
    def verdicts(trials, processes):
        results = [cpu_suite.run(trial, processes=processes) for trial in trials]
        assert {result.processes for result in results} <= {processes}  # none had to be run again
        return {result.name: (result.outcome, result.detail) for result in results}

    fresh = verdicts(catalog.select()[::stride], "fresh")
    assert sum(outcome != "skipped" for outcome, _ in fresh.values()) > len(fresh) / 2
    for seed in (1, 2):
        trials = shuffled(seed, stride)
        hanging = [trial for trial in trials if any(each.signature.ends_process for each in trial.variant.fails)]
        kept = verdicts(hanging, "kept")
        process = look(cpu_suite)[0]
        assert kept | verdicts([trial for trial in trials if trial not in hanging], "kept") == fresh
        assert look(cpu_suite)[0] == process  # and no other case spoils its ranks


def test_on_a_gpu_no_order_needs_fresh_ranks(suite):
    if suite.machine.device != "cuda":
        pytest.skip("needs CUDA")
    results = [suite.run(trial, processes="kept") for trial in shuffled(3)]
    assert [result.leak or result.account() for result in results if result.leak or result.surprise] == []
    if unanswered := [result.detail for result in results if result.unanswered]:
        pytest.skip(unanswered[0])


@pytest.mark.parametrize("change", PUT_BACK.split())
def test_this_is_put_back(cpu_suite, change):
    before = look(cpu_suite)
    run_kept(cpu_suite, change)
    assert look(cpu_suite) == before


@pytest.mark.parametrize("change", REPLACED.split())
def test_this_gets_the_ranks_replaced(cpu_suite, change):
    process, state = look(cpu_suite)
    run_kept(cpu_suite, change)
    new_process, new_state = look(cpu_suite)
    assert new_process != process
    assert new_state == state


def test_the_method_that_transformers_adds_to_module_costs_no_ranks(cpu_suite):
    llama = catalog.select_variant("checkpoint-cache-grows:transformers")[0]
    result = cpu_suite.run(llama, processes="kept")  # its imports may get the ranks replaced
    if result.outcome == "skipped":
        pytest.skip(result.detail)
    process = look(cpu_suite)[0]
    assert cpu_suite.run(llama, processes="kept").outcome == "reproduced"
    assert look(cpu_suite)[0] == process


def test_a_compiled_setup_leaves_ranks_like_new_ones(cpu_suite):
    compiled = catalog.select_variant("uniformer-dpe:compiled")[0]
    result = cpu_suite.run(compiled, processes="kept")
    if result.outcome == "skipped":
        pytest.skip(result.detail)
    state = look(cpu_suite)[1]
    run_kept(cpu_suite, "thread")
    assert look(cpu_suite)[1] == state


def test_a_rank_that_died_while_idle_is_replaced(cpu_suite, eventually, is_gone):
    process = look(cpu_suite)[0]
    os.kill(process, signal.SIGKILL)
    eventually(lambda: is_gone(process) and psutil.Process(process).num_threads() == 1)  # gloo's outlast the first
    assert look(cpu_suite)[0] != process


def test_each_trial_finds_its_own_group_in_the_same_process(cpu_suite):
    seen = [look(cpu_suite, setup) for setup in ("fp32-2ranks", "fp32", "fp32-1rank", "fp32-2ranks")]
    assert len({process for process, _ in seen}) == 1
    assert [state.rpartition(" ")[2] for _, state in seen] == ["2.0}", "1.0}", "1.0}", "2.0}"]


def test_two_cases_may_have_neighbours_of_one_name(cpu_suite, tmp_path):
    template = (catalog.CASES.parent / "suite" / "new" / "template.py").read_text()
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "neighbour.py").write_text(f"NAME = {name!r}")
        (tmp_path / name / "case.py").write_text(f"{template}\nimport neighbour\nassert neighbour.NAME == {name!r}")
        result = cpu_suite.run(catalog.select_variant(str(tmp_path / name / "case.py"))[0], processes="kept")
        assert (result.outcome, result.processes) == ("reproduced", "kept")


def test_a_surprise_is_run_again_on_fresh_ranks_and_the_difference_is_told(cpu_suite):
    run_kept(cpu_suite, "unknown-to-us")
    result = cpu_suite.run(trial("sound"), processes="kept")
    assert (result.outcome, result.processes, result.leak) == ("clean", "fresh", "error (AssertionError: poisoned)")
    batch = replace(Batch.on(cpu_suite.machine), results=[result])
    assert exit_code([batch]) == 0
    for render in (markdown.render, page.render):
        assert "on kept ranks, but clean on fresh ones" in render(grid.arrange([batch]))
    run_kept(cpu_suite, "sound")  # the poisoned ranks have gone


def test_side_by_side_a_surprise_is_run_again_too(cpu_suite):
    with cpu_suite.fork(slot=0) as suite:
        suite.processes = "kept"
        arrivals = run_side_by_side(suite, [trial("unknown-to-us"), trial("sound")], workers=1)
        seen = [(position, result.outcome, result.processes, bool(result.leak)) for position, result in arrivals]
    assert seen == [(0, "reproduced", "kept", False), (1, "clean", "fresh", True)]


def test_the_first_worker_starts_with_the_slow_imports_and_the_others_with_the_rest(cpu_suite, monkeypatch):
    started, running = [], Suite.running
    monkeypatch.setattr(Suite, "running", lambda suite, each: started.append(each) or running(suite, each))
    light, heavy = (catalog.select([f"uniformer-dpe:{name}"])[0] for name in ("out-of-place", "native-scaler"))
    with cpu_suite.fork(slot=0) as suite:
        results = dict(run_side_by_side(suite, [light, heavy], workers=2))
    assert started == [heavy, light]
    assert [results[position].name for position in (0, 1)] == [light.name, heavy.name]
    assert not any(result.surprise for result in results.values())


def test_the_last_few_trials_with_slow_imports_are_left_to_the_first_worker(cpu_suite, monkeypatch):
    used, running = [], Suite.running
    monkeypatch.setattr(Suite, "running", lambda suite, each: used.append(suite) or running(suite, each))
    with cpu_suite.fork(slot=0) as suite:
        results = dict(run_side_by_side(suite, catalog.select(["uniformer-dpe:native-scaler"]), workers=2))
    assert (used, [result.outcome for result in results.values()]) == ([suite] * 2, ["reproduced"] * 2)


def test_auto_keeps_ranks_for_built_in_cases_alone(cpu_suite):
    built_in = catalog.select_variant("inplace-activation")[0]
    asks = replace(built_in, variant=replace(built_in.variant, fresh=True))
    results = [cpu_suite.run(each, processes="auto") for each in (built_in, asks, trial("sound"))]
    assert [result.processes for result in results] == ["kept", "fresh", "fresh"]

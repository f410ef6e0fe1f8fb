from pathlib import Path

import pytest
import torch

from repros.harness import (
    FSDP,
    PLAIN,
    TWO_RANKS,
    Crashes,
    Fails,
    Hangs,
    NonFinite,
    ReplicasPart,
    Setup,
    SmallStep,
    failure,
    fix,
)
from repros.harness.run import Run
from repros.suite import catalog

CASE = Path(__file__).with_name("steps_case.py")


@pytest.mark.parametrize(
    ("variant", "outcome", "detail"),
    [
        ("sound", "clean", "4 gradients match the reference, as do the updates, in each of 3 steps"),
        ("resumed", "clean", "in each of 3 steps"),
        ("evaluated", "clean", "in each of 3 steps"),
        ("wrong-once", "error", "in step 1, the gradient of 0.weight is 100."),
        ("last-shard", "error", "in step 1, the gradient of 0.weight is"),
        ("skipped-once", "error", "in step 1, the update of 0.weight is 100.00% off"),
        ("momentum-lost", "error", "in step 1, the update of 0.weight is"),
        ("never-loaded", "error", "in step 1, the gradient of 0.weight is"),
        ("fewer-steps", "error", "the number of steps is 2 on rank 0, and 3 on a reference"),
        ("uncompiled", "error", "torch.compile made no graph"),
        ("reported", "reproduced", "in step 1, as reported"),
        ("raises-early", "error", "in step 1, RuntimeError: as reported"),
        ("nan", "reproduced", "no error, but in step 1, the gradient of 0.weight is not finite"),
        ("nan-early", "error", "predicted failure: in step 1, that starts in step 2"),
        ("nan-late", "error", "predicted failure: in step 0, the gradient of 0.weight is finite"),
        ("nan-in-fewer", "error", "predicted failure: in step 1, the gradient of 0.bias is finite"),
        ("nan-and-more", "error", "predicted failure: in step 1, the gradient of 2.weight is 100.00% off"),
        ("nan-misnamed", "error", "the reference has no gradient for 1.weight either"),
        ("only-wrong", "error", "predicted failure: in step 1, the gradient of 0.weight is finite"),
        ("race", "reproduced", "in step 1, the gradient of 0.weight is 100.00% off"),
        ("race-too-slight", "error", "the gradient of 0.weight is less than 5% off"),
        ("race-nan", "error", "predicted failure: in step 1, the gradient of 0.weight is not finite"),
        ("cut", "reproduced", "in step 1, 0.weight has no gradient"),
        ("cut-once", "error", "predicted failure: in step 2, 0.weight has a gradient"),
        ("apart", "reproduced", "in step 1, ranks 0 and 1 disagree on the gradient of 0.weight"),
        ("apart-in-more", "error", "predicted failure: in step 1, ranks 0 and 1 disagree on the gradient of 2.weight"),
        ("apart-and-wrong", "error", "predicted failure: in step 1, the gradient of 0.weight is 100.00% off"),
        ("not-apart", "error", "predicted failure: in step 1, the ranks agree on the gradient of 0.weight"),
        ("overflow", "reproduced", "in step 1, the gradient of 0.weight is not finite"),
        ("overflow-once", "error", "predicted failure: in step 2, the gradient of 0.weight is finite"),
        ("not-skipped", "error", "predicted failure: in step 1, the update of 0.weight is not zero"),
        ("small-gradient", "reproduced", "in step 1, the gradient of 0.weight is 50.0"),
        ("small-rate", "reproduced", "in step 1, the update of 0.weight is 50.00% off"),
        ("other-share", "error", "predicted failure: in step 1, the gradient of 0.weight is 100.00% off"),
    ],
)
def test_every_step_is_judged(cpu_suite, variant, outcome, detail):
    for trial in catalog.select([f"{CASE}:{variant}"]):
        result = cpu_suite.run(trial, processes="fresh" if outcome == "error" else "kept")
        if result.outcome == "skipped":
            pytest.skip(result.detail)
        assert (result.outcome, result.leak) == (outcome, ""), result.account()
        assert detail in result.detail, result.name


def test_each_step_shard_and_micro_batch_has_data_of_its_own():
    run = Run(PLAIN, torch.device("cpu"), [0, 1])
    (outside, _), drawn = run.batches(3), []
    for _ in run.steps(2):
        assert all(map(torch.equal, run.batches(3), run.batches(3)))
        drawn += run.micro_batches(None, 2, 3)
    assert list(run.steps(2)) == [2, 3]
    assert len({tuple((batch / batch.norm()).tolist()) for batch in drawn}) == 8
    assert outside.equal(drawn[0])
    assert outside.equal(torch.randn(3, generator=torch.Generator().manual_seed(1)))  # as released


def test_a_resumed_run_draws_the_same_random_numbers():
    run = Run(PLAIN, torch.device("cpu"), [0])
    saved, drawn = run.save(), torch.rand(3)
    run.restart()
    run.load(saved)
    assert torch.rand(3).equal(drawn)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: fix("a", "", print, [Setup(fsdp=True)]), "with fsdp 1 or more"),
        (lambda: fix("a", "", print, [Setup(compile=True)]), "compile is one of"),
        (lambda: failure("a", "", print, [FSDP], [Fails(ReplicasPart())]), "needs DDP on two ranks"),
        (lambda: failure("a", "", print, [TWO_RANKS], [Fails(Hangs({0: "x"}))]), "for each rank"),
        (lambda: Hangs({0: "", 1: "x"}), "a part of the line"),
        (lambda: Hangs({0: None}), "a part of the line"),
        (lambda: Fails(Hangs({0: "x"}), step=1), "takes no step="),
        (lambda: Fails(NonFinite(), step=-1), "counts from 0"),
        (lambda: NonFinite([]), "names of parameters"),
        (lambda: SmallStep(2), "between 0 and 1"),
        (lambda: Crashes("SIGSEGV"), "needs at= or text="),
        (lambda: Crashes("segfault", at="x"), "takes a signal"),
    ],
    ids=range(12),
)
def test_a_declaration_that_could_never_match_is_refused(declare, message):
    with pytest.raises(ValueError, match=message):
        declare()

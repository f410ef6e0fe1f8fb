import random
import re
from pathlib import Path

import pytest
import torch

from repros.base.messages import IN_PLACE
from repros.harness import NoGradient, Overwritten, Raises
from repros.suite import catalog

CASE = Path(__file__).with_name("whole_step_case.py")


def results(suite, selector, processes):
    return [suite.run(trial, processes=processes) for trial in catalog.select([str(selector)])]


@pytest.mark.parametrize(
    ("variant", "outcome", "detail"),
    [
        ("reported", "reproduced", "as reported"),
        ("own-class", "reproduced", "as reported"),
        ("aliased", "reproduced", "singular"),
        ("cut", "reproduced", "faint.weight has no gradient"),
        ("cut-averaged", "reproduced", "faint.weight has no gradient"),
        ("cut-clipped", "reproduced", "faint.weight has no gradient"),
        ("lost", "reproduced", "named is 'lost', not 'kept'"),
        ("predicted-ascent", "reproduced", "the update of first.weight is 200.00% off"),
        ("good", "clean", "8 gradients match the reference, as do the updates and the buffers"),
        ("adam-on-noise", "clean", "as do the updates"),
        ("sharded-state", "clean", "as do the updates"),
        ("shared-statistics", "clean", "and the buffers"),
        ("odd-tensors", "clean", "and the buffers"),
        ("micro-batches", "clean", "as do the updates"),
        ("two-steps", "clean", "and the buffers"),
        ("lazy", "clean", "and the buffers"),
        ("loaded", "clean", "as do the updates"),
        ("cut-predicted", "reproduced", "faint.weight has no gradient"),
        ("by-hand", "clean", "as do the updates"),
        ("small-step", "clean", "as do the updates"),
        ("reference-takes-no-step", "clean", "which takes no step to compare the updates with"),
        ("buffer-not-compared", "clean", "as do the updates; "),
    ],
)
def test_this_is_as_declared(cpu_suite, variant, outcome, detail):
    for result in results(cpu_suite, f"{CASE}:{variant}", "kept"):
        assert (result.outcome, result.surprise) == (outcome, False), result.account()
        assert detail in result.detail


@pytest.mark.parametrize(
    ("variant", "detail"),
    [
        ("other-class", "OwnError: as reported"),
        ("cut-and-nan", "the gradient of last.weight is not finite"),
        ("cut-and-wrong", "predicted failure: the gradient of last.weight is 100.00% off"),
        ("cut-and-uphill", "predicted failure: the update of first.weight is 200.00% off"),
        ("lost-and-other", "other is 'changed', not 'same'"),
        ("lost-and-uphill", "the update of first.weight is 200.00% off"),
        ("predicted-and-buffer", "predicted failure: the buffer norm.running_mean is"),
        ("uphill", "the update of first.weight is 200.00% off"),
        ("small-step-uphill", "the update of last.bias is 200.00% off"),
        ("loaded-uphill", "the update of first.weight is 200.00% off"),
        ("narrow-left-out", "the update of last.weight is 100.00% off"),
        ("one-bias", "the update of first.weight is 100.00% off"),
        ("apart", "ranks 0 and 1 disagree on the new value of first.weight"),
        ("faint-sign", "the gradient of faint.bias is 200.00% off"),
        ("nan-weight", "the update of last.bias is not finite"),
        ("nan-buffer", "the buffer norm.running_var is not finite on rank 1"),
        ("infinite-buffer", "the buffer norm.running_mean is not finite"),
        ("thawed", "the update of frozen.weight is not zero, unlike the reference"),
        ("momentum", "the optimizer has a momentum_buffer for first.weight, unlike the reference"),
        ("other-beta", "the optimizer's exp_avg_sq for first.weight is 900.00% off"),
        ("buffer", "the buffer norm.running_mean is"),
        ("buffer-on-rank-1", "% off on rank 1"),
        ("counter", "the buffer norm.num_batches_tracked is 100.00% off"),
    ],
)
def test_this_is_an_error(cpu_suite, variant, detail):
    for result in results(cpu_suite, f"{CASE}:{variant}", "fresh"):
        assert result.outcome == "error"
        assert detail in result.detail


def test_the_joined_forward_does_not_pass_with_half_the_batch(cpu_suite, tmp_path):
    source = (catalog.CASES / "poseguider_batchnorm.py").read_text()
    (tmp_path / "half.py").write_text(source.replace("return model(views.flatten(0, 1))", "return model(views[0])"))
    assert {result.outcome for result in results(cpu_suite, f"{tmp_path}/half.py:joined-forward", "fresh")} == {"error"}


# Follows a built-in case's own source, and spoils one parameter of every fix by a tenth.
MUTATION = """
import dataclasses, random

def spoiled(run, train):
    initial, prepare = {}, run.prepare

    def remembering(model, **options):
        initial.update({p: p.detach().clone() for p in model.parameters()})
        return prepare(model, **options)

    run.prepare = remembering
    train(run)
    sizes = {p: p.grad.float().norm() for p in run.models.parameters() if p.grad is not None}
    parameter = random.Random(SEED).choice([p for p in sizes if sizes[p] > 0.05 * max(sizes.values())])
    if WHAT == "gradient":
        parameter.grad *= 1.1
    elif WHAT == "update" or run.shard == 1:
        parameter.data += 0.1 * (parameter.data - initial[parameter])

CASE = dataclasses.replace(
    CASE, variants=[dataclasses.replace(v, train=partial(spoiled, train=v.train)) for v in CASE.variants]
)
"""


@pytest.mark.parametrize(
    ("what", "detail"),
    [("gradient", "the gradient of"), ("update", "the update of"), ("rank", "ranks 0 and 1 disagree on the new value")],
    ids=["gradient", "update", "rank"],
)
@pytest.mark.parametrize(
    "found", [each for each in catalog.built_in() if not each.case.is_candidate], ids=lambda found: found.case.name
)
def test_a_mutation_turns_a_fix_into_an_error(cpu_suite, tmp_path, found, what, detail):
    seed, path = f"{found.case.name} {what}", tmp_path / "mutant.py"
    path.write_text(f"{found.source.text}\nSEED, WHAT = {seed!r}, {what!r}\n{MUTATION}")
    fixes = [t for t in catalog.select([str(path)]) if t.variant.role == "fix" and not t.variant.cuda_only]
    fixes = [t for t in fixes if not t.setup.fsdp]  # test_steps.py spoils a shard
    fixes = [t for t in fixes if t.setup.compile == "none"] or fixes
    trial = random.Random(seed).choice([t for t in fixes if what != "rank" or t.setup.ranks == 2])
    result = cpu_suite.run(trial, processes="fresh")
    if result.outcome == "skipped":
        pytest.skip(result.detail)
    assert result.outcome == "error"
    assert re.sub(r"^in step \d+, ", "", result.detail).startswith(detail), result.account()


def test_a_signature_takes_each_usual_spelling():
    assert Raises(RuntimeError, "x") == Raises("RuntimeError", "x") == Raises("builtins.RuntimeError", "x")
    for kind, dtype in (("HalfTensor", torch.float16), ("LongTensor", "torch.LongTensor")):
        message = f"{IN_PLACE}: [torch.cuda.{kind} [2]], which is output 0 of Relu, is at version 7; expected version 5"
        assert Overwritten([2], node="ReluBackward0", dtype=dtype).is_raised(["RuntimeError"], message, "float32")
    assert NoGradient("weight") == NoGradient(("weight",))


@pytest.mark.parametrize(
    "arguments",
    [(RuntimeError("x"), "x"), (int, "x"), (print, "x"), ((KeyError, OSError), "x"), ("", "x"), ("E", None)],
)
def test_a_signature_that_could_never_match_is_refused(arguments):
    with pytest.raises(ValueError, match="Raises takes"):
        Raises(*arguments)

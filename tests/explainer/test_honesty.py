"""What an explanation claims: its steps, its summary, and whether it is complete."""

import contextlib
import json
from dataclasses import dataclass

import pytest
import torch

import repros
from repros.base.errors import WrongCall
from repros.explainer import detectors
from repros.explainer.findings import Finding
from repros.explainer.reporter import Reporter
from repros.watch.api import events, place
from tests.explainer.marks import Descent, leaf, spoil

CHECKED = f"Checked: all {len(detectors.KINDS)} kinds."


def watch(program, **options):
    with contextlib.suppress(KeyError, KeyboardInterrupt, SystemExit), repros.explain(quiet=True, **options) as told:
        assert not told.complete
        program()
    return told


def train(steps=3, accumulate=1, optimizers=1, between=lambda step: None):
    weight = leaf(3)
    each = [Descent([weight]) for _ in range(optimizers)]
    for step in range(steps):
        between(step)
        weight.grad = None
        for _ in range(accumulate):
            weight.sin().sum().backward()
        for optimizer in each:
            optimizer.step()


def then(program, error):
    def run():
        program()
        raise error

    return run


def transformed():
    train(between=lambda _: torch.func.grad(lambda v: v.sin().sum())(torch.ones(1)))


@pytest.mark.parametrize(
    ("program", "verdict", "complete"),
    [
        (train, f"no fault found in 3 steps. {CHECKED}", True),
        (then(train, SystemExit(0)), f"no fault found in 3 steps. {CHECKED}", True),
        (spoil, f"1 fault found in 1 step. {CHECKED}", True),
        (lambda: leaf(3).exp(), "the block ran no backward, so nothing was checked.", True),
        (transformed, f"nothing found in what was watched of 3 steps. {CHECKED}", False),
        (
            then(train, KeyError()),
            f"the block raised KeyError, and this does not explain it. Nothing found in what was watched of 3 steps. "
            f"{CHECKED}",
            True,
        ),
        (
            then(spoil, KeyError()),
            f"the block raised KeyError, and what was found may not explain it. 1 fault found in 1 step. {CHECKED}",
            True,
        ),
        (
            then(int, KeyboardInterrupt()),
            "the block raised KeyboardInterrupt, and this does not explain it. It ran no backward, so nothing was "
            "checked.",
            False,
        ),
    ],
    ids=["sound", "exit", "fault", "no backward", "unwatched", "raised", "raised too", "interrupted"],
)
def test_the_verdict(program, verdict, complete):
    explanation = watch(program)
    assert explanation.summary().splitlines()[0] == f"repros explain: {verdict}"
    assert explanation.complete == complete
    assert all(note in explanation.summary() for note in explanation.notes)


@pytest.mark.parametrize("options", [{}, {"accumulate": 4}, {"optimizers": 2}, {"optimizers": 0}], ids=str)
def test_steps_are_the_optimizers_or_else_each_backward(options):
    assert watch(lambda: train(**options)).steps == 3


@pytest.mark.filterwarnings("ignore")
def test_steps_are_still_counted_beside_the_compiler():
    def program():
        weight = leaf(3)
        optimizer, forward = torch.optim.SGD([weight], lr=0.1), torch.compile(torch.sin, backend="eager")
        for _ in range(3):
            forward(weight).sum().backward()
            optimizer.step()

    assert watch(program).steps == 3


def test_a_finding_is_printed_once_when_it_is_made_with_its_step(capsys):
    printed = []

    def between(step):
        printed.append(capsys.readouterr().err)
        if step in (2, 3):
            spoil()

    with repros.explain() as explanation:
        train(5, between=between)
    assert ["in step 2, on rank 0" in text for text in printed] == [False, False, False, True, False]
    assert "backward read" not in capsys.readouterr().err
    assert [finding["step"] for finding in explanation.findings] == [2]


def test_a_finding_is_plain_data_with_its_places_in_order():
    (finding,) = watch(spoil).findings
    assert json.loads(json.dumps(finding)) == finding
    assert finding["places"] == [{"role": role, **finding[role]} for role in ("write", "saved")]
    assert watch(spoil).findings[0]["id"] == finding["id"]


def test_a_stored_finding_with_none_of_the_newer_fields_still_reads():
    (finding,) = watch(spoil).findings
    newer = "id", "headline", "step", "places", "labels", "may_hang", "passing"
    stored = {name: value for name, value in finding.items() if name not in newer}
    explanation = repros.Explanation()
    for each in (stored, stored | {"rank": 1, "ranks": [1]}):
        explanation.add(each)
    assert [each["ranks"] for each in explanation.findings] == [[0, 1]]
    assert all(text in str(explanation) for text in ("written at", "y.data.add_(1)", "tensor      float32 [3]"))


def test_a_forward_from_before_the_block_earns_no_all_clear():
    loss = leaf(3).exp().sum()
    explanation = watch(loss.backward)
    assert not explanation.complete
    assert "before explain began" in explanation.notes[0]


@pytest.mark.parametrize(
    ("options", "checked"),
    [
        ({"only": ["overwritten"]}, ["overwritten"]),
        ({"only": "attribute-lost,overwritten"}, ["overwritten", "attribute-lost"]),
        ({"only": ["attribute-lost", "overwritten"], "ignore": ["overwritten"]}, ["attribute-lost"]),
    ],
)
def test_only_the_chosen_kinds_are_checked(options, checked):
    explanation = watch(spoil, **options)
    assert explanation.checked == checked
    assert bool(explanation.findings) == ("overwritten" in checked)


@pytest.mark.parametrize(
    ("options", "message"), [({"only": ["overwrite"]}, "Choose among overwritten"), ({"only": []}, "nothing to check")]
)
def test_a_wrong_choice_of_kinds_is_refused(options, message):
    with pytest.raises(WrongCall, match=message):
        watch(train, **options)


def test_an_event_that_nobody_wants_is_not_made(monkeypatch):
    made = []
    for kind in (events.Write, events.Save, events.Operation):
        monkeypatch.setattr(kind, "__init__", lambda *args: made.append(args))
    assert watch(spoil, only=["hidden-checkpoint-input"]).steps == 1
    assert made == []


@dataclass(frozen=True, kw_only=True)
class Kept(Finding):
    kind, headline = "kept-graph", "backward kept its graph"


class Detector:
    """All that a new detector needs."""

    def __init__(self, watch):
        def started(start):
            if start.keeps_graph:
                at = [("backward", place(start.site))]
                finding = Kept(silent=True, cause=None, advice="Let it go.", at=at, is_warning=True)
                Reporter(watch).report(finding)

        watch.on(events.BackwardStart, started)


def test_a_new_detector_warns_without_a_finding(monkeypatch):
    monkeypatch.setitem(detectors.KINDS, "kept-graph", "")
    monkeypatch.setattr(detectors, "subscribe", lambda kind, watch: Detector(watch))
    explanation = watch(lambda: leaf(1).sum().backward(retain_graph=True), only=["kept-graph"])
    (warning,) = explanation.warnings
    assert "retain_graph=True" in warning["places"][0]["source"]
    assert explanation.findings == []
    assert "1 warning in 1 step." in explanation.summary() and "no fault" not in explanation.summary()


@pytest.mark.parametrize(
    ("options", "words"),
    [({"only": ["non-finite"]}, "Checked: non-finite."), ({"ignore": ["non-finite"]}, "18 of 19 kinds.")],
)
def test_the_line_on_what_was_checked_is_short(options, words):
    with repros.explain(quiet=True, **options) as explanation:
        train()
    assert explanation.summary().endswith(words)

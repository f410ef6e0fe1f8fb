"""A model runs in the wrong one of train mode and eval mode. Only layers that heed the mode count.

Training: steps update layers that ran in eval mode, and the `eval()` behind that was meant for an evaluation.

Evaluation: dropout or batch statistics shape a result that is compared with targets and read, and that reaches no
backward. Teachers, pseudo-labels and rollouts serve training, recalibration drops its results, and Monte Carlo dropout
draws several for one input.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor, nn

from repros.explainer.findings import Finding
from repros.explainer.reporter import Reporter
from repros.explainer.watching import runs_a_test
from repros.watch import api
from repros.watch.api import Forwards, ModelCall, ModeSetting, Ref, Site, Watch, WeakSet, events, place, reference_to

_STEPS_TO_FIND, _STEPS_TO_WARN = 2, 5  # in eval mode
_STEPS_TRAINED = 3  # before them, a forward is a probe or a unit test's
_MOST_RESULTS = 32  # that are followed, of one call
_TURNS = 4  # that optimizers have taken, each after a backward of its own, as a GAN's do
_OUT_OF_REACH = {  # by the layer's own flag
    False: "Pass training=self.training to that dropout, or give it a probability of 0 unless self.training.",
    True: "Build that layer in __init__, and keep it in an attribute or an nn.ModuleList.",
}


@dataclass(frozen=True, kw_only=True)
class TrainsInEvalMode(Finding):
    kind = "wrong-mode"
    headline = "training goes on in eval mode"


@dataclass(frozen=True, kw_only=True)
class EvaluatesInTrainMode(Finding):
    kind = "wrong-mode"
    headline = "an evaluation runs in train mode"


class Detector:
    def __init__(self, watch: Watch) -> None:
        forwards = Forwards(watch, self._forward)
        self._training, self._evaluation = _Training(watch, forwards), _Evaluation(watch, forwards)

    def _forward(self, forward: events.Forward, call: ModelCall) -> None:
        self._training.forward(call)
        self._evaluation.forward(forward, call)


def _is_for_the_layer(setting: ModeSetting, layer: nn.Module, model: nn.Module) -> bool:
    """Whether the job has chosen this one layer's mode: by a call on it, or by its flag. An RNN may be a model."""
    is_a_model = len(api.layers_of(layer)) > 1 or (layer is model and isinstance(layer, nn.RNNBase))
    return setting.training != layer.training or (setting.module() is layer and not is_a_model)


def _name_of(layer: nn.Module) -> str:
    path, kind = api.path_of(layer), type(layer).__name__
    return kind if path == kind else f"{path} ({kind})"


def _is_updated(layer: nn.Module, root: nn.Module | None, updated: set[int]) -> bool:
    """Most of its parameters are, or else of the smallest block round it that has any."""
    blocks = [] if root is None else [each for each in api.layers_of(root) if id(layer) in map(id, api.layers_of(each))]
    held: list[tuple[str, Tensor]] = next(filter(None, map(api.parameters_in, reversed(blocks))), [])
    return 2 * sum(id(each) in updated for _, each in held) > len(held)


def _is_within(forward: Site | None, setting: Site | None) -> bool:
    """Whether the function that set the mode also ran that forward."""
    above = setting.callers if setting else None
    return bool(above and forward and (forward.callers or ())[-len(above) :] == above)


class _Training:
    def __init__(self, watch: Watch, forwards: Forwards) -> None:
        self._watch, self._forwards = watch, forwards
        self._calls: dict[ModelCall, None] = {}  # with gradients, since an optimizer last stepped
        self._trained = WeakSet[nn.Module]()  # layers, in train mode
        self._unless_repeated: dict[object, tuple[list[ModelCall], Callable[[], None]]] = {}  # warnings, by line
        watch.on(events.OptimizerStepped, self._stepped)
        watch.on(events.Closed, self._closed)

    def forward(self, call: ModelCall) -> None:
        if call.has_grad:
            self._calls[call] = None

    def _stepped(self, event: events.OptimizerStepped) -> None:
        calls, self._calls = [each for each in self._calls if each.is_differentiated], {}
        for call in calls:
            steps = call.attached[self] = call.attached.get(self, 0) + 1
            if steps == 1:
                self._trained.update(layer for each in call.on if (layer := each()) is not None)
            # An attack runs in eval mode, and then the same step trains in train mode.
            if steps in (_STEPS_TO_FIND, _STEPS_TO_WARN) and (off := call.off.difference(*(each.on for each in calls))):
                parameters = api.parameters_of(event.optimizer)
                updated = {id(each) for each in parameters if each.requires_grad and each.grad is not None}
                self._judge(call, off, updated, may_warn=steps == _STEPS_TO_WARN)

    def _judge(self, call: ModelCall, off: frozenset[Ref[nn.Module]], updated: set[int], may_warn: bool) -> None:
        if (model := call.model()) is None:
            return
        for layer in (each for each in api.layers_of(model) if reference_to(each) in off):
            setting = self._forwards.setting_of(layer)
            if not setting or setting.training or _is_for_the_layer(setting, layer, model):
                continue
            later = [each for each in self._forwards.calls() if each.time > setting.time and not each.training]
            evaluations = [each for each in later if reference_to(layer) in each.off and not each.is_differentiated]
            was_trained = any(each is layer for each in self._trained)
            is_a_sanity_check = setting.previous is None and setting.has_returned and not call.on
            is_a_sanity_check &= any(_is_within(each.site, setting.site) for each in evaluations)
            is_certain = bool(evaluations and (was_trained or setting.previous or is_a_sanity_check))
            is_whole = not (call.training or call.on)
            is_likely = (evaluations or setting.has_returned) and (was_trained or is_whole)
            if not (is_certain or (is_likely and may_warn)) or not _is_updated(layer, setting.module(), updated):
                continue
            if self._forwards.was_overridden(setting):
                return
            finding = _left_in_eval_mode(call, layer, setting, bool(evaluations), is_certain)
            report = partial(_report_once, Reporter(self._watch), finding, setting.site)
            # DPO and PPO switch dropout off once, so that the model agrees with a reference or with its own rollouts.
            if is_certain or was_trained or setting.previous is not None:
                report()
            elif not setting.has_returned:
                self._unless_repeated[setting.site and setting.site[:2]] = evaluations, report
            elif not any(each.off and not each.has_grad and each.steps >= _STEPS_TO_WARN for each in later):
                report()
            return

    def _closed(self, event: events.Closed) -> None:
        for evaluations, report in self._unless_repeated.values():
            if event.is_last and not event.is_cut_short and all(each.steps == 1 for each in evaluations):
                report()


def _report_once(reporter: Reporter, finding: Finding, site: Site | None) -> None:
    if not reporter.has_blamed(site, warnings=finding.is_warning):
        reporter.report(finding)


def _left_in_eval_mode(
    call: ModelCall, layer: nn.Module, setting: ModeSetting, evaluated: bool, certain: bool
) -> Finding:
    cause = (
        f"{'eval() was called for an evaluation' if evaluated else 'A function called eval() and returned'}, and "
        f"{_name_of(layer)} was never put back in train mode. The optimizer keeps updating "
        "the model while dropout is off and running statistics are frozen."
    )
    at = [("eval", place(setting.site)), ("forward", place(call.site))]
    advice = "Call train() on the whole model before training goes on."
    case = "left-in-eval" if evaluated else None
    return TrainsInEvalMode(silent=True, is_warning=not certain, at=at, cause=cause, advice=advice, case=case)


@dataclass(eq=False, kw_only=True)
class _Result(api.Result):
    reporter: Reporter
    is_on_a_training_batch: bool
    finding: EvaluatesInTrainMode | None = None  # if it turns out to be an evaluation
    is_certain: bool = False  # that train mode has shaped it


_Results = api.Results[_Result]


def _is_a_sample(result: _Result, results: _Results) -> bool:
    """Of Monte Carlo dropout: one input goes through the model several times, and no pass is scored alone."""
    if result.is_averaged or any(each and each.is_tiled() for each in (result.rows, result.inner_rows)):
        return True
    together = [each.rows for each in result.scored_with if each.call.model == result.call.model and each.rows]
    if sum(bool(result.rows and result.rows.is_same(each)) for each in together) > 1:
        return True
    return not result.is_scored and results.times_given(result) >= api.MANY_SAMPLES


def _serves_training(result: _Result, results: _Results) -> bool:
    """For one that steps have followed, and that no backward was seen to use."""
    examples, next_step = (results.examples(result.call, result.step + each) for each in (0, 1))
    if next_step and next_step != examples:  # each step brings it a new batch, as it does a teacher
        return True
    trained = results.training_examples()
    if result.is_on_a_training_batch:  # as in a line search. A graph is one batch, for training and validation
        return examples != trained
    return result.is_exported and 10 * len(examples & trained) > len(trained)  # pseudo-labels, or a rollout


class _Evaluation:
    def __init__(self, watch: Watch, forwards: Forwards) -> None:
        self._watch, self._forwards = watch, forwards
        self._open: list[_Results] = []
        self._doubtful: dict[ModelCall, _Result] = {}  # warned of at the end, unless their models get a finding
        self._has_loaded = False
        self._turns, self._stepped_last, self._has_gradients = 0, 0, False
        watch.on(events.StateLoaded, self._loaded)
        watch.on(events.BackwardStart, self._backward)
        watch.on(events.OptimizerStepped, self._stepped)
        watch.on(events.OptimizerBuilt, self._built)
        watch.on(events.StepEnd, self._step_ended)
        watch.on(events.Closed, self._closed)

    def _loaded(self, event: events.StateLoaded) -> None:
        self._has_loaded |= isinstance(event.owner, nn.Module)

    def _built(self, _: events.OptimizerBuilt) -> None:
        self._turns = 0

    def _stepped(self, event: events.OptimizerStepped) -> None:
        if self._has_gradients:
            self._turns += id(event.optimizer) != self._stepped_last
            self._stepped_last, self._has_gradients = id(event.optimizer), False

    def _is_due(self, call: ModelCall) -> bool:
        """Each call is followed in one step, once there is a trained model. GANs sample in train mode."""
        steps = self._forwards.steps
        if call.attached.get(self, steps) != steps or (call.is_differentiated and not call.is_repeat):
            return False
        is_trained = (self._has_loaded or steps >= _STEPS_TRAINED) and not runs_a_test()
        return self._turns < _TURNS and (is_trained or steps - call.first_step >= _STEPS_TRAINED)

    def forward(self, forward: events.Forward, call: ModelCall) -> None:
        if not (self._is_due(call) and self._watch.can_see_operators()):
            for results in self._open:
                results.note_other(forward, call)
            return
        if not (self._open and self._open[-1].is_following):
            self._open.append(_Results(self._watch))
        results, step = self._open[-1], self._forwards.steps
        is_last = sum(each.call is call for each in results.all) + 1 >= _MOST_RESULTS
        call.attached[self] = None if is_last else step
        is_on_a_batch = self._forwards.is_on_a_training_batch(call)
        result = _Result(call=call, step=step, reporter=Reporter(self._watch), is_on_a_training_batch=is_on_a_batch)
        end = self._watch.until_compiled(events.Operation, partial(self._look_for_effect, results, result))
        self._watch.after_forward(forward, end)
        self._watch.after_forward(forward, partial(self._forward_ended, results, result))
        results.enter(forward, result)

    def _look_for_effect(self, results: _Results, result: _Result, operation: events.Operation) -> None:
        effect = api.mode_effect(operation)
        if effect and not result.is_certain and (finding := self._describe(result.call, effect)):
            result.finding, result.is_certain = finding, effect.is_certain
        if effect and result.finding:
            results.shape(effect.results, result)

    def _forward_ended(self, results: _Results, result: _Result) -> None:
        if not (result.finding and results.is_following):
            result.call.attached[self] = None
        if not results.all:
            self._judge(results)

    def _describe(self, call: ModelCall, effect: api.ModeEffect) -> EvaluatesInTrainMode | None:
        layer, model = effect.layer, call.model()
        setting = self._forwards.setting_of(layer)
        if model is None or (layer.training and setting and _is_for_the_layer(setting, layer, model)):
            return None
        cause = f"During this forward, {effect.what} in {_name_of(layer)}, as in training. "
        cause += "The result was then read, and no backward used it."
        at = [("forward", call.site), ("train", setting.site if setting and setting.training else None)]
        advice = "Call eval() on this model before the evaluation, and train() after it."
        if not (layer.training and (model.training or id(layer) in map(id, api.layers_of(model)))):
            cause += " The model is in eval mode, but that does not switch this dropout off."
            at = [("layer", self._watch.here()), ("forward", call.site)]
            advice = _OUT_OF_REACH[layer.training]
        was_asked_for = bool(setting and setting.training and setting.first_step == self._forwards.steps)
        is_always_on = not layer.training  # some models want that, and F.dropout(x) does it by default
        places = [(role, place(site)) for role, site in at]
        is_warning = was_asked_for or is_always_on or not effect.is_certain
        return EvaluatesInTrainMode(silent=True, is_warning=is_warning, at=places, cause=cause, advice=advice)

    def _backward(self, start: events.BackwardStart) -> None:
        self._has_gradients = True
        for results in list(self._open):
            results.train_on(each for each in start.roots if isinstance(each, Tensor))
            if all(each.is_trained_on for each in results.all) and not results.is_in_model:
                self._judge(results)

    def _step_ended(self, _: events.StepEnd) -> None:
        for results in list(self._open):
            if all(each.step < self._forwards.steps - 1 for each in results.all):
                self._watch.read_later([], partial(self._judge, results))  # once this step's rows are read

    def _evaluations(self, results: _Results) -> list[_Result]:
        unused = [each for each in results.all if not each.is_trained_on and (each.is_scored or each.is_exported)]
        samples = {each for each in unused if _is_a_sample(each, results)}
        unused = [each for each in unused if each not in samples and samples.isdisjoint(each.sources)]
        followed = {each.call: each for each in unused if each.step < self._forwards.steps}
        serving = {call for call, each in followed.items() if _serves_training(each, results)}
        # A training loop may skip the backward of a batch.
        training = {call.path for call in self._forwards.calls() if call.is_differentiated} if unused else set()
        counts = Counter(each.call for each in unused if each.is_scored)
        serving |= {each.call for each in unused if each.call.path in training and counts[each.call] < 2}
        return [each for each in unused if each.call not in serving]

    def _is_plain(self, result: _Result, results: _Results) -> bool:
        """Whether it was scored in torch, and nothing suggests that train mode was meant."""
        may_be_a_teacher = result.call.step > result.step and not results.examples(result.call, result.step)
        may_train = may_be_a_teacher or result.is_on_a_training_batch or (result.is_exported and not result.has_loss)
        if not result.is_scored or (may_train and result.step < self._forwards.steps):
            return False
        return bool(result.finding and not result.finding.is_warning) and results.times_given(result) < api.MANY_SAMPLES

    def _judge(self, results: _Results, _: object = None) -> None:
        if results not in self._open:
            return
        results.stop()
        self._open.remove(results)
        if evaluations := self._evaluations(results):
            self._report([each for each in evaluations if self._is_plain(each, results)], is_warning=False)
            kept = list(self._doubtful.items())[-_MOST_RESULTS:]
            self._doubtful = dict(kept) | {each.call: each for each in evaluations}

    def _is_worth_a_warning(self, result: _Result) -> bool:
        """What only leaves torch is an evaluation if it comes after the last step, or again and again."""
        return result.is_scored or result.call.steps > 1 or result.call.step == self._forwards.steps

    def _closed(self, event: events.Closed) -> None:
        if not event.is_last:
            return
        if not (event.has_failed or event.is_cut_short):
            for results in list(self._open):
                self._judge(results)
        self._report(list(filter(self._is_worth_a_warning, self._doubtful.values())), is_warning=True)

    def _report(self, results: list[_Result], is_warning: bool) -> None:
        """One evaluation may call several models, and one model may be evaluated in several places."""
        found = [(each, each.finding) for each in results if each.finding and each.process == os.getpid()]
        models = {each.call.model: each.reporter for each, _ in found}
        are_new = [reporter.is_new(EvaluatesInTrainMode, model) for model, reporter in models.items()]
        if found and all(are_new):
            result, finding = found[0]
            result.reporter.report(replace(finding, is_warning=is_warning))

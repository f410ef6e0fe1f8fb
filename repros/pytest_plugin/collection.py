"""Turn cases into tests, one for each variant and setup: those that a marker names, and the whole catalogue."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from repros.base.errors import WrongCall
from repros.pytest_plugin import runner_of
from repros.pytest_plugin.causes import check_cause
from repros.suite import catalog
from repros.suite.catalog.trial import Trial
from repros.suite.runner import by_group


def _marks(trial: Trial) -> list[pytest.MarkDecorator]:
    setup = trial.setup
    names = {
        trial.variant.role: True,
        "ddp": setup.ranks and not setup.fsdp,
        "fsdp": setup.fsdp,
        "compiled": setup.compile != "none",
        "candidate": trial.variant.candidate,
        "fp16": setup.dtype == "float16",
        "bf16": setup.dtype == "bfloat16",
        "checkpoint": setup.checkpoint != "none",
        "full_stack": setup.full_stack,
    }
    return [getattr(pytest.mark, f"repros_{name}") for name, applies in names.items() if applies]


def _trials(selectors: Sequence[str], config: pytest.Config) -> list[Trial]:
    return by_group(catalog.select(selectors, config.option.repros_size, candidates=True))


def _located(selector: str, test: pytest.Item) -> str:
    """A file is looked for beside the test, then in the project's root, and then where pytest was started."""
    name, suffix, _ = selector.rpartition(".py")
    for folder in (test.path.parent, test.config.rootpath) if suffix else ():
        if (folder / (name + suffix)).is_file():
            return str(folder / selector)
    return selector


def parametrize(metafunc: pytest.Metafunc, marker: pytest.Mark) -> None:
    test, selectors = metafunc.definition, marker.args
    if marker.kwargs or not selectors:
        pytest.fail(f'{test.name}: give its case by position, as in repros_case("my_case.py").', pytrace=False)
    if "repros_trial" not in metafunc.fixturenames:
        pytest.fail(f"{test.name} never runs its case. Give it the argument repros_result.", pytrace=False)
    try:
        trials = _trials([_located(str(each), test) for each in selectors], metafunc.config)
    except WrongCall as error:
        raise pytest.fail.Exception(f"{test.name}: {error}", pytrace=False) from None
    metafunc.parametrize("repros_trial", [pytest.param(each, id=each.id, marks=_marks(each)) for each in trials])


class _TrialTest(pytest.Item):
    """Not a function, so that the project's autouse fixtures leave it alone."""

    fixturenames = ()  # a conftest.py often asks every test for these

    def __init__(self, *, trial: Trial, **node: Any) -> None:
        super().__init__(**node)
        self._trial = trial
        for mark in [pytest.mark.repros_case(trial.case.name), *_marks(trial)]:
            self.add_marker(mark)

    def runtest(self) -> None:
        result = runner_of(self.config).run_or_skip(self, self._trial)
        if result.surprise:
            pytest.fail(result.account())
        if not self._trial.case.is_candidate:  # explain has never been run on a candidate
            check_cause(self, self._trial, result)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        return super().repr_failure(excinfo, "value" if excinfo.errisinstance(pytest.fail.Exception) else style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self._trial.path, 0, self._trial.name


class _Catalogue(pytest.Collector):
    def collect(self) -> Iterator[pytest.Item]:
        for trial in _trials((), self.config):
            name = f"{trial.case.name}[{trial.id}]"
            nodeid = f"{self.nodeid}::{name}"  # --lf does not recognise the one that pytest 9.2 would make
            yield _TrialTest.from_parent(self, name=name, nodeid=nodeid, trial=trial)


class AddsCatalogue:
    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if isinstance(collector, pytest.Session):
            report.result.append(_Catalogue.from_parent(collector, name="repros", nodeid="repros"))
        return report

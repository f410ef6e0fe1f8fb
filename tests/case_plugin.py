"""Turns `@pytest.mark.case(NAME)` into one test per variant and setup, and gathers their results."""

from collections import Counter
from dataclasses import asdict, replace

import pytest

from repros import catalog, files
from repros.errors import WrongCall
from repros.explainer import Explanation
from repros.explainer.findings import describe
from repros.report import result_file
from repros.suite import by_group
from repros.text import printable
from repros.versions import OLDEST_TORCH_TO_EXPLAIN, within

STATISTICS = "batchnorm-stats-twice"
RECORD = pytest.StashKey[dict]()


def marks_of(trial):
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
    return [getattr(pytest.mark, name) for name, applies in names.items() if applies]


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("case"):
        trials = by_group(catalog.select(marker.args, metafunc.config.option.size, candidates=True))
        metafunc.parametrize("trial", [pytest.param(t, id=t.id, marks=marks_of(t)) for t in trials])


def pytest_collection_modifyitems(config, items):
    """Nobody has run a candidate on its device, so it may not turn a run red unasked."""
    if not config.option.candidates:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("candidate")])
        items[:] = [item for item in items if not item.get_closest_marker("candidate")]


@pytest.fixture
def run_or_skip(suite, request):
    """Runs a trial on the chosen device. One that got no answer is skipped too, and the run then exits with 3."""

    def run(trial, **options):
        found, record = suite.run(trial, **options), request.node.stash.setdefault(RECORD, {})
        if request.node.get_closest_marker("case") and ("result" not in record or found.unanswered):
            record["result"] = asdict(found)
        if found.leak:
            record["leak"] = found.leak_notice
        if found.unanswered:
            record["unanswered"] = found.detail
        if found.outcome == "skipped":
            pytest.skip(found.detail)
        return found

    return run


@pytest.fixture
def result(trial, run_or_skip):
    return run_or_skip(trial)


@pytest.fixture
def check_cause(trial, suite, result, run_or_skip, request):
    """Run the trial again under `explain`: a reproduced failure must be `kind`, on a `# FAULT` line.

    By default `kind` is the `finding` that the case declares. None means that `explain` must raise no alarm.
    Where it cannot see the line, as in compiled code, `blames=False` asks only that it accuses no other.
    """
    expected = trial.variant.expected_failure(trial.setup, suite.machine.device, suite.machine.packages)

    def check(kind=expected and expected.finding, blames=True):
        __tracebackhide__ = True
        if not within(suite.machine.packages["torch"], since=OLDEST_TORCH_TO_EXPLAIN):
            request.node.stash[RECORD]["unexplained"] = True
            return
        explained, explanation = run_or_skip(trial, explain=True), Explanation()
        for finding in explained.findings:
            explanation.add(finding, warning=finding.get("is_warning", False))
        request.node.stash[RECORD]["findings"] = explanation.findings
        assert explained.outcome == result.outcome, f"explain changed the outcome:\n{explained.account()}"
        wanted = {kind} if kind and result.outcome == "reproduced" else set()
        # Any BatchNorm in a checkpoint gets that warning, and rightly.
        warnings = [each for each in explanation.warnings if each["kind"] == kind or each["case"] != STATISTICS]
        told = explanation.findings + warnings
        assert {finding["kind"] for finding in told} == wanted, str(explanation)
        for finding in told:
            sources = [place["source"] for place in finding["places"]]
            if blames:
                assert sources and "# FAULT" in sources[0], describe(finding)
            else:
                assert all("# SAVED" in each or "# FAULT" in each for each in sources), describe(finding)

    return check


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.when == "teardown":
        report.repros = item.stash.get(RECORD, None)  # xdist carries this to the controller
    return report


class Gatherer:
    def __init__(self):
        self.records, self.ran, self.skipped = {}, False, False

    def pytest_runtest_logreport(self, report):
        self.ran |= report.when == "call" and not report.skipped
        self.skipped |= report.skipped
        if record := getattr(report, "repros", None):
            self.records[report.nodeid] = record

    def pytest_terminal_summary(self, terminalreporter, config):
        if config.option.explain:
            for name, record in sorted(self.records.items()):
                for finding in record.get("findings", ()):
                    terminalreporter.write_sep("-", name)
                    terminalreporter.write_line(describe(finding))
        if any("unexplained" in record for record in self.records.values()):
            terminalreporter.write_line(f"repros: causes not checked, as explain needs torch {OLDEST_TORCH_TO_EXPLAIN}")
        for notice in self.gathered("leak"):
            terminalreporter.write_line(f"repros: {printable(notice)}", yellow=True)
        for cause, tests in Counter(self.gathered("unanswered")).items():
            terminalreporter.write_line(f"repros: {tests} of the tests got {cause}.", red=True)
        if self.skipped and not self.ran:
            terminalreporter.write_line("repros: everything was skipped, so nothing was tested", red=True)

    def gathered(self, key):
        return [record[key] for _, record in sorted(self.records.items()) if key in record]

    def pytest_sessionfinish(self, session):
        config = session.config
        if session.exitstatus == 0 and (self.gathered("unanswered") or (self.skipped and not self.ran)):
            session.exitstatus = 3
        if config.option.json and (results := self.gathered("result")):
            batch = replace(config.repros_batch, results=list(map(result_file.parse_result, results)))
            batch.conclude("pytest was interrupted" if session.exitstatus == pytest.ExitCode.INTERRUPTED else "")
            result_file.save(config.option.json, [batch])


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        try:
            files.check_writable(config.option.json)
        except WrongCall as error:
            raise pytest.UsageError(str(error)) from None
        config.pluginmanager.register(Gatherer())

"""pytest's options, which torch and device the cases run on, and the placement of workers on GPUs."""

import contextlib
import os
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pytest

from repros import catalog
from repros.errors import ReprosError
from repros.execution.machine import Machine
from repros.harness.setups import DEVICES, SIZES
from repros.results import Batch
from repros.suite import DEFAULT_TIMEOUT, PROCESSES, Suite

pytest_plugins = ["tests.case_plugin"]


def pytest_addoption(parser):
    add = parser.getgroup("repros").addoption
    add("--device", choices=DEVICES, default="auto", help="auto takes CUDA when there is a GPU")
    add("--size", choices=SIZES, default="small", help="reported uses the reports' own tensor sizes")
    add("--processes", choices=PROCESSES, default="auto", help="as for `repros run`")
    add("--candidates", action="store_true", help="also run the variants that have never run on their device")
    add("--explain", action="store_true", help="print what `repros explain` finds in each case test")
    add("--json", type=Path, metavar="FILE", help="write the cases' results for `repros report`")
    add("--setup-timeout", type=float, default=DEFAULT_TIMEOUT, metavar="SECONDS", help="limit for one setup")
    add("--torch", metavar="VERSION", help="run the cases on this release, in an environment of its own")
    add("--with", dest="named", action="append", default=[], metavar="REQUIREMENT", help="as for `repros matrix`")
    add("--index", action="append", default=[], metavar="URL", help="as for `repros matrix`")
    add("--pre", action="store_true", help="as for `repros matrix`")
    add("--torch-backend", metavar="NAME", help="as for `repros matrix`")


@dataclass
class Target:
    """Where the cases run. The controller settles it once, and hands it to its workers."""

    python: str = sys.executable
    variables: dict = field(default_factory=lambda: dict(os.environ))
    label: str = ""
    rerun: str = "repros run"
    warnings: list = field(default_factory=list)
    machine: dict | None = None


TARGET, SUITE = pytest.StashKey[Target](), pytest.StashKey[Suite]()


def other_release(config, stack):
    from repros.releases import matrix
    from repros.releases.cases import Cases
    from repros.releases.environments import Environments, Options

    given = config.option
    environments = Environments(Options(given.device, given.named, given.index, given.pre, given.torch_backend))
    release = environments.one_torch(given.torch)
    built = stack.enter_context(
        environments.open(environments.recipe(release, Cases(catalog.select(candidates=given.candidates)).needs))
    )
    given.device = built.device
    label, rerun = matrix.label(environments, release), matrix.rerun_prefix(environments, release)
    return Target(str(built.executable), built.variables, label, rerun, list(built.warnings))


def suite_of(config):
    """This process's suite. A missing device or release ends the run here, before any test."""
    if SUITE not in config.stash:
        stack, given = contextlib.ExitStack(), config.option
        config.add_cleanup(stack.close)
        handed = getattr(config, "workerinput", {})
        if not given.torch and (given.named or given.index or given.pre or given.torch_backend):
            raise pytest.UsageError("--with, --index, --pre and --torch-backend need --torch VERSION.")
        try:
            target = Target(**handed["target"]) if handed else other_release(config, stack) if given.torch else Target()
            suite = Suite(
                given.device,
                timeout=given.setup_timeout,
                processes=given.processes,
                slot=int(handed.get("workerid", "gw0").removeprefix("gw")),
                python=target.python,
                variables=target.variables,
                machine=target.machine and Machine(**target.machine),
                rerun=target.rerun,
            )
            target.machine = asdict(stack.enter_context(suite).machine)
        except ReprosError as error:
            stack.close()
            print(f"repros: {error}", file=sys.stderr)
            raise SystemExit(error.exit_code) from None
        config.stash[TARGET], config.stash[SUITE] = target, suite
    return config.stash[SUITE]


def pytest_sessionstart(session):
    config = session.config
    if not config.option.collectonly:
        config.repros_batch = Batch.on(suite_of(config).machine, config.stash[TARGET].label)
        config.repros_batch.warnings = config.stash[TARGET].warnings


def pytest_report_header(config):
    if config.option.collectonly:
        return None
    return [f"repros: {suite_of(config).machine}", *(f"repros: warning: {w}" for w in config.stash[TARGET].warnings)]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    if os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
        return None  # xdist reads it
    return suite_of(config).machine.room_for_workers()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Tests differ a thousandfold in length, and xdist's default can leave one worker with all the long ones."""
    from xdist.scheduler import WorkStealingScheduling

    return WorkStealingScheduling(config, log) if config.option.dist == "load" else None


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    suite_of(node.config).close()  # the controller runs no case, so it need not keep torch in memory
    node.workerinput["target"] = asdict(node.config.stash[TARGET])


@pytest.fixture(scope="session")
def suite(pytestconfig):
    return suite_of(pytestconfig)

import json
import textwrap

import pytest

from repros import catalog, files
from repros.harness import Overwritten, Raises
from repros.messages import IN_PLACE
from repros.sharing.match import matches

CASES = [found.case for found in catalog.built_in()]
LOG = f"""\
Traceback (most recent call last):
  File "/home/é/train.py", line 9, in <module>
RuntimeError: {IN_PLACE}: [torch.cuda.HalfTensor [2, 1024, 16, 7, 7]], which is output 0 of AsStridedBackward0, \
is at version 2; expected version 0 instead. Hint: enable anomaly detection.
"""


def best(text):
    return next((match.case.name for match in matches(text, CASES)), None)


def wrapped(prefix="", suffix=""):
    lines = [part for line in LOG.splitlines() for part in textwrap.wrap(line, 23, drop_whitespace=False)]
    return "".join(f"{prefix}{line}{suffix}\n" for line in lines)


@pytest.mark.parametrize(
    "log",
    [
        LOG.encode(),
        LOG.encode("utf-16"),
        LOG.encode("utf-16-be"),
        LOG.encode("cp1252"),
        wrapped().replace("\n", "\r\n").encode("utf-8-sig"),
        wrapped("[rank3]: ").encode(),
        wrapped("\x1b[1;31m[default0]:[rank12]:", "\x1b[0m").encode(),
        wrapped("2026-01-02T03:04:05.678Z E   ").encode(),
        wrapped("│ ", " │").encode(),
        json.dumps({"stderr": wrapped()}).encode(),
        wrapped("│ ", " │").encode() + b"\xff",
        (LOG + "█").encode()[:-1],
        LOG.encode("utf-16")[:-1],
        wrapped("\x1b[32m2026-01-02 03:04:05\x1b[0m 10%|███▏ | ").encode("utf-16-le"),
    ],
    ids=lambda log: f"{len(log)} bytes",
)
def test_a_log_matches_however_it_arrives(log):
    assert best(files.decode(log)) == "uniformer-dpe"


PREFIXES = [
    "trainer-1  | ",
    "[2026-01-02T03:04:{n:02}.{n}23Z] ",
    "\x1b[36m(Worker pid=12{rank}, ip=10.0.0.7)\x1b[0m ",
    "Jan  2 03:04:{n:02} node-a python[41{rank}]: [rank{rank}]: ",
    "Warning: ",
    "{n:>4} ~ never seen before ~ ",
]


def led_by(prefix, text, rank=0):
    return [prefix.format(n=n, rank=rank) + line for n, line in enumerate(text.splitlines(True))]


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("text", [wrapped(), wrapped().partition("RuntimeError: ")[2]], ids=["traceback", "message"])
def test_any_repeated_prefix_is_seen_through(prefix, text):
    assert best("".join(led_by(prefix, text))) == "uniformer-dpe"


@pytest.mark.parametrize("prefix", PREFIXES[2:4])
def test_ranks_and_other_services_may_print_between_the_lines(prefix):
    streams = [led_by(prefix, wrapped(), rank) for rank in range(4)] + [["db-1 | checkpoint complete\n"] * 99]
    log = "starting\n" * 500 + "".join(line for turn in zip(*streams, strict=False) for line in turn)
    assert best(log) == "uniformer-dpe"


WARNING = "train.py:3: UserWarning: None of the inputs have requires_grad=True. Gradients will be None\n"
NO_HISTORY = "RuntimeError: element 0 of tensors does not require grad and does not have a grad_fn\n"
BUFFER = f"RuntimeError: {IN_PLACE}: [torch.FloatTensor [64]] is at version 3; expected version 2 instead.\n"


@pytest.mark.parametrize(
    ("log", "case"),
    [
        (WARNING + "step\n" + LOG, "uniformer-dpe"),
        (LOG + WARNING * 1000 + "ChildFailedError: train.py FAILED\n", "uniformer-dpe"),
        (NO_HISTORY + LOG, "uniformer-dpe"),
        (BUFFER + LOG, "uniformer-dpe"),
        (LOG + BUFFER, "poseguider-batchnorm"),
        (WARNING + "autocast is on\n" + NO_HISTORY, "frozen-checkpoint-input"),
    ],
    ids=["old warning", "later noise", "old error", "buffer, then view", "view, then buffer", "a warning explains it"],
)
def test_the_error_that_ended_the_run_comes_first(log, case):
    assert best(log) == case


def test_later_warnings_do_not_crowd_out_a_wrapped_error():
    noise = "".join(f"UserWarning: number {n}\n" for n in range(200))
    assert best(wrapped("a | ") + noise) == "uniformer-dpe"


def test_an_old_warning_is_still_listed_and_said_to_be_old():
    last = matches(WARNING + LOG, CASES)[-1]
    assert (last.case.name, last.reason) == (
        "frozen-checkpoint-input",
        "the same warning, though not the log's last error",
    )


@pytest.mark.parametrize(
    ("text", "case"),
    [
        ("[torch.cuda.FloatTensor [2048]] is at version 5; expected version 4", "poseguider-batchnorm"),
        ("[torch.cuda.LongTensor [1, 128]] is at version 3; expected version 2", "poseguider-batchnorm"),
        ("[torch.FloatTensor [1, 512, 4, 4]] is at version 2; expected version 1", "step-before-backward"),
        (
            "[torch.FloatTensor [256, 1]], which is output 0 of TBackward, is at version 2; expected version 1",
            "step-before-backward",
        ),
        (
            "[CUDABFloat16Type [8, 64, 7, 7]], which is output 0 of Relu, is at version 1; expected version 0",
            "inplace-activation",
        ),
        ("UserWarning: None of the inputs have requires_grad=True. Gradients will be None", "frozen-checkpoint-input"),
        ("AttributeError: 'Tensor' object has no attribute 'main_grad'", "hook-attributes"),
        ("mark a variable ready only once", "ddp-ready-twice"),
        ("AttributeError: 'NoneType' object has no attribute 'label'", None),
        ("RuntimeError: CUDA out of memory", None),
        ("the", None),
    ],
)
def test_other_shapes_dtypes_and_devices(text, case):
    assert best(text) == case


@pytest.mark.parametrize("name", [case.name for case in CASES])
def test_a_cases_real_error_finds_it_first(name, suite, run_or_skip):
    trial = catalog.select_variant(name)[0]
    expected = trial.variant.expected_failure(trial.setup, suite.machine.device, suite.machine.packages)
    if expected is None or not isinstance(expected.signature, Raises | Overwritten):
        pytest.skip("it raises nothing on this release")
    assert best(run_or_skip(trial).detail) == name


def test_the_command_reads_standard_input(cli):
    done = cli("list", "--match", "-", stdin=LOG.encode("utf-16"))
    assert (done.returncode, done.stdout.split()[0]) == (0, "uniformer-dpe")


@pytest.mark.parametrize(
    ("stdin", "code", "message"),
    [(b"all is well", 3, "No case matches"), (b"\n", 2, "no text to match"), (b"x" * (16 * 2**20 + 1), 2, "16 MiB")],
    ids=["no match", "empty", "too large"],
)
def test_the_command_says_when_it_cannot_help(cli, stdin, code, message):
    done = cli("list", "--match", "-", stdin=stdin)
    assert done.returncode == code
    assert message in done.stderr

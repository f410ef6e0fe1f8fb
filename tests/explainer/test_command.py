import json
import os
import shutil
import signal
import sys

import pytest

pytestmark = pytest.mark.slow

FAULTY = """\
import os, sys, torch
y = torch.ones(2, requires_grad=True).exp()
y.data.add_(1)
y.sum().backward()
"""

TWO_RANKS = """\
import atexit, gc, os, sys; gc.disable(); atexit.register(gc.freeze); import torch  # a second quicker
import torch.distributed as dist

class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))
        self.register_buffer("scale", torch.ones(2))

    def forward(self, x):
        self.scale += x
        return self.weight * self.scale  # line 12

def train(rank, store):
    dist.init_process_group("gloo", init_method="file://" + store, rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(Scaled())
    for step in range(2):
        first = model(torch.full((2,), rank + 1.0))
        second = model(torch.full((2,), 5.0))  # line 19
        try:
            (first + second).sum().backward()
        finally:
            dist.barrier()  # or the first rank to fail would get the other killed before it had its say

if __name__ == "__main__":
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]), sys.argv[1])
    else:
        torch.multiprocessing.spawn(train, (sys.argv[1],), 2)
"""


def findings_of(cli):
    document = json.loads((cli.folder / "out.json").read_text())
    assert document["format"] == 1
    return document["findings"]


def test_a_script_runs_as_it_would_under_python(cli):
    cli.write("sub/neighbour.py", "")
    script = cli.write(
        "sub/train.py",
        "import sys, neighbour, __main__\n"
        "print(sys.argv, __name__, __main__.__file__, input(), 'torch' in sys.modules, 'typer' in sys.modules)\n"
        "sys.exit(7)",
    )
    done = cli("explain", "--json", "out.json", "sub/train.py", "--json", "-h", "--", "a b", stdin=b"typed\n")
    assert done.stdout == f"['sub/train.py', '--json', '-h', '--', 'a b'] __main__ {script} typed False False\n"
    assert done.returncode == 7
    assert "exited with code 7, and this does not explain it. It ran no backward" in done.stderr
    assert findings_of(cli) == []


def test_a_traceback_shows_only_the_scripts_frames(cli):
    cli.write("train.py", "def step():\n    raise KeyError('x')\nstep()")
    done = cli("explain", "train.py")
    assert done.returncode == 1
    assert done.stderr.count('  File "') == done.stderr.count("train.py") == 2


def test_a_script_that_is_killed_dies_the_same_way(cli):
    cli.write("train.py", "import os; os.kill(os.getpid(), 9)")
    assert cli("explain", "train.py").returncode == -signal.SIGKILL


@pytest.mark.end_to_end("explain")
def test_a_module_that_ends_abruptly_keeps_its_finding(cli):
    cli.write("package/__init__.py", "")
    script = cli.write("package/train.py", FAULTY + "print(sys.argv[1:], __package__, flush=True)\nos._exit(0)")
    done = cli("explain", "--json", "out.json", "-m", "package.train", "-m")
    assert (done.returncode, done.stdout) == (1, "['-m'] package\n")
    (finding,) = findings_of(cli)
    assert (finding["kind"], finding["silent"], finding["rank"]) == ("overwritten", True, 0)
    assert (finding["saved"]["file"], finding["saved"]["line"]) == (str(script), 2)
    assert (finding["write"]["line"], finding["write"]["op"]) == (3, "aten.add_.Tensor")
    assert finding["advice"] in " ".join(done.stderr.split())


TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0"]


@pytest.mark.parametrize("launcher", [[], [*TORCHRUN, "--monitor-interval=0.1"]], ids=["spawn", "torchrun"])
def test_ranks_are_followed_and_a_fault_is_told_once(cli, launcher):
    cli.variables["GLOO_SOCKET_IFNAME"] = "lo"
    cli.write("train.py", TWO_RANKS)
    done = cli("explain", "--json", "out.json", "train.py", cli.folder / "store", before=launcher)
    assert done.returncode == 1
    findings = findings_of(cli)
    broadcast = next(finding for finding in findings if "broadcast" in (finding["cause"] or ""))
    assert (broadcast["saved"]["line"], broadcast["write"]["line"]) == (12, 19)
    assert broadcast["name"] == "Scaled.scale"
    assert done.stderr.count("overwritten: backward read") == len(findings)
    assert len({(finding["saved"]["line"], finding["write"]["line"]) for finding in findings}) == len(findings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name what to run"),
        (["absent.py"], "no script at absent.py"),
        (["--"], "Name what to run"),
        (["--", "absent", "train.py"], "no script or command named 'absent'"),
        (["--", "A=1", "python", "train.py"], "put `env` before it"),
        (["--", "python train.py"], "Leave out the quotes"),
        (["."], "is a folder"),
        *((["--steps", bad, "train.py"], "not a number of steps") for bad in ("0", "-1", "1.5", "²", "9" * 5000)),
        (["-m", "absent.module"], "no module named"),
        (["-m", "json.absent"], "no module named"),
        (["--only", "overwrite", "train.py"], "no kind of finding named"),
        (["--json", "absent/out.json", "train.py"], "Cannot write"),
        (["--json", "train.py", "train.py"], "would overwrite"),
    ],
)
def test_a_wrong_call_runs_nothing(cli, arguments, message):
    cli.write("train.py", "print('ran')")
    done = cli("explain", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


SHELL = f"{sys.executable} train.py $1\n"
FILES = {
    "plain.sh": SHELL,
    "marked": f"#!/usr/bin/env sh\n{SHELL}",
    "bare": f"set -e\n{SHELL}",
    "snake": "import train",
    "marked-snake": "#!/usr/bin/env python\nimport train",
    "Makefile": f"train:\n\t@{sys.executable} train.py word\n",
}
LAUNCHES = [
    *([name, "word"] for name in ("plain.sh", "marked", "./bare", "snake", "marked-snake")),
    ["--", "bash", "plain.sh", "word"],
    ["--", "./marked", "word"],
    ["--", "make", "train"],
    ["--", "env", "A=1", "python", "-u", "-m", "train", "word"],
    ["python", "train.py", "word"],
]


@pytest.mark.parametrize("words", LAUNCHES, ids=" ".join)
def test_any_launcher_leads_to_a_python_that_waits_for_torch(words, cli):
    if "make" in words and not shutil.which("make"):
        pytest.skip("needs make")
    cli.variables["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    cli.write("train.py", "import sys; print(sys.argv[1:], 'AfterImport' in str(sys.meta_path))")
    for name, text in FILES.items():
        cli.write(name, text)
    (cli.folder / "bare").chmod(0o755)
    done = cli("explain", *words)
    assert (done.returncode, done.stdout) == (0, "['word'] True\n")
    assert "started no Python that imported torch" in done.stderr and "no fault found" not in done.stderr


@pytest.mark.parametrize(("text", "message"), [("#!/absent\n", "names /absent"), ("rm a b\n", "Cannot tell what runs")])
def test_a_file_that_cannot_run_is_refused(text, message, cli):
    cli.write("job", text)
    done = cli("explain", "job")
    assert done.returncode == 2 and message in done.stderr


def test_an_old_torch_is_refused(cli):
    cli.write("torch-2.0.1.dist-info/METADATA", "Name: torch\nVersion: 2.0.1\n")
    cli.write("train.py", "print('ran')")
    done = cli("explain", "train.py")
    assert (done.returncode, done.stdout) == (3, "")
    assert "needs torch 2.1 or later, and this Python has 2.0.1" in done.stderr

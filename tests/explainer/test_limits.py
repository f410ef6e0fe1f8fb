"""`--steps` and `--stop` end a job that would never end, whatever it catches and however it was started."""

import sys

import psutil
import pytest

pytestmark = pytest.mark.slow

JOB = """\
import gc; gc.disable()  # a second quicker
import itertools, os, signal, sys, time, torch
import torch.distributed as dist

def train(rank=0, store=None, steps=None):
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    optimizers = [torch.optim.SGD(layer.parameters(), 0.01) for layer in model]
    if store:
        dist.init_process_group("gloo", init_method="file://" + store, rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(model)
    loader = torch.utils.data.DataLoader(torch.randn(8, 2), 4, num_workers=1, persistent_workers=True)
    log = open(f"log{rank}", "a")
    for step, batch in enumerate(itertools.islice((x for _ in itertools.count() for x in loader), steps)):
        try:
            loss = model(batch).sum()
            pass  # BEFORE
            loss.backward()
            for each in optimizers:
                each.step()
                each.zero_grad()
            log.write(str(step))
            pass  # AFTER
        except BaseException:
            print("caught")
    log.close()

if __name__ == "__main__":
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]), os.path.abspath("store"))
    elif "spawn" in sys.argv:
        torch.multiprocessing.spawn(train, (os.path.abspath("store"),), 2)
    else:
        print("began")
        train(steps=int(sys.argv[1]) if sys.argv[1:] else None)
"""
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0"]
FAULT = "if step == 2: model[1].weight.data.add_(1)"


@pytest.fixture
def ended(cli, explain_script):
    """Also checks that it left no process and no noise."""

    def run(text, *command):
        done = explain_script(text, *command, PYTHONUNBUFFERED="")
        here = [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(cli.folder)]
        assert here == [] and "caught" not in done.stdout
        assert not any(word in done.stderr for word in ("Traceback", "killed", "Killed", "leaked")), done.stderr
        done.logs = [path.read_text() for path in sorted(cli.folder.glob("log?"))]
        return done

    return run


@pytest.mark.parametrize("launcher", ["spawn", "torchrun"])
def test_each_rank_takes_exactly_the_steps(launcher, cli, ended):
    words = ["train.py", "spawn"] if launcher == "spawn" else [*TORCHRUN, "train.py"]
    cli.write("train.sh", f"for try in 1 2; do {sys.executable} {' '.join(words)}; echo went on; done")
    done = ended(JOB, "--steps", "3", "--strict", "train.sh")
    assert (done.returncode, done.stdout, done.logs) == (0, "", ["012", "012"])
    assert [done.json[name] for name in ("steps", "complete", "notes", "ended_by")] == [3, True, [], "steps"]
    assert "ended by --steps, after 3 steps" in done.stderr and "no fault found in 3 steps" in done.stderr


def test_a_supervisor_for_each_rank_exits_well(cli):
    cli.variables["GLOO_SOCKET_IFNAME"] = "lo"
    cli.write("train.py", JOB)
    done = cli("explain", "--steps", "1", "train.py", before=TORCHRUN)
    assert done.returncode == 0 and done.stderr.count("no fault found in 1 step") == 1


def test_the_steps_run_on_from_one_job_into_the_next(cli, ended):
    cli.write("train.sh", f"{sys.executable} train.py 2\n" * 3)
    done = ended(JOB, "--steps=4", "train.sh")
    assert (done.returncode, done.stdout, done.logs, done.json["steps"]) == (0, "began\n" * 2, ["0101"], 4)


def test_a_job_that_ends_by_itself_keeps_its_exit_code(ended):
    done = ended(JOB + "    raise SystemExit(7)", "--steps", "2", "--stop", "train.py", "2")
    assert (done.returncode, done.json["ended_by"]) == (7, None)


def test_the_last_checks_run_though_no_further_backward_comes(ended):
    nan = JOB.replace("pass  # BEFORE", "loss = loss + float('nan')")
    done = ended(nan.replace("pass  # AFTER", "step == 1 and time.sleep(600)"), "--steps", "2", "train.py")
    assert [each["kind"] for each in done.json["findings"]] == ["non-finite"]
    assert (done.returncode, done.logs, done.json["notes"]) == (1, ["01"], [])


def test_a_job_whose_optimizer_never_steps_is_ended_too(ended):
    done = ended(
        JOB.replace("each.step()", "pass").replace("workers=1, persistent_workers=True", "workers=0"),
        "--steps",
        "2",
        "train.py",
    )
    assert "after 512 backward passes with no optimizer step" in done.stderr


def test_stop_ends_the_job_with_the_step_of_its_finding(ended):
    done = ended(JOB.replace("pass  # BEFORE", FAULT), "--stop", "train.py")
    assert (done.returncode, done.logs, done.json["ended_by"], done.json["complete"]) == (1, ["012"], "stop", False)
    assert "ended by --stop, at its first finding" in done.stderr and "1 fault found in 3 steps" in done.stderr


def test_stop_ends_ranks_that_hang(ended):
    hang = "step == 1 and (dist.barrier() if rank else dist.broadcast(torch.ones(1), 1))"
    done = ended(JOB.replace("pass  # AFTER", hang), "--stop", "train.py", "spawn")
    assert [each["kind"] for each in done.json["findings"]] == ["collective-mismatch"]
    assert (done.returncode, done.logs, done.json["notes"], done.json["warnings"]) == (1, ["01", "01"], [], [])


def test_ranks_that_may_have_been_about_to_average_get_only_a_warning(ended):
    done = ended(JOB.replace("loss = model(batch)", "loss = model.module(batch)"), "--steps", "3", "train.py", "spawn")
    assert (done.returncode, [each["kind"] for each in done.json["warnings"]]) == (0, ["ranks-differ"])

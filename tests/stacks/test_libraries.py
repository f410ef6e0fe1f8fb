"""Real training stacks: each trains as it would with nothing reported, and has a planted fault named."""

import json
import re
import sys
from pathlib import Path
from subprocess import PIPE

import pytest
import torch

from tests.conftest import Process
from tests.explainer.marks import assert_marked, assert_told, fit, watch

pytestmark = pytest.mark.slow

RANKS = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--monitor-interval=0.1"]
TORCHRUN = ["-m", "torch.distributed.run", *RANKS]
# Each program's launcher, and the ranks that have its fault.
STACKS = {
    "trainer_lora": ([], [0]),
    "accelerate_ddp": (TORCHRUN, [0, 1]),
    "lightning_ddp": ([], [1]),
    "fsdp2": (TORCHRUN, [0, 1]),
    "dtensor": (TORCHRUN, [0, 1]),
    "compiled": ([], [0]),
}


@pytest.fixture(params=STACKS)
def stack(request, cli):
    cli.variables |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHINDUCTOR_CACHE_DIR": str(cli.folder / "inductor")}
    return request.param


def command(stack):
    return [*STACKS[stack][0], str(Path(__file__).parent / "programs" / f"{stack}.py")]


def explained(cli, *arguments):
    done = cli("explain", "--json", "out.json", *arguments)
    return done, json.loads((cli.folder / "out.json").read_text())


def loss_in(output):
    (loss,) = re.findall(r"^loss (\S+)$", output, re.MULTILINE)
    return float(loss)


def findings_of_an_unchanged_job(stack, cli, *arguments):
    done, told = explained(cli, *command(stack), *arguments)
    assert (done.returncode, told["warnings"], told["steps"]) == (bool(told["findings"]), [], 3), done.stderr
    assert [note.split(".")[0] for note in told["notes"]] == (["Compiled code ran"] if stack == "compiled" else [])
    assert told["complete"] == (stack != "compiled")
    plain = Process([sys.executable, *command(stack), *arguments], cwd=cli.folder, env=cli.variables, stdout=PIPE)
    assert loss_in(done.stdout) == loss_in(plain.communicate()[0].decode())
    return told["findings"]


def test_a_planted_fault_is_all_that_is_reported_and_the_loss_is_the_same(stack, cli):
    findings = findings_of_an_unchanged_job(stack, cli, "planted")
    assert_marked(findings, silent=True)
    assert findings[0]["ranks"] == STACKS[stack][1]


@pytest.mark.sweep
def test_a_sound_job_has_the_same_loss_and_nothing_reported(stack, cli):
    assert findings_of_an_unchanged_job(stack, cli) == []


@pytest.mark.parametrize("with_head", [False, True], ids=["raises", "silent"])
def test_lora_that_never_trains_under_reentrant_checkpoints(with_head):
    import peft
    import transformers

    def program():
        config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=32, use_cache=False)
        lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        base = transformers.GPT2LMHeadModel(config)
        model = peft.get_peft_model(base, lora).train()
        model.gradient_checkpointing_enable({"use_reentrant": True})
        base.disable_input_require_grads()  # as releases without this guard leave it
        base.transformer.ln_f.requires_grad_(with_head)
        tokens = torch.randint(32, (2, 8))
        fit(model.parameters(), lambda _: model(tokens, labels=tokens).loss)  # CUT

    finding = assert_told(watch(program), "no-gradient", "cut")
    assert (finding["silent"], len(finding["parameters"])) == (with_head, 4)
    assert all("lora_" in name for name in finding["parameters"])


def test_accelerates_own_launcher_is_followed(cli):
    cli.write("train.py", "from tests.explainer.marks import spoil\nspoil()")
    _, told = explained(cli, "accelerate", "launch", "--cpu", "train.py")
    assert_marked(told["findings"], silent=True)

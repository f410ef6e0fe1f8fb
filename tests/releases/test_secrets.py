import json
import shlex

import pytest

from repros.base.secrets import Secrets


@pytest.mark.parametrize(
    "command",
    [
        "train.py --hf-token {} --lr 1",
        "train.py --hf_token={}",
        "train.py --wandb-api-key {}",
        "train.py --password '{} and more'",
        "train.py 'https://host/data?v=1&token={}&size=2'",
        "train.py 'https://host/data?X-Amz-Signature={}'",
        "env HF_TOKEN={} python train.py",
        "train.py hub.access_token={}",
        "bash -c 'python train.py --token {}; echo done'",
        "curl -H 'Authorization: Bearer {}' host",
        """train.py --hub '{{"token": "{}"}}'""",
        "train.py https://me:{}@host/data",
    ],
)
def test_a_secret_is_masked_in_the_command_and_wherever_it_is_repeated(command):
    secrets = Secrets(words := shlex.split(command.format("s3cr3tvalue")))
    assert "s3cr3t" not in " ".join(secrets.words) + secrets.masked("Namespace(x='s3cr3tvalue')")
    assert (len(secrets.words), secrets.words[0]) == (len(words), words[0])


def test_a_short_secret_is_masked_only_in_its_own_place():
    assert Secrets(["--pwd", "1", "--lr", "1"]).words == ["--pwd", "REDACTED", "--lr", "1"]


@pytest.mark.parametrize(
    "command",
    [
        "train.py --max-tokens 4096 --tokenizer gpt2 --pad-token '<pad>' --eos_token=</s>",
        "train.py --use-auth-token --lr 0.001 --sort-key loss --key value",
        "train.py --use_auth_token true --path data --compat mode",
    ],
)
def test_other_words_stay(command):
    assert Secrets(words := shlex.split(command)).words == words


@pytest.mark.parametrize("size", [1, 5, 100])
def test_a_secret_that_is_split_between_chunks(size):
    text, written = b"a s3cr3tvalue, and s3cr", []
    write = Secrets(["--token", "s3cr3tvalue"]).masking(written.append)
    for chunk in [*(text[at : at + size] for at in range(0, len(text), size)), b""]:
        write(chunk)
    assert b"".join(written) == b"a REDACTED, and s3cr"


@pytest.mark.slow
@pytest.mark.parametrize("how", [["bisect"], ["matrix", "--torch", "minors"]], ids=lambda each: each[0])
def test_none_is_printed_saved_or_logged(history, repros, cli, monkeypatch, how):
    monkeypatch.setenv("WANDB_API_KEY", "s3cr3tvariable")
    history("pass", "import os, sys; print(os.environ['WANDB_API_KEY']); raise ValueError(sys.argv)")
    words = "--hf-token", "s3cr3tvalue", "https://host/?token=s3cr3tquery"
    done = repros(*how, "--", "python", "-c", "import torch; torch.train()", *words)
    logs = "".join(each.read_text() for each in (cli.folder / "cache").glob("*/logs/**/*.log"))
    for text in (done.stdout, json.dumps(done.json), logs):
        assert "REDACTED" in text
        assert "s3cr3t" not in text

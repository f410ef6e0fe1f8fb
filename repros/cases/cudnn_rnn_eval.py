"""In eval mode, cuDNN runs an RNN without keeping the workspace that its backward needs. A network that
trains through a recurrent critic in eval mode therefore fails in backward, and calling train() after the
forward is too late.

The CPU's RNNs have no such mode.
"""

from functools import partial

import torch
from torch import Tensor, nn

from repros.harness import PLAIN, Case, Fails, Raises, control, failure, fix
from repros.harness.run import Run


def networks(run: Run) -> tuple[nn.Module, nn.Module]:
    return run.prepare(nn.Linear(8, 4)), run.prepare(nn.LSTM(4, 16, batch_first=True))


def train(run: Run, training: bool = False, cudnn: bool = True) -> None:
    actor, critic = networks(run)
    for states in run.batches(5, 7, 8):
        critic.train(training)  # FAULT: cuDNN keeps no workspace in eval mode
        with torch.backends.cudnn.flags(enabled=cudnn, deterministic=True, allow_tf32=False):
            values, _ = critic(actor(states).tanh())
        critic.train()
        run.backward(-values.mean())
    run.step()


def reference(run: Run) -> None:
    actor, critic = networks(run)
    for states in run.batches(5, 7, 8):
        state, values = (states.new_zeros(5, 16), states.new_zeros(5, 16)), list[Tensor]()
        for action in actor(states).tanh().unbind(1):
            state = torch.lstm_cell(action, state, *critic.parameters())
            values.append(state[0])
        run.backward(-torch.stack(values).mean())
    run.step()


NO_WORKSPACE = Raises("RuntimeError", "cudnn RNN backward can only be called in training mode")

CASE = Case(
    "cudnn-rnn-eval",
    "cuDNN cannot backpropagate through an RNN that ran in eval mode",
    report="https://github.com/pytorch/pytorch/issues/37965",
    reference=reference,
    compare_buffers=True,
    variants=[
        failure(
            "reported",
            "An actor trains through an LSTM critic that was in eval mode for the forward.",
            train,
            [PLAIN],
            [Fails(NO_WORKSPACE, where={"device": "cuda"}, seen_on="2.11.0")],
            candidate=True,
        ),
        fix(
            "train-mode",
            "Keep the RNN in training mode. If it has dropout, set that to zero.",
            partial(train, training=True),
            [PLAIN],
            candidate=True,
        ),
        control("no-cudnn", "Without cuDNN, eval mode is fine.", partial(train, cudnn=False), [PLAIN], candidate=True),
    ],
)

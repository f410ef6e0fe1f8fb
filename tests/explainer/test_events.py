"""Whatever can be subscribed to is delivered."""

import collections
import contextlib
import copy
import io
import types

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from repros.explainer import Explanation
from repros.explainer.settings import Settings
from repros.explainer.watching import ExplainedBlock
from repros.watch import events, start
from tests.explainer.marks import Descent, leaf, needs_scaler


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.scale = torch.ones(1)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2 + 0 * ctx.saved_tensors[0]


def everything():
    torch.manual_seed(0)
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1), group=dist.new_group(), async_op=True).wait()
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2)).train()
    optimizer, scaler = Descent(model.parameters()), torch.amp.GradScaler("cpu")
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(model.parameters(), lr=1), 1)
    for batch in torch.utils.data.DataLoader([torch.ones(2)]):
        scaler.scale(checkpoint(Doubles.apply, model(batch), use_reentrant=False).relu_().sum()).backward()
        scaler.step(optimizer)
        optimizer.zero_grad()
    copy.deepcopy(model.module)
    scheduler.optimizer.step()
    scheduler.step()
    torch.save(model.state_dict(), file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    torch.ones(2).untyped_storage().resize_(0)
    torch.ones(2).data_ptr()
    torch.ones(2).tolist()
    with pytest.raises(RuntimeError, match="inplace"):
        make_fx(lambda x: torch.autograd.grad(x.exp().add_(1), x))(leaf(1))
    dist.destroy_process_group()
    return scheduler


@contextlib.contextmanager
def hearing(kind):
    heard = []

    def subscribe(watch):
        watch.on(kind, heard.append)
        if kind in (events.TensorMade, events.Aliased):
            watch.follow()

    with start.watching(ExplainedBlock(Explanation(), Settings(("test",))), {"test": subscribe}):
        yield heard


@needs_scaler
@pytest.mark.parametrize("kind", sorted(events.ALL - {events.Gathered}, key=str), ids=lambda kind: kind.__name__)
def test_each_event_reaches_a_subscriber_that_wants_only_that(kind, monkeypatch):
    """`Gathered` needs FSDP2 on two ranks, and is in tests/stacks."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with hearing(kind) as heard:
        everything()
        if kind is events.CompiledCall:  # it ends some of the others
            torch.compile(torch.sin, backend="eager")(torch.ones(1))
    assert {type(each) for each in heard} == {kind}


def test_every_operation_is_delivered_in_every_step_and_in_backward():
    with hearing(events.Operation) as heard:
        for _ in range(6):
            leaf(2).sin().sum().backward()
    names = collections.Counter(each.operator.name for each in heard)
    assert names["aten.sin.default"] == names["aten.cos.default"] == 6


def test_what_is_no_event_is_refused(errors_of_ours):
    with hearing(types.SimpleNamespace):
        pass
    assert "is not an event" in errors_of_ours.pop()


def test_what_nobody_subscribes_to_is_not_patched():
    def attributes():
        return (
            vars(torch.Tensor).get("data"),
            vars(nn.Module)["_call_impl"],
            nn.parallel.DistributedDataParallel.__init__,
        )

    before = attributes()
    with hearing(events.BackwardStart):
        assert attributes() == before


def test_a_function_is_compiled_as_if_no_one_listened_for_its_calls():
    with hearing(events.FunctionCall):
        kept, x = Doubles.apply, leaf(2)
        torch.compile(lambda x: Doubles.apply(x) + kept(x), backend="eager", fullgraph=True)(x).sum().backward()
    assert x.grad.tolist() == [4, 4]

import datetime
import json
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import repros
from repros import compat
from repros.watch import collectives
from tests.explainer import ranks
from tests.explainer.marks import assert_quiet, assert_told, fit, needs_groups
from tests.explainer.ranks import on_ranks

pytestmark = pytest.mark.slow


def train(steps):
    model = DistributedDataParallel(nn.Linear(4, 1))
    for _ in range(steps):
        model(torch.ones(4)).sum().backward()  # RANK 0, RANKS 0, 2


def one_batch_fewer(rank):
    train(5 if rank == 1 else 6)
    dist.barrier()  # RANK 1


@pytest.mark.parametrize(
    ("options", "roles"),
    [
        ({}, ["rank 0", "rank 1"]),
        ({"far": True, "timeout": 6}, ["rank 0", "rank 1"]),
        ({"late": True, "timeout": 6}, ["rank 0", "rank 1"]),
    ],
    ids=["one machine", "two machines", "a late block"],
)
def test_ddps_own_collective_counts_by_the_users_line(options, roles):
    finding = assert_told(on_ranks(one_batch_fewer, **{"timeout": 3, **options}), "collective-mismatch", *roles)
    assert [each["op"] for each in finding["places"][:2]] == ["all_reduce", "barrier"]


def the_last_of_three_strays(rank):
    train(1)
    if rank == 1:
        time.sleep(0.5)
        dist.barrier()  # RANK 1
    else:
        dist.all_reduce(torch.ones(2))  # RANKS 0, 2


def test_ranks_that_agree_are_told_together():
    assert_told(on_ranks(the_last_of_three_strays, size=3, timeout=3), "collective-mismatch", "ranks 0, 2", "rank 1")


def each_its_own_root(rank):
    dist.broadcast(torch.ones(1), rank)  # RANK 0, RANK 1


def test_roots_that_differ():
    finding = assert_told(on_ranks(each_its_own_root, timeout=3), "collective-mismatch", "rank 0", "rank 1")
    assert "with root 1" in finding["cause"]


def leaves_early(rank):
    train(3 - rank)


def test_a_rank_that_never_comes():
    finding = assert_told(on_ranks(leaves_early, timeout=3), "collective-mismatch", "rank 0")
    assert "rank 1 ended without it" in finding["cause"]


def crossed(rank):
    train(1)
    groups = dist.new_group(timeout=dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout), None
    dist.all_reduce(torch.ones(1), group=groups[rank])  # RANK 0, RANK 1


@needs_groups
def test_ranks_that_wait_in_different_groups():
    assert_told(on_ranks(crossed, timeout=5), "collective-mismatch", "rank 0", "rank 1")


def item():
    """Where a rank waits for its GPU."""
    time.sleep(5)


def computing():
    for _ in range(25):
        time.sleep(0.1)
        time.sleep(0.1)
        torch.ones(200, 200).mm(torch.ones(200, 200))


def in_a_circle(rank, like_nccl, waits, then, order=1):
    """Each rank shares a group with the next. Gloo finishes them in any order, where NCCL would hang."""
    size = dist.get_world_size()
    groups = [dist.new_group([at, (at + 1) % size]) for at in range(size)]
    own = [groups[rank], groups[rank - 1]]
    own = own if order else sorted(own, key=groups.index)
    collectives._is_queued = lambda *_: like_nccl
    first = dist.all_reduce(torch.ones(1), group=own[0], async_op=True)  # RANK 0, RANK 1, RANK 2, RANK 3, RANK 4
    second = dist.all_reduce(torch.ones(1), group=own[1], async_op=True)
    for work in (first, second) if waits else ():
        waits(work)
    then()


def wait(work):
    work.wait()


def by_its_future(work):
    work.get_future().wait()


def by_polling(work):
    while not work.is_completed():
        time.sleep(0.01)


def a_step_and_then_item():
    weight = torch.ones(1, requires_grad=True)
    fit([weight], lambda _: weight.sum(), 1)
    item()


@needs_groups
@pytest.mark.parametrize(
    ("like_nccl", "waits", "options"),
    [(False, None, {}), (True, wait, {}), (True, wait, {"size": 5}), (True, wait, {"far": True, "tcp": True})],
    ids=["never waited for", "a wait that returns at once", "five ranks", "two machines"],
)
def test_groups_in_opposite_orders_where_collectives_return_at_once(like_nccl, waits, options):
    explanation = on_ranks(in_a_circle, like_nccl, waits, item, stall=1, **options)
    roles = [f"rank {rank}" for rank in range(options.get("size", 2))]
    assert "opposite orders" in assert_told(explanation, "collective-mismatch", *roles)["cause"]


@needs_groups
@pytest.mark.parametrize(
    "args",
    [
        *((False, waits, item) for waits in (wait, by_its_future, by_polling)),
        *((True, wait, computing), (True, wait, a_step_and_then_item), (True, wait, item, 0)),
    ],
    ids=["gloo's wait", "gloo's future", "gloo polled", "the job goes on", "a step has ended", "the same order"],
)
def test_an_order_that_holds_nothing_up_is_no_finding(args):
    explanation = on_ranks(in_a_circle, *args, stall=2)
    assert (explanation.findings, explanation.warnings, explanation.failure) == ([], [], None)


def functional(rank):
    from torch.distributed import _functional_collectives

    groups = [dist.new_group(), dist.new_group()]
    sums = [_functional_collectives.all_reduce(torch.ones(1), "sum", groups[at]) for at in (rank, 1 - rank)]
    assert sum(sums).item() == 4
    item()


@needs_groups
def test_nor_is_one_of_collectives_that_torch_waits_for_itself():
    explanation = on_ranks(functional, stall=2)
    assert (explanation.findings, explanation.failure) == ([], None)


def each_in_its_own_group(rank):
    groups = [dist.new_group(), dist.new_group()]
    first = dist.all_reduce(torch.ones(1), group=groups[rank], async_op=True)  # RANK 0, RANK 1
    item()
    dist.all_reduce(torch.ones(1), group=groups[1 - rank])
    first.wait()


@needs_groups
def test_ranks_that_wait_for_different_groups_at_a_later_line():
    (finding,) = on_ranks(each_in_its_own_group, stall=1).findings
    assert "in another process group" in finding["cause"]


def waits_in_the_store(rank, told):
    """As NCCL does in a group's first collective. Rank 0 comes only once rank 1 has told of the stall."""
    store = dist.distributed_c10d._get_default_store()
    if rank == 0:
        assert any(time.sleep(0.1) or told.exists() for _ in range(300))  # RANK 0
        store.set("the communicator's id", "1")
    ranks.own_explanation.on_change = lambda _: told.touch()
    work = dist.all_reduce(torch.ones(1), async_op=True)  # RANK 1
    store.get("the communicator's id")
    work.wait()
    dist.barrier()


def test_a_stall_is_told_while_the_job_holds_its_store(tmp_path):
    explanation = on_ranks(waits_in_the_store, tmp_path / "told", far=True, tcp=True, stall=1)
    assert_told(explanation, "collective-mismatch", "rank 0", "rank 1", warning=True)


def test_a_subclass_of_work_can_still_be_waited_for():
    class Finished(torch._C._distributed_c10d.Work):
        pass

    with repros.explain(quiet=True), pytest.raises(RuntimeError, match="timed out"):
        Finished().wait(datetime.timedelta(milliseconds=1))


def slow(rank):
    train(1)
    time.sleep(2 * rank)  # RANK 1
    dist.barrier()  # RANK 0


def test_a_slow_rank_gets_only_a_warning_and_only_after_the_stall():
    assert_quiet(on_ranks(slow))
    explanation = on_ranks(slow, stall=0.5)
    assert_told(explanation, "collective-mismatch", "rank 0", "rank 1", warning=True)
    assert explanation.failure is None


def fails(rank):
    train(1)
    try:
        torch.ones(1).view(rank + 1)
        dist.barrier()
    finally:
        dist.destroy_process_group()


def test_a_rank_that_fails_for_its_own_reasons_is_not_blamed():
    explanation = on_ranks(fails, timeout=3)
    assert (explanation.findings, explanation.failure) == ([], "raised RuntimeError")


def uneven_but_matched(rank, late):
    weight = torch.ones(1, requires_grad=True)
    fit([weight], lambda _: weight.sum(), 1)
    dist.all_gather_object([None, None], "x" * 100 * rank)
    dist.broadcast_object_list([rank * 1000 * "x"])
    dist.all_to_all_single(torch.empty(2 + 2 * rank), torch.ones(3), [1 + rank] * 2, [1, 2])
    dist.gather(torch.ones(1), [torch.ones(1), torch.ones(1)] if rank == 0 else None)
    dist.scatter(torch.ones(1), [torch.ones(1), torch.ones(1)] if rank == 0 else None)
    dist.all_reduce(torch.eye(3)[rank:].sum(0).to_sparse())
    dist.all_to_all_single(torch.empty(3 * rank, 2), torch.ones(1 + rank, 2), [rank, 2 * rank], [0, 1 + rank])
    dist.all_gather([torch.ones(2), torch.ones(2)], torch.ones(2))
    if late:
        return
    (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank)
    for root in (0, 1):
        dist.broadcast(torch.ones(1), root) if rank == root else None
        dist.broadcast(torch.ones(1), root) if rank != root else None
    dist.new_group([rank])
    groups = [dist.new_group(), dist.new_group()]
    for work in [dist.all_reduce(torch.ones(1), group=groups[at], async_op=True) for at in (rank, 1 - rank)]:
        work.wait()


@needs_groups
@pytest.mark.parametrize("late", [False, True])
def test_collectives_that_differ_as_they_may_are_sound(late):
    assert_quiet(on_ranks(uneven_but_matched, late, late=late))


def stops_early(rank):
    model = DistributedDataParallel(nn.Linear(4, 1))
    for epoch in range(3):
        for _ in range(2):
            model(torch.ones(4)).sum().backward()  # RANK 0
        for _ in range(2):
            break
        if epoch == 2 - rank:  # BRANCH
            break  # EXIT
    dist.barrier()  # RANK 1


def total():
    dist.all_reduce(torch.ones(1))  # RANK 0


def logs_on_one_rank(rank):
    train(1)
    if rank == 0:  # BRANCH
        total()
    dist.barrier()  # RANK 1


def fewer_batches(rank):
    model = DistributedDataParallel(nn.Linear(4, 1))
    for _ in range(3 - rank):  # LOOP
        model(torch.ones(4)).sum().backward()  # RANK 0
    dist.barrier()  # RANK 1


def goes_on_to_the_next_batch(rank):
    model = DistributedDataParallel(nn.Linear(4, 1))
    for step in range(3):
        if (rank, step) == (1, 1):  # BRANCH
            continue  # EXIT
        model(torch.ones(4)).sum().backward()  # RANK 0
    dist.barrier()  # RANK 1


@pytest.mark.parametrize(
    ("program", "roles"),
    [
        (stops_early, ["branch", "exit"]),
        (goes_on_to_the_next_batch, ["branch", "exit"]),
        (logs_on_one_rank, ["branch"]),
        (fewer_batches, ["loop"]),
    ],
)
def test_where_the_ranks_parted(program, roles):
    assert_told(on_ranks(program, timeout=1), "collective-mismatch", "rank 0", "rank 1", *roles)


def told_without_issuing(rank, collective):
    """Gloo would abort, and take the explanation with it. So each kernel returns once it has been compared."""

    def stop(*_):
        dist.distributed_c10d._get_default_store().set(str(rank), "")
        dist.distributed_c10d._get_default_store().wait(list(map(str, range(dist.get_world_size()))))
        raise RuntimeError

    torch._C._dispatch_has_kernel_for_dispatch_key = stop
    collective(rank)  # RANK 0, RANK 1, RANK 2


def in_equal_parts(rank):
    dist.all_to_all_single(torch.ones(2 + 2 * rank), torch.ones(2 + 2 * rank))


def by_splits(rank):
    dist.all_to_all_single(torch.ones(4), torch.ones(4 + (rank == 0)), [1] * 4, [1, 1, 1 + (rank == 0), 1])


def by_lists(rank):
    dist.all_to_all([torch.ones(1), torch.ones(1)], [torch.ones(1 + rank), torch.ones(1)])


def gathered_by_all(rank):
    dist.all_gather([torch.ones(1 + rank)] * 2, torch.ones(1 + rank))


def reduced_and_scattered(rank):
    dist.reduce_scatter(torch.ones(1 + rank), [torch.ones(1 + rank)] * 2)


def gathered(rank):
    dist.gather(torch.ones(1 + rank), None if rank else [torch.ones(1)] * 2)


def scattered(rank):
    dist.scatter(torch.ones(1 + rank), None if rank else [torch.ones(1)] * 2)


def sent(rank):
    (dist.send if rank else dist.recv)(torch.ones(1 + rank), 1 - rank)


@pytest.mark.parametrize(
    ("collective", "words"),
    [
        (in_equal_parts, "rank 0 sends 4 bytes to rank 1, which expects 8"),
        (by_splits, "rank 0 sends 8 bytes to rank 2, which expects 4"),
        (by_lists, "rank 1 sends 8 bytes to rank 0, which expects 4"),
        (gathered_by_all, "rank 0 sends 4 bytes to rank 1, which expects 8"),
        (reduced_and_scattered, "rank 0 sends 4 bytes to rank 1, which expects 8"),
        (gathered, "rank 1 issued gather of 8 bytes"),
        (scattered, "rank 1 issued scatter of 8 bytes"),
        (sent, "rank 1 sends 8 bytes to rank 0, which expects 4"),
    ],
)
def test_buffers_of_different_sizes(collective, words):
    explanation = on_ranks(told_without_issuing, collective, size=4 if collective is by_splits else 2)
    assert words in assert_told(explanation, "collective-mismatch")["cause"]


def sums_or_takes_the_largest(rank):
    dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)  # RANK 0, RANK 1


@pytest.mark.skipif(not compat.torch_since("2.14"), reason="old releases do not show a kernel its ReduceOp")
@pytest.mark.parametrize("late", [False, True])
def test_a_mismatch_that_does_not_hang(late):
    explanation = on_ranks(sums_or_takes_the_largest, late=late)
    assert "by MAX" in assert_told(explanation, "collective-mismatch", "rank 0", "rank 1")["cause"]


def a_buffer_with_room_to_spare(rank):
    (dist.send if rank else dist.recv)(torch.ones(2 - rank), 1 - rank)  # RANK 0, RANK 1


def in_opposite_orders(rank):
    sums = [
        lambda: dist.all_reduce(torch.ones(1)),  # RANK 0
        lambda: dist.all_reduce(torch.zeros(1)),  # RANK 1
    ]
    for each in sums[:: 1 - 2 * rank]:
        each()


@pytest.mark.parametrize("program", [a_buffer_with_room_to_spare, in_opposite_orders])
def test_what_may_be_meant_gets_a_warning(program):
    assert_told(on_ranks(program), "collective-mismatch", "rank 0", "rank 1", warning=True)


PATIENCE = datetime.timedelta(seconds=3)


def a_group_on_one_rank(rank):
    if rank == 0:  # BRANCH
        dist.new_group(timeout=PATIENCE)  # RANK 0
    DistributedDataParallel(nn.Linear(1, 1))  # RANK 1


def a_group_too_many(rank):
    if rank == 0:  # BRANCH
        dist.new_group([0])  # RANK 0
    dist.new_group(timeout=PATIENCE)  # RANK 1


@needs_groups
@pytest.mark.parametrize("program", [a_group_on_one_rank, a_group_too_many])
def test_new_group_on_one_rank(program):
    finding = assert_told(on_ranks(program, timeout=3), "collective-mismatch", "rank 0", "rank 1", "branch")
    assert "new_group on every rank" in finding["advice"]


def all_receive_first(rank):
    dist.recv(torch.ones(1), (rank + 1) % 4)  # RANK 0, RANK 1, RANK 2, RANK 3


def each_waits_for_the_next(rank):
    groups = [dist.new_group([at, (at + 1) % 4], PATIENCE) for at in range(4)]
    dist.all_reduce(torch.ones(1), group=groups[rank])  # RANK 0, RANK 1, RANK 2, RANK 3


def by_other_tags(rank):
    (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank, tag=rank)  # RANK 0, RANK 1


def nobody_sends(rank):
    dist.barrier()  # so that each has found the other before one is gone
    rank or dist.recv(torch.ones(1), 1)  # RANK 0


@pytest.mark.parametrize(
    ("program", "size", "roles"),
    [
        (all_receive_first, 4, ["rank 0", "rank 1", "rank 2", "rank 3"]),
        pytest.param(each_waits_for_the_next, 4, ["rank 0", "rank 1", "rank 2", "rank 3"], marks=needs_groups),
        (by_other_tags, 2, ["rank 0", "rank 1"]),
        (nobody_sends, 2, ["rank 0"]),
    ],
)
def test_ranks_that_wait_for_each_other(program, size, roles):
    assert_told(on_ranks(program, size=size, timeout=3), "collective-mismatch", *roles)


def pipeline(rank):
    """Four stages, of which the middle two also share a group that the others never hear of."""
    layer = nn.Linear(2, 2)
    if rank in (1, 2) and compat.torch_since("2.2"):
        dist.barrier(dist.new_group([1, 2], use_local_synchronization=True))

    def loss(step):
        x, gradient = torch.ones(1 + step, 2), torch.ones(1 + step, 2)
        if rank:
            dist.recv(x, rank - 1, tag=step)
        y = layer(x.requires_grad_())
        if rank < 3:
            time.sleep(1.5 * (rank == step == 1))
            dist.send(y.detach(), rank + 1, tag=step)
            dist.recv(gradient, rank + 1)
        if rank:
            x.register_hook(lambda own: dist.send(own, rank - 1))
        return (y * gradient).sum()

    fit(layer.parameters(), loss)
    ring = [
        dist.P2POp(dist.isend, torch.ones(1), (rank + 1) % 4),
        dist.P2POp(dist.irecv, torch.ones(1), (rank - 1) % 4),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()


def test_a_pipeline_is_sound():
    assert_quiet(on_ranks(pipeline, size=4))


def from_any_source(rank):
    dist.send(torch.ones(1), 0) if rank else dist.recv(torch.ones(1))


def tags_in_another_order(rank):
    for work in [
        (dist.isend if rank else dist.irecv)(torch.ones(1 + tag), 1 - rank, tag=tag) for tag in (rank, 1 - rank)
    ]:
        work.wait()


def offset():
    dist.get_rank() or dist.barrier(async_op=True)


def after_an_offset(rank, _):
    rank and dist.barrier()
    dist.barrier()


@pytest.mark.parametrize(
    ("program", "late", "words"),
    [
        (from_any_source, False, "no source"),
        (tags_in_another_order, False, "order of tags"),
        (a_buffer_with_room_to_spare, True, "began after init_process_group"),
        (after_an_offset, offset, "not watched at the same time"),
    ],
)
def test_what_is_not_compared_gets_a_note(program, late, words):
    explanation = on_ranks(program, late=late)
    assert (explanation.findings, explanation.warnings, explanation.failure) == ([], [], None)
    assert {words in note for note in explanation.notes} == {True}


SCRIPT = """
import os, sys, torch, torch.distributed as dist

def main(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", world_size=2, rank=rank)
    {}

if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


def test_a_hang_is_told_while_it_hangs_and_the_job_is_left_alone(cli):
    cli.write("train.py", SCRIPT.replace("{}", "dist.barrier() if rank else dist.all_reduce(torch.ones(1))"))
    command = [sys.executable, "-m", "repros", "explain", "--json", "out.json", "train.py"]
    variables = cli.variables | {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, cwd=cli.folder, env=variables, stderr=subprocess.PIPE, text=True) as job:
        try:
            assert any("collective-mismatch" in line for line in job.stderr)
            with pytest.raises(subprocess.TimeoutExpired):
                job.wait(2)
            told = json.loads((cli.folder / "out.json").read_text())
        finally:
            job.send_signal(signal.SIGKILL)
    assert ([each["kind"] for each in told["findings"]], told["complete"]) == (["collective-mismatch"], False)


def test_sizes_that_differ_are_told_before_gloo_aborts(explain_script):
    done = explain_script(SCRIPT.replace("{}", "dist.all_reduce(torch.ones(4 + 4000 * rank))"))
    (finding,) = done.json["findings"]
    assert "16 bytes of float32" in finding["cause"]
    assert "16016 bytes of float32" in finding["cause"]

"""Blocks that overlap, and threads that outlive them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

import repros
from repros.watch import start
from tests.explainer.marks import assert_marked, leaf, spoil

PATIENCE = 120


def is_unwatched():
    x = leaf(1)
    gradient = torch.func.grad(lambda v: v.square().sum())(torch.ones(1))  # this refuses any hooks
    return gradient.item() == 2 and x.sin().grad_fn._saved_self is x


def test_the_first_block_to_leave_does_not_blind_the_other():
    entered, left = threading.Event(), threading.Event()

    def second():
        with repros.explain(quiet=True) as explanation:
            entered.set()
            assert left.wait(PATIENCE)
            spoil()
        return explanation

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # so that the thread is older than either block
        with repros.explain(quiet=True) as first:
            later = pool.submit(second)
            assert entered.wait(PATIENCE)
        left.set()
        assert_marked(later.result().findings, silent=True)
        assert first.findings == []
        assert pool.submit(is_unwatched).result()
    assert is_unwatched()


def test_each_thread_gets_only_its_own_findings_and_steps():
    both = threading.Barrier(2, timeout=PATIENCE)

    def watch(program, times):
        with repros.explain(quiet=True) as explanation:
            both.wait()
            for _ in range(times):
                program()
            both.wait()
        return explanation

    with ThreadPoolExecutor(2) as pool:
        faulty, sound = pool.map(watch, [spoil, lambda: leaf(3).exp().sum().backward()], [1, 3])
    assert_marked(faulty.findings, silent=True)
    assert (faulty.steps, sound.steps, sound.findings) == (1, 3, [])


def test_nested_blocks_both_hear_and_each_only_of_its_kinds():
    with repros.explain(quiet=True, ignore=["overwritten"]) as outer, repros.explain(quiet=True) as middle:
        with repros.explain(quiet=True, only=["overwritten"]) as inner:
            spoil()
        assert_marked(inner.findings, silent=True)
    assert (middle.findings, outer.findings) == (inner.findings, [])


def test_a_pools_thread_is_watched_inside_a_block_and_keeps_nothing_of_it():
    with ThreadPoolExecutor(1) as pool:
        with repros.explain(quiet=True) as explanation:
            pool.submit(spoil).result()
        assert_marked(explanation.findings, silent=True)
        assert pool.submit(is_unwatched).result()
        with repros.explain(quiet=True) as again:
            pool.submit(spoil).result()
        assert_marked(again.findings, silent=True)


def test_a_thread_that_outlives_its_block_sheds_the_hooks():
    left, seen = threading.Event(), []
    thread = threading.Thread(target=lambda: seen.append(left.wait(PATIENCE) and is_unwatched()))
    with repros.explain(quiet=True):
        thread.start()
    left.set()
    thread.join()
    assert seen == [True]
    assert isinstance(torch._C._autograd._push_saved_tensors_default_hooks, type(len))


def test_a_graph_outlives_its_block():
    x = leaf(3)
    with repros.explain(quiet=True):
        y = x.exp()
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_a_checkpoint_that_was_left_open_ends_with_its_block():
    """Old releases leave it so for as long as an exception from it is kept."""
    with repros.explain(quiet=True):
        steps = torch.utils.checkpoint._checkpoint_without_reentrant_generator(torch.sin)
        next(steps)
    assert start.session().runtime.checkpoints.all == []
    steps.close()
    assert is_unwatched()

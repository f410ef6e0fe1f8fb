"""A fault that the watch cannot follow gets a warning or a note, and never an all-clear."""

import _thread
import ctypes
import functools
import queue
import threading

import pytest
import torch
import torch.utils.checkpoint
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from tests.explainer.marks import assert_marked, assert_quiet, assert_told, leaf, spoil, watch


def assert_noted(explanation, words):
    assert (explanation.findings, explanation.warnings, explanation.complete) == ([], [], False), str(explanation)
    assert [words in note for note in explanation.notes] == [True], explanation.notes


@pytest.fixture
def older_thread():
    """Runs a function on a thread that began before the block."""
    work, results = queue.Queue(), queue.Queue()
    thread = threading.Thread(target=lambda: [results.put(each()) for each in iter(work.get, None)])
    thread.start()
    yield lambda function: (work.put(function), results.get(timeout=60))[1]
    work.put(None)
    thread.join()


def as_an_extension_does(tensor):
    ctypes.memset(tensor.untyped_storage().data_ptr(), 0, 4)


@pytest.mark.parametrize("reentrant", [None, True, False], ids=["plain", "reentrant", "non-reentrant"])
def test_a_write_by_an_extension(reentrant):
    def program(write):
        x, other = leaf(3), torch.ones(3)
        y = x * other if reentrant is None else checkpoint(lambda x: x * other, x, use_reentrant=reentrant)  # SAVED
        write(other)
        y.sum().backward()

    assert_told(watch(program, as_an_extension_does), "overwritten", "saved", warning=True)
    assert_quiet(watch(program, id))


def test_memory_that_other_processes_share_may_change():
    def program():
        y = leaf(3) * (other := torch.ones(3).share_memory_())
        as_an_extension_does(other)
        y.sum().backward()

    assert_quiet(watch(program))


def test_autograd_adds_to_a_saved_gradient():
    def program():
        (weight := leaf(3)).sum().backward()
        y = leaf(3) * weight.grad.data  # SAVED
        weight.sum().backward()
        y.sum().backward()

    explanation = watch(program)
    (told,) = explanation.findings + explanation.warnings  # a finding where backward's writes are watched, for a hook
    assert "SAVED" in told["saved"]["source"]


def test_a_write_by_an_older_thread(older_thread):
    def program():
        y = leaf(3).exp()  # SAVED
        older_thread(lambda: y.data.add_(1))
        y.sum().backward()

    assert_told(watch(program), "overwritten", "saved", warning=True)


def test_an_older_thread_may_run_a_backward_but_no_forward(older_thread):
    assert_quiet(watch(lambda: older_thread(leaf(3).exp().sum().backward)))
    assert_noted(watch(older_thread, spoil), "thread that began before")


def test_a_forward_on_an_older_thread_whose_node_numbers_look_like_ours(older_thread):
    explanations = []
    fresh = threading.Thread(
        target=lambda: explanations.append(watch(lambda: older_thread(lambda: leaf(3).exp()).sum().backward()))
    )
    fresh.start()
    fresh.join()
    assert_noted(explanations[0], "older thread")


def test_a_bare_thread_is_watched():
    done = queue.Queue()
    explanation = watch(lambda: (_thread.start_new_thread(lambda: done.put(spoil()), ()), done.get(timeout=60)))
    assert_marked(explanation.findings, silent=True)


def test_a_forward_with_hooks_disabled():
    def program(inside):
        with disable_saved_tensors_hooks("none here"):
            y = inside(leaf(3))
        y.sum().backward()

    assert_noted(watch(program, torch.exp), "disable_saved_tensors_hooks")
    assert_quiet(watch(program, lambda x: x))


def test_hooks_that_give_back_neither_the_old_values_nor_the_new():
    def program():
        with saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved + 10):
            y = leaf(3).exp()
        y += 1
        y.sum().backward()

    assert_noted(watch(program), "other values again")


@pytest.mark.parametrize(
    "write", [lambda it: it._values().data.mul_(2), lambda it: setattr(it, "data", it * 2)], ids=["values", "assigned"]
)
def test_a_write_to_a_saved_sparse_tensor(write):
    def program():
        y = torch.sparse.mm(adjacency := torch.eye(4).to_sparse(), leaf(4, 4))
        write(adjacency)
        y.sum().backward()

    assert_noted(watch(program), "sparse")


@pytest.mark.skipif(not hasattr(torch.utils.checkpoint, "CheckpointPolicy"), reason="it needs selective checkpoints")
def test_a_write_within_a_selective_checkpoint():
    def program(cached):
        def block(x):
            y = (hidden := x @ x).sin().exp()
            hidden.data.mul_(2)
            return y.clone().relu_()

        keep = functools.partial(torch.utils.checkpoint.create_selective_checkpoint_contexts, [cached])
        checkpoint(block, leaf(4, 4), use_reentrant=False, context_fn=keep).sum().backward()

    assert any("had cached" in note for note in watch(program, torch.ops.aten.mm.default).notes)
    assert watch(program, torch.ops.aten.bmm.default).notes == []


def test_a_reentrant_checkpoint_in_another_that_writes_to_its_input():
    def inner(x):
        x.data.add_(1)
        return x.sin()

    def outer(x):
        return checkpoint(inner, x * 2, use_reentrant=True)

    assert_noted(watch(lambda: checkpoint(outer, leaf(3), use_reentrant=False).sum().backward()), "its own input")


@pytest.mark.parametrize("is_input", [True, False])
def test_detaching_a_saved_tensor_in_place_raises_where_it_would(is_input, explained):
    def program():
        x = leaf(3).exp()
        y = x.sin() if is_input else x + 1
        x.detach_()
        y.sum().backward()

    errors = [str(explained(program)[1])]
    try:
        errors.append(str(program()))
    except RuntimeError as error:
        errors.append(str(error))
    assert errors[0] == errors[1]
    assert ("detached in-place" in errors[0]) == is_input

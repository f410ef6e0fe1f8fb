"""A `with` block answers for its own process, and says so if another has trained."""

import multiprocessing
import subprocess

import torch

import repros


def train():
    torch.ones(2, requires_grad=True).sum().backward()


def notes_after(action):
    with repros.explain(quiet=True) as explanation:
        train()
        action()
    assert explanation.complete == (not explanation.notes)
    return " ".join(explanation.notes)


def fork(target):
    (process := multiprocessing.get_context("fork").Process(target=target)).start()
    process.join()


def test_spawned_ranks_get_a_note():
    assert "other processes" in notes_after(lambda: torch.multiprocessing.start_processes(abs, start_method="fork"))
    assert not hasattr(torch.multiprocessing.ProcessContext.__init__, "__wrapped__")


def test_a_fork_that_trains_gets_a_note():
    with torch.autograd.set_multithreading_enabled(False):  # autograd's threads do not survive a fork
        assert "other processes" in notes_after(lambda: fork(train))


def test_other_children_get_none():
    loader = torch.utils.data.DataLoader(torch.ones(2, 2), num_workers=1)
    assert notes_after(lambda: (list(loader), fork(tuple), subprocess.run(["true"], check=True))) == ""

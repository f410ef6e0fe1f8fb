"""Break each private name of torch in turn, in a fork, and print how a job fares with and without `explain`.

A name is broken in two ways: it is gone, or it refuses a call from repros, as if its signature had changed.
"""

import contextlib
import importlib
import inspect
import json
import os
import sys
import types

import torch
import torch._dynamo
from torch.utils.checkpoint import checkpoint

import repros
from repros.watch import self_test


class Gone:
    def __get__(self, *_):
        raise AttributeError("renamed")


def remove(owner, name):
    if inspect.isclass(owner):
        setattr(owner, name, Gone())
    elif name in vars(owner):
        delattr(owner, name)
    else:
        setattr(type(owner), name, Gone())


def refuse(owner, name):
    original = getattr(owner, name)

    def picky(*args, **kwargs):
        caller = sys._getframe(1)
        if caller.f_globals["__name__"].startswith("repros.") and caller.f_code.co_name != "stand_in":
            raise TypeError("changed")
        return original(*args, **kwargs)

    if isinstance(owner, types.ModuleType) and callable(original):
        setattr(owner, name, picky)


def job():
    """It has one fault, which raises nothing."""
    torch.manual_seed(0)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for reentrant in (False, True):
        hidden = checkpoint(lambda x: 2.5 ** x.relu(), model(torch.randn(4, 2)), use_reentrant=reentrant).sigmoid()
        hidden.data.add_(1)
        hidden.sum().backward()
        optimizer.step()
    return [each.tolist() for each in model.parameters()]


def run(damage, module, attributes, is_watched):
    owner = importlib.import_module(module)
    for attribute in attributes[:-1]:
        owner = getattr(owner, attribute)
    damage(owner, attributes[-1])
    with repros.explain(quiet=True) if is_watched else contextlib.nullcontext() as explanation:
        try:
            result = job()
        except Exception as error:  # torch itself may need the name
            result = type(error).__name__
    return {"result": result, **(explanation.as_json() if explanation else {})}


def in_a_fork(*args):
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(writer, json.dumps(run(*args)).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        text = pipe.read()
    os.waitpid(pid, 0)
    return json.loads(text or '{"result": "died"}')


if __name__ == "__main__":
    torch.set_num_threads(1)
    damage = {"remove": remove, "refuse": refuse}[sys.argv[1]]
    for module, attributes in [*self_test.names("always"), *self_test.names("distributed")]:
        plain, watched = (in_a_fork(damage, module, attributes, is_watched) for is_watched in (False, True))
        print(json.dumps([".".join([module, *attributes]), plain, watched]), flush=True)

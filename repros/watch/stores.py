"""A way to the job's store that the job cannot block."""

from __future__ import annotations

import contextlib
import datetime
import uuid
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

_TIMEOUT = datetime.timedelta(seconds=10)


def connect() -> Callable[[], Any]:
    """A TCP client serves one call at a time, and NCCL waits in the job's until the other ranks come.

    No other store blocks so. Those are asked for anew each time, since keeping one would keep its file.
    """
    default = dist.distributed_c10d._get_default_store
    store: Any = default()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        with contextlib.suppress(RuntimeError):
            # The job's own prefix cannot be read, and other jobs may share the server. The first rank's name counts.
            prefix = default().compare_set("repros/prefix", "", uuid.uuid4().hex).decode()
            own = dist.PrefixStore(prefix, dist.TCPStore(store.host, store.port, timeout=_TIMEOUT))
            return lambda: own
    return default

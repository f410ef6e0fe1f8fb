"""Pickle for what passes between a worker and its ranks.

multiprocessing's own would put tensors in shared memory that dies with the sender, and torch's takes a
`torch.load` for each, which costs more than most trials.
"""

from __future__ import annotations

import ctypes
import io
import pickle
from typing import Any

import torch
from torch import Tensor


def _rebuild(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_plain = type(value) is Tensor and value.device.type == "cpu" and value.layout == torch.strided
        if not is_plain or value.is_quantized or not value.numel():
            return NotImplemented
        dense = value.resolve_conj().resolve_neg().contiguous()
        memory = (ctypes.c_char * (dense.numel() * dense.element_size())).from_address(dense.data_ptr())
        return _rebuild, (bytearray(memory), dense.dtype, tuple(dense.shape))


def dumps(value: object) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()

"""Parts of PyTorch's and the system's error messages, to recognise them by."""

from __future__ import annotations

import re

IN_PLACE = "one of the variables needed for gradient computation has been modified by an inplace operation"
FREED = "backward through the graph a second time"
NO_HISTORY = "does not require grad and does not have a grad_fn"
READY_TWICE = "Expected to mark a variable ready only once"
RECOMPUTED_OTHERS = re.compile(
    "Recomputed values for the following tensors have different metadata|A different number of tensors was saved"
    "|trying to save more tensors during recomputation|during backward,? but not found in storage"
)
ANOMALY = "returned nan values in its"
UNREDUCED = "Expected to have finished reduction in the prior iteration"

_SHORTAGES = {
    # From the allocator, the runtime and the driver, NCCL, and libraries such as cuBLAS and cuDNN.
    r"(CUDA|HIP)( driver)?( error:)? out of memory|Cuda failure( \d+)? 'out of memory'|CUDA_ERROR_OUT_OF_MEMORY"
    r"|Failed to CUDA [cm]alloc|\bCU[A-Z]+_(STATUS_)?(ALLOC|INTERNAL_ERROR_DEVICE_ALLOCATION)_FAILED": (
        "the GPU ran out of memory. Wait for its other jobs, or use fewer workers with -n"
    ),
    r"CUDA-capable device(s are|\(s\) is/are) busy or unavailable": (
        "the GPU is in exclusive-process mode, and another process holds it. "
        "Wait for that one, or name a free GPU in CUDA_VISIBLE_DEVICES"
    ),
    "No space left on device|Disk quota exceeded": "a disk is full. Free some space",
    "Cannot allocate memory|^MemoryError": "the machine ran out of memory. Wait for its other jobs",
    "[Aa]ddress already in use": "a port is taken. Wait for the job that holds it",
}


def machine_trouble(message: str) -> str | None:
    """The cause and the next step, if `message` is about something that the machine lacks, and not about the code."""
    return next((cause for words, cause in _SHORTAGES.items() if re.search(words, message, re.MULTILINE)), None)

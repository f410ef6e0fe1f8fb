"""Which parameter a kernel has been given. In old releases it gets a new, plain Python object for every tensor."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from repros import compat
from repros.watch import names, sites

_IS_HIDDEN = not compat.torch_since("2.5")  # seen in 2.1 and 2.2, and not in 2.5


class Identities:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._by_address: dict[int, int] = {}
        self._modules = -1

    def of_parameter(self, tensor: Tensor) -> int | None:
        """Its id, if it is one."""
        if isinstance(tensor, nn.Parameter):
            return id(tensor)
        if not _IS_HIDDEN:
            return None
        if self._modules != len(sites.modules):
            self._modules = len(sites.modules)
            with torch._C.DisableTorchFunction():
                self._by_address = {each.parameter._cdata: key for key, each in names.parameters().items()}
        return self._by_address.get(tensor._cdata)

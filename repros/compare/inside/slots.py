"""Find the job's parameters and buffers, and give each a number that lasts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from torch.optim import Optimizer

from repros.compare.recording import Slot, Step
from repros.watch.api import (
    Watch,
    WeakMap,
    WeakSet,
    events,
    local_part,
    model_trees,
    own_tensors,
    parameters_of,
    reference_to,
)

_WRAPPERS = "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"


class Slots:
    """A module's are known by their attributes, since a buffer may be replaced. Others are known by their identity."""

    def __init__(self, watch: Watch) -> None:
        self.all: list[Slot] = []
        self._of_modules: WeakMap[nn.Module, dict[str, int]] = WeakMap()
        self._loose: dict[int, int] = {}
        self._latest: dict[int, int] = {}  # by each tensor's id
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        watch.on(events.ModuleCopied, lambda event: reference_to(event.module))
        watch.on(events.OptimizerBuilt, lambda event: self._optimizers.add(event.optimizer))

    def knows(self, module: nn.Module) -> bool:
        return self._of_modules.get(module) is not None

    def _add(self, step: Step, model: str, name: str, tensor: Tensor, is_parameter: bool) -> int:
        self.all.append(slot := Slot(model, name, tuple(tensor.shape), is_parameter, step.number))
        step.slots.append(slot)
        return len(self.all) - 1

    def _in_modules(self, step: Step) -> Iterator[tuple[int, Tensor]]:
        for tree in model_trees():
            for path, module in tree:
                known = self._of_modules.get(module) or self._of_modules.put(module, {})
                for name, tensor in own_tensors(module):
                    if id(tensor) in self._latest or (part := local_part(tensor)) is None:
                        continue
                    if name not in known:
                        whole = ".".join(each for each in [*path.split("."), name] if each and each not in _WRAPPERS)
                        known[name] = self._add(
                            step, type(tree[0][1]).__name__, whole, part, isinstance(tensor, nn.Parameter)
                        )
                    self._latest[id(tensor)] = known[name]
                    yield known[name], part

    def weights(self, step: Step) -> list[tuple[int, Tensor]]:
        """All that are alive. New slots are added to `step`."""
        self._latest = {}
        found = dict(self._in_modules(step))
        held = self.of((each for optimizer in self._optimizers for each in parameters_of(optimizer)), step)
        loose = {slot: part for slot, each in held if slot not in found and (part := local_part(each)) is not None}
        return list((found | loose).items())

    def of(self, parameters: Iterable[Tensor], step: Step) -> list[tuple[int, Tensor]]:
        found = []
        for each in parameters:
            if id(each) not in self._latest and (part := local_part(each)) is not None:
                if id(each) not in self._loose or self.all[self._loose[id(each)]].shape != part.shape:
                    self._loose[id(each)] = self._add(step, "", f"a tensor of shape {list(part.shape)}", part, True)
                self._latest[id(each)] = self._loose[id(each)]
            found += [(self._latest[id(each)], each)] if id(each) in self._latest else []
        return found

"""Whether the job has Python hooks that may run in backward.

Built-in nodes write only to gradients, so without such hooks a backward can run with the watch of writes off.
"""

from torch.utils.hooks import RemovableHandle

from repros.watch.observers import Call, Patcher

_REGISTRARS = ("register_hook", "_register_hook", "register_post_accumulate_grad_hook")  # of tensors and nodes


class GradientHooks:
    def __init__(self) -> None:
        self.may_exist = False
        self._handles_seen = 0

    def install(self, patcher: Patcher) -> None:
        self.may_exist |= RemovableHandle.next_id != self._handles_seen  # one was made out of view
        patcher.stack.callback(lambda: setattr(self, "_handles_seen", RemovableHandle.next_id))
        patcher.observe(RemovableHandle, "__init__", self._making_a_handle)

    def _making_a_handle(self, call: Call) -> None:
        self.may_exist |= call.caller is None or call.caller.f_code.co_name in _REGISTRARS

"""The private names of torch that the watch relies on. One that has gone gives a note, and never a silent blind spot.

Those that only some releases have are in `compat`, and one that is missing from an object shows at its use, to a guard.
"""

from __future__ import annotations

import importlib
from typing import Any

# For each part of the watch: each module or class, with its names.
PRIVATE = {
    "always": {
        "torch": "_foreach_norm _is_functional_tensor _neg_view",
        "torch:Tensor": "_base _cdata _is_zerotensor _make_subclass _values _version",
        "torch:UntypedStorage": "_cdata _expired _free_weak_ref _new_with_weak_ptr _weak_ref",
        "torch:_C": """
            DisableTorchFunction DispatchKey.BackendSelect DispatchKey.Python DispatchKeySet _DisableFuncTorch
            _DisableTorchDispatch _ExcludeDispatchKeyGuard _SchemaArgType.input _SchemaArgument _SchemaInfo
            _are_functorch_transforms_active _current_autograd_node _current_graph_task_id _dispatch_call_boxed
            _dispatch_find_schema_or_throw _dispatch_get_all_op_names _dispatch_has_backend_fallback
            _dispatch_has_kernel _dispatch_has_kernel_for_dispatch_key _dispatch_key_parse _dispatch_keys
            _dispatch_library _dispatch_tls_is_dispatch_key_excluded _dispatch_tls_is_dispatch_key_included
            _dispatch_tls_set_dispatch_key_included _dynamo.eval_frame.set_eval_frame _functorch.get_unwrapped
            _functorch.is_functorch_wrapped_tensor _get_operation_overload _get_schema _get_tracing_state _has_storage
            _is_any_autocast_enabled _is_fwd_grad_enabled _jit_get_all_schemas _jit_get_schemas_for_operator
            _len_torch_dispatch_stack _len_torch_function_stack _pop_torch_function_stack _push_on_torch_function_stack
            _set_grad_enabled _should_allow_numbers_as_tensors _storage_id""",
        "torch:_C._autograd": """
            _get_sequence_nr _pop_saved_tensors_default_hooks _push_saved_tensors_default_hooks
            _saved_tensors_hooks_disable _saved_tensors_hooks_enable _saved_tensors_hooks_is_enabled
            _unsafe_set_version_counter""",
        "torch._ops": "OpOverloadPacket key_extractor",
        "torch.autograd": """
            Variable._execution_engine forward_ad._current_level
            function.BackwardCFunction.apply Function._register_hook""",
        "torch.nn": "Module._call_impl Module._wrapped_call_impl parallel.DistributedDataParallel._active_ddp_module",
        "torch.random": "_seed_custom_device",
        "torch.utils._contextlib": "context_decorator",
        "torch.utils._pytree": "tree_map",
        "torch.utils.checkpoint": """
            CheckpointFunction._backward_cls._forward_cls _CheckpointFrame _StopRecomputationError
            _recomputation_hook""",
        "torch.utils.data": "_utils.worker._worker_loop",
        "torch.utils.data.dataloader": "DataLoader._index_sampler _BaseDataLoaderIter._next_index",
    },
    "distributed": {
        "torch:_C._distributed_c10d": "Work ProcessGroup._get_sequence_number_for_group",
        "torch.distributed.distributed_c10d": """
            _get_default_store _new_group_with_tag _process_group_name _world.pg_group_ranks _world.pg_map
            _world.pg_names""",
        "torch.nn.parallel:DistributedDataParallel": "_get_ddp_logging_data _post_forward _pre_forward",
    },
}


def names(part: str) -> list[tuple[str, list[str]]]:
    """Each as a module to import, and the attributes that lead to it."""
    owners = [(*owner.partition(":")[::2], own) for owner, own in PRIVATE[part].items()]
    return [(module, f"{path}.{name}".strip(".").split(".")) for module, path, own in owners for name in own.split()]


def require(part: str) -> None:
    for module, attributes in names(part):
        try:
            found: Any = importlib.import_module(module)
            for attribute in attributes:
                found = getattr(found, attribute)
        except (ImportError, AttributeError):
            version, name = importlib.import_module("torch").__version__, ".".join([module, *attributes])
            raise LookupError(f"torch {version} has no {name}. Try a newer repros, or another torch") from None

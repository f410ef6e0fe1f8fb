"""The one module of the watch that a subscriber imports: the events, and all that it may ask.

`Watch` is given to each subscriber. `values` compares tensors on their device. The rest are plain functions and types.
"""

from repros.watch import events, values
from repros.watch.collectives import group_of, groups
from repros.watch.compat import borrows_memory, torch_since
from repros.watch.ddp import Change, changes_to, ddp_models_with, has_joined, hook_of, replicated_by, wrapping_of
from repros.watch.exchange import RankExchange
from repros.watch.flow import TensorRecord, ancestry, flow_mark
from repros.watch.forwards import Forwards, ModelCall, ModeSetting
from repros.watch.functions import tensors_within
from repros.watch.generators import global_state
from repros.watch.graph import (
    MADE_IN_BACKWARD,
    current_node_name,
    first_uses,
    function_of,
    history_of,
    in_function_forward,
    is_custom_function,
    is_freed,
    is_reentrant_checkpoint,
    leaf_of,
    leaves_from,
    next_node_number,
    nodes_from,
    number_of,
    was_made_since,
)
from repros.watch.inputs import OPENING, StepInputs
from repros.watch.keepers import KeeperSearch
from repros.watch.loop import parameters_of
from repros.watch.memory import (
    PLAIN,
    Span,
    WeakStorages,
    address_of,
    base_of,
    has_dispatch_mode,
    is_readable,
    is_traced,
    is_wrapper,
    key_of,
    local_part,
    overwrite,
    parts_in,
    parts_of,
    share_a_counter,
    sparse_values,
    unobserved,
    version_if_any,
    version_of,
    whole_of,
    without_history,
)
from repros.watch.modes import ModeEffect, layers_of, mode_effect
from repros.watch.modules import held_by, module_mark, own_parameters, own_tensors, parameters_in, reference_to
from repros.watch.names import (
    NamedParameter,
    buffers_by_key,
    full_names,
    line_that_added,
    model_trees,
    named_parameters,
    names_of,
    owner_of,
    path_of,
    unregistered,
    unwrapped,
)
from repros.watch.operators import Operator, tensors_in
from repros.watch.parameter_sets import ParameterSet, Shapes
from repros.watch.places import place, places_of
from repros.watch.rate_curve import RateCurve
from repros.watch.rates import rate_lines, rate_of, share_groups
from repros.watch.reads import OnRead
from repros.watch.results import MANY_SAMPLES, Result, Results
from repros.watch.running import in_backward
from repros.watch.runs import Resume, Run, Runs
from repros.watch.seeds import seeding_line
from repros.watch.sites import Site, definition, entry_into, line_of_thread, line_that_builds, position_of_thread
from repros.watch.states import has_optimizer_state, named_tensors
from repros.watch.subscription import Watch
from repros.watch.values import Flag
from repros.watch.weak import Ref, WeakMap, WeakSet, WeakValues
from repros.watch.weights import Take, Weight, Weights
from repros.watch.workers import is_in_a_worker
from repros.watch.writers import clipping_limit, is_in_a_built_in_node, writer

__all__ = [
    "MADE_IN_BACKWARD", "MANY_SAMPLES", "OPENING", "PLAIN", "Change", "Flag", "Forwards", "KeeperSearch", "ModeEffect",
    "ModeSetting", "ModelCall", "NamedParameter", "OnRead", "Operator", "ParameterSet", "RankExchange", "RateCurve",
    "Ref", "Result", "Results", "Resume", "Run", "Runs", "Shapes", "Site", "Span", "StepInputs", "Take", "TensorRecord",
    "Watch", "WeakMap", "WeakSet", "WeakStorages", "WeakValues", "Weight", "Weights", "address_of", "ancestry",
    "base_of", "borrows_memory", "buffers_by_key", "changes_to", "clipping_limit", "current_node_name",
    "ddp_models_with", "definition", "entry_into", "events", "first_uses", "flow_mark", "full_names", "function_of",
    "global_state", "group_of", "groups", "has_dispatch_mode", "has_joined", "has_optimizer_state", "held_by",
    "history_of", "hook_of", "in_backward", "in_function_forward", "is_custom_function", "is_freed",
    "is_in_a_built_in_node", "is_in_a_worker", "is_readable", "is_reentrant_checkpoint", "is_traced", "is_wrapper",
    "key_of", "layers_of", "leaf_of", "leaves_from", "line_of_thread", "line_that_added", "line_that_builds",
    "local_part", "mode_effect", "model_trees", "module_mark", "named_parameters", "named_tensors", "names_of",
    "next_node_number", "nodes_from", "number_of", "overwrite", "own_parameters", "own_tensors", "owner_of",
    "parameters_in", "parameters_of", "parts_in", "parts_of", "path_of", "place", "places_of", "position_of_thread",
    "rate_lines", "rate_of", "reference_to", "replicated_by", "seeding_line", "share_a_counter", "share_groups",
    "sparse_values", "tensors_in", "tensors_within", "torch_since", "unobserved", "unregistered", "unwrapped", "values",
    "version_if_any", "version_of", "was_made_since", "whole_of", "without_history", "wrapping_of", "writer",
]  # fmt: skip

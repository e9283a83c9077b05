"""Every private torch name that pipetrain uses, so that a new torch release is checked in one place."""

from typing import Any

import torch
from torch._C import DisableTorchFunction, _EnableTorchFunction
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    FakeTensor,
    FakeTensorMode,
    in_kernel_invocation_manager,
)
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.nn.init import _no_grad_trunc_normal_
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from pipetrain.utils.torch_private.autograd import (
    autograd_sequence,
    base_of,
    device_of_output,
    has_hooks,
    has_post_accumulate_hooks,
    hooks_of,
    in_autograd_function,
    is_storing_gradient,
    running_autograd_sequence,
    running_with_backward_hook,
    version,
    version_if_any,
)
from pipetrain.utils.torch_private.inductor import inductor_compile, missing_compiler
from pipetrain.utils.torch_private.launch import count_gpus_without_cuda, skip_elastic_name_lookups
from pipetrain.utils.torch_private.nodes import LeanGraph, is_erased
from pipetrain.utils.torch_private.ops import OPS, dtensor_strategies, fast_call, is_builtin, name_of_op, schema_of
from pipetrain.utils.torch_private.patches import (
    checkpoint_replaced,
    checkpoint_wrapped,
    cond_as_branch,
    module_calls_sent_to,
    traced_as,
    tracing,
    whole_calls_sent_to,
)
from pipetrain.utils.torch_private.settings import backend_flags, global_hooks, pack_hook
from pipetrain.utils.torch_private.sizes import (
    INFINITIES,
    facts_of,
    fake_tensor,
    new_size,
    parts_of_number,
    python_source,
    shape_env_of,
    size_functions,
    symbolic_number,
)

disable_current_modes = _disable_current_modes
EnableTorchFunction = _EnableTorchFunction
dispatch_mode_count = torch._C._len_torch_dispatch_stack
function_mode_count = torch._C._len_torch_function_stack
has_storage = torch._C._has_storage
BatchNorm = torch.nn.modules.batchnorm._BatchNorm
NormBase = torch.nn.modules.batchnorm._NormBase  # of the batch and instance norms
no_torch_function = torch._C._disabled_torch_function_impl
set_grad_enabled = torch._C._set_grad_enabled
storage_id = torch._C._storage_id  # type: ignore[attr-defined]
swap_contents = torch._C._swap_tensor_impl  # of two tensors, whose Python objects stay
wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass
next_autograd_sequence = torch.autograd._get_sequence_nr
trunc_normal_kernel = _no_grad_trunc_normal_
without_fakeness = in_kernel_invocation_manager  # within it, fake tensors act as the meta tensors that they wrap

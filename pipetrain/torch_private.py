"""Every private torch name that pipetrain uses, so that a new torch release is checked in one place."""

from typing import Any

from torch._C import DisableTorchFunction as DisableTorchFunction
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.nn.init import _no_grad_trunc_normal_
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

trunc_normal_kernel = _no_grad_trunc_normal_


def schema_of(op: Any) -> Any:
    return op._schema

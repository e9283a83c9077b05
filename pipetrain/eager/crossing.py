"""The tensors that cross a cut: all that the call has made and Python still holds, and all given ones that it changed.

Views of one tensor stay views of one tensor, so that a later write to one shows in the others.
"""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from pipetrain.eager.ops import storage_of
from pipetrain.eager.placeholder import Placeholder, become
from pipetrain.eager.tensor_table import TensorTable
from pipetrain.utils import torch_private
from pipetrain.utils.errors import RefusedError

_HOOKED = "pipetrain.hooked"


class _Member(NamedTuple):
    """One tensor of the table, as the next stage is to rebuild it."""

    number: int
    sent: int | None  # its place in the message, or that of the tensor that it is a view of
    given: int | None = None  # otherwise, the number of the given tensor that it is a view of
    view: tuple[Sequence[int], Sequence[int], int, bool] | None = None  # shape, strides, offset, requires_grad


class Outgoing:
    """`known` is how many of the table's tensors the log tells the next stage of."""

    def __init__(self, table: TensorTable, known: int, parameter_storages: Container[int]) -> None:
        self._table, self._known = table, known
        self.tensors: list[Tensor] = []
        self.edges: dict[int, GradientEdge] = {}  # by place: where backward goes on, without holding the values
        self._forms: list[Any] = []
        self._members: list[_Member] = []
        self._copies: list[list[int]] = []  # the tensors that share memory here, and will not there
        self._places: dict[int, int] = {}  # by id
        groups: dict[int, dict[int, Tensor]] = {}
        for number, reference in enumerate(table.references[:known]):
            if (tensor := reference()) is None or type(tensor) is Placeholder:
                continue
            if number not in table.given:
                groups.setdefault(storage_of(tensor) or -number, {})[number] = tensor
            elif number in table.written or (number < table.from_batch and tensor.requires_grad):
                self._members.append(_Member(number, self._send(tensor)))
        for storage, group in groups.items():
            self._add(storage, group)
        self._of_weights = [at for storage, group in groups.items() if storage in parameter_storages for at in group]

    def to_json(self) -> dict[str, Any]:
        return {"forms": self._forms, "members": self._members, "copies": self._copies, "of_weights": self._of_weights}

    def _add(self, storage: int, group: Mapping[int, Tensor]) -> None:
        tensors = list(group.values())
        for given in (number for number in self._table.by_storage.get(storage, ()) if number < self._known):
            if storage_of(root := self._table.given[given]) == storage and _are_views(tensors, root):
                self._members += [_Member(number, None, given, _view(at, root)) for number, at in group.items()]
                return
        for root in (_base(tensor) for tensor in sorted(tensors, key=lambda at: not _has_gradient(at))):
            # A small slice is cheaper to send than its base.
            is_needed = len(set(map(id, tensors)) - {id(root)}) > 1 or any(at.numel() >= root.numel() for at in tensors)
            if storage > 0 and is_needed and _are_views(tensors, root):
                self._members += [
                    _Member(number, self._send(root), None, None if at is root else _view(at, root))
                    for number, at in group.items()
                ]
                return
        self._members += [_Member(number, self._send(tensor)) for number, tensor in group.items()]
        self._copies += [list(group)] * (len(group) > 1)

    def _send(self, tensor: Tensor) -> int:
        if id(tensor) not in self._places:
            self._places[id(tensor)] = len(self.tensors)
            is_sparse = tensor.layout is not torch.strided
            dense = tensor.detach().to_dense() if is_sparse else tensor.detach()
            layout = str(tensor.layout).removeprefix("torch.") if is_sparse else None
            strides = torch.empty_like(dense, device="meta").stride()
            self._forms.append((strides, tensor.is_cpu, layout, has_gradient := _has_gradient(tensor)))
            self.tensors.append(dense)
            if has_gradient:
                self.edges[self._places[id(tensor)]] = get_gradient_edge(tensor)
        return self._places[id(tensor)]


class Gradients(dict[int, Tensor]):
    """Of the tensors that a stage has received, by their place in the message."""

    are_due = False  # the backward job of their microbatch is running


class Incoming:
    """Gives the placeholders their values. After backward, `gradients` has what to send back."""

    def __init__(
        self, table: TensorTable, document: Mapping[str, Any], tensors: Sequence[Tensor], device: torch.device
    ) -> None:
        self.gradients = Gradients()
        self.is_differentiable = any(form[3] for form in document["forms"])
        anchor, roots = torch.empty(0, requires_grad=True), []
        for place, (tensor, (strides, is_cpu, layout, requires_grad)) in enumerate(zip(tensors, document["forms"])):
            own = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cpu" if is_cpu else device)
            own = (
                _Received.apply(anchor, [own.copy_(tensor)], self.gradients, place)
                if requires_grad
                else own.copy_(tensor)
            )
            roots.append(own.to_sparse(layout=getattr(torch, layout)) if layout else own)
        # Views come last, as `become` moves their root into the placeholder that stands for it.
        for number, sent, given, view in sorted(document["members"], key=lambda member: member[3] is not None):
            target, root = table.references[number](), table.given[given] if sent is None else roots[sent]
            assert target is not None
            if view:
                shape, strides, offset, requires_grad = view
                source = root if requires_grad else root.detach()
                become(target, source.as_strided(shape, strides, root.storage_offset() + offset))
            elif type(target) is Placeholder:
                become(target, root)
                roots[sent] = target
            else:
                target.copy_(root)
            if number in table.given:
                table.note_write(target)
        copies = (table.references[number]() for group in document["copies"] for number in group)
        self._copies = [(tensor, torch_private.version(tensor)) for tensor in copies if tensor is not None]
        self._weight_views: list[Any] = [table.references[number]() for number in document["of_weights"]]

    def forget_weights(self) -> None:
        """A view of a weight that the model keeps would go stale here, so a later use of it must fail."""
        while self._weight_views:
            become(view := self._weight_views.pop(), Placeholder.like(view))

    def has_written_to_a_copy(self) -> bool:
        """Whether a tensor has changed that shared its memory with another before the cut, and no longer does."""
        copies, self._copies = self._copies, []
        return any(torch_private.version(tensor) != version for tensor, version in copies)


class _Received(torch.autograd.Function):
    """Unlike a leaf, its result may be changed in place."""

    @staticmethod
    def forward(context: Any, _anchor: Tensor, boxed: list[Tensor], gradients: Gradients, place: int) -> Tensor:
        context.set_materialize_grads(False)
        context.gradients, context.place = gradients, place
        return boxed.pop()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[None, ...]:  # type: ignore[override]
        if not context.gradients.are_due:
            raise RefusedError(
                "The loss has a gradient for a tensor that an earlier stage made for an earlier microbatch. Detach "
                "the tensors that the model keeps between calls."
            )
        if gradient is not None:
            context.gradients[context.place] = gradient.to_dense()
        return (None,) * 4


def _base(tensor: Tensor) -> Tensor:
    base = torch_private.base_of(tensor)
    return tensor if base is None else base


def _are_views(tensors: Sequence[Tensor], root: Tensor) -> bool:
    """Whether `as_strided` on a copy of `root` gives each its values, and the gradient that it had."""
    if root.layout is not torch.strided or root.stride() != torch.empty_like(root, device="meta").stride():
        return False

    def is_inside(tensor: Tensor) -> bool:
        start = tensor.storage_offset() - root.storage_offset()
        last = start + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        is_plain = tensor.dtype == root.dtype and not (tensor.is_conj() or tensor.is_neg())
        is_within = is_plain and start >= 0 and last < root.numel()
        return is_within and (not _has_gradient(tensor) or _is_only_a_view(tensor, root))

    return all(tensor is root or is_inside(tensor) for tensor in tensors)


def note_hook(tensor: Tensor) -> None:
    """A hook outlives its tensor, and its node does not show it."""
    if node := _node(tensor):
        _notes(node)[_HOOKED] = True


def _notes(node: Any) -> dict[Any, Any]:
    return cast(dict[Any, Any], node.metadata)  # torch's annotations call it a method


def _node(tensor: Tensor) -> Node | None:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view that autograd no longer lets the model use, as its base has changed
        return None


def _has_gradient(tensor: Tensor) -> bool:
    """A view that was made under `no_grad` says that it requires one, and gets none."""
    base = _base(tensor)
    return tensor.requires_grad and (base is tensor or not base.requires_grad or _node(tensor) is not None)


def _is_only_a_view(tensor: Tensor, root: Tensor) -> bool:
    """Whether its gradient reaches `root` unchanged. A gradient reversal, for one, returns a view of its input."""
    if _base(tensor) is not root or not root.requires_grad or torch_private.has_hooks(tensor):
        return False
    node, end = _node(tensor), get_gradient_edge(root).node
    while node is not end:
        if node is None or isinstance(node, BackwardCFunction) or not node.next_functions or _HOOKED in _notes(node):
            return False
        node = node.next_functions[0][0]
    return True


def _view(tensor: Tensor, root: Tensor) -> tuple[Sequence[int], Sequence[int], int, bool]:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset() - root.storage_offset()), _has_gradient(tensor)

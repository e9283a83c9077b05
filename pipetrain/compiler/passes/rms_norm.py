"""Replaces an RMS norm that a model writes out in plain ops with torch's fused CUDA kernel.

The backward ops must be exactly autograd's own, so a norm with a hook or a `detach` inside stays as it is.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.passes.registry import register_pass
from pipetrain.ir.graph import StepGraph, origin
from pipetrain.ir.nodes import symbols, value
from pipetrain.ir.patterns import matches, sole_user, user

aten = torch.ops.aten
_ADD, _MUL, _CAST = aten.add.Tensor, aten.mul.Tensor, aten._to_copy.default


class _Norm(NamedTuple):
    """The ops matched so far. Without a backward pass, the gradients are None."""

    given: Node
    result: Node
    of_result: Any = None
    of_given: Any = None
    addend: Node | None = None  # the gradient from the input's other users, which `of_given` includes
    weight: Node | None = None
    of_weight: Node | None = None


@register_pass("rms_norm", order=720, devices=["cuda"])
def fuse_rms_norm(step: StepGraph, context: PlanContext) -> None:
    scale: Any
    for scale in list(step.find(aten.rsqrt.default)):
        if not origin(scale).backward and (norm := _match(scale)):
            _replace(step, _with_weight(_with_casts(norm)), float(scale.args[0].args[1]))


def _match(scale: Any) -> _Norm | None:
    """`x * rsqrt(mean(x ** 2) + eps)` in fp32, over the last dimension."""
    mean = aten.mean.dim, (aten.pow.Tensor_Scalar, ..., 2), ..., True
    if not any(matches(scale.args[0], (add, mean, ...)) for add in (_ADD, aten.add.Scalar)):
        return None
    variance, epsilon = scale.args[0].args
    given = variance.args[0].args[0]
    shape, last = value(given).shape, value(given).dim() - 1
    is_plain = (
        value(given).dtype == torch.float32 and type(epsilon) in (int, float) and variance.args[1] in ([-1], [last])
    )
    if not (is_plain and shape and not symbols(shape[-1]) and (result := user(scale, (_MUL, given, scale)))):
        return None
    if len(scale.users) == 1:
        return _Norm(given, result)
    direct = next((at for at in scale.users if at is not result and matches(at, (_MUL, ..., scale))), None)
    if not direct or len(scale.users) != 3:
        return None
    of_result = direct.args[0]
    of_scale = aten.sum.dim_IntList, (_MUL, of_result, given), [last], True
    of_variance = _MUL, (aten.mul.Scalar, of_scale, -0.5), (aten.pow.Tensor_Scalar, scale, 3)
    of_squares = aten.div.Scalar, (aten.expand.default, of_variance, ...), shape[-1]
    indirect = _MUL, of_squares, (aten.mul.Scalar, given, 2)
    if of_given := sole_user(direct, (_ADD, direct, indirect)):
        return _Norm(given, result, of_result, of_given)
    partial = sole_user(direct, (_ADD, ..., direct))
    of_given = sole_user(partial, (_ADD, partial, indirect))
    return of_given and _Norm(given, result, of_result, of_given, partial.args[0])


def _with_casts(norm: _Norm) -> _Norm:
    """The kernel computes in fp32 whatever it is given."""
    if norm.given.target is not _CAST or norm.addend:
        return norm
    half = norm.given.all_input_nodes[0]

    def is_half(node: Node) -> bool:
        return (value(node).dtype, value(node).device) == (value(half).dtype, value(norm.given).device)

    def narrowed(node: Node) -> Node | None:
        (cast, *others) = [*node.users] or [node]
        return cast if cast.target is _CAST and not others and is_half(cast) else None

    if value(half).dtype not in (torch.bfloat16, torch.float16) or not (
        is_half(half) and (result := narrowed(norm.result))
    ):
        return norm
    if not norm.of_result:
        return _Norm(half, result)
    is_widened = norm.of_result.target is _CAST and is_half(norm.of_result.args[0])
    return _Norm(half, result, norm.of_result.args[0], at) if is_widened and (at := narrowed(norm.of_given)) else norm


def _with_weight(norm: _Norm) -> _Norm:
    scaled: Any = next(iter(norm.result.users), None)
    if not matches(scaled, (_MUL, ..., ...)) or origin(scaled).backward:
        return norm
    weight, normed = scaled.args[scaled.args[0] is norm.result], value(norm.result)
    if not isinstance(weight, Node) or value(weight).dim() != 1 or symbols(value(weight).shape):
        return norm
    if (value(weight).dtype, value(weight).shape[0]) != (normed.dtype, normed.shape[-1]):
        return norm
    others = len(norm.result.users) - 1
    if not norm.of_result:
        return norm if others else norm._replace(result=scaled, weight=weight)
    if not matches(norm.of_result, (_MUL, ..., weight)):
        return norm
    of_scaled = norm.of_result.args[0]
    product = user(norm.result, (_MUL, of_scaled, norm.result))
    of_weight = sole_user(product, (aten.sum.dim_IntList, product, list(range(normed.dim() - 1)), True))
    if others != bool(of_weight):
        return norm
    return norm._replace(result=scaled, of_result=of_scaled, weight=weight, of_weight=of_weight)


def _replace(step: StepGraph, norm: _Norm, epsilon: float) -> None:
    add, width = step.add, [value(norm.given).shape[-1]]
    with step.before(norm.result):
        forward = add(aten._fused_rms_norm.default, norm.given, width, norm.weight, epsilon)
        result, scale = (add(operator.getitem, forward, index) for index in (0, 1))
    if norm.of_result:
        place, wanted = origin(forward)._replace(backward=True), [True, bool(norm.of_weight)]
        with step.before(min(norm.of_given, norm.of_weight or norm.of_given), place=place):
            kernel = aten._fused_rms_norm_backward.default
            backward = add(kernel, norm.of_result, norm.given, width, scale, norm.weight, wanted)
            of_given = add(operator.getitem, backward, 0)
            if norm.of_weight:
                of_weight = add(operator.getitem, backward, 1)
                norm.of_weight.replace_all_uses_with(
                    add(aten.reshape.default, of_weight, list(value(norm.of_weight).shape))
                )
        with step.before(norm.of_given):
            norm.of_given.replace_all_uses_with(add(_ADD, norm.addend, of_given) if norm.addend else of_given)
    norm.result.replace_all_uses_with(result)

"""Matching a node against a nest of ops, such as `(aten.rsqrt.default, (aten.add.Tensor, variance, ...))`."""

from typing import Any

from torch.fx import Node


def matches(item: Any, pattern: Any) -> bool:
    """A tuple is an op with patterns for all its arguments. `...` matches anything, and all else only itself."""
    if not isinstance(pattern, tuple):
        return pattern is ... or item == pattern
    target, *arguments = pattern
    is_op = isinstance(item, Node) and item.target is target and len(item.args) == len(arguments) and not item.kwargs
    return is_op and all(map(matches, item.args, arguments))


def user(node: Node | None, pattern: Any) -> Any:
    """The first of the node's users that matches, or None."""
    return next((each for each in (node.users if node else ()) if matches(each, pattern)), None)


def sole_user(node: Node | None, pattern: Any) -> Any:
    return user(node, pattern) if node and len(node.users) == 1 else None

"""Drives one torch optimizer, however it is written: its rates, its eval mode, and the places where it keeps state."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch

from pipetrain.optim.nested import Path, UnsavableError, encode, map_tensors, tensors_by_path

# Which of a parameter's optimizers, from the outermost; the kind of place in it; and the key there. The kinds:
# "own" is the parameter's entry in a dict such as `state`. It shares the others: "group", "attribute", and "global",
# which is a text key of `state`. "rate" is its group's rate, if the optimizer changed that, and what it began as.
Place = tuple[int, str, str]
State = dict[Place, Any]

_NOT_STATE = ("params", "param_names", "param_groups", "defaults", "state")
_LARGEST_SHARED = 16  # elements; every parameter saves a copy of what it shares


class Scheduled(NamedTuple):
    """A group's settings as they are configured, and those that a torch scheduler sets for one step."""

    configured: Mapping[str, Any]
    now: Mapping[str, Any]


def is_optimizer(thing: Any) -> bool:
    """Some wrappers do not derive from torch's class."""
    return not isinstance(thing, type) and hasattr(thing, "param_groups") and callable(getattr(thing, "step", None))


def has_eval_mode(optimizer: Any) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def with_wrapped(optimizer: Any) -> list[Any]:
    found = [optimizer]
    for holder in found:
        for value in vars(holder).values():
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            found.extend(item for item in items if is_optimizer(item) and item not in found)
    return found


class Updater:
    """`optimizer` was built on `parameters`, which are aliases of the memory that the model reads.

    `members` gives each its place in `train.groups`, which the optimizer's own groups may divide further.
    """

    def __init__(
        self, optimizer: Any, parameters: Mapping[str, torch.Tensor], members: Mapping[str, int], *, trusted: bool
    ) -> None:
        self.optimizer, self.parameters, self._trusted = optimizer, parameters, trusted
        self.weights = {name: parameter.detach() for name, parameter in parameters.items()}
        self._memory = {_address(weights) for weights in self.weights.values()}
        pairs = [(each, group) for each in with_wrapped(optimizer) for group in each.param_groups]
        self._groups = list({id(group): group for _, group in pairs}.values())
        holders: dict[torch.Tensor, list[tuple[Any, dict[str, Any]]]] = {}
        for each, group in pairs:
            for parameter in group["params"]:
                holders.setdefault(parameter, []).append((each, group))
        self._holders = {name: holders.get(parameter, []) for name, parameter in parameters.items()}
        self._places = {id(group): members[name] for name in parameters for _, group in self._holders[name]}
        shared = {id(values): values for pair in pairs for values in _shared(*pair).values()}
        self._first = {identity: self._summary(values) for identity, values in shared.items()}
        self._first_rates = {id(group): _rate(group) for group in self._groups}

    def settings(self, name: str) -> list[dict[str, Any]]:
        """Those of the constructor's plain settings that the parameter's groups have."""
        return [
            {
                key: group[key]
                for key in sorted(group.keys() & {"lr", *getattr(optimizer, "defaults", ())} - {"fused"})
                if isinstance(group[key], int | float | str | tuple)
            }
            for optimizer, group in self._holders[name]
        ]

    def step(
        self, gradients: Mapping[str, torch.Tensor], lr: float, peak: float, scheduled: Sequence[Scheduled] = ()
    ) -> None:
        """A parameter without a gradient is left alone. With `scheduled`, each group has its own `lr` and `peak`."""
        for name, gradient in gradients.items():
            self.parameters[name].grad = gradient if self._trusted else gradient.detach()
        with ExitStack() as stack:
            for group in self._groups:
                if scheduled:
                    configured, now = scheduled[self._places.get(id(group), -1)]
                    stack.enter_context(_with_rate(group, now["lr"], configured["lr"]))
                    stack.enter_context(_with_settings(group, {key: now[key] for key in now if key != "lr"}))
                elif peak:
                    stack.enter_context(_with_rate(group, lr, peak))
            self.optimizer.step()
        for parameter in self.parameters.values():
            parameter.grad = None
        if not self._trusted:
            self._reclaim(gradients)

    def _reclaim(self, gradients: Mapping[str, torch.Tensor]) -> None:
        """An optimizer may assign to `.data`, or keep a gradient uncopied, as if that memory were never used again."""
        for name, parameter in self.parameters.items():
            weights = self.weights[name]
            has_moved = (parameter.data_ptr(), parameter.stride()) != (weights.data_ptr(), weights.stride())
            reused = {_address(gradients[name]) if name in gradients else None, has_moved and _address(weights)}
            for _, table in self._tables(name):
                if any(_address(tensor) in reused for _, tensor in tensors_by_path(table[parameter])):
                    table[parameter] = _unshared(table[parameter], reused)
            if has_moved:
                parameter.data = weights.copy_(parameter.detach())

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """`train()` undoes `eval()` only to within rounding, so the weights and the state are then put back."""
        state = map_tensors(self.state(), lambda tensor: tensor)
        kept = [(tensor, tensor.detach().to("cpu", copy=True)) for _, tensor in tensors_by_path([state, self.weights])]
        self.optimizer.eval()
        self._reclaim({})
        try:
            yield
        finally:
            self.optimizer.train()
            self._reclaim({})
            for tensor, value in kept:
                tensor.detach().copy_(value)
            self.restore(state)

    def state(self) -> dict[str, State]:
        """For each parameter, its own state and all that the optimizer has changed of what it shares."""
        changes: dict[int, dict[str, Any]] = {}
        states: dict[str, State] = {}
        for name, parameter in self.parameters.items():
            state = {place: table[parameter] for place, table in self._tables(name)}
            for depth, (optimizer, group) in enumerate(self._holders[name]):
                for kind, values in _shared(optimizer, group).items():
                    if id(values) not in changes:
                        first, now = self._first.get(id(values), {}), self._summary(values)
                        changes[id(values)] = {key: values[key] for key in now if now[key] != first.get(key)}
                    state |= {(depth, kind, key): value for key, value in changes[id(values)].items()}
                if (depth, "group", "lr") in state:
                    state[depth, "rate", "lr"] = state.pop((depth, "group", "lr")), self._first_rates[id(group)]
            states[name] = dict(sorted(state.items()))
        return states

    def restore(self, states: Mapping[str, State]) -> None:
        for name, state in states.items():
            for (depth, kind, key), value in state.items():
                optimizer, group = self._holders[name][depth]
                if kind == "own":
                    vars(optimizer).setdefault(key, {})[self.parameters[name]] = value
                elif kind == "rate":  # `optim.lr` may have changed since
                    (rate, then), now = value, self._first_rates[id(group)]
                    group["lr"] = rate if now == then or not (now and then) else rate * (now / then)
                else:
                    _shared(optimizer, group)[kind][key] = value

    def _tables(self, name: str) -> Iterator[tuple[Place, dict[Any, Any]]]:
        """The dicts that have the parameter as a key. A wrapper may show the wrapped optimizer's as its own."""
        seen = set()
        for depth, (optimizer, _) in enumerate(self._holders[name]):
            for key, table in vars(optimizer).items():
                if isinstance(table, dict) and self.parameters[name] in table and id(table) not in seen:
                    seen.add(id(table))
                    yield (depth, "own", key), table

    def _summary(self, values: Mapping[Any, Any]) -> dict[str, str]:
        """The shared values that a checkpoint takes, as text to compare. `check_optimizer` shows that they suffice."""

        def keep(path: Path, tensor: torch.Tensor) -> str:
            is_parameter = tensor.requires_grad or _address(tensor) in self._memory
            if is_parameter or tensor.numel() > _LARGEST_SHARED:
                raise UnsavableError(path, tensor)
            return repr(tensor.tolist())

        summary = {}
        for key, value in values.items():
            if isinstance(key, str) and key not in _NOT_STATE:
                with suppress(UnsavableError):
                    summary[key] = repr(encode(value, keep))
        return summary


@contextmanager
def _with_rate(group: dict[str, Any], lr: float, peak: float) -> Iterator[None]:
    """Scales the group's own rate by `lr / peak`. A change that the optimizer makes to the rate lasts."""
    own = group.get("lr")
    if own is None or lr == peak:
        yield
        return
    group["lr"] = lr if not peak or (isinstance(own, float) and own == peak) else own * (lr / peak)
    given = _rate(group)
    yield
    group["lr"] = group["lr"] * (peak / lr) if lr and _rate(group) != given else own


@contextmanager
def _with_settings(group: dict[str, Any], settings: Mapping[str, Any]) -> Iterator[None]:
    """They are put back, or a checkpoint would take them for the optimizer's state."""
    own = {key: group[key] for key in settings if key in group}
    group.update({key: settings[key] for key in own})
    yield
    group.update(own)


def _shared(optimizer: Any, group: dict[str, Any]) -> dict[str, dict[Any, Any]]:
    places = {"group": group, "attribute": vars(optimizer), "global": vars(optimizer).get("state")}
    return {kind: values for kind, values in places.items() if isinstance(values, dict)}


def _rate(group: Mapping[str, Any]) -> float | None:
    rate = group.get("lr")
    return None if rate is None or getattr(rate, "is_meta", False) else float(rate)


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else -1


def _unshared(value: Any, addresses: set[Any]) -> Any:
    return map_tensors(value, lambda tensor: tensor.clone() if _address(tensor) in addresses else tensor)

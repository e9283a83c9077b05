"""Refuses an optimizer whose result would change when it is spread over ranks, scheduled, evaluated or resumed.

It is tried on small tensors, whole and in pieces, so that this holds for optimizers that pipetrain has never seen.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial

import torch

from pipetrain.config.schema import LrScheduleConfig
from pipetrain.data.seeding import globals_kept, seed_globals
from pipetrain.ir.bucket_policy import bucket_policy
from pipetrain.ir.mesh import Mesh
from pipetrain.optim.nested import Path, UnsavableError, decode, encode, tensors_by_path
from pipetrain.optim.optimizer import Shapes, inspect_optimizer, make_updater
from pipetrain.optim.optimizer_state import unsavable
from pipetrain.optim.settings import OptimizerSettings
from pipetrain.optim.updater import Updater
from pipetrain.utils.errors import RefusedError, suggest

_STEPS = 12  # Lookahead and SOAP do part of their work only every five or ten
_PAUSE = 7  # the step before which it evaluates or resumes
_SMALL = {"weight": (20, 18), "bias": (20,), "head": (8, 6), "gain": (6,)}
_LARGE = {"weight": (132, 130)}  # some of Adafactor's kin treat a matrix with a side under 128 as a vector
_WHOLE_MODEL = "mesh.pp=1, mesh.tp=1 and train.engine=native"

Tensors = dict[str, torch.Tensor]
Cut = Callable[[torch.Tensor], Sequence[torch.Tensor]]


def check_optimizer(config: OptimizerSettings, schedule: LrScheduleConfig, mesh: Mesh, zero: int, engine: str) -> None:
    if config.optim.kind != "custom":
        return
    cuts: list[Cut] = []
    if mesh.size("tp") > 1:
        cuts += [lambda tensor: tensor.chunk(2, 0), lambda tensor: tensor.chunk(2, -1)]
    is_sharded = bucket_policy(mesh, zero).shard_optimizer
    if is_sharded or engine == "deepspeed":
        cuts.append(lambda tensor: tensor.view(-1).chunk(2))

    def check(settings: OptimizerSettings) -> None:
        probe = _Probe(settings, _SMALL)
        probe.check_resume()
        probe.check_settings(schedule)
        probe.check_ranks(mesh, is_sharded)
        probe.check_cuts(cuts)
        if cuts:  # only now, as a preconditioner for a long flat piece would take minutes
            _Probe(settings, _LARGE).check_cuts(cuts)

    with globals_kept():
        plain = OptimizerSettings(config.optim, config.decay)
        check(plain)
        for index, group in enumerate(config.groups):
            if group:
                _Probe(plain, _SMALL).check_group(config, index)
            if group.keys() - {"lr", "weight_decay"} or (group and not config.optim.target.get("lr", True)):
                check(config.as_arguments(index))  # with other settings it may be another algorithm


def _uncut(tensor: torch.Tensor) -> list[torch.Tensor]:
    return [tensor]


class _Probe:
    def __init__(self, config: OptimizerSettings, shapes: Shapes) -> None:
        self._config, self._name = config, config.name
        self._traits = inspect_optimizer(config)
        self._shapes = {name: shape for name, shape in shapes.items() if self._traits.takes_vectors or len(shape) > 1}
        generator = torch.Generator().manual_seed(0)
        self._start: Tensors = {}
        self._gradients: Tensors = {}
        for index, (name, shape) in enumerate(self._shapes.items()):
            start, drift, *noise = torch.randn(2 + _STEPS, *shape, generator=generator)
            # Unlike rows, columns and tensors show any statistic taken over them.
            rows = torch.logspace(-2, 0, shape[0]).view(-1, *[1] * (len(shape) - 1))
            sizes = rows * torch.linspace(0.3, 1, shape[-1]) * 2**index
            self._start[name], self._gradients[name] = start * sizes / 100, (drift + torch.stack(noise)) * sizes
        try:
            self._whole, self._updater = self._run()
        except Exception as error:
            cause = error if isinstance(error, RefusedError) else f"{type(error).__name__}: {error}"
            advice = " It may need train.decay=all, which gives it no groups." if config.decay != "all" else ""
            raise RefusedError(f"{self._name} cannot take a plain step(): {cause}{advice}") from error

    def check_resume(self) -> None:
        try:
            for state in self._updater.state().values():
                encode(state, lambda *_: None)
        except UnsavableError as error:
            raise RefusedError(unsavable(self._config, error)) from None
        if not self._agrees(lambda: self._run(pause=self._resumed)[0]):
            self._refuse(
                "would not resume as it left off: it keeps state where a checkpoint cannot find it. Keep tensors and "
                "numbers in optimizer.state[parameter]."
            )
        if self._traits.has_eval_mode and not self._agrees(lambda: self._run(pause=_evaluated)[0]):
            self._refuse("trains otherwise after eval() and train(). Keep what they change in optimizer.state.")

    def check_settings(self, schedule: LrScheduleConfig) -> None:
        moves = any(not torch.equal(self._whole[name], start) for name, start in self._start.items())
        is_scheduled = schedule.kind != "constant" or schedule.warmup_steps or schedule.warmup_ratio
        if is_scheduled and moves and self._agrees(lambda: self._run(share=0.5)[0]):
            self._refuse(
                "takes no rate from its parameter groups, so lr_schedule would do nothing. "
                "Use lr_schedule=constant and lr_schedule.warmup_steps=0."
            )
        innermost = self._updater.settings("bias")[-1:] if self._traits.takes_vectors else []
        if self._config.decay == "matrices" and any(group.get("weight_decay") for group in innermost):
            self._refuse("regroups its parameters and decays the vectors too, so it needs train.decay=all.")

    def check_group(self, config: OptimizerSettings, index: int) -> None:
        """A group's settings must act as they do when the constructor is given them."""
        key, group, known = f"train.groups.{index}", config.groups[index], self._traits.groups[0]
        for name in (name for name in group if name not in known):
            raise RefusedError(f"{key}.{name}: the groups of {self._name} have no such key.{suggest(name, known)}")
        try:
            alone = _Probe(config.as_arguments(index), self._shapes)
        except RefusedError as error:
            raise RefusedError(f"{key}: with this group's settings, {error}") from error
        members = {name: int(place >= len(self._shapes) // 2) for place, name in enumerate(self._shapes)}
        beside_others = config._replace(groups=(group, {}), members=members)

        def updates_as(probe: _Probe, place: int) -> bool:
            def run() -> Tensors:
                weights = self._run(config=beside_others)[0]
                return probe._whole | {name: weights[name] for name in members if members[name] == place}

            return probe._agrees(run)

        if self._agrees(partial(self._in_pieces, _uncut)):
            is_honoured = updates_as(alone, 0) and updates_as(self, 1)
        else:  # each group takes part in the other's update
            is_honoured = alone._agrees(lambda: self._run(config=config.only(index))[0])
        if not is_honoured:
            raise RefusedError(
                f"{key}: {self._name} does not take {' and '.join(group)} from each of its parameter groups. "
                "Use train.groups=[], or another optimizer."
            )

    def check_ranks(self, mesh: Mesh, is_sharded: bool) -> None:
        if mesh.size() > 1 and not self._agrees(lambda: self._run(seed=1)[0]):
            self._refuse(f"draws random numbers, which would differ between ranks. Use mesh.dp=1, {_WHOLE_MODEL}.")
        is_spread = mesh.size() > mesh.size("dp") or is_sharded
        if is_spread and not self._agrees(partial(self._in_pieces, _uncut)):
            self._refuse(f"mixes all parameters in each update, so it needs mesh.zero=0, {_WHOLE_MODEL}.")

    def check_cuts(self, cuts: Sequence[Cut]) -> None:
        if not all(self._agrees(partial(self._in_pieces, cut)) for cut in cuts):
            self._refuse(
                "needs whole matrices, which ZeRO, tensor parallelism and DeepSpeed cut into pieces. "
                "Use mesh.zero=0, mesh.tp=1 and train.engine=native, or an elementwise optimizer such as AdamW."
            )

    def _refuse(self, problem: str) -> None:
        raise RefusedError(f"{self._name} {problem}")

    def _run(
        self,
        names: Sequence[str] = (),
        cut: Cut = _uncut,
        index: int = 0,
        *,
        pause: Callable[[Updater], Updater] = lambda updater: updater,
        share: float = 1.0,
        seed: int = 0,
        config: OptimizerSettings | None = None,
    ) -> tuple[Tensors, Updater]:
        """The weights after all the steps, at a `share` of the rate, of piece `index` of each of `names`, or of all."""
        names = names or list(self._shapes)

        def taken(tensor: torch.Tensor) -> torch.Tensor:
            return cut(tensor)[index].clone(memory_format=torch.contiguous_format)

        weights, peak = {name: taken(self._start[name]) for name in names}, self._traits.peak_lr
        seed_globals(seed)
        updater = make_updater(config or self._config, weights, self._shapes)
        for step in range(_STEPS):
            updater = pause(updater) if step == _PAUSE else updater
            seed_globals(seed, step)
            updater.step({name: taken(self._gradients[name][step]) for name in names}, peak * share, peak)
        return weights, updater

    def _in_pieces(self, cut: Cut) -> Tensors:
        """With an optimizer for each piece of each tensor."""
        joined = {name: torch.empty_like(start) for name, start in self._start.items()}
        for name, whole in joined.items():
            for index, target in enumerate(cut(whole)):
                weights, updater = self._run([name], cut, index)
                if _shared_shapes(updater, name) != _shared_shapes(self._updater, name):
                    raise ValueError("a checkpoint could not join the pieces' state")
                target.copy_(weights[name])
        return joined

    def _resumed(self, updater: Updater) -> Updater:
        tensors: list[torch.Tensor] = []

        def keep(_: Path, tensor: torch.Tensor) -> int:
            tensors.append(tensor.detach().clone())
            return len(tensors) - 1

        saved = json.dumps(encode(updater.state(), keep))
        seed_globals(0)
        fresh = make_updater(self._config, updater.weights, self._shapes)
        fresh.restore(decode(json.loads(saved), tensors.__getitem__))
        return fresh

    def _agrees(self, run: Callable[[], Tensors]) -> bool:
        try:
            weights = run()
        except Exception:  # as Muon does on anything but a matrix
            return False
        for name, start in self._start.items():
            ours, whole = weights[name].nan_to_num(0, 0, 0), self._whole[name].nan_to_num(0, 0, 0)
            if (ours - whole).norm() > 1e-4 * (whole - start).norm() + torch.finfo().eps * start.norm():
                return False
        return True


def _evaluated(updater: Updater) -> Updater:
    with updater.evaluating():
        return updater


def _shared_shapes(updater: Updater, name: str) -> list[torch.Size]:
    """Of the tensors in a parameter's own state that do not have an element for each of its elements."""
    own = [value for (_, kind, _), value in updater.state()[name].items() if kind == "own"]
    return [tensor.shape for _, tensor in tensors_by_path(own) if tensor.shape != updater.weights[name].shape]

"""Makes one profile for all ranks, keeps it in the run folder, and answers for costs from it."""

import json
import math
import operator
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.fx import Node

from pipetrain.compiler.context import PlanSettings
from pipetrain.compiler.cost.cost_model import CostModel
from pipetrain.compiler.cost.work import flops
from pipetrain.distributed import tuning
from pipetrain.distributed.exchange import all_gather_json
from pipetrain.distributed.world import World
from pipetrain.ir.graph import StepGraph, origin
from pipetrain.ir.mesh import Mesh
from pipetrain.ir.nodes import Source, is_collective, is_view, op_name, result_bytes, source, tensors
from pipetrain.profile import rates
from pipetrain.profile.ops import signature, time_ops
from pipetrain.profile.stopwatch import Stopwatch
from pipetrain.utils.files import write_whole
from pipetrain.utils.run_folder import notice, place_aside, resume_path

FORMAT = 1
PROFILE = "profile.json"

Times = dict[str, float]


class Profile(CostModel):
    """What was not timed is estimated."""

    def __init__(self, estimate: CostModel, times: Mapping[str, float], rates: Mapping[str, float]) -> None:
        super().__init__(estimate.hardware, estimate.mesh)
        self._estimate, self.times, self.rates = estimate, times, rates

    def op(self, node: Node) -> float:
        if is_collective(node):
            return 2 * self.message(result_bytes(node))
        seconds = None if node.target is operator.getitem else self.times.get(signature(node))
        return self._estimate.op(node) if seconds is None else seconds

    def message(self, size: float) -> float:
        if "latency" not in self.rates:
            return self._estimate.message(size)
        return self.rates["latency"] + size * self.rates["message_per_byte"]

    def update(self, size: float) -> float:
        return size * self.rates["update_per_byte"]

    def gather(self, size: float, axis: str, ranks: int | None = None) -> float:
        if "reduction_per_byte" not in self.rates:
            return self._estimate.gather(size, axis, ranks)
        return size * (1 - 1 / (ranks or self.mesh.size(axis))) * self.rates["reduction_per_byte"]

    def overlapped(self, compute: float, transfers: float, blocks: int) -> float:
        return self._estimate.overlapped(compute, transfers, blocks)

    def job(self, sent: float) -> float:
        effort = self.rates.get("effort", 0.0) + sent * self.rates.get("effort_per_byte", 0.0)
        return self.rates["job"] + (effort if sent else 0.0)


class Profiler:
    """Called with the traced graph, by all ranks at once. Without a `world` it times what one process can."""

    def __init__(self, settings: PlanSettings, mesh: Mesh, world: World | None, nodes: int, resume: str) -> None:
        self._settings, self._mesh, self._world, self._nodes, self._resume = settings, mesh, world, nodes, resume

    def __call__(self, step: StepGraph, estimate: CostModel) -> Profile:
        ops = [node for node in step.ops() if node.target is not operator.getitem and tensors(node)]
        found = self._shared(step, sorted(set(map(signature, ops)))) if self._world else self._measure(step)
        if missed := {op_name(node) for node in ops if signature(node) not in found["ops"] and not is_collective(node)}:
            step.notes.append(f"These ops could not be timed, and are estimated: {', '.join(sorted(missed))}.")
        if not self._world and self._mesh.size() > 1:
            step.notes.append(
                "Ops were timed in one process. Without ranks, messages and reductions could not be timed, and are "
                "estimated; nor could ranks slow one another."
            )
        untimed = {
            "compile.enabled": self._settings.compile.enabled,
            "cuda_graph.enabled": self._settings.cuda_graph.enabled,
            "train.engine=deepspeed": self._settings.train.engine == "deepspeed",
        }
        step.notes += [f"The profile leaves out the effect of {name}." for name, is_set in untimed.items() if is_set]
        return Profile(estimate, found["ops"], found["rates"])

    def _shared(self, step: StepGraph, signatures: list[str]) -> dict[str, Times]:
        """The stored profile if it is for this job, or else the average of every rank's new one."""
        world, mesh = self._world, self._mesh
        assert world is not None
        device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "cpu"
        subject = {
            "device": device,
            "mesh": [mesh.size("pp"), mesh.size("dp"), mesh.size("tp"), self._settings.mesh.zero],
            "optimizer": self._settings.optim.target["_target_"],
            "ops": signatures,
        }
        stored = self._stored(world.run_dir, subject) if world.rank == 0 else None
        if (found := all_gather_json(stored, world.control)[0]) is None:
            everyone = all_gather_json(self._measure(step), world.control)
            found = {part: _average([theirs[part] for theirs in everyone]) for part in ("ops", "rates")}
        path = world.run_dir / PROFILE
        if world.rank == 0 and not path.exists():
            write_whole(path, json.dumps({"format": FORMAT, "subject": subject, **found}, indent=1))
        return found

    def _stored(self, run_dir: Path, subject: dict[str, Any]) -> dict[str, Times] | None:
        paths = [run_dir / PROFILE]
        if named := resume_path(self._resume):
            paths.append(named.resolve().parent.parent / PROFILE)
        for path in filter(Path.exists, paths):
            try:
                return read_profile(path, subject)
            except ValueError as error:
                notice(f"{path} is not used: {error}.")
                if path is paths[0]:
                    notice(f"Moved it to {path.rename(place_aside(run_dir, PROFILE))}.")
        return None

    def _measure(self, step: StepGraph) -> dict[str, Times]:
        device, world, ranks = step.device, self._world, self._mesh.size("pp")
        watch = Stopwatch(device, world)
        weights, trained = (
            [result_bytes(node) for node in step.inputs.values() if source(node) is kind]
            for kind in (Source.PARAMETER, Source.GRADIENT)
        )
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
        room = free / 2 / (world.local_size if world and device.type == "cpu" else 1)
        activations = (node for node in step.ops() if not (is_view(node) or origin(node).backward))
        touched = sum((*weights, *trained, *map(result_bytes, activations)))
        work = sum(map(flops, step.ops())) / ranks
        found = rates.time_links(self._settings.mesh.zero, work, world, watch) if world else {}
        with self._like_a_rank(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            found["update_per_byte"] = rates.time_update(self._settings.optim, trained, ranks, device, watch)
            found["job"] = rates.time_job(watch)
            with torch.inference_mode():
                ops = time_ops(
                    step, watch, weight_bytes=sum(weights) / ranks / 2, rank_bytes=touched / ranks, room=room
                )
        return {"ops": ops, "rates": found}

    @contextmanager
    def _like_a_rank(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        if not self._world:
            tuning.reuse_memory()
            torch.set_num_threads(tuning.share_cores(0, max(1, self._mesh.size() // self._nodes), pin=False))
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def read_profile(path: Path, subject: dict[str, Any]) -> dict[str, Times]:
    """Raises ValueError, with the reason, unless it is sound and was made for `subject`."""
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FORMAT:
            raise ValueError(f"its format is {document['format']}, and this version reads {FORMAT}")
        if changed := [name for name in subject if document["subject"][name] != subject[name]]:
            raise ValueError(f"this run differs in its {' and '.join(changed)}")
        found = {part: dict(document[part]) for part in ("ops", "rates")}
        needed = ["update_per_byte", "job", *(["message_per_byte"] if "latency" in found["rates"] else [])]
        times = [*found["ops"].values(), *found["rates"].values(), *(found["rates"][name] for name in needed)]
        if not all(0 <= seconds < math.inf for seconds in times):
            raise ValueError("it holds a time that is negative or not finite")
    except (OSError, KeyError, TypeError, RecursionError, UnicodeError, json.JSONDecodeError) as error:
        raise ValueError(f"it is damaged ({type(error).__name__}: {error})") from error
    return found


def _average(tables: Sequence[Times]) -> Times:
    names = sorted({name for table in tables for name in table})
    return {name: statistics.mean(table[name] for table in tables if name in table) for name in names}

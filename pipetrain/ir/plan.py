"""What a step does, as plain values: roles, jobs and stages."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from pipetrain.ir.bucket_policy import BucketPolicy
from pipetrain.ir.hardware import Hardware
from pipetrain.ir.search import Candidate, SearchReport


class Role(StrEnum):
    FORWARD = "forward"
    BACKWARD_INPUT = "backward_input"
    BACKWARD_WEIGHT = "backward_weight"
    OPTIMIZE = "optimize"


class Kind(StrEnum):
    PREPARE = "prepare"  # a stage's work that is the same for every microbatch, such as weight casts
    FORWARD = "forward"
    BACKWARD = "backward"  # backward_input and backward_weight in one job
    BACKWARD_INPUT = "backward_input"
    BACKWARD_WEIGHT = "backward_weight"
    SEND = "send"  # starts a message; does not wait
    RECV = "recv"  # posts a receive; the compute job that reads the message waits for it
    FREE = "free"  # drops all that a stage still holds of a microbatch
    REDUCE = "reduce"  # starts summing a bucket's gradients over its copies
    SYNC_GRADIENTS = "sync_gradients"  # along tp: gives all ranks the same gradients of the replicated weights
    SYNC_SCALE = "sync_scale"  # waits for reductions, then agrees on overflow, norm and loss over the global mesh
    OPTIMIZE = "optimize"
    GATHER = "gather"  # ZeRO: starts collecting the shards of a bucket's weights


LETTERS = {Kind.FORWARD: "F", Kind.BACKWARD: "B", Kind.BACKWARD_INPUT: "I", Kind.BACKWARD_WEIGHT: "W"}


@dataclass(frozen=True)
class Job:
    """One entry of a pipeline rank's list.

    Stages form a chain: activations go from stage s to s + 1 and gradients back, and a value that skips a
    stage is relayed by it. For a send or receive, `stage` is the stage on this rank and `peer` the stage at
    the other end. Neighbouring stages on one rank exchange no messages. The gathers and reductions that run `during`
    a compute job follow it in the list, in their order.
    """

    kind: Kind
    stage: int | None = None
    microbatch: int | None = None
    peer: int | None = None
    bucket: int | None = None
    during: Kind | None = None

    def __str__(self) -> str:
        """`2F3` is stage 2's forward of microbatch 3, and `2send3>3` its message to stage 3."""
        stage, microbatch = ("" if value is None else value for value in (self.stage, self.microbatch))
        peer = "" if self.peer is None else f"{'>' if self.kind is Kind.SEND else '<'}{self.peer}"
        bucket = "" if self.bucket is None else f"[{self.bucket}]"
        during = f"in{LETTERS[self.during]}" if self.during else ""
        return f"{stage}{LETTERS.get(self.kind, self.kind.value)}{microbatch}{peer}{bucket}{during}"


class BucketJob(NamedTuple):
    """A gather or reduction that each compute job of some kind runs."""

    kind: Kind
    bucket: int


def assign_slots(jobs: Iterable[Job]) -> dict[tuple[int, int], int]:
    """For each (stage, microbatch) of a rank, a number that no other microbatch in flight on that stage has."""
    slots: dict[tuple[int, int], int] = {}
    taken: dict[int, set[int]] = {}
    for job in jobs:
        if job.stage is None or job.microbatch is None:
            continue
        place, busy = (job.stage, job.microbatch), taken.setdefault(job.stage, set())
        if place not in slots:
            slots[place] = min(set(range(len(busy) + 1)) - busy)
            busy.add(slots[place])
        elif job.kind is Kind.FREE:
            busy.remove(slots[place])
    return slots


@dataclass(frozen=True)
class Cost:
    """Seconds and bytes for one microbatch, of a stage or of a run of ops between two possible cuts."""

    forward: float
    backward_input: float
    backward_weight: float
    activation_bytes: float = 0.0  # held from forward until backward_input
    deferred_bytes: float = 0.0  # held from backward_input until backward_weight
    latency: float = 0.0  # of one message, either way, across the cut that follows
    once: float = 0.0  # seconds per step, not per microbatch: the update and weight casts
    sends_early: bool = False  # a `backward` job sends its input gradients before it starts on the weights'


@dataclass(frozen=True)
class Bucket:
    """Parameters that share one flat buffer, and so one reduction."""

    stages: tuple[int, ...]  # those that hold it; several for tied weights
    parameters: tuple[str, ...]
    bytes: int  # of the gradients
    policy: BucketPolicy
    weight_bytes: int = 0
    is_trained: bool = True  # frozen weights have a bucket only where they are sharded
    block: str = ""  # where gradients are sharded, the buckets of one block are gathered and reduced together

    def jobs_during(self, kind: Kind) -> list[Kind]:
        """What every such job of its stages must do with it, whichever parameters the microbatch uses."""
        if kind is Kind.FORWARD:
            return [Kind.GATHER] * self.policy.gather_in_each_job
        return [Kind.REDUCE] * (kind is not Kind.BACKWARD_INPUT and self.is_trained and self.policy.shard_gradients)


@dataclass(frozen=True)
class Op:
    name: str
    role: Role
    module: str
    placement: str = "replicate"  # of its result, along tp


@dataclass(frozen=True)
class Memory:
    """Bytes that a stage holds whatever the schedule."""

    weights: int = 0  # with buffers and once-a-step copies
    gradients: int = 0
    optimizer: int = 0
    working: int = 0  # the most that one job holds beyond the stored activations
    working_by_kind: tuple[tuple[Kind, int], ...] = ()  # the same for each kind of job, where that is known
    updating: int = 0  # held during the update only, when no activations are


@dataclass(frozen=True)
class Stage:
    pp_rank: int
    cost: Cost
    parameters: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # name to (dp, tp) placements
    parameter_count: int = 0
    ops: tuple[Op, ...] = ()
    memory: Memory = Memory()
    forward_bytes: int = 0  # sent to the next stage, per microbatch
    backward_bytes: int = 0  # sent to the previous stage, per microbatch
    collectives: tuple[str, ...] = ()  # a line for each kind that its placements cause
    regions: tuple[str, ...] = ()  # a line for each CUDA graph region and each break
    bucket_jobs: Mapping[Kind, tuple[BucketJob, ...]] = field(default_factory=dict)  # by kind of compute job


@dataclass(frozen=True)
class RunSize:
    """What the whole run amounts to."""

    samples: int  # in a step
    tokens: int  # in a step, if all microbatches were like the first; 0 for a model that takes none
    steps: int | None  # None for a plan without data
    checkpoint_bytes: int
    disk_bytes: int  # at most: the kept checkpoints, one being written, and the final model
    host_bytes: int  # on each node
    parameters: int  # of the model and its adapters, without an objective's frozen models
    trained_parameters: int


@dataclass(frozen=True)
class Plan:
    schedule: str
    microbatches: int  # per replica
    stages: tuple[Stage, ...]
    jobs: tuple[tuple[Job, ...], ...]  # per pipeline rank
    buckets: tuple[Bucket, ...] = ()
    dp: int = 1
    tp: int = 1
    zero: int = 0  # as the user gave it, to show; the buckets' policies say what follows
    capture: str = "graph"  # or "eager"
    no_graph: str | None = None  # why the stages are eager, unless the user has asked for that
    notes: tuple[str, ...] = ()  # what the user should know about how it was made
    units: tuple[Cost, ...] = ()  # what was given to `choose`; lets other schedules be compared at their own cuts
    cuts: tuple[int, ...] = ()  # the first unit of each stage after the first
    memory_limit: float = math.inf  # the bytes that it may use on each device
    hardware: Hardware | None = None
    run: RunSize | None = None
    choice: Candidate | None = None  # the settings that a search could have changed
    search: SearchReport | None = None

"""One rank's part of a training job, put together: data, plan, weights, runner and optimizer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch

from pipetrain.codegen.inductor import choose_builder
from pipetrain.compiler.capture.fake_run import ModelCall
from pipetrain.compiler.eager.planning import EagerStep
from pipetrain.compiler.variant_cache import VariantCache
from pipetrain.config.schema import Config
from pipetrain.config.search import changed
from pipetrain.data import DataRules
from pipetrain.data.checksums import Checksum, agree, combined
from pipetrain.data.identity import stated_length
from pipetrain.data.loader import Loader, fingerprint
from pipetrain.data.steps import Microbatch, StepBatch
from pipetrain.data.streams.stream import Stream
from pipetrain.distributed import collectives
from pipetrain.distributed.exchange import all_gather_json
from pipetrain.distributed.groups import Groups
from pipetrain.distributed.p2p import P2P
from pipetrain.distributed.world import World
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.program import BoundMicrobatch
from pipetrain.models import build_model
from pipetrain.optim.deepspeed_engine import DeepSpeedOptimizer
from pipetrain.optim.optimizer import NativeOptimizer
from pipetrain.optim.settings import OptimizerSettings
from pipetrain.report import plan_view
from pipetrain.report.memory import memory_warning
from pipetrain.runtime.cuda_graph_cache import start_graphs
from pipetrain.runtime.eager_stages import EagerStages
from pipetrain.runtime.executor import Fetched, StageExecutor
from pipetrain.runtime.graph_stages import GraphStages
from pipetrain.runtime.param_store import ParamStore
from pipetrain.runtime.runner import Runner
from pipetrain.runtime.step import OptimizerBackend, StepAbandoned, Stepper, StepResult
from pipetrain.schedule import predict
from pipetrain.trainer.build import Command, KnownCause, plan_job
from pipetrain.trainer.dealing import Dealer
from pipetrain.trainer.hardware import check_card
from pipetrain.trainer.late_refusals import LateRefusal, Refusals
from pipetrain.trainer.remedies import SEARCHING, fitting_settings, nothing_fits
from pipetrain.trainer.set_metrics import SetMetrics
from pipetrain.utils.errors import NoGraph, RefusedError
from pipetrain.utils.phases import Phase, phase
from pipetrain.utils.run_folder import notice

_MANY_VARIANTS = 12
_BATCHES_UNASKED = 32


class TrainEngine:
    """Its weights are not set yet: call `start_afresh`, or restore a checkpoint."""

    def __init__(
        self,
        config: Config,
        world: World,
        *,
        dropout: bool = True,
        rules: DataRules | None = None,
        earlier: Mapping[str, Any] | None = None,
        command: Command = "train",
        class_names: tuple[str, ...] | None = None,
        no_graph: KnownCause | None = None,
    ) -> None:
        """`earlier` is a checkpoint's record of what a search chose, and `class_names` are a checkpoint's too.

        `no_graph` is a known cause for eager stages. Without one, a step or an evaluation may raise `LateRefusal`.
        For `eval` and `predict`, no parameter has a gradient, and so the optimizer has nothing to hold.
        """
        self.config, self.world, self.rules = config, world, rules or DataRules()
        if world.device.type == "cuda":
            check_card(config.hardware, world.device)
        if config.amp.tf32:
            torch.backends.cuda.matmul.allow_tf32 = True
        self._options: dict[str, Any] = {"dropout": dropout, "rules": self.rules, "command": command}
        self._plan(config, earlier=earlier, class_names=class_names, no_graph=no_graph)
        if self.plan.search and self.plan.choice:
            self.config = config = changed(config, self.plan.choice.settings)
            world.mesh = self.plan.choice.mesh
        collectives.join(world, "tp")
        replica = world.coordinate["dp"], world.mesh.size("dp")
        self._dealer = Dealer(self.compiled, world)
        self.loader = Loader(self.data, config.data, config.train, *replica, self._report_reading, self._dealer.groups)
        self._allocate()

    def _plan(self, config: Config, **options: Any) -> None:
        world = self.world
        job = plan_job(config, world.mesh, world.device, world, **self._options, **options)
        self.data, self.model, self.variants = job
        self.compiled = self.variants.compiled
        self.plan = self.compiled.plan
        self._refusals = None
        if isinstance(self.variants, VariantCache):
            self._refusals = Refusals(config, world, self.data, self.model, self.variants.capturer)
        self._confirm_same_plan()
        self._announce()

    def _allocate(self) -> None:
        config, world = self.config, self.world
        world.expect_memory(predict(self.plan).peak_bytes[world.coordinate["pp"]])
        world.activity = "allocating the weights"
        p2p, groups = P2P(world, config.launch.blocking), Groups(world, config.launch.blocking)
        self.store = ParamStore(self.plan, self.compiled.param_specs, world, groups)
        settings = OptimizerSettings.of(config, self.model.module)
        self.optimizer: OptimizerBackend
        if config.train.engine == "deepspeed":
            world.activity = "starting DeepSpeed"
            self.optimizer = DeepSpeedOptimizer(settings, config.deepspeed, config.mesh.bucket_mb, self.store)
        else:
            self.optimizer = NativeOptimizer(settings, self.store)
        self.runner = Runner(self.store, p2p, stages := self._executor(p2p))
        self.eager_state = stages.state if isinstance(stages, EagerStages) else None
        recorded = self.compiled.outputs, self.compiled.context.settings.metrics
        self.stepper = Stepper(self.runner, self.optimizer, config.amp, config.train, *recorded)
        self._set_metrics = self._try_metrics()

    def leave_graph(self, *, has_trained: bool) -> None:
        """After a `LateRefusal`. Collective. The mesh and the loader stay, and the weights must be set again."""
        assert self._refusals is not None
        del self.store, self.optimizer, self.runner, self.stepper
        vars(self).pop("_evaluation_example", None)
        cause, config = self._refusals.cause(has_trained=has_trained), changed(self.config, {"mesh.search": False})
        self.world.activity = "building the model"
        self._plan(config, built=(self.data, build_model(config.model, config.train, self.data.info)), no_graph=cause)
        self._allocate()

    def _executor(self, p2p: P2P) -> StageExecutor:
        config, step = self.config, self.compiled
        if isinstance(step, EagerStep):
            streams = self.model.streams if self.plan.dp == 1 else None
            return EagerStages(self.store, p2p, step.objective, step.spec, step.wanted, config.train.seed, streams)
        build = choose_builder(config.compile, self.world)
        graphs = start_graphs(config.cuda_graph, self.store, build)
        return GraphStages(self.store, p2p, config.train.seed, build, graphs)

    def start_afresh(self) -> None:
        self.world.activity = "making the starting weights"
        self.store.fill(self.model.values)

    def step(self, number: int, batch: StepBatch, lr: float) -> StepResult:
        bound = self._bind(batch, training=True)
        with suppress(StepAbandoned):
            return self.stepper.train(number, bound, lr, abandons=self._is_refused())
        raise self._agree_on_refusal() or AssertionError("only a refusal abandons a step")

    def evaluate(self) -> StepResult:
        metrics = self._set_metrics
        with self.optimizer.evaluating(), phase("evaluating", self._count_eval()) as shown:
            take = metrics.take if metrics else lambda _: None
            result = self.stepper.evaluate(self.compiled.evaluation_plan, self._eval_batches(shown), take)
        self._raise_any_refusal()  # only now, when the optimizer has put the weights back
        result.samples = shown.done
        result.metrics |= metrics.compute() if metrics else {}
        return result

    def predict(self) -> Iterator[list[Fetched]]:
        """What this rank has fetched of each batch. Every microbatch runs, whether or not a label counts in it."""
        with phase("predicting", self._count_eval()) as shown:
            for number, bound in enumerate(self._eval_batches(shown)):
                yield self.runner.run(self.compiled.evaluation_plan, -number, bound, [(0.0, 0.0)] * len(bound), {})
        self._raise_any_refusal()

    def evaluation_metrics(self) -> dict[str, bool | None]:
        """The names that an evaluation will record, each with whether higher is better, or None if that is unknown."""
        if not self.data.has_eval:
            return {}
        metrics = {"loss": False, **self._evaluation_example.variant.metrics}
        metrics |= self._set_metrics.higher_is_better if self._set_metrics else {}
        return {f"eval_{name}": direction for name, direction in metrics.items()}

    @cached_property
    def _evaluation_example(self) -> BoundMicrobatch:
        self.world.activity, example = "planning an evaluation", self.compiled.example
        bound = self._bind_microbatches([Microbatch(0, dict(example.batch), example.samples)], training=False)
        self._raise_any_refusal()
        return bound[0]

    def _try_metrics(self) -> SetMetrics | None:
        """Refuses, before any training, a metric that cannot be computed for this model."""
        config, settings = self.config, self.compiled.context.settings
        if config.log.metrics and not self.data.has_eval:
            raise RefusedError(
                "log.metrics are computed on the evaluation samples, but there are none. Set data.eval_path, a "
                "data.eval_fraction above 0, or data.eval beside data.train."
            )
        if settings.predicts or not (settings.metrics and self.data.has_eval):
            return None
        example = self._evaluation_example
        rest = {name: metric for name, metric in settings.metrics.items() if name not in example.variant.metrics}
        microbatches = self.plan.microbatches * self.plan.dp
        return SetMetrics(rest, example, microbatches, self.data.info.class_names or (), self.world) if rest else None

    def _count_eval(self) -> int | None:
        return None if isinstance(self.data.eval, Stream) else len(self.data.eval or ())

    def _eval_batches(self, shown: Phase) -> Iterator[list[BoundMicrobatch]]:
        """They end early after a refusal. Replicas seldom ask each other, since that drains the pipeline."""
        has_replicas = self.plan.dp > 1
        for number, batch in enumerate(self.loader.eval_batches(), 1):
            bound = self._bind(batch, training=False)
            if (number % _BATCHES_UNASKED == 0 and self._agree_on_refusal()) if has_replicas else self._is_refused():
                return
            yield bound
            shown.advance(batch.samples)

    def _bind(self, batch: StepBatch, *, training: bool) -> list[BoundMicrobatch]:
        if batch.checksum:
            batches = [fingerprint(at.batch) for at in batch.microbatches]
            self._confirm_same_samples("data.train" if training else "data.eval", batch.checksum, batches)
        self.world.activity = "planning for a batch"
        before = self.variants.planned
        bind = partial(self._bind_microbatches, training=training)
        bound = self._dealer.deal(self.compiled, batch.microbatches, bind) if training else bind(batch.microbatches)
        if before < _MANY_VARIANTS <= self.variants.planned and self.world.rank == 0:
            notice(
                f"The model has been planned {_MANY_VARIANTS} times, because it acts on exact sizes or on batch "
                "entries that are not tensors. Pad to a few lengths and pass tensors to make it faster."
            )
        return bound

    def _bind_microbatches(self, microbatches: Sequence[Microbatch], *, training: bool) -> list[BoundMicrobatch]:
        """None at all after a refusal: the replica still takes part in what the others do, until all have agreed."""
        bound = []
        for at in () if self._is_refused() else microbatches:
            try:
                bound.append(self.variants.bind(at.batch, at.samples, at.index, training=training))
            except NoGraph as refusal:
                assert self._refusals is not None
                rows = self.loader.latest_rows(at.index) if training else ()
                self._refusals.note(ModelCall(FlatBatch.of(at.batch, at.samples), training), rows, refusal)
                return []
        return bound

    def _is_refused(self) -> bool:
        return bool(self._refusals and self._refusals.own)

    def _agree_on_refusal(self) -> LateRefusal | None:
        """Collective. All ranks of a replica meet the same batches, so with one replica none has to ask."""
        return self._refusals.agree() if self._refusals and (self.plan.dp > 1 or self._is_refused()) else None

    def _raise_any_refusal(self) -> None:
        if refusal := self._agree_on_refusal():
            raise refusal

    def _report_reading(self, line: str | None) -> None:
        self.world.activity = "reading the data"
        if line and self.world.rank == 0:
            notice(line)

    def _confirm_same_samples(self, key: str, checksum: Checksum, batches: list[str]) -> None:
        """Each rank reads for itself. If they differed, one stage's inputs would meet other samples' labels."""
        world = self.world
        if world.mesh.size() == 1:
            return
        world.activity = "comparing a stream's samples"
        everyone, first_of_replica = all_gather_json((checksum, batches), world.control), dict[int, list[str]]()
        for rank, (theirs, collated) in enumerate(everyone):
            if not agree([everyone[0][0]], [theirs]):
                raise RefusedError(
                    f"The stream of {key} gives ranks 0 and {rank} different samples, or ends sooner on one. pipetrain "
                    "divides the samples among the replicas itself, so the stream must give all of them on every rank, "
                    "in one order. Do not shard it by rank, and give its shuffling a fixed seed."
                )
            if first_of_replica.setdefault(world.mesh.coordinate(rank)["dp"], collated) != collated:
                raise RefusedError(
                    f"Rank {rank} and another of its replica made different microbatches from the stream of {key}. "
                    "Make the samples and data.collate the same on every rank, and give their generators a fixed seed."
                )

    def _announce(self) -> None:
        world, training = self.world, self.compiled.training
        say = notice if world.rank == 0 else lambda _: None
        if (warning := memory_warning(self.plan)) and not training:
            say(f"Warning: {warning} Add ranks, or lower train.microbatch_size.")
        elif warning:
            if self.config.mesh.search:
                raise nothing_fits(self.config, self.data, self.model, self.plan, world.device, world)
            say(f"Warning: {warning} {SEARCHING}")
            say(fitting_settings(self.config, self.data, self.model, self.plan, world.device, world))
        if world.rank == 0 and training:
            plan_view.print_summary(self.plan)

    def _confirm_same_plan(self) -> None:
        """The launchers have compared the settings, but the nodes' code and data may differ too."""
        if isinstance(stream := self.data.train, Stream):
            self._confirm_same_samples(stream.key, combined(stream.head.checksums[: self.compiled.example.samples]), [])
        self.world.activity = "comparing plans"
        parameters = self.compiled.param_specs.parameters
        facts: dict[str, Any] = {f"the shape of {name}": spec.shape for name, spec in parameters.items()}
        facts["the mesh and schedule"] = self.plan.choice
        facts["the number of training samples"] = stated_length(self.data)
        facts["whether samples may be grouped by length"] = self.data.may_group
        facts["the first microbatch"] = fingerprint(dict(self.compiled.example.batch))
        for index, stage in enumerate(self.plan.stages):
            facts[f"stage {index}'s ops and message bytes"] = len(stage.ops), stage.forward_bytes, stage.backward_bytes
            facts[f"stage {index}'s collectives"] = stage.collectives
        facts["the job order"] = " ".join(map(str, self.plan.jobs[0]))
        everyone = all_gather_json({name: str(fact) for name, fact in facts.items()}, self.world.control)
        for rank, theirs in enumerate(everyone):
            for name in everyone[0] | theirs:
                if (first := everyone[0].get(name)) != theirs.get(name):
                    raise RefusedError(
                        f"Ranks 0 and {rank} hold different plans: {name} is {first!s:.200} on one and "
                        f"{theirs.get(name)!s:.200} on the other. Give every node the same recipe, code and data."
                    )

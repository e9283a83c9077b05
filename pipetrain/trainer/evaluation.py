"""`pipetrain eval` and `pipetrain predict`, as each rank runs them: forward passes alone, on weights that are given."""

import json
import os
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from datetime import date
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any, Literal

from pipetrain.checkpoint import Checkpoint, Checkpoints
from pipetrain.checkpoint.reader import EVALUATION_PREFIX
from pipetrain.checkpoint.saved_model import without_start
from pipetrain.checkpoint.weights import own_weights, trained_model
from pipetrain.config.record import settings_of
from pipetrain.config.schema import Config, DeepSpeedConfig, LrScheduleConfig, OptimConfig
from pipetrain.config.tasks import CLASSIFIERS, PROBLEM_TYPES
from pipetrain.data import DataRules
from pipetrain.data.class_labels import are_named
from pipetrain.data.info import DataInfo
from pipetrain.distributed.exchange import gather_json
from pipetrain.distributed.world import World
from pipetrain.ir.fetch import Problem
from pipetrain.metrics.predictions import prediction_lines
from pipetrain.report import plan_view
from pipetrain.report.metrics_file import strict
from pipetrain.report.result_file import result_file
from pipetrain.trainer import differences, resuming
from pipetrain.trainer.base_weights import find_base_weights
from pipetrain.trainer.build import KnownCause
from pipetrain.trainer.engine import TrainEngine
from pipetrain.trainer.late_refusals import starting_again
from pipetrain.trainer.model_identity import check_shared_weights
from pipetrain.utils import run_folder
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.formatting import counted

PREDICTIONS = "predictions.jsonl"
_PROBLEMS = {PROBLEM_TYPES["regression"]: Problem.REGRESSION, PROBLEM_TYPES["multi_label"]: Problem.MULTILABEL}


def evaluate(config: Config, world: World) -> None:
    starting_again(partial(_evaluate, config, world))


def _evaluate(config: Config, world: World, no_graph: KnownCause | None) -> None:
    engine, step = _loaded(config, world, "eval", no_graph)
    result, path = engine.evaluate(), world.run_dir / run_folder.EVAL
    if world.rank == 0:
        figures = strict(result.as_evaluation())
        with result_file(path) as write:
            write(json.dumps(figures | {"samples": result.samples} | ({"step": step} if step else {}), indent=2))
        for name, value in figures.items():
            print(f"{name} {'is not finite' if value is None else format(value, '.6g')}")
        print(f"Evaluated {counted(result.samples, 'sample')}. Wrote {path}")


def predict(config: Config, world: World) -> None:
    starting_again(partial(_predict, config, world))


def _predict(config: Config, world: World, no_graph: KnownCause | None) -> None:
    lines, path = _predictions(_loaded(config, world, "predict", no_graph)[0]), world.run_dir / PREDICTIONS
    count = 0
    with result_file(path) if world.rank == 0 else nullcontext(print) as write:
        for line in lines:
            write(json.dumps(line, ensure_ascii=False))
            count += 1
    if world.rank == 0:
        print(f"Wrote {counted(count, 'prediction')} to {path}")


def _predictions(engine: TrainEngine) -> Iterator[dict[str, Any]]:
    """Collective. Rank 0 gets them all, in the data's order, and the others none."""
    data, world, train = engine.data, engine.world, engine.config.train
    meaning = _meaning(engine)
    for number, fetched in enumerate(engine.predict()):
        own: list[dict[str, Any]] = []
        for bound, tensors in fetched if world.coordinate["tp"] == 0 else ():
            assert bound.variant.fetched is not None
            first = number * train.batch_size + bound.index * train.microbatch_samples
            indices = range(first, first + bound.samples)
            records = [{"index": at} | (data.eval_record(at) if data.eval_record else {}) for at in indices]
            own += map(strict, prediction_lines(bound.variant.fetched, tensors, records, *meaning))
        yield from sorted(chain(*gather_json(own, world.control)), key=itemgetter("index"))


def _meaning(engine: TrainEngine) -> tuple[DataInfo, Problem | None]:
    """A user's dataset may have neither labels nor class names, but a transformers classifier knows its own."""
    info, model = engine.data.info, engine.config.model
    if model.kind != "hf" or model.task not in CLASSIFIERS or engine.config.data.kind != "custom":
        return info, None
    config: Any = engine.model.module.config
    names = tuple(config.id2label[number] for number in range(config.num_labels))
    problem = _PROBLEMS.get(config.problem_type, Problem.MULTICLASS if len(names) > 1 else Problem.REGRESSION)
    info = replace(info, class_names=info.class_names or (names if are_named(names) else None))
    return info, None if model.task == "token_classification" else problem


def _loaded(
    config: Config, world: World, command: Literal["eval", "predict"], no_graph: KnownCause | None
) -> tuple[TrainEngine, int | None]:
    """With the checkpoint's step, if the weights are a checkpoint's."""
    checkpoints = Checkpoints(config.checkpoint, world, settings_of(config))
    checkpoint = None if config.checkpoint.resume == "never" else checkpoints.find()
    rules = DataRules(day=date.fromisoformat(checkpoints.ranks.on_first(date.today().isoformat)))
    make_engine = partial(TrainEngine, command=command, no_graph=no_graph or resuming.recorded_cause(checkpoint))
    if checkpoint is None:
        engine = make_engine(_forward_only(config, command), world, rules=rules)
        engine.start_afresh()
        source = "train.init_from" if config.train.init_from else "the model as it is built"
    else:
        recorded = resuming.recorded_rules(checkpoint, rules.day)  # by which its run held samples out
        rules = rules if config.data.eval_path and recorded.version == 1 else recorded
        if config.train.init_from and not os.path.exists(os.path.expanduser(config.train.init_from)):
            config = without_start(config, checkpoint)
        if config.data.eval_path and config.data.tokenizer != "char" and "identity" in checkpoint.state:
            config = replace(config, data=replace(config.data, path=None))  # the checkpoint knows its classes
        classes = tuple(differences.classes_of(checkpoint) or ()) or None
        engine = make_engine(_forward_only(config, command), world, rules=rules, class_names=classes)
        _load(engine, checkpoints, checkpoint)
        source = f"step {checkpoint.step} of {checkpoint.path}"
    if world.rank == 0:
        # What the model says of its starting weights does not hold for a checkpoint's.
        notes = tuple(note for note in engine.plan.notes if not (checkpoint and note in engine.model.notes))
        plan_view.print_forward_summary(replace(engine.plan, notes=notes))
        print(f"The weights are those of {source}.", flush=True)
    return engine, checkpoint.step if checkpoint else None


def _forward_only(config: Config, command: str) -> Config:
    """Without the settings that only training needs. Packing would leave wrong values in the padding of an output."""
    train = replace(config.train, engine="native", groups=[], group_by_length=False, eval_every=None)
    data = replace(config.data, shuffle=False, packing=config.data.packing and command == "eval")
    if data.eval and not data.train:  # it takes the place of any files
        data = replace(data, kind="custom", path=None, sources=None)
    return replace(
        config,
        train=train,
        optim=OptimConfig(),
        lr_schedule=LrScheduleConfig(),
        deepspeed=DeepSpeedConfig(),
        data=data,
    )


def _load(engine: TrainEngine, checkpoints: Checkpoints, checkpoint: Checkpoint) -> None:
    store, world, model = engine.store, engine.world, engine.model
    changes = differences.Changes(checkpoint, checkpoints.settings)
    lines = resuming.differing_tensors(engine, checkpoint)
    lines += differences.of_classes(differences.classes_of(checkpoint) or (), engine.data.info.class_names or ())
    vocabulary = engine.config.data.tokenizer == "char" and differences.vocabulary_of(checkpoint)
    if vocabulary and vocabulary != resuming.vocabulary(engine.data):
        lines.append("data.tokenizer=char gives this data's characters other ids; name the run's model/ folder there")
    if lines:
        lines = [f"The checkpoint {checkpoint.path} is of a different model:", *lines, *changes.lines("model.")]
        found = "\n  ".join(lines)
        raise RefusedError(f"{found}\nGive the recipe that wrote it, or name its run folder in hydra.run.dir.")
    if (lines := changes.lines("model.", "data.tokenizer")) and world.rank == 0:
        run_folder.notice(f"Settings that differ from the checkpoint's: {'; '.join(lines)}.")
    check_shared_weights(model, checkpoint)
    base = find_base_weights(engine, checkpoints.ranks, checkpoint)
    world.activity = "loading a checkpoint"
    store.load(checkpoint, {**base.values, **own_weights(checkpoint), **model.frozen_values})
    trained = trained_model(checkpoint, base.values, world.device, lambda: None)
    store.fill({name: at for name, at in trained.items() if EVALUATION_PREFIX + name in checkpoint.tensors})
    resuming.warn_of_unused_state(engine, checkpoint)
    if engine.eager_state:
        engine.eager_state.load(checkpoint)

"""Where a run starts: afresh, further on in the same job, or with other data from a checkpoint that the user named.

Whatever would not continue the same job is refused here, before anything in the run folder changes.
"""

import os
import tempfile
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

from pipetrain.checkpoint import Checkpoint, Checkpoints
from pipetrain.checkpoint.ranks import Ranks
from pipetrain.checkpoint.reader import STATE_JSON
from pipetrain.checkpoint.saved_model import without_start
from pipetrain.config.schema import Config
from pipetrain.data import Data, DataRules
from pipetrain.data.context import VERSION
from pipetrain.data.identity import identify
from pipetrain.distributed.world import World
from pipetrain.models import build_model
from pipetrain.models.hf.modules import has_adapters
from pipetrain.models.python_state.saving import saved_names
from pipetrain.trainer import differences
from pipetrain.trainer.build import KnownCause, build_job
from pipetrain.trainer.differences import Changes
from pipetrain.trainer.engine import TrainEngine
from pipetrain.trainer.model_identity import ModelIdentity, built_weights, check_shared_weights, identify_model
from pipetrain.utils import run_folder
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.formatting import some
from pipetrain.utils.redaction import conceal

# With no step left, a change in one of these would be recorded as if the weights had been trained with it.
_DECIDE_THE_RESULT = ("optim.", "lr_schedule.", "amp.", "train.", "data.shuffle")
_DECIDE_NOTHING = (
    *("train.steps", "train.epochs", "train.microbatch_size", "train.eval_every", "train.patience"),
    *("train.callbacks", "train.engine"),
)
_FROM_WEIGHTS = "export them and name them in train.init_from, with another run folder"


@dataclass(frozen=True)
class Start:
    identity: dict[str, Any]  # of the model, the data and the classes, for checkpoints to record
    total_steps: int | None  # None for a stream of unknown length
    checkpoint: Checkpoint | None = None
    step: int = 0  # those done
    loader_state: dict[str, Any] = field(default_factory=dict)  # to go on from, where there is a checkpoint
    schedule_start: int = 0  # the rate schedule counts from the step after this one
    notices: tuple[str, ...] = ()
    is_same_job: bool = False  # the model and the data are the checkpoint's


def prepare(
    config: Config, world: World, checkpoints: Checkpoints, no_graph: KnownCause | None = None
) -> tuple[TrainEngine, Start]:
    """Collective. The checkpoint is found first, as it says by which rules the data is made into samples."""
    checkpoint, ranks = checkpoints.find(), checkpoints.ranks
    today = date.fromisoformat(ranks.on_first(date.today().isoformat))
    rules, earlier, has_lost_start = DataRules(day=today), ModelIdentity(), False
    if checkpoint is not None:
        earlier = checkpoint.state.get("identity", {}).get("model", earlier)
        changes = Changes(checkpoint, checkpoints.settings)
        if has_lost_start := ranks.on_first(partial(_has_lost_start, config, changes)):
            config = without_start(config, checkpoint)
        rules = recorded_rules(checkpoint, today)
        is_named = checkpoints.named is not None
        if not ranks.on_first(partial(_keeps_rules, config, checkpoint, changes, rules, is_named)):
            rules = DataRules(day=rules.day)
    choice, no_graph = checkpoint.state.get("search") if checkpoint else None, no_graph or recorded_cause(checkpoint)
    engine = TrainEngine(config, world, rules=rules, earlier=choice, no_graph=no_graph)
    model = identify_model(engine, ranks, earlier)
    # A builder that draws from a generator of its own, unseeded, never gives the same weights twice.
    if differences.built_differs(earlier, model) and not _builds_alike(engine, checkpoints, model):
        model["built"] = None
    if has_lost_start:
        del model["init_from"]
    identity = {"model": model, **_identify_data(engine, ranks), "classes": list(engine.data.info.class_names or ())}
    if config.data.tokenizer == "char":  # the only one that follows from the data
        identity["vocabulary"] = ranks.on_first(partial(vocabulary, engine.data))
    if checkpoint is None:
        return engine, Start(identity, engine.loader.total_steps())
    warn_of_unused_state(engine, checkpoint)
    resume = _Resume(engine, checkpoints, checkpoint, identity)
    # Every rank reads its own stream, so all look for the position at once.
    has_position = not ranks.on_first(resume.data_differences) and all(ranks.on_all(resume.finds_position))
    fields = ranks.on_first(lambda: vars(resume.start(has_position)))
    return engine, replace(Start(**fields), checkpoint=checkpoint)


def _identify_data(engine: TrainEngine, ranks: Ranks) -> dict[str, Any]:
    """Each node reads its own copy. If they differed, one stage's inputs would meet the labels of other samples."""
    config, leads_node = engine.config, engine.world.rank % engine.world.local_size == 0

    def read() -> dict[str, Any]:
        files = differences.data_files(config) if leads_node else {}
        return {"data": identify(engine.data, config.data), "files": files}

    # Without a fork the samples are read in the rank, and a generator of the dataset's must advance alike on all.
    everyone = ranks.on_all(read if leads_node or not config.data.prefetch else dict)
    for rank, theirs in enumerate(everyone):
        if lines := theirs and differences.of_copies(everyone[0], theirs):
            raise RefusedError(f"Ranks 0 and {rank} differ in {' and '.join(lines)}. Give every node the same data.")
    return everyone[0]


def _has_lost_start(config: Config, changes: Changes) -> bool:
    """Whether train.init_from is the checkpoint's own and is gone. The checkpoint may have all the weights."""
    path = config.train.init_from
    return path is not None and not changes.lines("train.init_from") and not os.path.exists(os.path.expanduser(path))


def _builds_alike(engine: TrainEngine, checkpoints: Checkpoints, model: ModelIdentity) -> bool:
    again = build_model(engine.config.model, engine.config.train, engine.data.info)
    return built_weights(engine, checkpoints.ranks, again) == model["built"]


def differing_tensors(engine: TrainEngine, checkpoint: Checkpoint) -> list[str]:
    shapes = {spec.whole_name(name): spec.shape for name, spec in engine.store.param_specs.items()}
    return differences.of_tensors(checkpoint, {at: shapes[at] for at in shapes if at not in engine.model.frozen_values})


def vocabulary(data: Data) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        data.save_tokenizer(folder)
        return differences.vocabulary_in(Path(folder))


def record_rules(rules: DataRules) -> dict[str, Any]:
    """How the run makes its samples, for a checkpoint's state."""
    length = {"data_seq_len": rules.old_seq_len} if rules.version == 1 else {}
    return {"data_version": rules.version, "data_day": rules.day.isoformat(), **length}


def recorded_rules(checkpoint: Checkpoint, today: date) -> DataRules:
    state, settings = checkpoint.state, checkpoint.index.settings
    if (version := state.get("data_version", 1)) not in (1, VERSION):
        if settings["data.kind"] != "custom":  # a user's dataset makes its own samples
            raise RefusedError(
                f"{checkpoint.path} made its samples by version {version} of the data rules, which this release of "
                f"pipetrain does not have. Use the one that wrote it. To go on from its weights, {_FROM_WEIGHTS}."
            )
        version = VERSION
    rules = DataRules(version, date.fromisoformat(state.get("data_day", today.isoformat())))
    length = state.get("data_seq_len", settings.get("data.seq_len"))
    return replace(rules, old_seq_len=length) if isinstance(length, int) else rules


def record_cause(engine: TrainEngine) -> KnownCause | None:
    """For a checkpoint's state."""
    return KnownCause(conceal(engine.plan.no_graph), engine.data.unusual) if engine.plan.no_graph else None


def recorded_cause(checkpoint: Checkpoint | None) -> KnownCause | None:
    """Why what goes on from it needs eager stages. The first batch may not show that."""
    if checkpoint and (record := checkpoint.state.get("no_graph")):
        return KnownCause(*record)
    names = checkpoint and _python_state(checkpoint)
    return KnownCause(f"the checkpoint holds the model's Python state in {names}") if names else None


def warn_of_unused_state(engine: TrainEngine, checkpoint: Checkpoint) -> None:
    if engine.plan.capture == "graph" and engine.world.rank == 0 and (names := _python_state(checkpoint)):
        run_folder.notice(f"Warning: pipeline.capture=graph does not restore the checkpoint's Python state in {names}.")


def _python_state(checkpoint: Checkpoint) -> str:
    """The names of what the model had changed in eager stages."""
    return some(saved_names(checkpoint.read(STATE_JSON).numpy().tobytes())) if STATE_JSON in checkpoint.tensors else ""


def _keeps_rules(config: Config, checkpoint: Checkpoint, changes: Changes, rules: DataRules, named: bool) -> bool:
    """Whether the checkpoint's rules apply. They do unless the run goes on with other data."""
    if rules.version == VERSION or not named:
        return True
    before, now = checkpoint.state.get("identity", {}).get("data"), {}
    if before is not None:
        try:
            now = identify(build_job(config, rules)[0], config.data)
        except RefusedError:  # the old rules took the checkpoint's data, so this is not it
            return False
    return not differences.of_data(before, now, changes)


def changed_training(changes: Changes) -> list[str]:
    """The changed settings that a run may not have unless it takes another step."""

    def is_harmless(key: str) -> bool:
        return key in _DECIDE_NOTHING or (key == "train.init_from" and key in changes.now)

    return changes.lines(*_DECIDE_THE_RESULT, unless=is_harmless)


class _Resume:
    def __init__(
        self, engine: TrainEngine, checkpoints: Checkpoints, checkpoint: Checkpoint, identity: dict[str, Any]
    ) -> None:
        self._engine, self._checkpoint, self._identity = engine, checkpoint, identity
        self._named = checkpoints.named is not None
        self._changes = Changes(checkpoint, checkpoints.settings)
        self._before = checkpoint.state.get("identity", {})

    def data_differences(self) -> list[str]:
        data = differences.of_data(self._before.get("data"), self._identity["data"], self._changes)
        data += differences.of_data_files(self._before, self._identity)
        if self._engine.rules.version != recorded_rules(self._checkpoint, self._engine.rules.day).version:
            data = data or ["the training samples"]
        return data

    def finds_position(self) -> bool:
        """A stream is not read for a run that has no step left."""
        loader, saved, step = self._engine.loader, self._loader_state(), self._checkpoint.step
        total = loader.total_steps(step, saved)
        return ("stream" in saved and total is not None and total <= step) or loader.can_load(saved)

    def start(self, has_position: bool) -> Start:
        engine, checkpoint, changes = self._engine, self._checkpoint, self._changes
        config, step, loader, saved = engine.config, checkpoint.step, engine.loader, self._loader_state()
        before, now = self._before.get("model", {}), self._identity["model"]
        self._check_state_fits()
        model = differences.of_model(before, now, changes)
        data = self.data_differences()
        if not (data or has_position):
            data = ["the samples where the stream stopped" if "stream" in saved else "the number of training samples"]
        self._check_classes(is_other_data=bool(data))
        # The digest of a built-in source is of its samples before they are collated.
        collate = changes.lines("data.collate.") if engine.data.digest else []
        if not self._named and (model or data or collate):
            kinds = " and ".join(["model"] * bool(model) + ["data"] * bool(data or collate))
            raise self._refusal(
                f"This run's {kinds} and that of {checkpoint.path} differ in",
                [*model, *data, *(changes.lines("data.") if data else collate)],
                "Start afresh in another folder with hydra.run.dir. To go on from these weights all the same, add "
                f"checkpoint.resume={checkpoint.path} there.",
            )
        self._check_vocabulary(is_other_data=bool(data))
        notices = self._changed_settings()
        if model:
            notices.append(f"The weights are the checkpoint's, though its model differs in: {'; '.join(model)}.")
        schedule_start = checkpoint.state.get("schedule_start", 0)
        if data:
            # `steps` and `total_steps` are step numbers, and speak of a schedule over all the data.
            goes_on = config.train.steps is not None or (config.lr_schedule.total_steps or 0) > step
            schedule_start = schedule_start if goes_on else step
            notices.append(
                f"The data is not the checkpoint's, so epochs count from its start, at step {step + 1}. "
                f"The rate schedule {'goes on' if goes_on else 'begins again'}."
            )
        else:
            loader.load_state_dict(saved)
        if loader.finishes_other_order:
            notices.append("The epoch that has begun ends in its own order. The new order starts with the next.")
        total = loader.total_steps(step)
        if total is not None and total <= step:
            self._check_nothing_is_passed_off([*model, *data, *collate], is_past=total < step)
            total = step
        if "init_from" in before and before["init_from"] and not now.get("init_from"):
            now["init_from"] = before["init_from"]
        position, is_same = loader.state_dict(), not (model or data or collate)
        return Start(self._identity, total, None, step, position, schedule_start, tuple(notices), is_same)

    def _loader_state(self) -> dict[str, Any]:
        """Format 1 has the epoch's order only among its settings."""
        settings = self._checkpoint.index.settings
        return {"order": [settings["train.seed"], settings["data.shuffle"]], **self._checkpoint.state["position"]}

    def _check_state_fits(self) -> None:
        """These are refused however the checkpoint was chosen."""
        engine, checkpoint, changes, model = self._engine, self._checkpoint, self._changes, self._engine.model
        lines = differing_tensors(engine, checkpoint)
        if lines:
            lines += changes.lines("model.", "data.")
        elif has_adapters(engine.model.module):  # they would be saved for a base that they were not trained on
            lines = differences.of_pretrained(self._before.get("model", {}), self._identity["model"], changes)
        if lines:
            advice = "Resume with the model that wrote it, or start afresh in another folder with hydra.run.dir."
            raise self._refusal(f"The checkpoint {checkpoint.path} is of a different model", lines, advice)
        check_shared_weights(model, checkpoint)
        for name in differences.of_frozen_models(self._before.get("model", {}), self._identity["model"]):
            if model.frozen[name].is_copy:
                raise RefusedError(
                    f"The objective's {name} is the model as it starts, but {checkpoint.path} was not trained against "
                    "the weights that this model starts from. Give the starting weights of that run again, or name "
                    f"the {name}. To begin from the checkpoint's weights, {_FROM_WEIGHTS}."
                )
        saved, optimizer = checkpoint.state["optimizer"], engine.config.optim.target["_target_"]
        if saved != optimizer:
            raise RefusedError(
                f"{checkpoint.path} holds the state of {saved}, but optim is {optimizer}. "
                f"To start again from its weights, {_FROM_WEIGHTS}."
            )

    def _check_classes(self, *, is_other_data: bool) -> None:
        before, now = differences.classes_of(self._checkpoint), self._identity["classes"]
        lines = differences.of_classes(before or (), now)
        if before is None and now and is_other_data and self._named:
            lines = ["the checkpoint is too old to say what its classes were"]
        if lines:
            raise self._refusal(
                f"The classes would not keep the meaning that they have in {self._checkpoint.path}",
                lines,
                "Give the data its earlier labels, or start afresh in another folder with hydra.run.dir. "
                f"To teach these weights other classes, {_FROM_WEIGHTS}.",
            )

    def _check_vocabulary(self, *, is_other_data: bool) -> None:
        now = self._identity.get("vocabulary")
        before = now and differences.vocabulary_of(self._checkpoint)
        if now and now != before and (before or is_other_data):
            raise RefusedError(
                f"data.tokenizer=char gives this data's characters other ids than they have in {self._checkpoint.path}."
                " Set data.tokenizer to that run's model/ folder, or to the folder that `pipetrain export` makes of it."
            )

    def _check_nothing_is_passed_off(self, lines: list[str], *, is_past: bool) -> None:
        changes, step = self._changes, self._checkpoint.step
        lines += changed_training(changes)
        lines += changes.lines("train.steps", "train.epochs") if is_past else []
        if lines:
            raise self._refusal(
                f"No step is left to take after the {step} of {self._checkpoint.path}, which was not trained as this "
                "run would say. It differs in",
                lines,
                f"To train further, raise train.epochs, or set train.steps above {step}: it counts the checkpoint's "
                "steps too. To train anew, choose another folder with hydra.run.dir.",
            )

    def _changed_settings(self) -> list[str]:
        """Unless the launcher has told them, as it does when it replaces the .hydra/ that the checkpoint goes with."""
        world, run = self._engine.world, self._checkpoint.index.run
        last = run_folder.last_run(world.run_dir).config
        is_last_runs = last == run.config or (run.id is None and not self._named)
        was_told = is_last_runs and last not in (None, run_folder.config_digest(world.run_dir))
        lines = [] if was_told else self._changes.lines("")
        return [f"Settings that differ from the checkpoint's: {'; '.join(lines)}."] if lines else []

    @staticmethod
    def _refusal(headline: str, lines: list[str], advice: str) -> RefusedError:
        return RefusedError("\n  ".join([f"{headline}:", *dict.fromkeys(lines)]) + f"\n{advice}")

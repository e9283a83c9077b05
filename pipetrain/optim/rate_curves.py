"""The bundled schedules, each a function of the step."""

import math

from pipetrain.config.schema import LrScheduleConfig
from pipetrain.utils.errors import RefusedError

_WITHOUT_DECAY = ("constant", "deepspeed_warmup")


def rate(schedule: LrScheduleConfig, peak: float, step: int, total_steps: int | None) -> float:
    """The rate of `step`, counted from 1, in a run of `total_steps`. Refuses a run that would end at a rate of 0."""
    if total_steps is None and not schedule.total_steps and schedule.warmup_ratio:
        raise RefusedError(
            "lr_schedule.warmup_ratio is a share of the run's steps, but data.train is a stream of unknown length. "
            "Set train.steps or data.max_samples, or use lr_schedule.warmup_steps."
        )
    if total_steps is None and not schedule.total_steps and schedule.kind not in _WITHOUT_DECAY:
        raise RefusedError(
            f"lr_schedule={schedule.kind} decays to the run's last step, but data.train is a stream of unknown length. "
            "Set train.steps, data.max_samples or lr_schedule.total_steps, or use lr_schedule=constant."
        )
    end = "the stream ends" if total_steps is None else f"the run's {total_steps} steps are over"
    total_steps = step if total_steps is None else total_steps
    total = schedule.total_steps or total_steps
    if schedule.kind.startswith("deepspeed_"):
        return _deepspeed_rate(schedule, peak, step, total)
    if peak and not _own_rate(schedule, peak, total_steps, total):
        raise RefusedError(
            f"lr_schedule.total_steps={total} brings the rate to 0 before {end}, so "
            "the rest would learn nothing. Raise it, set it to null, or set lr_schedule.min_lr above 0."
        )
    return _own_rate(schedule, peak, step, total)


def _warmup_steps(schedule: LrScheduleConfig, total: int) -> int:
    return math.ceil(total * schedule.warmup_ratio) if schedule.warmup_ratio else schedule.warmup_steps


def _own_rate(schedule: LrScheduleConfig, peak: float, step: int, total: int) -> float:
    warmup = _warmup_steps(schedule, total)
    if step <= warmup:
        return peak * step / warmup
    before = max(warmup, total - max(1, round(total * schedule.decay_ratio))) if schedule.kind == "wsd" else warmup
    if schedule.kind == "constant" or step <= before:
        return peak
    progress = min(1.0, (step - 1 - before) / max(1, total - before))
    return _between(schedule.min_lr, peak, _half_cosine(progress) if schedule.kind == "cosine" else 1 - progress)


def _deepspeed_rate(schedule: LrScheduleConfig, peak: float, step: int, total: int) -> float:
    # DeepSpeed's counter starts at -1 and advances after each update, so its first two steps take the lowest rate.
    counter = step - 2
    warmup = max(2, _warmup_steps(schedule, total))
    cosine = schedule.kind == "deepspeed_cosine"
    if counter < 0:
        return 0.0 if cosine else schedule.min_lr
    if counter < warmup:
        share = math.log(counter + 1) / math.log(warmup) if schedule.warmup_type == "log" else counter / warmup
        return _between(peak * schedule.warmup_min_ratio if cosine else schedule.min_lr, peak, share)
    span = max(1, total - warmup)
    if cosine:
        return _between(peak * schedule.cos_min_ratio, peak, _half_cosine(min(1.0, (counter - warmup + 1) / span)))
    if schedule.kind == "deepspeed_decay":
        return _between(schedule.min_lr, peak, max(0.0, (total - counter) / span))
    return peak


def _between(low: float, high: float, share: float) -> float:
    return low + (high - low) * share


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2

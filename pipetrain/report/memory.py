"""Whether a plan is predicted to fit its devices."""

from pipetrain.ir.plan import Plan
from pipetrain.schedule import predict
from pipetrain.utils.formatting import ranges, size


def fits(plan: Plan) -> bool:
    return max(predict(plan).peak_bytes) <= plan.memory_limit


def memory_warning(plan: Plan) -> str | None:
    """None if every rank should fit; else which do not, and what fills the worst."""
    prediction = predict(plan)
    over = [rank for rank, peak in enumerate(prediction.peak_bytes) if peak > plan.memory_limit]
    if not over:
        return None
    worst = max(over, key=prediction.peak_bytes.__getitem__)
    memory = prediction.memory[worst]
    others = f" In all, ranks {ranges(over)} do not fit." if len(over) > 1 else ""
    return (
        f"Pipeline rank {worst} is predicted to need {size(memory.total)} but has {size(plan.memory_limit)}: "
        f"weights {size(memory.weights)}, gradients {size(memory.gradients)}, "
        f"optimizer state {size(memory.optimizer)}, activations {size(memory.activations + memory.working)}.{others}"
    )

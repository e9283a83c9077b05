"""How eager stages hold each parameter and buffer."""

from collections.abc import Collection, Mapping, Sequence

from torch import nn

from pipetrain.compiler.eager.placement import Placement
from pipetrain.compiler.eager.probe import Probed
from pipetrain.ir.nf4 import Nf4
from pipetrain.ir.program import ParamSpec, ParamSpecs
from pipetrain.models.parameter_globs import ParameterGlobs
from pipetrain.objectives.objective import Objective

_COPIED_BUFFER_BYTES = 1 << 20


def shared_parameters(objective: Objective, globs: Sequence[str]) -> Collection[str]:
    if not globs:
        return ()
    (matcher := ParameterGlobs(objective.module)).check("pipeline.shared", globs)
    matched = set(matcher.matches(globs))
    return {name for name, parameter in objective.module.named_parameters() if parameter in matched}


def find_param_specs(
    objective: Objective, placement: Placement, probed: Probed, count: int, quantized: Mapping[str, Nf4]
) -> ParamSpecs:
    specs, training = ParamSpecs({}, {}), probed.calls[0].training
    for name, parameter in objective.module.named_parameters():
        dtype, is_trained = objective.precision.dtype_of(parameter), parameter.requires_grad and training
        has_master = is_trained and dtype != parameter.dtype and parameter.numel() > 0
        stages = placement.parameters[name]
        shape, nf4 = tuple(parameter.shape), quantized.get(name)
        specs.parameters[name] = ParamSpec(shape, dtype, stages, is_trained, nf4=nf4, has_master=has_master)
    changing = _changing_buffers(objective.module, probed)
    for name, buffer in objective.module.named_buffers():
        changes, users = name in changing, placement.buffers[name]
        is_placed = len(users) == 1 and (changes or buffer.nbytes > _COPIED_BUFFER_BYTES)
        is_placed &= name.rpartition(".")[2] not in probed.state.spec.backward_reads  # which the probe does not run
        specs.buffers[name] = ParamSpec(
            tuple(buffer.shape), buffer.dtype, tuple(users if is_placed else range(count)), changes
        )
    return specs


def _changing_buffers(module: nn.Module, probed: Probed) -> set[str]:
    """One that no call has reached changes if it is a norm's, or if it does in another module of its class."""
    members = dict(module.named_modules())
    reached = {name for path in probed.paths for unit in path.units for name in unit.buffers}
    owners = {name: members[name.rpartition(".")[0]] for name, _ in module.named_buffers()}
    kinds = {(type(owners[name]), name.rpartition(".")[2]) for name in probed.changed_buffers}

    def would_change(name: str) -> bool:
        owner = owners[name]
        is_tracked = getattr(owner, "track_running_stats", False) and owner.training and probed.calls[0].training
        return is_tracked or (type(owner), name.rpartition(".")[2]) in kinds

    return {*probed.changed_buffers, *filter(would_change, owners.keys() - reached)}

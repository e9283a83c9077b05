"""What an objective needs of the other settings."""

from pipetrain.config.schema import Config
from pipetrain.config.typed import SettingError


def check_objective(config: Config) -> None:
    objective, data = config.objective, config.data.kind
    if objective.kind == "distill" and not objective.teacher:
        raise SettingError("objective.teacher", "none is given. Set a hub name, a folder or a `_target_`.")
    if objective.kind == "dpo" and data not in ("preference", "custom"):
        raise SettingError("objective", f"dpo trains on pairs, which data={data} does not give. Set data=preference.")
    if data == "preference" and objective.kind not in ("dpo", "custom"):
        problem = f"objective={objective.kind} would learn the rejected answers too. Set objective=dpo."
        raise SettingError("data", f"it is preference, but {problem}")
    if objective.kind in ("dpo", "custom"):
        for key, value in (("loss._target_", config.loss.target), ("log.outputs", config.log.outputs)):
            if value:
                raise SettingError(key, "the objective computes the loss and what is recorded itself. Remove this key.")

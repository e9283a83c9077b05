"""What a step is planned for: the hardware, the mesh and the user's settings."""

from collections.abc import Callable
from dataclasses import dataclass

from pipetrain.compiler.cost.cost_model import ESTIMATES, CostModel
from pipetrain.config import schema
from pipetrain.ir.graph import StepGraph
from pipetrain.ir.mesh import Mesh


@dataclass(frozen=True)
class Hardware:
    device: str  # "cpu" or "cuda"
    profiler: Callable[[StepGraph], CostModel] | None = None  # times a graph's ops; otherwise they are estimated

    @property
    def estimate(self) -> CostModel:
        return ESTIMATES[self.device]


@dataclass(frozen=True)
class PlanSettings:
    """The sections of the config that planning reads. The degrees come from the `Mesh`, never from `mesh` here."""

    mesh: schema.MeshConfig
    pipeline: schema.PipelineConfig
    cuda_graph: schema.CudaGraphConfig
    compile: schema.CompileConfig
    optim: schema.OptimConfig
    train: schema.TrainConfig
    deepspeed: schema.DeepSpeedConfig
    state_ratio: float  # the size of the optimizer's state over that of the weights


@dataclass(frozen=True)
class PlanContext:
    hardware: Hardware
    mesh: Mesh
    settings: PlanSettings

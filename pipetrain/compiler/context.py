"""What a step is planned for: the hardware, the mesh and the user's settings."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from pipetrain.compiler.cost.cost_model import ESTIMATES, CostModel
from pipetrain.config import schema
from pipetrain.ir.graph import StepGraph
from pipetrain.ir.mesh import Mesh
from pipetrain.ir.nf4 import Nf4
from pipetrain.ir.program import ParamSpecs


@dataclass(frozen=True)
class Hardware:
    device: str  # "cpu" or "cuda"
    profiler: Callable[[StepGraph], CostModel] | None = None  # times a graph's ops; otherwise they are estimated
    memory: float = math.inf  # the bytes that a plan may use on each device
    tf32: bool = False

    @property
    def estimate(self) -> CostModel:
        model = ESTIMATES[self.device]
        return replace(model, flops=model.half_flops / 2) if self.tf32 and self.device == "cuda" else model


@dataclass(frozen=True)
class PlanSettings:
    """The sections of the config that planning reads. The degrees come from the `Mesh`, never from `mesh` here."""

    mesh: schema.MeshConfig
    pipeline: schema.PipelineConfig
    amp: schema.AmpConfig
    cuda_graph: schema.CudaGraphConfig
    compile: schema.CompileConfig
    optim: schema.OptimConfig
    train: schema.TrainConfig
    deepspeed: schema.DeepSpeedConfig
    state_ratio: float  # the size of the optimizer's state over that of the weights
    quantized: Mapping[str, Nf4] = field(default_factory=dict)


@dataclass(frozen=True)
class PlanContext:
    hardware: Hardware
    mesh: Mesh
    settings: PlanSettings
    param_specs: ParamSpecs | None = None  # for a later graph, what the first one decided

"""What a step is planned for: the hardware, the mesh and the user's settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from pipetrain.compiler.cost.cost_model import CostModel
from pipetrain.compiler.cost.gpu import GpuCostModel
from pipetrain.config import schema
from pipetrain.config.metric_names import Asked
from pipetrain.ir.graph import StepGraph
from pipetrain.ir.hardware import Hardware
from pipetrain.ir.mesh import Mesh
from pipetrain.ir.nf4 import Nf4
from pipetrain.ir.program import ParamSpecs

Profiling = Callable[[StepGraph, CostModel], CostModel]  # times a graph's ops, and estimates what it cannot time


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
    packing: bool = False
    metrics: Asked = field(default_factory=dict)
    predicts: bool = False
    predicted: frozenset[str] | None = None  # what is known to have a row for each sample; see passes/fetch.py


@dataclass(frozen=True)
class PlanContext:
    hardware: Hardware
    mesh: Mesh
    settings: PlanSettings
    param_specs: ParamSpecs | None = None  # for a later graph, what the first one decided
    leaves_out: frozenset[str] | None = None  # for a later graph, which of `counted_rows` and `skip_padding` to try

    @cached_property
    def estimate(self) -> CostModel:
        if self.hardware.device == "cpu":
            return CostModel(self.hardware, self.mesh)
        settings = self.settings
        switches = {"compiled": settings.compile.enabled, "graphs": settings.cuda_graph.enabled}
        return GpuCostModel(self.hardware, self.mesh, tf32=settings.amp.tf32, **switches)

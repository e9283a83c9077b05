"""Every setting, with its type, range and default. A `Config` is plain, picklable data."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt

from pipetrain.config import limits

Target = dict[str, Any]  # `_target_` and its arguments
Count = Annotated[int, Ge(1)]
Natural = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
Rate = Annotated[float, Ge(1e-6)]  # that a size is divided by
NonNegative = Annotated[float, Ge(0)]
Fraction = Annotated[NonNegative, Lt(1)]
RateCurve = Literal[
    "constant", "cosine", "linear", "wsd", "deepspeed_warmup", "deepspeed_decay", "deepspeed_cosine", "custom"
]
Task = Literal[
    "causal_lm",
    "masked_lm",
    "seq2seq",
    "text_classification",
    "token_classification",
    "regression",
    "multi_label",
    "image_classification",
]
SearchKey = Literal[
    "mesh.pp", "mesh.dp", "mesh.tp", "mesh.zero", "pipeline.schedule", "pipeline.chunks", "pipeline.recompute"
]


@dataclass
class MeshConfig:
    pp: Annotated[Count, Le(limits.PIPELINE_STAGES)] | Literal["auto"] = "auto"
    dp: Count = 1
    tp: Count = 1
    zero: Literal[0, 1, 2, 3] = 0
    keep_gathered: Literal["auto"] | bool = "auto"
    sequence_parallel: bool = True
    placements: Literal["auto"] | dict[str, str] = "auto"
    bucket_mb: Positive = 64
    search: bool | list[SearchKey] = False  # the keys that the planner picks; loading turns true into those not set


@dataclass
class PipelineConfig:
    schedule: str = "1f1b"  # auto, or one of schedule/orders.py
    chunks: Count | None = None
    split: Literal["auto"] | list[str] = "auto"
    cost_model: Literal["estimate", "profile"] = "estimate"
    activation_ratio: Positive = 1.0
    recompute: Literal["none", "selective", "full", "auto", "fastest"] = "none"
    disabled_passes: list[str] = field(default_factory=list)
    capture: Literal["auto", "graph", "eager"] = "auto"
    shared: list[str] = field(default_factory=list)  # globs of the parameters that every eager stage holds
    cache: bool = True  # keeps captured graphs and plans for later starts

    @property
    def recomputes_to_fit(self) -> bool:
        return self.recompute in ("auto", "fastest")

    @property
    def least_recompute(self) -> str:
        """The mode of every block, whatever the memory."""
        return "none" if self.recomputes_to_fit else self.recompute


@dataclass
class AmpConfig:
    kind: Literal["fp32", "bf16", "fp16"] = "fp32"
    level: Literal["O1", "O2"] = "O1"
    tf32: bool = False
    init_scale: Positive = 65536.0
    growth_interval: Count = 2000
    growth_factor: Annotated[float, Ge(1)] = 2.0
    backoff_factor: Annotated[Positive, Le(1)] = 0.5
    hysteresis: Count = 1
    min_scale: Positive = 1.0
    keep_fp32: list[str] = field(default_factory=list)


@dataclass
class HardwareConfig:
    """What is null is detected, or follows from the launch."""

    gpu: str | None = None  # the card to plan for; null for this machine's own devices
    device_memory_gib: Positive | None = None  # all that the card has
    memory_gib: Positive | None = None  # what a plan may use of it
    tflops: Rate | None = None  # the peak of dense bf16 matmuls
    matmul_efficiency: Annotated[Rate, Le(1)] | None = None  # the share of that peak which large ones sustain
    fp32_tflops: Rate | None = None
    memory_gb_per_s: Rate | None = None
    multiprocessors: Count | None = None
    link_gb_per_s: Rate | None = None  # of each device, one way, inside a node
    network_gb_per_s: Rate | None = None  # the same between nodes
    devices: Annotated[Count, Le(limits.DEVICES)] | None = None
    devices_per_node: Count | None = None


@dataclass
class CudaGraphConfig:
    enabled: bool = False
    warmup_steps: Count = 3
    blacklist: list[str] = field(default_factory=list)
    max_shapes: Count = 4


@dataclass
class CompileConfig:
    enabled: bool = False


@dataclass
class LoraConfig:
    rank: Count | None = None
    alpha: Positive | None = None
    targets: list[str] | str | None = None
    dropout: Fraction | None = None
    options: dict[str, Any] = field(default_factory=dict)  # the other keys under `model.lora`, for peft


@dataclass
class ModelConfig:
    """`kind` is "hf", or "custom" with `target` holding the user's `model._target_` and its arguments."""

    kind: Literal["hf", "custom"] = "hf"
    target: Target | None = None
    name: str | None = None
    revision: str | None = None
    pretrained: bool = True
    task: Task = "causal_lm"
    config: dict[str, Any] = field(default_factory=dict)  # overrides the named model's; with `model_type`, stands alone
    trust_remote_code: bool = False
    lora: LoraConfig = field(default_factory=LoraConfig)
    quantize: Literal["nf4"] | None = None


@dataclass
class LossConfig:
    target: Target | None = None  # the user's `loss._target_` and its arguments
    target_key: str = "labels"


@dataclass
class ObjectiveConfig:
    """`kind` is "custom" with `target` holding the user's `objective._target_` and its arguments."""

    kind: Literal["model", "dpo", "distill", "custom"] = "model"
    target: Target | None = None
    beta: Positive = 0.1
    reference: str | None = None  # null: the starting weights
    teacher: str | Target | None = None
    temperature: Positive = 1.0
    alpha: Annotated[NonNegative, Le(1)] = 0.5


@dataclass
class TemplateConfig:
    prompt: str | None = None  # null: the record's own column
    response: str | None = None


@dataclass
class SourceConfig:
    """One part of a mixture."""

    path: str | list[str]
    weight: Positive = 1.0
    columns: dict[str, str | list[str]] | None = None  # these two replace those of `data`
    template: TemplateConfig | None = None


@dataclass
class DataConfig:
    """`kind` is "custom" when `train` names the user's own dataset."""

    kind: str = "text"  # a module of data/sources/
    path: str | list[str] | None = None
    sources: list[SourceConfig] | None = None
    eval_path: str | list[str] | None = None
    split: str | None = None  # of a hub data set
    subset: str | None = None
    max_samples: Count | None = None
    seq_len: Count | None = None  # null: records stay whole, and running text is cut into 128 tokens
    eval_fraction: Fraction = 0.05
    columns: dict[str, str | list[str]] = field(default_factory=dict)
    template: TemplateConfig | None = None
    chat_template: str | None = None
    train_on_prompts: bool = False
    packing: bool = False
    tokenizer: str = "auto"
    train: Target | None = None
    eval: Target | None = None
    collate: Target | None = None
    shuffle: bool = True
    prefetch: bool = True  # false loads in the rank's own thread, for a dataset that cannot be used after a fork
    encoding: str = "auto"  # of text files without a byte-order mark
    token_dtype: Literal["auto", "uint8", "uint16", "int32", "uint32", "int64"] = "auto"  # of .bin files
    image_size: Count | None = None  # null: the model's


@dataclass
class OptimConfig:
    """`target` is the constructor and all the user's keys under `optim`; it holds `lr` unless `kind` is "custom"."""

    kind: Literal["adamw", "sgd", "custom"] = "adamw"
    target: Target = field(default_factory=lambda: {"_target_": "torch.optim.AdamW", "lr": 1e-4, "weight_decay": 0.01})


@dataclass
class LrScheduleConfig:
    """`kind` is "custom" with `target` holding the user's `lr_schedule._target_` and its arguments."""

    kind: RateCurve = "constant"
    target: Target | None = None
    warmup_steps: Natural = 0
    warmup_ratio: Annotated[NonNegative, Le(1)] | None = None  # of the schedule's steps, in place of `warmup_steps`
    decay_ratio: Annotated[Positive, Le(1)] = 0.1  # the share of them in which wsd decays
    min_lr: NonNegative = 0.0
    total_steps: Count | None = None  # where the decay ends; the run's last step unless set
    # Only the deepspeed_* kinds have these, under DeepSpeed's names.
    warmup_type: Literal["log", "linear"] = "log"
    warmup_min_ratio: Annotated[NonNegative, Le(1)] = 0.0
    cos_min_ratio: Annotated[NonNegative, Le(1)] = 1e-4


@dataclass
class TrainConfig:
    steps: Count | None = None
    epochs: Count | None = None  # with neither set, one epoch
    batch_size: Count = 16
    microbatch_size: Count | Literal["auto"] = 2
    seed: Annotated[Natural, Le(2**63 - 1)] = 0
    clip_norm: float | None = 1.0
    decay: Literal["all", "matrices"] = "all"
    groups: list[dict[str, Any]] = field(default_factory=list)  # each has `match`, and keys of the optimizer
    freeze: list[str] = field(default_factory=list)
    loss_weight: str = "auto"
    group_by_length: Literal["auto"] | bool = "auto"
    init_from: str | None = None
    eval_every: Count | None = None
    patience: Count | None = None
    callbacks: list[Target] = field(default_factory=list)
    engine: Literal["native", "deepspeed"] = "native"

    @property
    def microbatch_samples(self) -> int:
        """The planner replaces `auto` by its choice, which it makes from 1 upwards."""
        return 1 if self.microbatch_size == "auto" else self.microbatch_size


@dataclass
class DeepSpeedConfig:
    config: str | None = None
    offload_optimizer: bool = False


@dataclass
class LogConfig:
    outputs: list[str] = field(default_factory=list)
    metrics: list[str] | dict[str, str | Target] = field(default_factory=list)
    tensorboard: bool = False
    wandb: dict[str, Any] | bool | None = None
    mlflow: dict[str, Any] | bool | None = None
    loggers: list[Target] = field(default_factory=list)
    plan: Literal["short", "full"] = "short"  # what `pipetrain plan` prints
    trace_steps: list[Count] = field(default_factory=list)


@dataclass
class CheckpointConfig:
    every: Count | None = 500
    keep: Count = 2
    resume: str = "auto"
    best: str | None = None
    best_mode: Literal["auto", "min", "max"] = "auto"


@dataclass
class ExportConfig:
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    merge_lora: bool = False
    frozen: bool = True
    module: str | None = None
    shard_gb: Positive | None = None


@dataclass
class LaunchConfig:
    device: Literal["auto", "cpu", "cuda"] = "auto"
    backend: Literal["auto", "gloo", "nccl"] = "auto"
    timeout: Annotated[Positive, Le(10**9)] = 600
    nodes: Count = 1
    node_rank: Natural = 0
    address: str | None = None
    max_restarts: Natural = 0
    blocking: bool = False  # wait after every message and collective: slow, but exposes any ordering fault


@dataclass
class SimulateConfig:
    microbatches: Annotated[Count, Le(limits.MICROBATCHES)] = 8
    costs: list[NonNegative] = field(default_factory=lambda: [1.0, 1.0, 1.0])
    latency: NonNegative = 0.0
    weight_memory: NonNegative = 0.5


@dataclass
class FromEnvironment:
    """What loading took from environment variables, so that a record can refer to it and a message can hide it."""

    variables: dict[str, str] = field(default_factory=dict)
    references: dict[tuple[str, ...], tuple[str, Any]] = field(default_factory=dict)  # key -> as written, and the value


@dataclass
class Config:
    mesh: MeshConfig = field(default_factory=MeshConfig)
    pipeline: PipelineConfig = field(default_factory=PipelineConfig)
    amp: AmpConfig = field(default_factory=AmpConfig)
    hardware: HardwareConfig = field(default_factory=HardwareConfig)
    cuda_graph: CudaGraphConfig = field(default_factory=CudaGraphConfig)
    compile: CompileConfig = field(default_factory=CompileConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    data: DataConfig = field(default_factory=DataConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    lr_schedule: LrScheduleConfig = field(default_factory=LrScheduleConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    deepspeed: DeepSpeedConfig = field(default_factory=DeepSpeedConfig)
    log: LogConfig = field(default_factory=LogConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    launch: LaunchConfig = field(default_factory=LaunchConfig)
    simulate: SimulateConfig = field(default_factory=SimulateConfig)
    import_paths: list[str] = field(default_factory=list)  # loading adds the recipe's folder and the working one
    from_environment: FromEnvironment = field(default_factory=FromEnvironment, compare=False, repr=False)  # no key

"""What a run amounts to beside its devices' time and memory: its length, and its disk and host memory."""

from pipetrain.compiler.compile import CompiledStep
from pipetrain.config.schema import Config
from pipetrain.data import Data
from pipetrain.data.loader import Loader
from pipetrain.ir.mesh import Mesh
from pipetrain.ir.plan import RunSize
from pipetrain.models import Model
from pipetrain.models.hf.modules import has_adapters
from pipetrain.schedule import predict

_RANK_BYTES = {"cpu": 1 << 29, "cuda": 3 << 30}  # Python, torch, the plan, and CUDA's libraries


def run_size(config: Config, data: Data, model: Model, compiled: CompiledStep) -> RunSize:
    hardware, settings, example = compiled.context.hardware, compiled.context.settings, compiled.example
    whole, specs = Mesh({}), compiled.param_specs
    trained = sum(spec.gradient_bytes(whole) for spec in specs.parameters.values() if spec.changes)
    parameters, held = (
        [spec for name, spec in table.items() if spec.whole_name(name) not in model.frozen_values]
        for table in (specs.parameters, specs.buffers)
    )
    frozen, buffers = [spec for spec in parameters if not spec.changes], sum(spec.local_bytes(whole) for spec in held)
    # With adapters, a checkpoint leaves out what the pretrained files hold.
    has_base = has_adapters(model.module) and (model.files or model.pretrained or config.model.name)
    saved = 0 if has_base else sum(spec.local_bytes(whole) for spec in frozen)
    checkpoint = round(trained * (1 + settings.state_ratio)) + saved + buffers
    final = trained + sum(spec.elements() * spec.dtype.itemsize for spec in frozen) + buffers

    steps = Loader(data, config.data, settings.train).total_steps()
    every = config.checkpoint.every
    saves = 1 if not every else config.checkpoint.keep + 1 if steps is None else 1 + (steps - 1) // every
    on_hosts = checkpoint * (saves > 1)  # a copy is written while training goes on, except at the end
    if config.deepspeed.offload_optimizer and hardware.device != "cpu":
        on_hosts += round(trained * (2 + settings.state_ratio))
    if hardware.device == "cpu":
        on_hosts += sum(predict(compiled.plan).peak_bytes) * compiled.context.mesh.size("dp", "tp")
    loading = max((4 * spec.elements() for spec in specs.parameters.values()), default=0)
    host = on_hosts // hardware.nodes + hardware.devices_per_node * (_RANK_BYTES[hardware.device] + loading)

    samples, disk = config.train.batch_size, min(saves, config.checkpoint.keep + 1) * checkpoint
    tokens, weights = example.tokens() * samples // example.samples, list(model.module.parameters())
    counts = sum(at.numel() for at in weights), sum(at.numel() for at in weights if at.requires_grad)
    return RunSize(samples, tokens, steps, checkpoint, disk + final, host, *counts)

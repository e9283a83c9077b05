"""`pipetrain plan`: a job's plan without ranks. A transformers model needs only its config, and no data."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from pipetrain.compiler.capture.gpu_attention import gpu_attention
from pipetrain.config.data_sources import has_only_shapes
from pipetrain.config.schema import Config
from pipetrain.config.search import changed
from pipetrain.config.tasks import OF_WHOLE_TEXTS
from pipetrain.data import Data, DataRules
from pipetrain.data.collate import stack
from pipetrain.data.dataset import Extent
from pipetrain.data.info import DataInfo
from pipetrain.data.model_name import resolve_name, stored_config
from pipetrain.distributed.devices import resolve_device, resolve_mesh
from pipetrain.ir.plan import Plan
from pipetrain.models import Model, build_model
from pipetrain.trainer.build import build_job, plan_job
from pipetrain.trainer.hardware import has_bf16

_ENDLESS = 10**9  # steps, where nothing tells their number


@contextmanager
def tracing_device(config: Config) -> Iterator[torch.device]:
    """Without a GPU, a GPU plan is traced for the CPU."""
    wanted = resolve_device(config)
    # An old card would choose other kernels than the named one.
    has_gpu = wanted == "cuda" and torch.cuda.is_available() and (not config.hardware.gpu or has_bf16())
    device = torch.device("cuda", 0) if has_gpu else torch.device("cpu")
    with nullcontext() if device.type == wanted else gpu_attention():
        yield device


def preview(config: Config) -> tuple[Data, Model, Plan]:
    mesh, config = resolve_mesh(config), without_download(config)
    is_endless = has_only_shapes(config.data) and not config.train.steps
    given = changed(config, {"train.steps": _ENDLESS}) if is_endless else config
    with tracing_device(config) as device:
        data, model, variants = plan_job(given, mesh, device, built=outline_job(config))
    found = variants.compiled.plan
    if is_endless and found.run:
        found = dataclasses.replace(found, run=dataclasses.replace(found.run, steps=None))
    if device.type == resolve_device(config):
        return data, model, found
    note = "This GPU plan is an estimate: without a GPU the model was traced for the CPU, whose ops differ."
    note += " Nothing could be timed." if config.pipeline.cost_model == "profile" else ""
    return data, model, dataclasses.replace(found, notes=(*found.notes, note))


def without_download(config: Config) -> Config:
    """A hub model's weights have the shapes that its config gives."""
    model = config.model
    if model.kind != "hf" or not (model.name and model.pretrained):
        return config
    from pipetrain.models.hf.config import load_config
    from pipetrain.models.hf.pretrained import has_local_weights

    base = resolve_name(model).base
    if has_local_weights(load_config(model, DataInfo()).name_or_path, base.revision):
        return config
    is_nf4 = "quantization_config" in stored_config(base)  # any other form has been refused
    return changed(config, {"model.pretrained": False} | ({"model.quantize": "nf4"} if is_nf4 else {}))


def outline_job(config: Config) -> tuple[Data, Model]:
    """Without `data.path`, every sample is `data.seq_len` tokens."""
    if not has_only_shapes(config.data):
        return build_job(config, DataRules())
    length, info = config.data.seq_len or 0, DataInfo()
    if config.model.task in (*OF_WHOLE_TEXTS, "seq2seq"):
        info = DataInfo(pad_token_id=0)
    model, tokens = build_model(config.model, config.train, info), torch.ones(length, dtype=torch.int64)
    labels = tokens[0] if config.model.task == "text_classification" else tokens
    if config.model.task in ("regression", "multi_label"):
        labels = torch.ones(model.hf_config.num_labels).squeeze()
    samples = [{"input_ids": tokens, "labels": labels}] * config.train.batch_size
    notes = [f"There is no data.path, so the plan is for samples of {length:,} tokens."]
    collate = (lambda pairs: stack(2 * pairs)) if config.data.kind == "preference" else stack
    data = Data(samples, None, collate, notes, info, Extent("data.seq_len", 1, length), thread_safe=True, digest="")
    data.check_fits(model.vocab_size, model.max_length)
    return data, model

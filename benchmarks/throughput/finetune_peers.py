"""The other ways to fine-tune on rows of many lengths. Each one's loss is the mean over a step's counted positions."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

from benchmarks.throughput import peers
from benchmarks.throughput.finetune_data import IGNORED, Row, counted, length, pad, rows_by_step, split
from benchmarks.throughput.workloads import CLIP_NORM, RANKS, Cell
from pipetrain.distributed.world import World
from pipetrain.models.weights import Stored

DDP, TRAINER, SORTED, EDITED = "DDP", "transformers Trainer", "sorted DDP", "hand-edited sorted DDP"
SINGLE_ROWS = "hand-edited DDP on single rows"
PEFT = "peft under DDP"


def load(cell: Cell, folder: Path, values: Mapping[str, Stored]) -> Any:
    """Adapters start at random, so they are taken from `values`, pipetrain's starting weights."""
    model = peers.load(folder)
    if cell.lora_rank:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=cell.lora_rank, task_type="CAUSAL_LM"))
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.data.copy_(values[name].read())
    return model


class CountedHead(nn.Module):
    """The edit by hand: the head and the loss see only the positions that count."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.body, self.head = model.model, model.lm_head

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor, num_items_in_batch: int, **_: Any) -> Row:
        # Causal attention never sees padding on the right, and its kernel is faster without a mask.
        hidden, targets = self.body(input_ids).last_hidden_state[:, :-1], labels[:, 1:]
        counts = targets != IGNORED
        total = functional.cross_entropy(self.head(hidden[counts]).float(), targets[counts], reduction="sum")
        return {"loss": total / num_items_in_batch}


def deal(name: str, cell: Cell, rows: list[Row]) -> list[list[list[Row]]]:
    """Each rank's microbatches. Sorted ones go, heaviest first, to the rank with the least matmul work so far."""
    if name in (DDP, PEFT):
        return [split(rows, cell.microbatch_size)[rank::RANKS] for rank in range(RANKS)]

    def work(microbatch: list[Row]) -> float:
        positions = len(microbatch) * length(microbatch[0])
        return (1 - cell.head_share) * positions + cell.head_share * (
            positions if name == SORTED else counted(microbatch)
        )

    microbatches = split(sorted(rows, key=length, reverse=True), 1 if name == SINGLE_ROWS else cell.microbatch_size)
    shares: list[list[list[Row]]] = [[] for _ in range(RANKS)]
    for microbatch in sorted(microbatches, key=work, reverse=True):
        min(shares, key=lambda share: sum(map(work, share))).append(microbatch)
    return shares


def ddp_step(name: str, cell: Cell, model: Any, steps: int, rank: int) -> Callable[[], float]:
    """Takes the next step, and returns this rank's share of its loss."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, batches = peers.adamw(parameters), iter(rows_by_step(cell, steps))
    model = peers.ddp(CountedHead(model) if name in (EDITED, SINGLE_ROWS) else model)

    def step() -> float:
        rows, total = next(batches), 0.0
        mine, labels = deal(name, cell, rows)[rank], counted(rows)
        for count, microbatch in enumerate(mine, 1):
            with model.no_sync() if count < len(mine) else contextlib.nullcontext():
                with torch.autocast("cpu", torch.bfloat16, enabled=cell.precision == "bf16"):
                    loss = model(**pad(microbatch), num_items_in_batch=labels)["loss"]
                (loss * RANKS).backward()  # DDP averages the ranks' gradients
            total += loss.item()
        nn.utils.clip_grad_norm_(parameters, CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)  # the gradients are views of DDP's buckets
        return total

    return step


def run_trainer(
    cell: Cell, model: Any, steps: int, world: World, begin: Callable[[], None], end: Callable[[float], None]
) -> None:
    """The Trainer's own loop calls `begin` before each step, and then `end` with this rank's share of the loss."""
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    class Steps(TrainerCallback):
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            begin()

        def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
            if "loss" in given["logs"]:
                end(given["logs"]["loss"] / RANKS)
                if state.global_step < steps:
                    begin()

    # accelerate joins the ranks' group if it finds torchrun's variables, and picks its own threads unless told.
    variables = {"RANK": world.rank, "WORLD_SIZE": RANKS, "OMP_NUM_THREADS": torch.get_num_threads()}
    with mock.patch.dict(os.environ, {name: str(number) for name, number in variables.items()}):
        arguments = TrainingArguments(
            str(world.run_dir / "trainer"),
            use_cpu=True,
            bf16=cell.precision == "bf16",
            ddp_backend="gloo",
            ddp_find_unused_parameters=False,
            ddp_broadcast_buffers=False,
            per_device_train_batch_size=cell.microbatch_size,
            gradient_accumulation_steps=cell.microbatches // RANKS,
            train_sampling_strategy="sequential",
            max_steps=steps,
            lr_scheduler_type="constant",
            max_grad_norm=CLIP_NORM,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = [row for step in rows_by_step(cell, steps) for row in step]
        optimizers = peers.adamw(model.parameters()), None
        trainer = Trainer(model, arguments, pad, rows, callbacks=[Steps()], optimizers=optimizers)
        trainer.remove_callback(PrinterCallback)
        trainer.train()

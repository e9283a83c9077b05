"""Trains SmolLM2-135M with DPO in pipetrain and in TRL, on the same pairs, and compares each step.

    pip install trl
    python benchmarks/dpo.py [OVERRIDES]

Both use SGD in fp32 without clipping, which would hide a wrongly scaled gradient.
"""

import json
import sys
import tempfile
from pathlib import Path

import pipetrain

MODEL = "HuggingFaceTB/SmolLM2-135M"
PAIRS = Path(__file__).parents[1] / "recipes/samples/preferences.jsonl"
STEPS, BATCH, RATE, BETA = 5, 4, 1e-3, 0.1
IN_TRL = {"loss": "loss", "grad_norm": "grad_norm", "reward_margin": "rewards/margins"}


def ours(folder: Path, overrides: list[str]) -> list[dict]:
    settings = [f"model.name={MODEL}", "objective=dpo", f"objective.beta={BETA}", "optim=sgd", f"optim.lr={RATE}"]
    settings += ["data=preference", f"data.path={PAIRS}", "data.shuffle=false", "data.eval_fraction=0"]
    settings += [f"train.steps={STEPS}", f"train.batch_size={BATCH}", "train.clip_norm=null", "launch.device=cpu"]
    pipetrain.train(pipetrain.load_config([*settings, *overrides]), folder)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def theirs(folder: Path) -> list[dict]:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    pairs = [json.loads(line) for line in PAIRS.read_text().splitlines()]
    # Without a chat template, pipetrain ends a prompt with a newline.
    rows = Dataset.from_list([pair | {"prompt": pair["prompt"] + "\n"} for pair in pairs])
    settings = DPOConfig(
        str(folder),
        beta=BETA,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        train_sampling_strategy="sequential",
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
    )
    trainer = DPOTrainer(MODEL, args=settings, train_dataset=rows)
    trainer.train()
    return [{name: line[key] for name, key in IN_TRL.items()} for line in trainer.state.log_history[:STEPS]]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        steps = list(zip(ours(Path(folder, "ours"), sys.argv[1:]), theirs(Path(folder, "trl")), strict=True))
    for number, (own, peer) in enumerate(steps, 1):
        print(f"step {number}:", ", ".join(f"{name} {own[name]:.6f} (TRL {peer[name]:.6f})" for name in IN_TRL))
    for name in ("loss", "grad_norm"):
        print(f"{name} differs by at most {max(abs(own[name] / peer[name] - 1) for own, peer in steps):.1e}")


if __name__ == "__main__":
    main()

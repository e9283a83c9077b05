"""The models and tokens that every contender trains on."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

RANKS = 2
LR, WEIGHT_DECAY, CLIP_NORM = 1e-3, 0.01, 1.0


@dataclass(frozen=True)
class Cell:
    """A workload in one precision."""

    workload: str
    sequence: int  # the median, if the rows are padded
    microbatches: int
    microbatch_size: int
    precision: str = "fp32"
    is_padded: bool = False  # for fine-tuning: rows of many lengths, with masked prompts
    lora_rank: int | None = None

    @property
    def name(self) -> str:
        usual = WORKLOADS[self.workload]
        sequence = f" seq={self.sequence}" if self.sequence != usual.sequence else ""
        microbatches = f" microbatches={self.microbatches}" if self.microbatches != usual.microbatches else ""
        return f"{self.workload}/{self.precision}{sequence}{microbatches}"

    @property
    def samples(self) -> int:
        return self.microbatches * self.microbatch_size

    @property
    def model(self) -> dict[str, Any]:
        return MODELS[self.workload]

    @property
    def flops(self) -> float:
        """Of a step's matmuls, forward and backward, with attention counted in full."""
        per_token = self.model["hidden_size"] * (self._block_outputs + self.model["vocab_size"])
        return 6.0 * per_token * self.sequence * self.samples

    @property
    def head_share(self) -> float:
        """Of a token's matmul work."""
        return self.model["vocab_size"] / (self._block_outputs + self.model["vocab_size"])

    @property
    def _block_outputs(self) -> float:
        """The outputs of a linear layer that does as much work as all the blocks."""
        model = self.model
        width, heads = model["hidden_size"], model["num_attention_heads"]
        projections = 2 * width * (1 + model.get("num_key_value_heads", heads) / heads)
        mlp = 3 * model["intermediate_size"] if "intermediate_size" in model else 8 * width
        return model["num_hidden_layers"] * (projections + mlp + 2 * self.sequence)

    def but(self, **changes: Any) -> "Cell":
        return dataclasses.replace(self, **changes)


def _shape(kind: str, layers: int, width: int, heads: int, vocabulary: int, **rest: Any) -> dict[str, Any]:
    shape = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads, "vocab_size": vocabulary}
    return {"model_type": kind, "use_cache": False, **shape, **rest}


def _qwen(layers: int, width: int, mlp: int, heads: int, key_heads: int, vocabulary: int) -> dict[str, Any]:
    rest = {"intermediate_size": mlp, "num_key_value_heads": key_heads, "tie_word_embeddings": True}
    return _shape("qwen2", layers, width, heads, vocabulary, **rest)


_NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
MODELS = {
    "small": _shape("llama", 8, 128, 4, 2048, intermediate_size=384),
    "medium": _shape("llama", 8, 384, 6, 8192, intermediate_size=1024),
    "head": _shape("gpt2", 6, 768, 12, 50257, **_NO_DROPOUT),
    "wide-head": _shape("llama", 2, 256, 4, 32000, intermediate_size=768),  # a head that outweighs a rank
    "large": _shape("llama", 24, 1024, 16, 8192, intermediate_size=4096),  # 419M parameters, for memory only
    "long": _shape("llama", 8, 2048, 16, 65536, intermediate_size=5632),  # enough work to keep a GPU busy
    "1b": _shape(
        "llama", 16, 2048, 32, 128256, intermediate_size=8192, num_key_value_heads=8, tie_word_embeddings=True
    ),
    **dict.fromkeys(["finetune", "finetune-lora"], _qwen(10, 256, 1408, 4, 1, 32000)),
    "shallow": _qwen(4, 128, 256, 4, 2, 1024),  # narrow, but wide enough for the passes that leave out padding
    "deep": _qwen(40, 128, 256, 4, 2, 1024),
    "finetune-1.5b": _qwen(28, 1536, 8960, 12, 2, 151936),  # Qwen2.5's shapes, for a GPU
    "finetune-0.5b": _qwen(24, 896, 4864, 14, 2, 151936),
    **dict.fromkeys(["tiny-finetune", "tiny-lora"], _qwen(2, 128, 64, 2, 1, 256)),
    "tiny": _shape("llama", 4, 32, 2, 64, intermediate_size=64),  # the tiny ones try out the benchmark itself
    "tiny-head": _shape("gpt2", 4, 32, 2, 256, bos_token_id=0, eos_token_id=0, **_NO_DROPOUT),
}
WORKLOADS = {
    cell.workload: cell
    for cell in [
        Cell("small", 64, 16, 2),
        Cell("medium", 128, 8, 2),
        Cell("head", 128, 4, 1),
        Cell("wide-head", 128, 8, 1),
        Cell("large", 16, 4, 1),
        Cell("long", 2048, 4, 2),
        Cell("1b", 2048, 4, 2),
        Cell("finetune", 80, 4, 4, is_padded=True),
        Cell("finetune-lora", 80, 4, 4, is_padded=True, lora_rank=8),
        Cell("shallow", 24, 4, 2, is_padded=True),
        Cell("deep", 24, 4, 2, is_padded=True),
        Cell("finetune-1.5b", 256, 4, 8, is_padded=True),
        Cell("finetune-0.5b", 256, 4, 8, is_padded=True),
        Cell("tiny-finetune", 12, 4, 2, is_padded=True),
        Cell("tiny-lora", 12, 4, 2, is_padded=True, lora_rank=8),
        Cell("tiny", 16, 4, 2),
        Cell("tiny-head", 16, 4, 1),
    ]
}


def save_model(workload: str, folder: Path) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODELS[workload])).save_pretrained(folder)


def tokens(vocabulary: int, sequence: int, sample: int) -> torch.Tensor:
    """Low ids are far more common, so that the loss falls at once and a wrong update shows in the next step."""
    return (torch.rand(sequence, generator=torch.Generator().manual_seed(sample)) ** 8 * vocabulary).long()


def step_tokens(cell: Cell, step: int) -> torch.Tensor:
    samples = range(step * cell.samples, (step + 1) * cell.samples)
    return torch.stack([tokens(cell.model["vocab_size"], cell.sequence, sample) for sample in samples])


def dataset(vocabulary: int, sequence: int, samples: int) -> list[dict[str, torch.Tensor]]:
    return [dict.fromkeys(["input_ids", "labels"], tokens(vocabulary, sequence, sample)) for sample in range(samples)]

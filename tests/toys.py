"""Small models and data that several test files share."""

import torch
from torch import nn
from torch.nn import functional

VOCABULARY = 32


class Block(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.drop(self.down(functional.gelu(self.up(self.norm(x)))))


class TinyLM(nn.Module):
    def __init__(self, layers=4, width=16, tied=False, dropout=0.0, vocabulary=VOCABULARY):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(layers))
        self.head = nn.Linear(width, vocabulary, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def hidden(self, input_ids):
        x = self.embed(input_ids)
        for block in self.blocks:
            x = block(x)
        return x

    def score(self, x, labels):
        return functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())

    def forward(self, input_ids, labels):
        return self.score(self.hidden(input_ids), labels)


def llama(**settings):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    defaults = {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "use_cache": False, "initializer_range": 0.1}
    return LlamaForCausalLM(LlamaConfig(**sizes | defaults | settings))


def tokens(count=16, length=8, counted=None, seed=0):
    """Random samples. `length` and `counted`, the number of labels that are not ignored, may be lists to cycle."""
    generator, samples = torch.Generator().manual_seed(seed), []
    for index in range(count):
        size = length[index % len(length)] if isinstance(length, list) else length
        input_ids, labels = torch.randint(1, VOCABULARY, (2, size), generator=generator)
        if counted:
            labels[: size - counted[index % len(counted)]] = -100
        samples.append({"input_ids": input_ids, "labels": labels})
    return samples


def pad(samples, mask=True):
    def padded(name, filler):
        return nn.utils.rnn.pad_sequence([sample[name] for sample in samples], batch_first=True, padding_value=filler)

    batch = {"input_ids": padded("input_ids", 0), "labels": padded("labels", -100)}
    return batch | {"attention_mask": (batch["input_ids"] != 0).long()} if mask else batch


def vectors(count=16, width=8, classes=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        {"x": torch.randn(width, generator=generator), "labels": torch.randint(classes, (), generator=generator)}
        for _ in range(count)
    ]

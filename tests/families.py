"""Tiny, unedited models of the common families, and data for each."""

import torch
import transformers
from torch import nn
from torch.nn import functional

VOCABULARY, LENGTH, SAMPLES, CLASSES = 48, 8, 16, 3
WIDTHS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}

GPT2 = {
    "model_type": "gpt2",
    "vocab_size": VOCABULARY,
    **{"n_embd": 16, "n_layer": 2, "n_head": 2, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}
LLAMA = {"model_type": "llama", "vocab_size": VOCABULARY, "num_key_value_heads": 1, **WIDTHS}
MIXTRAL = {
    **LLAMA,
    "model_type": "mixtral",
    **{"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
}
PHI3 = {**LLAMA, "model_type": "phi3", "pad_token_id": 0, "eos_token_id": 1, "num_key_value_heads": 2}
NEOX = {"model_type": "gpt_neox", "vocab_size": VOCABULARY, **WIDTHS}
BERT = {"model_type": "bert", "vocab_size": VOCABULARY, **WIDTHS, **NO_DROPOUT}
T5 = {
    "model_type": "t5",
    "decoder_start_token_id": 0,
    "vocab_size": VOCABULARY,
    **{"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0},
}
VIT = {"model_type": "vit", "image_size": 16, "patch_size": 8, "num_labels": CLASSES, **WIDTHS}
RESNET = {
    "model_type": "resnet",
    **{"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic", "num_labels": CLASSES},
}


class UNet(nn.Module):
    """The first level's output skips every stage between the first and the last."""

    def __init__(self, widths=(4, 8, 16)):
        super().__init__()
        self.down = nn.ModuleList(self.level(a, b) for a, b in zip((3, *widths), widths))
        self.up = nn.ModuleList(self.level(a + b, b) for a, b in zip(widths[::-1], widths[-2::-1]))
        self.head = nn.Conv2d(widths[0], CLASSES, 1)

    @staticmethod
    def level(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.ReLU(inplace=True))

    def forward(self, image, labels):
        skips = []
        for level in self.down:
            skips.append(image := level(functional.max_pool2d(image, 2) if skips else image))
        for level, skip in zip(self.up, skips[-2::-1]):
            image = level(torch.cat([functional.interpolate(image, scale_factor=2), skip], dim=1))
        return functional.cross_entropy(self.head(image), labels)


def lively(config, **changes):
    """A causal language model with an odd vocabulary, four heads, and no weight or bias that is too small to show."""
    heads = {"n_head" if "n_head" in config else "num_attention_heads": 4}
    settings = transformers.AutoConfig.for_model(**config | heads | {"vocab_size": VOCABULARY + 1} | changes)
    model = transformers.AutoModelForCausalLM.from_config(settings)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or parameter.dim() > 1:
            nn.init.normal_(parameter, std=0.2)
    return model


def lora_llama():
    import peft

    base = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**LLAMA))
    # Both halves of each adapter start random, so that both get a gradient in the first step.
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(base, settings)


def sequential():
    hidden = [layer for _ in range(4) for layer in (nn.Linear(12, 12), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(12, CLASSES))


def samples(kind):
    generator = torch.Generator().manual_seed(1)
    return [_sample(kind, generator) for _ in range(SAMPLES)]


def _sample(kind, generator):
    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator)

    tokens, label = integers(1, VOCABULARY, LENGTH), integers(0, CLASSES)
    mask = torch.arange(LENGTH) < integers(3, LENGTH + 1)
    text = {"input_ids": tokens * mask, "attention_mask": mask.long()}
    image = torch.randn(3, 16, 16, generator=generator)
    return {
        "next token": {**text, "labels": tokens.masked_fill(~mask, -100)},
        "masked": {**text, "labels": integers(1, VOCABULARY, LENGTH).masked_fill(~mask | (tokens > 30), -100)},
        "translation": {**text, "labels": integers(1, VOCABULARY, 5).masked_fill(~mask[:5], -100)},
        "labelled text": {**text, "labels": label},
        "labelled image": {"pixel_values": image, "labels": label},
        "segmented image": {"image": image, "labels": integers(0, CLASSES, 16, 16)},
        "features": {"features": image[0, 0, :12], "labels": label},
    }[kind]

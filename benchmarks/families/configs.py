"""Shrinks a family's default config by rules that look only at the names of its keys."""

import copy
import re
from typing import Any

import transformers

from benchmarks.families.exceptions import SETTINGS

# What is cut besides depth, vocabulary and experts. A family gets the first size at which it trains.
SIZES = ("narrow", "whole heads", "whole width")
VOCABULARY, FIRST_SPECIAL, CLASSES, WIDTH, HEADS, LAYERS = 160, 100, 3, 32, 2, 2

_DROPOUT = re.compile(r"dropout|pdrop|drop_(path|rate|prob|connect)|droppath|_drop$|jitter")
_TOKEN = re.compile(r"(token|pad|patch|start|end|newline|bos|eos)_(ids?|index)$|^image_\w+_id$")
_DEPTH = re.compile(r"(^|_)layers$|^(n_layer|depth|num_blocks|resampler_depth|num_layers_per_stack)$|attends_per_block")
_DEPTHS = re.compile(r"^(depths?|block_sizes|stage_num_blocks|stage_numb_of_layers|num_block_repeats|n_attn_blocks)$")
_LAYER_NUMBERS = re.compile(r"_(indexes|indices|idxs)$|layer_ids$|^(cross_attention|moe|index|extract)_layers$")
_HEADS = re.compile(r"(^|_)(heads|n_head)$|^num_query_groups$")
_HEAD_WIDTH = re.compile(r"head_?(dim|size)$|^(d_kv|d_head|dim_head|kv_channels|mamba_d_head)$")
_INNER = re.compile(
    r"intermediate_(size|dim)|ffn_(dim|hidden_size)|feed_?forward(_size|_dim)?$|^(d_ff|dff|dim_ff|d_inner|mlp_dim)$"
    r"|linear_units|lora_rank|expert_dim|moe_hidden_size"
)
_WIDTH = re.compile(
    r"hidden_(size|dim)s?($|_)|embed(ding)?_(dim|size)s?$|projection_(dim|size)$|(output|input|in|out|proj|project)_dim$"
    r"|^(d_model|n_embd|emb_dim|dim|lru_width|d_latents|input_size|conv_dim|tdnn_dim|vit_dim)$|conv_channels$"
    r"|^(upsample_groups|condition_dim|base_channels|latent_channels|mamba_d_ssm|codebook_dim|vector_quant.*)$"
)
_COUNTS = {
    r"vocab(_size)?($|_)": VOCABULARY,
    r"^(num_(local_)?|n_routed_|moe_num_)experts$|^zero_expert_num$": 4,
    r"experts_per_tok|^moe_(k|topk|top_k)$|^top_k_experts$": 2,
    r"^(n_groups?|topk_group|num_expert_group|mamba_n_groups)$": 1,
    r"^num_kv_shared_layers$|^num_nextn_predict_layers$": 0,
    r"^(first_k_dense_replace|num_dense_layers|max_window_layers|(attn|expert)_layer_offset)$": 1,
    r"^(attn|expert)_layer_period$|^layer_group_size$": 2,
    r"^(sliding_window(_size)?|attention_window(_size)?|(mamba_|attention_)?chunk_size|index_topk)$": 4,
    r"^(num_queries|num_detection_tokens|num_denoising|two_stage_num_proposals)$": 8,
    r"^(mamba_d_state|(ssm_)?state_size|train_num_points)$": 16,
    r"^max_source_positions$": 32,
    r"^(mm_tokens_per_image|num_query_tokens|latent_query_num|resampler_n_latents|num_filters|index_kpool)$": 4,
    r"^(word_\w+_layer|num_res_blocks)$": 1,
    r"^(max_position_embeddings|n_positions|max_seq_len)$": 4096,
}
# Some defaults are None although the model needs a value.
_NEEDED = {
    **{"pad_token_id": 0, "decoder_start_token_id": 2, "vocab_size": VOCABULARY, "prediction_length": 4},
    **{"num_key_value_heads": HEADS, "head_dim": WIDTH // HEADS, "default_language": "en_XX"},
    **{"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    **{f"{kind}_token_{key}": VOCABULARY - 1 for kind in ("image", "video", "audio") for key in ("id", "index")},
}


def tiny_config(family: str, size: str) -> transformers.PreTrainedConfig:
    config_class = transformers.CONFIG_MAPPING[family]
    tiny = _shrink(config_class().to_dict(), size, {})
    tiny |= {"id2label": {label: str(label) for label in range(CLASSES)}, "label2id": None}
    return config_class(**_merged(tiny, copy.deepcopy(SETTINGS.get(family, {}))))


def _merged(config: dict, changes: dict) -> dict:
    is_nested = lambda key: isinstance(config.get(key), dict) and isinstance(changes[key], dict)  # noqa: E731
    return config | {key: _merged(config[key], new) if is_nested(key) else new for key, new in changes.items()}


def _shrink(config: dict, size: str, tokens: dict[int, int]) -> dict:
    """`tokens` has the new id of each special token, which is the same in all the nested configs."""
    depths = {value for key, value in config.items() if _DEPTH.search(key) and type(value) is int}
    tiny = {}
    for key, value in config.items():
        if key == "per_layer_config":  # the config derives it again
            continue
        if key == "use_cache":
            tiny[key] = False
        elif isinstance(value, dict) and value.get("model_type") == "timm_backbone":
            resnet = transformers.ResNetConfig(out_indices=[1, 2, 3, 4][-len(value.get("out_indices") or "1234") :])
            tiny[key] = _shrink(resnet.to_dict(), size, tokens)
        elif isinstance(value, dict):
            tiny[key] = _shrink(value, size, tokens) if key.endswith(("config", "encoder", "decoder")) else value
        elif not isinstance(value, list | tuple):
            tiny[key] = _NEEDED.get(key) if value is None else _number(key, value, size, tokens)
        elif len(value) in depths and len(value) > LAYERS and (len(value) > 4 or "type" in key) and "conv_" not in key:
            tiny[key] = [_number(key.removesuffix("_per_layer"), at, size, tokens) for at in _two_kinds(value)]
        elif key == "vision_feature_layer":
            tiny[key] = [-2, -1][: len(value)]
        elif _LAYER_NUMBERS.search(key) and "out_" not in key:
            tiny[key] = [LAYERS - 1][: len(value)]
        else:
            tiny[key] = [1 if _DEPTHS.search(key) else _number(key, at, size, tokens) for at in value]
    if "num_hidden_layers" in config and "depths" not in config:
        _keep_taps(tiny)
    if size == "whole heads":
        _fit_width_to_heads(config, tiny)
    _fit_images(tiny)
    if size != "whole width":
        _fit_shapes(tiny, is_narrow=size == "narrow")
    return tiny


def _two_kinds(layers: list) -> list:
    """Of a list with an entry for each layer. A hybrid model keeps a layer of each of its first two kinds."""
    return [layers[0], next((layer for layer in layers if layer != layers[0]), layers[0])]


def _number(key: str, value: Any, size: str, tokens: dict[int, int]) -> Any:
    if type(value) is float:
        return 0.0 if _DROPOUT.search(key) else value
    if type(value) is not int:
        return value
    if _TOKEN.search(key):
        return value if value < FIRST_SPECIAL else tokens.setdefault(value, FIRST_SPECIAL + len(tokens))
    for pattern, most in _COUNTS.items():
        if re.search(pattern, key):
            return min(value, most)
    if _DEPTH.search(key) and key != "num_feat_extract_layers":
        return min(value, LAYERS)
    if _INNER.search(key):
        return min(value, WIDTH)
    if size == "whole width":
        return value
    if _HEADS.search(key):
        return min(value, HEADS)
    if _HEAD_WIDTH.search(key):
        return min(value, WIDTH // HEADS) if size == "narrow" else value
    return min(value, WIDTH) if _WIDTH.search(key) else value


def _keep_taps(tiny: dict) -> None:
    """A backbone keeps one layer for each feature map that its head takes."""
    for key, first in (("out_indices", 1), ("backbone_out_indices", 0)):
        if taps := tiny.get(key):
            tiny["num_hidden_layers"] = layers = max(len(taps), LAYERS)
            tiny[key] = list(range(layers - len(taps) + first, layers + first))
            for derived in ("out_features", "stage_names"):
                tiny.pop(derived, None)


def _fit_width_to_heads(config: dict, tiny: dict) -> None:
    heads = config.get("num_attention_heads") or config.get("num_heads")
    if type(heads) is int and type(width := config.get("hidden_size")) is int:
        new = min(heads, HEADS) * (config.get("head_dim") or width // heads)
        tiny |= {key: new for key, value in config.items() if value == width and _WIDTH.search(key)}


def _fit_images(tiny: dict) -> None:
    """An image has four patches a side, unless the model pools them in stages."""
    size, patch = tiny.get("image_size"), tiny.get("patch_size")
    if size and patch and patch != 2 and "depths" not in tiny:  # MobileViT's patches are of a feature map
        side = 4 * (patch if type(patch) is int else patch[-1])
        tiny["image_size"] = side if type(size) is int else [side] * len(size)
    elif type(size) is int and "window_size" not in tiny:
        tiny["image_size"] = min(size, 64)
    if "image_grid_pinpoints" in tiny:
        tiny["image_grid_pinpoints"] = [[tiny["vision_config"]["image_size"]] * 2]


def _fit_shapes(tiny: dict, *, is_narrow: bool) -> None:
    """Restores the relations between sizes that models rely on."""
    if "qk_head_dim" in tiny:
        tiny["qk_head_dim"] = tiny["qk_nope_head_dim"] + tiny["qk_rope_head_dim"]
    expanded = tiny.get("mamba_expand", tiny.get("expand"))
    for heads, width in (
        ("mamba_n_heads", "mamba_d_head"),
        ("n_mamba_heads", "mamba_headdim"),
        ("num_heads", "head_dim"),
    ):
        if expanded and heads in tiny and width in tiny:
            tiny[width] = (tiny.get("mamba_d_ssm") or tiny["hidden_size"] * expanded) // tiny[heads]
    if is_narrow and "rotary_dim" in tiny:
        tiny["rotary_dim"] = WIDTH // HEADS // 2
    has_grid = "spatial_merge_size" in (tiny.get("vision_config") or {})
    text = tiny.get("text_config") or tiny
    rope = text.get("rope_parameters") or {}
    if is_narrow and ("mrope_section" in rope or (has_grid and "rope_type" in rope)):
        pairs = int(WIDTH // HEADS * rope.get("partial_rotary_factor", 1)) // 2
        text["rope_parameters"] = rope | {"mrope_section": [pairs // 3, pairs // 3, pairs - pairs // 3 * 2]}

"""What the general rules get wrong for a family, or what its default config lacks."""

from collections.abc import Callable

import torch
from torch.nn import functional

_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_COMPASS = {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 2, 2]}}}
_EFFICIENT = {"width_coefficient": 0.025, "depth_coefficient": 1.0, "hidden_dim": 32}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 4, "indexer_compress_ratio": 2}
_IMAGE_WORDS = {"<image>": 159, "<|extra_200|>": 158} | {
    f"IMGIMG{letter}Z": 140 + at for at, letter in enumerate("ABCDEFGH")
}
_GEMMA_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "pooling_kernel_size": 2}
_GEMMA_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 8}
_OMNI = {"vision_start_token_id": 158}
_LAYOUT = {"coordinate_size": 6, "shape_size": 4}
_TIMES = {"num_time_features": 1, "context_length": 8, "feature_size": 10}

# Laid over the shrunk config.
SETTINGS: dict[str, dict] = {
    "align": {"vision_config": _EFFICIENT, "projection_dim": 8},
    "apertus1p5": {
        "text_config": {"vocab_size": 4264},
        "image_token_offset": 160,
        "audio_token_offset": 168,
        "vision_config": {"codebook_size": 8},
    },
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "audio-spectrogram-transformer": {"max_length": 128},
    "autoformer": _TIMES | {"moving_average": 3, "label_length": 2},
    "chameleon": {"vocabulary_map": _IMAGE_WORDS, "vq_config": {"num_embeddings": 8}},
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "cvt": {"depth": [1, 2, 3]},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense", "sparse"]}},
    "dory": {
        "num_hidden_layers": 3,
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "layer_types": None,
    },
    "dots3_note": {"audio_config": {"adapter_input_size": 32}},
    "efficientnet": _EFFICIENT,
    "emu3": {"vocabulary_map": _IMAGE_WORDS},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 8}},
    "gemma4": {"vision_config": _GEMMA_VISION},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "2/4", "spatial_target_layers": [1]},
    "hunyuan_vl": {"text_config": {"rope_parameters": {"mrope_section": [2, 2, 2, 2]}}},
    "informer": _TIMES,
    "kolibri1_1": {"index_num_heads": 1, "kv_source_layers": None, "index_layers": None},
    "layoutlmv3": _LAYOUT | {"input_size": 64},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4": {"vision_config": {"intermediate_size": 128}},
    "lw_detr": {"projector_scale_factors": [1.0], "num_feature_levels": 1, "projector_in_channels": [32]},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "mllama": {"vision_config": {"vision_output_dim": 64, "max_num_tiles": 1, "supported_aspect_ratios": [[1, 1]]}},
    "moonshine_streaming": {"num_key_value_heads": 2},
    "muse_glimmer": {"out_hidden_size": 128},
    "muse_spark": {"audio_config": {"num_hidden_layers": 4}},
    "pp_doclayout_v2": {"num_denoising": 0, "class_thresholds": [0.5] * 3, "class_order": [0, 1, 2]},
    "pp_doclayout_v3": {"num_denoising": 0},
    "musicgen": {"decoder": {"decoder_start_token_id": 2}},
    "pop2piano": {"num_mel_bins": 32},
    "qwen2_5_omni_thinker": _OMNI,
    "qwen3_omni_moe_thinker": _OMNI,
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {
        "hash_seed": 0,  # or it hashes by a seed from the system
        "axial_pos_embds": False,
        "chunk_size_lm_head": 0,
        "local_attn_chunk_length": 2,
        "lsh_attn_chunk_length": 2,
    },
    "sapiens2": {
        "head_config": {
            "upsample_out_channels": [8],
            "upsample_kernel_sizes": [4],
            "conv_out_channels": [8],
            "conv_kernel_sizes": [1],
        }
    },
    "step3p7": {"text_config": {"sliding_window": 4}},
    "time_series_transformer": _TIMES,
    "voxtral": {"audio_token_id": 159, "audio_config": {"intermediate_size": 128}},
    "zamba": {"layers_block_type": ["hybrid", "hybrid"], "attention_hidden_size": 64, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 32},
}


def _features(width: int) -> Callable[[dict], dict]:
    return lambda batch: {"input_features": batch["input_features"].repeat(1, 1, 8)[..., :width]}


def _four_codebooks(batch: dict) -> dict:
    return {"labels": batch["labels"].clamp(min=3)[..., None].repeat(1, 1, 4), "decoder_input_ids": None}


def _two_phrases(batch: dict) -> dict:
    ids = batch["input_ids"].clone()
    ids[:, 0], ids[:, 3], ids[:, 6] = 101, 102, 102
    return {"input_ids": ids}


# Gives the entries to lay over a microbatch.
INPUTS: dict[str, Callable[[dict], dict]] = {
    "fun_asr_nano": _features(560),
    "granite_speech5_ctc": _features(320),
    "kyutai_speech_to_text": lambda batch: {"input_ids": batch["input_ids"][..., None].repeat(1, 1, 33)},
    "musicgen": _four_codebooks,
    "musicgen_melody": _four_codebooks,
    "splinter": lambda batch: dict.fromkeys(
        ("question_positions", "start_positions", "end_positions"), batch["input_ids"][:, :1] % 5
    ),
    "grounding-dino": _two_phrases,
    "mm-grounding-dino": _two_phrases,
    "oneformer": lambda _: {"task_inputs": torch.ones(2, 77, dtype=torch.long)},
    "visual_bert": lambda batch: {"labels": functional.pad(batch["labels"], (0, 4), value=-100)},
}

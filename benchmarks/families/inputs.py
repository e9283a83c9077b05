"""Makes microbatches from the names of a model's arguments, in each of the layouts that transformers uses."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from benchmarks.families.catalog import arguments
from benchmarks.families.configs import CLASSES

ROWS = 2  # of a microbatch
TEXT = "text"
_WORDS = 40, 60  # the range of ordinary tokens, which leaves out the special ones
_IMAGES = (
    "images",
    "sized images",
    "patches",
    "patch images",
    "patch rows",
    "numbered patches",
    "merged patches",
    "tiles",
    "two tiles",
    "tiled images",
    "video",
)
_SOUNDS = ("frames", "bins", "unmasked frames", "spectrogram", "samples", "channel")
_PIXELS = ("pixel_values", "pixel_values_videos", "image_pixel_values", "flattened_patches", "image_patches")
_AUDIO = ("input_features", "input_values")


def layouts(model_class: type) -> Iterator[str]:
    """Those with images or sound that the model may take."""
    names = set(arguments(model_class))
    yield from _IMAGES if names & set(_PIXELS) else ()
    yield from _SOUNDS if names & set(_AUDIO) else ()


def find(config: Any, *keys: str, within: str = "", default: Any = None) -> Any:
    """The value of the first key in the config, or else in a nested one. Those named for `within` come first."""
    nested = {name: at for name, at in vars(config).items() if isinstance(at, transformers.PreTrainedConfig)}
    for part in (at for name, at in nested.items() if within and within in name):
        if (value := find(part, *keys, within=within)) is not None:
            return value
    values = [*(getattr(config, key, None) for key in keys), *(find(at, *keys) for at in nested.values())]
    return next((value for value in values if value is not None), default)


def _side(size: Any) -> int:
    return size if isinstance(size, int) else size[-1]


@dataclass
class Inputs:
    """`slots` is the number of tokens in a row that stand for its image or sound."""

    model_class: type
    config: Any
    task: str
    layout: str
    slots: int

    def microbatch(self, number: int, extra_length: int = 0) -> dict[str, Any]:
        """The last row is padded, by an amount that changes with `number`."""
        self._generator = torch.Generator().manual_seed(number)
        self._padding, self._extra, self._names = 1 + number % 3, extra_length, arguments(self.model_class)
        offered = self._images() if self.layout in _IMAGES else self._sounds() if self.layout in _SOUNDS else {}
        if self._has_text():
            offered |= self._text()
        offered |= self._regions() if {"visual_feats", "visual_embeds"} & set(self._names) else {}
        offered |= self._series() if "past_values" in self._names else {}
        offered |= self._targets(offered)
        return {name: value for name, value in offered.items() if name in self._names}

    def _has_text(self) -> bool:
        is_beside_encoder = self.layout in _SOUNDS and "decoder_input_ids" in self._names
        return "input_ids" in self._names and not is_beside_encoder

    def _integers(self, low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=self._generator)

    def _normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator)

    def _mask(self, length: int, unit: int = 1) -> torch.Tensor:
        return (torch.arange(length) < torch.tensor([[length], [length - unit * self._padding]])).long()

    def _words(self, length: int) -> torch.Tensor:
        most = find(self.config, "vocab_size", within="text", default=_WORDS[1])
        return self._integers(*(_WORDS if most >= _WORDS[1] else (3, most - 1)), ROWS, length)

    def _text(self) -> dict[str, Any]:
        length = self.slots + 8 + self._extra
        mask, kind = self._mask(length), "audio" if self.layout in _SOUNDS else "image"
        ids = self._words(length).masked_fill(mask == 0, find(self.config, "pad_token_id", within="text", default=0))
        is_slot = torch.zeros_like(mask)
        token = find(self.config, f"{kind}_token_id", f"{kind}_token_index", f"{kind}_patch_id", "video_token_id")
        is_slot[:, 1 : 1 + self.slots] = 1
        if token is not None:
            ids = ids.masked_fill(is_slot == 1, token)
        corners = self._integers(0, 50, ROWS, length, 2)
        text = {"input_ids": ids, "attention_mask": mask, "bbox": torch.cat([corners, corners + 9], -1)}
        slots = {"mm_token_type_ids": is_slot, "image_embeds_position_mask": is_slot}
        slots |= {"image_attention_mask": mask[..., None], "cross_attention_mask": mask[..., None, None]}
        text |= slots if self.slots else {"mm_token_type_ids": is_slot}
        text |= {"token_type_ids": is_slot} if self.slots and self.task == "image and text to text" else {}
        return text | {"qformer_input_ids": self._words(4)}

    def _images(self) -> dict[str, Any]:
        def setting(*keys: str, default: int) -> int:
            return _side(find(self.config, *keys, within="vis", default=default))

        patch, channels = setting("patch_size", default=16), setting("num_channels", "in_channels", default=3)
        side = setting("image_size", "img_size", default=128 if self.task == "detection" else 4 * patch)
        frames, grid = setting("temporal_patch_size", "patch_temporal", default=1), 4
        shape = {
            "images": (ROWS, channels, side, side),
            "sized images": (ROWS, channels, side, side),
            "tiled images": (ROWS, 1, setting("max_num_tiles", default=1), channels, side, side),
            "numbered patches": (ROWS, grid**2, 2 + setting("patch_embed_hidden_size", default=0)),
            "merged patches": (ROWS * grid**2, 2 * patch, 2 * patch, channels),
            "tiles": (ROWS, 1, channels, side, side),
            "two tiles": (ROWS, 2, channels, side, side),
            "video": (ROWS, setting("num_frames", "frames_per_clip", default=2), channels, side, side),
            "patches": (ROWS * grid**2, channels * frames * patch**2),
            "patch images": (ROWS * grid**2, channels, patch, patch),
            "patch rows": (ROWS, grid**2, channels * patch**2),
        }[self.layout]
        name = next(name for name in _PIXELS if name in self._names)
        images = {
            name: self._normal(*shape),
            "high_res_pixel_values": self._normal(*shape),
            "aspect_ratio_ids": torch.ones(ROWS, 1, dtype=torch.long),
            "aspect_ratio_mask": torch.ones(shape[:3], dtype=torch.long),
            "image_grid_thw": torch.tensor([[1, grid, grid]] * ROWS),
            "image_merge_sizes": torch.tensor([2] * ROWS),
            "image_position_ids": torch.cartesian_prod(torch.arange(grid), torch.arange(grid)).repeat(ROWS, 1, 1),
            "spatial_shapes": torch.tensor([[grid, grid]] * ROWS),
        }
        if self.layout != "images":
            images["image_sizes"] = torch.tensor([[side, side]] * ROWS)
        if self.layout == "patch rows":
            images["pixel_attention_mask"] = torch.ones(shape[:2], dtype=torch.long)
        if self.layout == "numbered patches":
            images[name][..., :2] = images["image_position_ids"] + 1
        return images

    def _sounds(self) -> dict[str, Any]:
        keys = "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim", "feature_size"
        bins = find(self.config, *keys, within="audio", default=80)
        is_wave = self.layout in ("samples", "channel")
        length = 7680 if is_wave else 2 * find(self.config, "max_source_positions", "n_window", default=64)
        shape = {"frames": (length, bins), "bins": (bins, length), "samples": (length,), "channel": (1, length)}
        shape |= {"unmasked frames": (length, bins), "spectrogram": (1, length, bins)}
        masks = "attention_mask", "input_features_mask", "feature_attention_mask", "padding_mask"
        sound = {next(name for name in _AUDIO if name in self._names): self._normal(ROWS, *shape[self.layout])}
        if self.layout == "unmasked frames":
            return sound
        return sound | {name: self._mask(length, length // 16 if not self._has_text() else 0) for name in masks}

    def _regions(self) -> dict[str, Any]:
        features = self._normal(ROWS, 4, find(self.config, "visual_feat_dim", "visual_embedding_dim"))
        regions = {"visual_feats": features, "visual_embeds": features, "visual_pos": self._normal(ROWS, 4, 4)}
        return regions | {"visual_attention_mask": self._mask(4)}

    def _series(self) -> dict[str, Any]:
        length = find(self.config, "context_length", default=32)
        if "target_values" in self._names:
            return {"past_values": self._normal(ROWS, length, 1), "target_values": self._integers(0, 1, ROWS)}
        if "past_time_features" in self._names:
            length, horizon = length + max(self.config.lags_sequence), self.config.prediction_length
            times = {"past_time_features": self._normal(ROWS, length, 1), "past_observed_mask": self._mask(length)}
            times |= {"future_time_features": self._normal(ROWS, horizon, 1)}
            return times | {"past_values": self._normal(ROWS, length), "future_values": self._normal(ROWS, horizon)}
        horizon = find(self.config, "horizon_length", "prediction_length", default=8)
        series = {"past_values": self._normal(ROWS, length), "future_values": self._normal(ROWS, horizon)}
        return series | {"freq": self._integers(0, 2, ROWS)}

    def _targets(self, inputs: dict[str, Any]) -> dict[str, Any]:
        side = next((inputs[name].shape[-1] for name in _PIXELS if name in inputs), 0)
        objects = range(1, ROWS + 1)  # in each image
        if self.task == "contrastive":
            return {"return_loss": True}
        if self.task == "detection":
            boxes = [0.3 + 0.2 * self._normal(count, 4).sigmoid() for count in objects]
            return {"labels": [{"class_labels": self._integers(0, 2, len(at)), "boxes": at} for at in boxes]}
        if self.task == "instance segmentation":
            masks = [self._integers(0, 2, count, side, side).float() for count in objects]
            return {"mask_labels": masks, "class_labels": [self._integers(0, 2, count) for count in objects]}
        if self.task == "semantic segmentation":
            return {"labels": self._integers(0, CLASSES, ROWS, side, side)}
        if self.task == "depth estimation":
            return {"labels": self._normal(ROWS, side, side).exp()}
        if self.task == "token classification":
            mask = inputs["attention_mask"]
            return {"labels": self._integers(0, CLASSES, *mask.shape).masked_fill(mask == 0, -100)}
        if self.task.endswith("classification"):
            return {"labels": self._integers(0, CLASSES, ROWS)}
        if self.task == "visual question answering":
            return {"labels": self._normal(ROWS, CLASSES).sigmoid()}
        if self.task in ("CTC", "transducer"):
            words = self._words(4)
            return {"labels": words[:, 1:].clone(), "decoder_input_ids": words}
        if ("decoder_input_ids" in self._names and self.config.is_encoder_decoder) or "input_ids" not in inputs:
            labels = self._words(5).masked_fill(self._mask(5) == 0, -100)
            return {"labels": labels, "decoder_input_ids": self._words(5)}
        ids = inputs["input_ids"]
        is_word = (inputs["attention_mask"] == 1) & (inputs.get("mm_token_type_ids", 0) == 0)
        return {"labels": (self._words(ids.shape[1]) if self.task == "masked LM" else ids).masked_fill(~is_word, -100)}

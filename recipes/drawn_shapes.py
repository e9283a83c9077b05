"""Images for vision.yaml that need no download."""

import torch


class DrawnShapes(torch.utils.data.Dataset):
    classes = ("disc", "ring", "cross")

    def __init__(self, count: int, seed: int, size: int = 32) -> None:
        self.size = size
        self.places = torch.rand(count, 3, generator=torch.Generator().manual_seed(seed))

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        left, top, scale = self.places[index]
        axis, radius = torch.linspace(0, 1, self.size), 0.2 + 0.1 * scale
        x, y = torch.meshgrid(axis - 0.3 - 0.4 * left, axis - 0.3 - 0.4 * top, indexing="xy")
        distance = torch.hypot(x, y) / radius
        label = index % len(self.classes)
        inside = (distance < 1) & [distance >= 0, distance > 0.7, torch.minimum(x.abs(), y.abs()) < 0.04][label]
        # pipetrain seeds the global generator for each sample: the noise is new each epoch, and the same on resuming.
        image = 2.0 * inside - 1 + 0.2 * torch.randn(3, self.size, self.size)
        return {"pixel_values": image, "labels": torch.tensor(label)}

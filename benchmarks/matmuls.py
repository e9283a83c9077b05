"""What three ways of rearranging a linear layer's matmuls would gain on one core of this CPU.

    python benchmarks/matmuls.py [fp32|bf16]

The planner does none of them. Each figure is how many times as fast the matmuls concerned would be, with the
rearranging itself left out, so it is an upper bound. Run it on an idle machine.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

from pipetrain.distributed.tuning import reuse_memory

SHAPES = {"small": (128, 128), "medium": (256, 384), "head": (128, 768)}  # a microbatch's tokens, and the width
LAYERS, SIBLINGS, MICROBATCHES, ROUNDS = 4, 3, 4, 41


def gain(usual: Callable[[], object], other: Callable[[], object]) -> float:
    def seconds(function: Callable[[], object]) -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    return statistics.median(seconds(usual) / seconds(other) for _ in range(ROUNDS))


def gains(tokens: int, width: int, dtype: torch.dtype) -> list[float]:
    weights = torch.randn(LAYERS, SIBLINGS * width, width).to(dtype)
    totals = torch.zeros(weights.shape)
    inputs = torch.randn(MICROBATCHES * tokens, width).to(dtype)
    gradients = torch.randn(MICROBATCHES * tokens, SIBLINGS * width).to(dtype)
    rows, of_results = inputs[:tokens], gradients[:tokens]
    packed = [torch.ops.mkldnn._reorder_linear_weight(weight, tokens) for weight in weights]

    def accumulate(total: torch.Tensor, gradient: torch.Tensor, given: torch.Tensor) -> None:
        total.addmm_(gradient.T, given) if dtype == total.dtype else total.add_(gradient.T @ given)

    def layers(parts: int) -> None:
        for weight, total in zip(weights, totals):
            for own, own_total, gradient in zip(weight.chunk(parts), total.chunk(parts), of_results.chunk(parts, 1)):
                rows @ own.T, gradient @ own, accumulate(own_total, gradient, rows)

    def weight_gradients(jobs: int) -> None:
        for gradient, given in zip(gradients.chunk(jobs), inputs.chunk(jobs)):
            for total in totals:
                accumulate(total, gradient, given)

    return [
        gain(lambda: layers(SIBLINGS), lambda: layers(1)),
        gain(lambda: weight_gradients(MICROBATCHES), lambda: weight_gradients(1)),
        gain(
            lambda: [rows @ weight.T for weight in weights],
            lambda: [torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "") for weight in packed],
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("precision", nargs="?", choices=["fp32", "bf16"], default="fp32")
    dtype = torch.float32 if parser.parse_args().precision == "fp32" else torch.bfloat16
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        parser.error("oneDNN has no bf16 kernels for this CPU, and pipetrain multiplies in fp32 here")
    reuse_memory()
    torch.set_num_threads(1)
    print("| Shape | Three siblings merged | Four microbatches' weight gradients merged | Forward on packed weights |")
    print("|---|---|---|---|")
    for name, (tokens, width) in SHAPES.items():
        print(f"| {name} |", *(f"{ratio:.2f} |" for ratio in gains(tokens, width, dtype)))


if __name__ == "__main__":
    main()

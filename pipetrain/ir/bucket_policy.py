"""How a bucket's weights, gradients and update are sharded. Only this module interprets `mesh.zero`."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipetrain.ir.mesh import Mesh


@dataclass(frozen=True)
class BucketPolicy:
    copies: int = 1  # the ranks that hold the bucket, and so sum its gradients
    shard_optimizer: bool = False  # each of them updates one part
    shard_gradients: bool = False  # each keeps only that part's gradient, and reduces after every microbatch
    shard_weights: bool = False  # each keeps only that part's weights, and gathers the others to use them
    keep_gathered: bool = False  # it gathers them once for the whole step, and not in every job

    @property
    def gather_after_update(self) -> bool:
        return self.shard_optimizer and not self.shard_weights

    @property
    def gather_in_each_job(self) -> bool:
        return self.shard_weights and not self.keep_gathered


def bucket_policy(
    mesh: Mesh, zero: int, pp_ranks: Sequence[int] = (0,), *, elementwise: bool = False, cuda_graphs: bool = False
) -> BucketPolicy:
    """`pp_ranks` has an entry for each stage that holds the bucket, so several for tied weights.

    An `elementwise` optimizer lets the holders of a tied weight each update a part, even without ZeRO.
    """
    replicas, holders = mesh.size("dp"), len(set(pp_ranks))
    if replicas == 1:
        return BucketPolicy(holders, shard_optimizer=elementwise and holders > 1)
    # The ranks of a tied weight reach a microbatch at different times, so they meet once, at the end of the step.
    # A CUDA graph needs the gradients at fixed addresses, so reducing them sooner would free nothing.
    level = min(zero, 1) if holders > 1 or (cuda_graphs and zero == 2) else zero
    return BucketPolicy(holders * replicas, level >= 1, level >= 2, level >= 3)

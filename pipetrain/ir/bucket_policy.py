"""How a bucket's gradients are reduced and its weights updated. Only this module interprets `mesh.zero`."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipetrain.ir.mesh import Mesh


@dataclass(frozen=True)
class BucketPolicy:
    copies: int = 1  # the ranks that hold the bucket, and so sum its gradients
    shard_optimizer: bool = False  # each of them updates one part
    shard_gradients: bool = False  # between jobs, each keeps only that part's gradient

    @property
    def reduce_each_microbatch(self) -> bool:
        return self.shard_gradients

    @property
    def gather_after_update(self) -> bool:
        return self.shard_optimizer


def bucket_policy(mesh: Mesh, zero: int, pp_ranks: Sequence[int] = (0,), *, elementwise: bool = False) -> BucketPolicy:
    """`pp_ranks` has an entry for each stage that holds the bucket, so several for tied weights.

    An `elementwise` optimizer lets the holders of a tied weight each update a part, even without ZeRO.
    """
    replicas, holders = mesh.size("dp"), len(set(pp_ranks))
    if replicas == 1:
        return BucketPolicy(holders, shard_optimizer=elementwise and holders > 1)
    # The stages of a tied weight reach a microbatch at different times, so they reduce once, at the end.
    return BucketPolicy(holders * replicas, shard_optimizer=zero >= 1, shard_gradients=zero >= 2 and len(pp_ranks) == 1)

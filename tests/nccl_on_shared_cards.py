"""Preloaded by the ranks' parent, it lets real NCCL run with fewer cards than ranks.

NCCL refuses two ranks of one host on one card, so each rank poses as a host of its own. They then talk over loopback
sockets: slowly, but under NCCL's own rules of order, streams and blocking.
"""

import os

from pipetrain.distributed import devices

devices._check_devices = lambda config, assignment: None
os.register_at_fork(after_in_child=lambda: os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_NET="Socket"))

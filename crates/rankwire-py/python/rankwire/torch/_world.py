"""A world whose processes find each other through a torch store."""

import os
import secrets
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .. import _native
from .._world import close_cluster, open_clusters
from ._gloo import GlooCarrier


class World:
    """Its group makes no calls of its own: each process group is a part of it."""

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        # A store can outlive a world, and a failed attempt.
        attempt = f"rankwire/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}"
        store = dist.PrefixStore(f"{attempt}/{store.add(f'{attempt}/joins/{rank}', 1)}", store)
        store.set(str(rank), f"{secrets.token_hex(16)} {_native.host_identity(rank)}")
        keys = [str(other) for other in range(size)]
        store.wait(keys, timeout)
        cards = [bytes(card).decode().partition(" ") for card in store.multi_get(keys)]
        self.cluster = None
        if all(host == cards[0][2] for _, _, host in cards):
            self.group = _native.join_as(cards[0][0], rank, size, timeout.total_seconds())
        else:
            carrier = GlooCarrier(dist.PrefixStore("gloo", store), rank, size, timeout)
            self.cluster = _native.Cluster.over(carrier, carrier.transfers, rank, size)
            open_clusters.append(self.cluster)
            self.group = self.cluster.join()
            self.group.set_timeout(timeout.total_seconds())
        self.is_open = True

    def close(self) -> None:
        self.is_open = False
        self.group.close()
        if self.cluster:
            close_cluster(self.cluster)

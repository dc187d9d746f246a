"""Keeps an optimizer in step with those of the other ranks."""

from dither._optim._replicas._replica_sync import ReplicaSync
from dither._optim._replicas._unsharded import whole_distribution, whole_modules

"""Ranks, shards and the wrappers of DDP and torch.compile."""

from dither._distributed._ranks import Ranks, differences, in_a_job
from dither._distributed._shards import Sharding, is_sharded, sharding_of
from dither._distributed._wrappers import (
    announce_forwards,
    check_no_wrapper_inside,
    follow,
    inner_module,
    leave_out,
)

"""Rejecting a job that cannot fit in memory, before it starts."""

import psutil

from cigt_tf.errors import CigtError

_MAX_MEMORY_FRACTION = 0.75


def check_memory(required_bytes: int, job: str, advice: str) -> None:
    limit = _MAX_MEMORY_FRACTION * psutil.virtual_memory().total
    if required_bytes > limit:
        raise CigtError(
            f"{job} needs about {required_bytes / 1e9:,.0f} GB. The limit is "
            f"{limit / 1e9:,.0f} GB, {_MAX_MEMORY_FRACTION:.0%} of this machine's memory. {advice}"
        )

"""Locks that a forked child never inherits from another thread."""

import os
import sys
import threading


def fork_safe_lock() -> "threading.RLock":
    """A fork waits for it. Locks made later are taken first, so they must be the outer ones."""
    lock = threading.RLock()
    if sys.platform != "win32":
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock

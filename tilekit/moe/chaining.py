"""Lets each MoE kernel be launched while the one before it still runs, on Hopper and newer.

That hides the launch latency, which is much of a decoding step's time.
"""

import cuda.tile as ct


def follow_previous() -> None:
    ct.grid_dependency_control_wait()
    ct.grid_dependency_control_launch_dependents()

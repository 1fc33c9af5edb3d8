"""Lets each MoE kernel be launched while the one before it still runs, on Hopper and newer.

That hides the launch latency, which is much of a decoding step's time.
"""

import cuda.tile as ct

from ...compiler import frontend


def follow_previous() -> None:
    """The first statement of every kernel that is launched early."""
    # Code from an older compiler is never launched early.
    if ct.static_eval(frontend.has_dependent_launch(frontend.exporting.get())):
        ct.grid_dependency_control_wait()
        ct.grid_dependency_control_launch_dependents()

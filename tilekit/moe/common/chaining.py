"""Lets each MoE kernel be launched while the one before it still runs, on Hopper and newer.

That hides the launch latency, which is much of a decoding step's time. A kernel lets the next one
start only after its own wait, so all but the last kernel before that one have ended by then. Only
a kernel that prepares a GEMM's arrays may do so earlier, since the GEMM comes next and expects it.

A call's first kernel writes nothing before its wait. Its workspaces may be those that the call
before it has just freed, and whose last kernel still runs.
"""

import cuda.tile as ct

from ...compiler import frontend


def wait_for_previous() -> None:
    # Code from an older compiler is never launched early.
    if ct.static_eval(frontend.has_dependent_launch(frontend.exporting.get())):
        ct.grid_dependency_control_wait()


def let_next_start() -> None:
    if ct.static_eval(frontend.has_dependent_launch(frontend.exporting.get())):
        ct.grid_dependency_control_launch_dependents()


def follow_previous() -> None:
    """A kernel that is launched early does this before it touches what the last one may write."""
    wait_for_previous()
    let_next_start()

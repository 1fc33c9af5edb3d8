"""Shared by the examples: runs a check on the CPU, and on the GPU if there is one."""

import tilekit


def on_each_backend(check):
    for name in ("reference", "cuda"):
        if name == "cuda" and not (gpu := tilekit.gpu_status()):
            print(f"cuda: skipped. {gpu.reason}")
            continue
        with tilekit.backend(name):
            check()
        print(f"{name}: matches NumPy")

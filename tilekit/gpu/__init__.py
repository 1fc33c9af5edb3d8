"""The GPU backend: tileiras, the CUDA driver, streams and launches."""

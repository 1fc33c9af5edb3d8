"""The GPU backend: compiling, streams, packing, the warm path and contexts."""

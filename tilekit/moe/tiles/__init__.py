"""Which tiles each GEMM gets: a table for each architecture, and those that were tuned."""

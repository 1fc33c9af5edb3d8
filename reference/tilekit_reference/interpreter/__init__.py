"""Runs Tile IR with NumPy. Start reading at `program.Program`."""

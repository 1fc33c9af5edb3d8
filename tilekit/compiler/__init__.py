"""From a Python function to bytecode, and from bytecode to a cubin."""

"""The arguments of a launch as memory, and the ways in which ops address it."""

"""Compiling ahead of the launches: what they will need, and building all of that at once."""

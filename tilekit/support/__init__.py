"""Stored files, progress and warnings: what every layer may use."""

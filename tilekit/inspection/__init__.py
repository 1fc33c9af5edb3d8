"""What a launch takes of a GPU, and what will make it slow. None of it needs a GPU."""

from .report import Report, inspect

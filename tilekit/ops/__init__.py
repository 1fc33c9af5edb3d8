"""Calls of several launches: each is checked into an Operation, planned as data, and run."""

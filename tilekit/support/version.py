"""This release's number."""

VERSION = "0.3.0"

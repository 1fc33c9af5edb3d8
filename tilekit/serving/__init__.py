"""Warm-up, manifests, bundles and torch ops."""

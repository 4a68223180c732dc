"""Workloads on the public API, short enough to copy."""

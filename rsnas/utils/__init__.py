"""Paths, atomic writes, signals and threads."""

"""Batches of scenes: run here or on Dask, and skip results that are up to date."""

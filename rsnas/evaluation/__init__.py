"""Pixel, object and classification metrics of predictions against the ground truth."""

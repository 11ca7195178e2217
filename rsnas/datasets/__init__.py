"""Datasets for segmentation and classification: labels, tiles and train/validation splits."""

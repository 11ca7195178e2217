"""One training loop for segmentation, classification and architecture search."""

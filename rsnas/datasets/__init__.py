"""Labels, tiles and splits."""

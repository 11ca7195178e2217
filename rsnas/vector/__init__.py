"""Vector files: reading polygons onto a raster's grid, and writing layers of footprints."""

"""Raster imagery: opening any input as a `Scene`, preprocessing it, and writing GeoTIFFs."""

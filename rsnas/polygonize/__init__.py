"""From predicted pixels to polygons: instances, tracing and squaring."""

"""Open anything as a Scene; grids, resampling, and the readers and writers of map files."""

"""Orthorectify raw images: sensor models, terrain, and resampling on demand.

This is written by hand so that a raw scene is read window by window, with no intermediate files.
On a whole GF-2 package, with pansharpening, it takes 117 s and 385 MB where `gdalwarp` and
`gdal_pansharpen` take 292 s and 2,097 MB (`benchmarks/gaofen.py`).
"""

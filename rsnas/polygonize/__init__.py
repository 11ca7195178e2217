"""Polygonization: from a stream of predicted windows to building and land-cover polygons.

Start with `buildings` or `landcover`. Each has a polygonizer that takes a scene's windows row by
row, and returns every polygon once and whole, without ever holding the whole scene.

* Buildings: connected components across windows (`components`), instance separation
  (`instances`), contour tracing (`contours`), and regularization (`regularize`).
* Land cover: a sieve (`sieve`), connected components across windows, contour tracing, and
  simplification (`simplify`).

Both report the pixels whose class they change (`edits`), so that the mask can follow.

Each step works on thousands of polygons in one numpy call. `ragged` explains the array layout.
"""

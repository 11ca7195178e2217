"""Change detection: which buildings are new, removed or changed between two dates.

1. `dates` opens each side, which is imagery or a layer, and `ground` finds the grid and the area
   on which the two are compared.
2. `alignment` measures the shift between them.
3. `detector` streams both through the model and the polygonizer, window by window.
4. `matching` pairs their buildings. Whatever only one date has is a candidate for a change, and
   `evidence` scores it from the probabilities and the `edges` of both.
5. `layer` and `preview` write the result, which `tables` holds.
"""

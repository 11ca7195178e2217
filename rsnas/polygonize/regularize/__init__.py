"""Building regularization: from pixel contours to straight walls and right angles.

`regularizer` describes the method and runs its steps, which are `arcs`, `orientation`, `line_fit`,
`junctions` and `outlines`. `overlaps` then separates buildings that were close but did not touch.
"""

"""Building regularization: from pixel contours to straight walls and right angles."""

"""Raw Gaofen Level-1A packages: find, unpack, align, sharpen and calibrate them."""

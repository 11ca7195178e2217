"""Raw Gaofen Level-1A packages: find, unpack, co-register, pansharpen and calibrate them.

A package has a multispectral (MSS) image, a panchromatic (PAN) image, or both. Each is a TIFF of
digital numbers, with its RPCs in an RPB file and its metadata in an XML file.
"""

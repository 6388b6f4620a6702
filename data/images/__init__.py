"""Reading of images that need more than Pillow.

These are TIFF, DICOM and NumPy files, images of more than 8 bits per value ("deep" images), and
files with broken metadata.
"""

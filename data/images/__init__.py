"""Images that need more than Pillow: TIFF, DICOM, arrays, deep values and broken metadata."""

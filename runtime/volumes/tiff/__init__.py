"""TIFF, with ImageJ and OME metadata: its reader and writer."""

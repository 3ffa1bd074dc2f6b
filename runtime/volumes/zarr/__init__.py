"""OME-Zarr: its metadata, reader and writer."""

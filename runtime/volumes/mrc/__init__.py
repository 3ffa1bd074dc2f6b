"""MRC: its header, reader and writer."""

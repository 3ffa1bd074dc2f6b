"""The napari plugin. Only napari imports this package, through `napari.yaml`."""

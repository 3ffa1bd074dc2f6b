"""File names of outputs and their previews."""

from pathlib import Path

from jvs.runtime.volumes import is_png, is_zarr_series, split_name

_DEFAULT_EXTENSION = ".mrc"  # inputs with an unknown extension are read as MRC


def get_output_name(source: Path, extension: str | None = None, stem_suffix: str = "") -> str:
    """Return the input's name without its compression extension. `extension` sets the format; PNG defaults to TIFF."""
    stem, source_extension, _ = split_name(source.with_suffix(".tif") if is_png(source) else source)
    return f"{stem}{stem_suffix}{extension or source_extension or _DEFAULT_EXTENSION}"


def get_default_output_path(source: Path, stem_suffix: str, extension: str | None = None) -> Path:
    """Return a path in the input's directory: NAME.mrc gives NAME_<stem_suffix>.mrc."""
    directory = source.parent.parent if is_zarr_series(source) else source.parent
    return directory / get_output_name(source, extension, f"_{stem_suffix}")


def get_preview_path(output: Path) -> Path:
    """Append .png to the full name, so that a.mrc and a.tif have distinct previews."""
    return output.with_name(f"{output.name}.png")

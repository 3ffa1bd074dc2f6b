"""The XML metadata of OME-TIFF files. An output preserves its input's XML, except for the storage attributes.

minidom is used because it preserves namespaces and their prefixes.
"""

import math
from typing import Any
from xml.dom import minidom

from jvs.runtime.errors import JvsError, TruncatedFileError
from jvs.runtime.volumes import units
from jvs.runtime.volumes.axes import UNNAMED_AXIS
from jvs.runtime.volumes.output_spec import Geometry, OutputSpec

_TEMPLATE_XML = (
    '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"><Image ID="Image:0"><Pixels ID="Pixels:0">'
    '<Channel ID="Channel:0:0" SamplesPerPixel="1"/></Pixels></Image></OME>'
)
_STACK_AXES = "ZCT"
_ELEMENTS_BEFORE_DESCRIPTION = ("AcquisitionDate", "ExperimenterRef")
"""The schema fixes the order of an Image's children."""
_STORAGE_ELEMENTS = ("TiffData", "BinData", "MetadataOnly")


def _find_elements(parent: Any, name: str) -> list[Any]:
    return list(parent.getElementsByTagNameNS("*", name))


def _parse_pixels(xml: str) -> Any:
    """Return the Pixels element. Raises JvsError unless there is exactly one."""
    elements = _find_elements(minidom.parseString(xml), "Pixels")
    if not elements:
        raise JvsError("the OME metadata are in another file; save the stack as one file")
    if len(elements) > 1:
        raise JvsError(f"the OME metadata list {len(elements)} separate images; save one stack per file")
    return elements[0]


def _get_axis_length(pixels: Any, axis: str) -> int:
    return int(pixels.getAttribute(f"Size{axis}"))


def check_ome_completeness(xml: str, page_count: int) -> None:
    """Raise JvsError if the file contains only part of its image. tifffile would fill the rest with zeros."""
    pixels = _parse_pixels(xml)
    filenames = {uuid.getAttribute("FileName") for uuid in _find_elements(pixels, "UUID")}
    if len(filenames) > 1:
        raise JvsError(f"the file is one of {len(filenames)} in a multi-file OME image; merge them into one stack")
    sample_counts = [int(channel.getAttribute("SamplesPerPixel") or 1) for channel in _find_elements(pixels, "Channel")]
    plane_count = math.prod(_get_axis_length(pixels, axis) for axis in _STACK_AXES) // max(sample_counts, default=1)
    for tiff_data in _find_elements(pixels, "TiffData"):
        plane_count = max(plane_count, int(tiff_data.getAttribute("PlaneCount") or 0))
    if plane_count > page_count:
        raise TruncatedFileError(
            f"the file is truncated: expected {plane_count:,} OME planes, found {page_count:,} pages"
        )


def find_ome_page_axis(xml: str) -> str:
    """Return the name of the page axis, for metadata that do not reference the pages, as in a renamed file."""
    pixels = _parse_pixels(xml)
    axes = [axis.lower() for axis in _STACK_AXES if _get_axis_length(pixels, axis) > 1]
    if len(axes) > 1:
        raise JvsError("the OME metadata do not match the pages; if the file was renamed, restore its original name")
    return "".join(axes) or UNNAMED_AXIS


def parse_ome_geometry(xml: str) -> Geometry:
    pixels = _parse_pixels(xml)
    sizes = []
    for axis in "ZYX":
        field = f"PhysicalSize{axis}"
        sizes.append(units.to_angstroms(pixels.getAttribute(field), pixels.getAttribute(f"{field}Unit") or "µm", field))
    field = "TimeIncrement"
    interval = units.to_seconds(pixels.getAttribute(field), pixels.getAttribute(f"{field}Unit") or "s", field)
    return Geometry(units.make_voxel_size(*sizes), ome_xml=xml, frame_seconds=interval)


def make_ome_options(spec: OutputSpec) -> dict[str, Any]:
    """Return the arguments of `tifffile.imwrite` for OME-TIFF."""
    pixels = _parse_pixels(spec.geometry.ome_xml or _TEMPLATE_XML)
    if spec.geometry.ome_xml is None:
        _set_scale(pixels, spec.geometry)
    _set_storage(pixels, spec)
    _add_description(pixels.parentNode, spec.description_line)
    root = pixels.ownerDocument.documentElement
    _remove_attribute(root, "UUID")  # it identifies the input file
    xml = '<?xml version="1.0" encoding="UTF-8"?>' + root.toxml()
    return {"shape": spec.series_shape, "ome": False, "metadata": None, "description": xml.encode()}


def _set_scale(pixels: Any, geometry: Geometry) -> None:
    if geometry.voxel_size:
        sizes, unit = units.to_display_units(geometry.voxel_size)
        for axis, size in zip("ZYX", sizes):
            pixels.setAttribute(f"PhysicalSize{axis}", str(size))
            pixels.setAttribute(f"PhysicalSize{axis}Unit", unit)
    if geometry.frame_seconds:
        pixels.setAttribute("TimeIncrement", str(geometry.frame_seconds))


def _set_storage(pixels: Any, spec: OutputSpec) -> None:
    for axis, length in zip("CTZYX", (1, spec.frame_count, *spec.frame_shape)):
        pixels.setAttribute(f"Size{axis}", str(length))
    pixels.setAttribute("DimensionOrder", "XYCZT")
    pixels.setAttribute("Type", "float")
    pixels.setAttribute("BigEndian", "false")
    _remove_attribute(pixels, "SignificantBits")
    for channel in _find_elements(pixels, "Channel"):
        channel.setAttribute("SamplesPerPixel", "1")
    for name in _STORAGE_ELEMENTS:
        for element in _find_elements(pixels, name):
            element.parentNode.removeChild(element)
    tiff_data = _insert_child(pixels, "TiffData", after=("Channel",))
    tiff_data.setAttribute("IFD", "0")
    tiff_data.setAttribute("PlaneCount", str(spec.shape[0]))


def _add_description(image: Any, line: str) -> None:
    descriptions = [child for child in image.childNodes if child.localName == "Description"]
    if descriptions:
        description, text = descriptions[0], "\n" + line
    else:
        description, text = _insert_child(image, "Description", after=_ELEMENTS_BEFORE_DESCRIPTION), line
    description.appendChild(image.ownerDocument.createTextNode(text))


def _insert_child(parent: Any, name: str, after: tuple[str, ...]) -> Any:
    """Insert an element in the namespace of `parent`, before the first child that is not named in `after`."""
    qualified_name = parent.tagName.removesuffix(parent.localName) + name
    child = parent.ownerDocument.createElementNS(parent.namespaceURI, qualified_name)
    successors = (node for node in parent.childNodes if node.localName and node.localName not in after)
    return parent.insertBefore(child, next(successors, None))


def _remove_attribute(element: Any, name: str) -> None:
    if element.hasAttribute(name):
        element.removeAttribute(name)

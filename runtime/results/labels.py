"""The label in an output's header that records the package version and the model."""

import re
from importlib.metadata import version

from jvs.runtime.models.metadata import ModelMetadata

_MRC_LABEL_LENGTH = 80
_CHECKSUM_DIGITS = 8
_UNSAFE_CHARACTERS = re.compile(r"[^\w./+-]")  # other programs parse labels for keywords and `key = value` pairs


def format_output_label(metadata: ModelMetadata, model_name: str) -> str:
    """Return a label that fits every output format. A long `model_name` is truncated at its start."""
    release, checksum = version("jvs-denoise"), metadata.checksum[:_CHECKSUM_DIGITS]
    prefix, suffix = f"Written by jvs-denoise {release} with ", f" {checksum}"
    if metadata.restores:
        prefix, suffix = f"Restored by jvs-denoise {release} with ", f" {checksum}: wedge inferred"
    max_name_length = _MRC_LABEL_LENGTH - len(prefix) - len(suffix)
    return prefix + _UNSAFE_CHARACTERS.sub("_", model_name)[-max_name_length:] + suffix


def is_restored_label(text: str) -> bool:
    """Return whether the last label in `text` is that of a restored output. Earlier labels are from its input."""
    return text.rfind("Restored by jvs-denoise") > text.rfind("Written by jvs-denoise")

"""Maps field names to the keys of a stored format, which keep their spelling in every release."""

from collections.abc import Mapping
from typing import Any


class StoredKeys:
    """Each keyword argument is a field name, and its value the stored key. Other fields are stored by name."""

    def __init__(self, **keys: str) -> None:
        self._keys, self._field_names = keys, {key: name for name, key in keys.items()}

    def encode_fields(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {self._keys.get(name, name): value for name, value in fields.items()}

    def decode_keys(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return {self._field_names.get(key, key): value for key, value in stored.items()}

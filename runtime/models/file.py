"""Model files: an ONNX file with metadata, or an engine file, which is a zip of that file and a TensorRT plan."""

import hashlib
import json
import zipfile
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from google.protobuf.message import DecodeError

from jvs.runtime.arrays import Shape
from jvs.runtime.errors import JvsError, format_error
from jvs.runtime.models.checksum import compute_model_checksum
from jvs.runtime.models.metadata import ModelMetadata, Precision
from jvs.runtime.models.onnx_schema import EXTERNAL, FLOAT, FLOAT16, parse_envelope, parse_model
from jvs.runtime.stored_keys import StoredKeys

BUNDLED_DENOISING_MODEL = Path(__file__).parent / "tomogram.onnx"
BUNDLED_RESTORATION_MODEL = Path(__file__).parent / "restore.onnx"
RUN_MODEL_FILENAME = "model.onnx"
"""The model's file name in a run directory."""
METADATA_KEY = "jvs.card"
STORED_ENGINE_KEYS = StoredKeys(tensorrt_package="flavour")
INPUT, OUTPUT = "input", "output"
_MAX_FILE_BYTES = 2**32
"""Protobuf's limit is 2 GiB, and an engine file holds the weights twice. A larger file is rejected before reading."""
_ZIP_MAGIC = b"PK"
_FORMAT_ERRORS = (DecodeError, zipfile.BadZipFile, KeyError, ValueError, TypeError)


def resolve_model_path(path: Path | None, restore: bool = False) -> Path:
    """Return `path`, the model in it if it is a run directory, or a bundled model if it is None."""
    if path is None:
        return BUNDLED_RESTORATION_MODEL if restore else BUNDLED_DENOISING_MODEL
    if path.is_dir():
        path = path / RUN_MODEL_FILENAME
    if restore:
        ModelFile.read(path).metadata.require_restoration_model()
    return path


@dataclass(frozen=True)
class Engine:
    """A serialised TensorRT engine and its build parameters."""

    plan: bytes = field(repr=False)
    tile: Shape
    """The maximum tile shape of its optimisation profile."""
    tensorrt_package: str
    version: str
    precision: Precision


@dataclass(frozen=True)
class ModelFile:
    """The verified content of a model file."""

    path: Path
    content: bytes = field(repr=False)
    """The ONNX file."""
    metadata: ModelMetadata
    engine: Engine | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read an ONNX file or an engine file, and verify its checksum."""
        if path.is_dir():
            raise JvsError(f"{path} is a directory, not a model file; export a run with jvs-export onnx")
        try:
            content, engine = _read_content(path)
            return cls(path, content, _read_verified_metadata(content), engine)
        except _FORMAT_ERRORS:
            raise JvsError(f"{path}: damaged, or neither an ONNX model nor an engine from jvs-export") from None
        except JvsError as error:
            raise JvsError(f"{path}: {error}") from None
        except OSError as error:
            raise JvsError(f"cannot read the model {path}: {error.strerror}") from None

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the ONNX file."""
        return hashlib.sha256(self.content).hexdigest()

    def get_opset_version(self) -> int:
        """Return the opset version of the default ONNX domain."""
        opsets = parse_model(self.content).opset_import
        return int(next(entry.version for entry in opsets if entry.domain in ("", "ai.onnx")))

    def list_operators(self) -> list[str]:
        """Return the `op_type` of each node."""
        return [node.op_type for node in parse_model(self.content).graph.node]

    def serialise(self, fp32: bool) -> bytes:
        """Return the ONNX file. With `fp32`, it is converted to compute in FP32 with the same weight values."""
        if not fp32:
            return self.content
        model = parse_model(self.content)
        _convert_to_fp32(model.graph)
        return bytes(model.SerializeToString())

    def write_engine(self, engine: Engine, path: Path) -> None:
        """Write an engine file: this model, and an engine that was built from it."""
        write_engine(engine, path)
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("model.onnx", self.content)


def write_engine(engine: Engine, path: Path) -> None:
    """Write an engine and its build parameters, without the model."""
    description = STORED_ENGINE_KEYS.encode_fields(asdict(engine))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("plan", description.pop("plan"))
        archive.writestr("engine.json", json.dumps(description))


def read_engine(path: Path) -> Engine:
    """Read a file that `write_engine` wrote."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _read_archived_engine(archive)
    except (*_FORMAT_ERRORS, OSError) as error:
        raise JvsError(f"cannot read the engine {path}: {format_error(error)}") from None


def _read_archived_engine(archive: zipfile.ZipFile) -> Engine:
    description = STORED_ENGINE_KEYS.decode_keys(json.loads(archive.read("engine.json")))
    description["tile"] = tuple(description["tile"])
    return Engine(archive.read("plan"), **description)


def _read_content(path: Path) -> tuple[bytes, Engine | None]:
    if path.stat().st_size >= _MAX_FILE_BYTES:
        raise JvsError("not a model: its size exceeds the limit of 4 GiB")
    with path.open("rb") as stream:
        is_engine = stream.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
    if not is_engine:
        return path.read_bytes(), None
    with zipfile.ZipFile(path) as archive:
        return archive.read("model.onnx"), _read_archived_engine(archive)


def _read_verified_metadata(content: bytes) -> ModelMetadata:
    properties = {entry.key: entry.value for entry in parse_envelope(content).metadata_props}
    if METADATA_KEY not in properties:
        raise JvsError(f"it has no {METADATA_KEY} metadata, so it is damaged or was not written by jvs-export")
    metadata = ModelMetadata.from_json(properties[METADATA_KEY])
    if any(tensor.data_location == EXTERNAL for tensor in parse_model(content).graph.initializer):
        raise JvsError("its weights are external data in another file; a model must be a single file")
    if metadata.checksum != compute_model_checksum(content, properties[METADATA_KEY]):
        raise JvsError("the model is damaged: it does not match its checksum")
    return metadata


def _convert_to_fp32(graph: Any) -> None:
    """Convert every FP16 weight, constant and cast to FP32, in place."""
    del graph.value_info[:]
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    constants = [attribute.t for attribute in attributes if attribute.HasField("t")]
    for tensor in [*graph.initializer, *constants]:
        if tensor.data_type == FLOAT16:
            bits = tensor.raw_data or np.array(tensor.int32_data, "<u2").tobytes()
            tensor.raw_data = np.frombuffer(bits, "<f2").astype("<f4").tobytes()
            tensor.data_type = FLOAT
            del tensor.int32_data[:]
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == FLOAT16:
            attribute.i = FLOAT

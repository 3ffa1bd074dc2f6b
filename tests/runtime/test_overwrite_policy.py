"""The overwrite policy: user data are replaced only with `overwrite`, and inputs are never replaced."""

import dataclasses
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jvs.runtime import JvsError, denoise_file, volumes
from jvs.runtime.results.provenance_tags import create_provenance_tag
from jvs.runtime.results.saving import save_array
from jvs.runtime.settings import Options
from jvs.runtime.volumes.mrc.header import HEADER_BYTES
from tests.helpers import create_function_model, list_relative_paths, read_array

VOLUME = np.random.default_rng(0).normal(size=(4, 6, 8)).astype("f4")
SUFFIXES = [".mrc", ".tif", ".zarr"]


@pytest.fixture(scope="module")
def identity_model():
    with create_function_model() as model:
        yield model


def read_file_bytes(path):
    files = [path / name for name in list_relative_paths(path)] if path.is_dir() else [path]
    return {file: file.read_bytes() for file in files if file.exists()}


def flip_voxel_bit(result, position):
    """Flip one bit at `position`, from 0 to 1, in the voxel data. The size and mtime are unchanged."""
    file = result / "0/0/0/0" if result.is_dir() else result
    content, status = bytearray(file.read_bytes()), file.stat()
    start = 0 if result.is_dir() else content.find(read_array(result)[0, 0].tobytes())
    content[start + int(position * (min(VOLUME.nbytes, len(content)) - 1))] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


ACTIONS = st.sampled_from(["run", "run", "overwrite", "new input", "edit", "foreign", "delete"])


@given(st.sampled_from(SUFFIXES), st.lists(ACTIONS, max_size=8), st.floats(0, 1))
def test_overwrite_policy_for_any_action_sequence_preserves_user_data(identity_model, suffix, actions, position):
    directory = Path(tempfile.mkdtemp(dir="."))
    source, output = directory / "a.mrc", directory / f"out{suffix}"
    input_version, output_version, has_user_data = 0, None, False
    save_array(source, VOLUME)
    for action in ["run", *actions, "new input", "run"]:
        original = read_file_bytes(output)
        if action == "new input":
            input_version += 1
            save_array(source, VOLUME + input_version)
        elif action == "edit" and original and not has_user_data:
            flip_voxel_bit(output, position)
            has_user_data = True
        elif action == "foreign":
            save_array(output, -VOLUME)
            output_version, has_user_data = None, True
        elif action == "delete" and original:
            shutil.rmtree(output) if output.is_dir() else output.unlink()
            output_version, has_user_data = None, False
        elif action == "run" and output_version == input_version:
            assert denoise_file(source, output, model=identity_model).status == "skipped"
            assert read_file_bytes(output) == original
        elif action == "run" and has_user_data:
            with pytest.raises(JvsError, match="--overwrite"):
                denoise_file(source, output, model=identity_model)
            assert read_file_bytes(output) == original
        elif action in ("run", "overwrite"):
            assert denoise_file(source, output, model=identity_model, overwrite=action == "overwrite").status == "done"
            assert np.array_equal(read_array(output), VOLUME + input_version)
            output_version, has_user_data = input_version, False
    assert not list(directory.glob(".*"))


def add_labels_group(result):
    (result / "labels").mkdir()
    (result / "labels/.zgroup").write_text("{}")


def replace_voxels_with_segmentation(result):
    result.write_bytes(result.read_bytes()[:HEADER_BYTES] + (VOLUME > 0).astype("f4").tobytes())


def write_legacy_tag(result):
    content = bytearray(result.read_bytes())
    content[112:128] = b"JVS1" + volumes.read_provenance_tag(result).payload
    result.write_bytes(content)


@pytest.mark.parametrize(
    "name, modify_result, message",
    [
        ("r.zarr", add_labels_group, "was changed"),
        ("r.mrc", replace_voxels_with_segmentation, "was changed"),
        ("r.mrc", write_legacy_tag, "0.1.0"),
    ],
)
def test_changed_result_requires_overwrite(identity_model, write, name, modify_result, message):
    result = Path(denoise_file(write("a.mrc", VOLUME), name, model=identity_model).output)
    modify_result(result)
    original = read_file_bytes(result)
    assert denoise_file("a.mrc", result, model=identity_model).status == "skipped"
    with pytest.raises(JvsError, match=f"{message}.*--overwrite"):
        denoise_file(write("a.mrc", -VOLUME), result, model=identity_model)
    assert read_file_bytes(result) == original
    denoise_file("a.mrc", result, model=identity_model, overwrite=True)
    assert np.array_equal(read_array(result), -VOLUME)


def test_zarr_result_with_missing_chunk_requires_overwrite(identity_model, write):
    denoise_file(write("a.mrc", VOLUME), "r.zarr", model=identity_model)
    Path("r.zarr/1/0/0/0").unlink()
    with pytest.raises(JvsError, match=r"lost parts.*--overwrite"):
        denoise_file("a.mrc", "r.zarr", model=identity_model)


def test_result_edited_during_inference_is_preserved(identity_model, write):
    def edit_during_inference(tile):
        replace_voxels_with_segmentation(Path("r.mrc"))
        return tile

    denoise_file(write("a.mrc", VOLUME), "r.mrc", model=identity_model)
    with pytest.raises(JvsError, match="was changed"):
        denoise_file(write("a.mrc", -VOLUME), "r.mrc", model=create_function_model(edit_during_inference))
    assert np.array_equal(read_array("r.mrc"), VOLUME > 0) and list_relative_paths() == ["a.mrc", "r.mrc"]


def test_digest_is_verified_once_and_only_for_stale_result(identity_model, write, monkeypatch):
    verified_paths = []
    monkeypatch.setattr(volumes, "verify_digest", lambda path: verified_paths.append(path) or True)
    write("a.mrc", VOLUME)
    assert [denoise_file("a.mrc", model=identity_model).status for _ in range(2)] == ["done", "skipped"]
    assert not verified_paths
    assert denoise_file(write("a.mrc", -VOLUME), model=identity_model).status == "done" and len(verified_paths) == 1


def test_output_inside_input_store_is_rejected(identity_model):
    save_array(Path("a.zarr"), VOLUME)
    original = read_file_bytes(Path("a.zarr"))
    with pytest.raises(JvsError, match="never overwritten"):
        denoise_file("a.zarr", "a.zarr/r.mrc", model=identity_model, overwrite=True)
    assert read_file_bytes(Path("a.zarr")) == original


def test_provenance_tag_depends_on_every_option_but_not_on_numeric_type():
    def compute_options_tag(options):
        return create_provenance_tag(Path("a.mrc"), Path("b.mrc"), b"", "model", options)

    extended = dataclasses.make_dataclass("Extended", [("added", bool, False)], bases=(Options,), frozen=True)
    variants = [Options(), Options(strength=0.5), Options(offset=1), Options(float16=True)]
    variants += [extended(), extended(added=True)]
    assert len(set(map(compute_options_tag, variants))) == len(variants)
    expected = compute_options_tag(Options(strength=1.0, offset=3.0))
    assert compute_options_tag(Options(strength=1, offset=np.float32(3))) == expected

"""The local agreement of separately denoised halves, as a volume on their grid."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from jvs.runtime import volumes
from jvs.runtime.arrays import Array, make_full_region
from jvs.runtime.blur import blur_array
from jvs.runtime.errors import JvsError
from jvs.runtime.model import Model
from jvs.runtime.results.atomic import write_atomically
from jvs.runtime.results.overwrite_policy import OutputTarget
from jvs.runtime.results.provenance_tags import compute_fingerprint, create_provenance_tag
from jvs.runtime.settings import Options
from jvs.runtime.significance.contrast import compute_contrast
from jvs.runtime.volumes.base import Geometry, MeanVolume, OutputSpec, Volume
from jvs.runtime.volumes.resampling import AxisResampler, split_planes
from jvs.train.evaluate.files import EVEN, ODD, EvaluationFiles

_WINDOW_SIGMA = 2.0  # in voxels of the binned contrast


def write_agreement_map(model: Model, files: EvaluationFiles, options: Options, path: Path, overwrite: bool) -> None:
    """Denoise each half with `model`, which must not be trained on them, and write their agreement to `path`.

    The map has a provenance tag, so the overwrite policy of results applies, and batches do not take it for an input.
    """
    if files.result.volume.frame_count != 1:
        raise JvsError(f"the agreement map needs a single volume, but {files.result.path} is a time series")
    fingerprint = compute_fingerprint(half.path for half in files.halves.values())
    tag = create_provenance_tag(files.result.path, path, fingerprint, f"agreement {model.fingerprint}", options)
    target = OutputTarget(path, tag, files.paths, False, overwrite, False, has_same_voxels=lambda: False)
    if not target.is_write_required():
        return
    even, odd = files.halves[EVEN].volume, files.halves[ODD].volume
    estimates = next(model.task.estimate_frame_params(MeanVolume(even, odd), options)).estimates
    shared_options = {name: estimates[name] for name in ("contrast", "beam_axis", "tilt_axis") if name in estimates}
    options = replace(options, strength=1.0, **shared_options)  # one half alone may be too noisy to detect them
    spec = OutputSpec(
        even.shape, 1, even.geometry, tag_payload=tag, description="Local agreement of halves, from jvs-evaluate"
    )
    with write_atomically(path) as temporary_path:
        downsampling = estimates.get("downsampling", 1.0)
        agreement = compute_agreement(
            *(_compute_result_contrast(model, half, options, downsampling, path.parent) for half in (even, odd))
        )
        with volumes.create_volume_writer(path, temporary_path, spec) as writer:
            for chunk in split_planes(make_full_region(spec.shape)):
                resamplers = list(map(AxisResampler, agreement.shape, spec.shape, chunk))
                values = agreement[tuple(resampler.source_span for resampler in resamplers)]
                for axis, resampler in enumerate(resamplers):
                    values = resampler.resample_axis(values, axis)
                writer.write(chunk, values.clip(-1, 1))
            writer.finalise_output()


def compute_agreement(even: Array, odd: Array) -> Array:
    """Return the local concordance of two contrast arrays, from -1 to 1.

    Their mean squared difference is added to the denominator, so that weak contrast does not agree by chance.
    """
    noise_power = max(np.mean(np.square(even - odd)), np.finfo(np.float32).tiny)
    power = blur_array(np.square(even) + np.square(odd), _WINDOW_SIGMA) + noise_power
    agreement: Array = 2 * blur_array(even * odd, _WINDOW_SIGMA) / power
    return agreement


def _compute_result_contrast(
    model: Model, half: Volume, options: Options, downsampling: float, scratch_directory: Path
) -> Array:
    """The result is streamed through a temporary file, since only its binned contrast may fit in memory."""
    with tempfile.TemporaryDirectory(prefix=".jvs-", dir=scratch_directory) as directory:
        path = Path(directory, "half.mrc")
        with volumes.create_volume_writer(path, path, OutputSpec(half.shape, 1, Geometry())) as writer:
            model.stream_volume(half, writer, options)
            writer.finalise_output()
        with volumes.open_volume(path) as result:
            return compute_contrast(result, downsampling)

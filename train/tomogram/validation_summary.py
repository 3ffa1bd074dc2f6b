"""The validation summary of a finished tomogram run, and its comparison image."""

import logging

import numpy as np
from scipy import ndimage

from jvs.runtime.arrays import Array, Region
from jvs.runtime.errors import JvsError
from jvs.runtime.model import Model
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL
from jvs.runtime.results.sections import draw_sections
from jvs.runtime.settings import MODEL_VOXEL_SIZE, Options
from jvs.runtime.volumes.base import ArrayVolume, Volume
from jvs.train.core.backend import create_runtime_model
from jvs.train.core.digests import compute_weights_digest
from jvs.train.core.run_directory import RunDirectory
from jvs.train.core.weights import StoredNetwork
from jvs.train.tomogram.networks import registry

log = logging.getLogger("jvs")
_CROP_LENGTH = 160  # the edge length of the central cube that the image shows
_GAUSSIAN_SIGMA = 2  # in voxels; nearly optimal for a tomogram at typical binning


def summarise_fine_tuning(run: RunDirectory) -> list[str]:
    """Return the summary of a run whose best checkpoint is step 0, unless a later one was significantly better."""
    baseline = "the bundled model" if _is_baseline_bundled(run) else "the initial model"
    if step := run.load_checkpoint("best")[1]["step"]:
        return [
            f"Verdict: better than {baseline} on these tomograms. {run.model_file} holds the weights of step {step}.",
            "The gain on held-out voxels is significant, allowing for streak artifacts and noise estimation error.",
        ]
    return [
        f"Verdict: no gain could be shown, so {run.model_file} holds {baseline}, unchanged.",
        "This is expected for data like its training set, and for crowded cells, where streak artifacts mimic detail.",
    ]


def _is_baseline_bundled(run: RunDirectory) -> bool:
    baseline_digest = compute_weights_digest(run.load_checkpoint("start")[0])
    return baseline_digest == compute_weights_digest(registry.load_network(BUNDLED_DENOISING_MODEL).state_dict())


def summarise_without_baseline(run: RunDirectory) -> list[str]:
    """Return the summary of a run that did not fine-tune a bundled model."""
    step = run.load_checkpoint("best")[1]["step"]
    return [
        f"Verdict: none. {run.model_file} holds the weights of step {step}, which scored best.",
        "They were not compared with the bundled model, and may be worse.",
    ]


def write_comparison_image(run: RunDirectory, volume: Volume, is_fine_tuning: bool, thread_count: int) -> None:
    """Show the centre of `volume` beside the outputs of a Gaussian filter, the bundled model and the run.

    If fine-tuning showed no gain, the run's model is its baseline, so the run's panel shows the last checkpoint.
    """
    volume = volume.get_frame(0)
    starts = [max(0, length - _CROP_LENGTH) // 2 for length in volume.shape]
    region = tuple(slice(start, min(length, start + _CROP_LENGTH)) for start, length in zip(starts, volume.shape))
    voxels = volume.read(region)
    crop = ArrayVolume(voxels)
    crop.geometry = volume.geometry
    blurred = ndimage.gaussian_filter(voxels.astype(np.float32), _GAUSSIAN_SIGMA)
    outputs = {f"Gaussian of {_GAUSSIAN_SIGMA} voxels": blurred}
    model_paths = {"bundled model": BUNDLED_DENOISING_MODEL}
    is_baseline_kept = is_fine_tuning and not run.load_checkpoint("best")[1]["step"]
    if not (is_baseline_kept and _is_baseline_bundled(run)):
        model_paths["initial model (kept)" if is_baseline_kept else "this run"] = run.model_file
    for title, path in model_paths.items():
        outputs[title] = _denoise_region(Model.load(path, device="cpu", threads=thread_count), volume, region)
    if is_baseline_kept:
        try:
            outputs["last checkpoint (not kept)"] = _denoise_region(_load_last_checkpoint(run), volume, region)
        except JvsError as error:  # diverged weights fail the runtime's output checks
            log.warning("%s omits the last checkpoint: %s", run.comparison_file, error)
    draw_sections({"input": crop} | {title: ArrayVolume(each) for title, each in outputs.items()}, run.comparison_file)


def _load_last_checkpoint(run: RunDirectory) -> Model:
    """Use the checkpoint's moving average, which is what validation scored."""
    weights = {name.removeprefix("average."): tensor for name, tensor in run.load_checkpoint("last")[0].items()}
    stored_network = StoredNetwork(run.path, run.read_config().architecture, weights)
    return create_runtime_model(stored_network.restore_network(registry.build_network))


def _denoise_region(model: Model, volume: Volume, region: Region) -> Array:
    """Use the preprocessing parameters of the whole volume, and close `model`."""
    with model:
        params, voxels = next(model.task.estimate_frame_params(volume, Options())), volume.read(region)
        if params.transform:
            return model.run(voxels, voxel_size=MODEL_VOXEL_SIZE / params.estimates.get("downsampling", 1))
        output = model.run_normalised(params.normalise(voxels).transpose(params.axes), params.auxiliary_inputs)
    return output.transpose(np.argsort(params.axes)) * params.scale + params.offset

"""Runs the null test on a result file, with the model that its provenance tag identifies."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jvs.runtime.arrays import Array, Region
from jvs.runtime.errors import JvsError
from jvs.runtime.model import Model
from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL, BUNDLED_RESTORATION_MODEL, ModelFile
from jvs.runtime.results.data_provenance import hash_model
from jvs.runtime.settings import Options
from jvs.runtime.significance import NullTest
from jvs.runtime.significance.clusters import FALSE_DISCOVERY_RATE
from jvs.train.evaluate.files import EvaluationFiles, get_central_region

_MAX_REPRODUCTION_ERROR = 0.15
"""A relative error. Block boundaries and 16-bit arithmetic cause a few percent."""
_MAX_FIGURE_SHAPE = (96, 384, 384)


@dataclass(frozen=True)
class OutlinedSections:
    """The central XY and XZ sections of a volume, and of the mask of its significant features."""

    images: list[Array]
    masks: list[Array]


@dataclass(frozen=True)
class NullTestSummary:
    """Contrasts are in the input's units."""

    max_null_contrast: float
    outline_contrast: float
    median_feature_contrast: float | None
    """The median of the outlined features' peaks."""
    feature_count: int
    outlined_fraction: float
    sections: dict[str, OutlinedSections]
    """By title: those of the result, and of the null result. Empty unless they were requested."""

    def to_json_dict(self) -> dict[str, float | None]:
        fields = {name: value for name, value in vars(self).items() if name != "sections"}
        return fields | {"false_discovery_rate": FALSE_DISCOVERY_RATE}


def find_model_path(files: EvaluationFiles, model_path: Path | None) -> Path | None:
    """Return `model_path`, or by default the bundled model in the result's provenance tag, if any."""
    if model_path or not files.result.provenance:
        return model_path
    for path in (BUNDLED_DENOISING_MODEL, BUNDLED_RESTORATION_MODEL):
        if hash_model(ModelFile.read(path).metadata) == files.result.provenance.model_hash:
            return path
    return None


def run_null_test(
    files: EvaluationFiles, model_path: Path | None, options: Options, region: Region, with_sections: bool
) -> NullTestSummary:
    """Count the significant features in `region`. Raise JvsError with the reason if the test would be invalid."""
    result, noisy = files.result, files.noisy
    if not model_path:
        if result.provenance:
            raise JvsError(f"{result.path} was not produced by a bundled model. Pass its file or run as --model")
        raise JvsError(f"{result.path} has no provenance tag. If jvs-denoise produced it, pass its model as --model")
    if not noisy:
        raise JvsError(f"the input of {result.path} was not found. Pass it as --noisy")
    with Model.load(model_path) as model:
        test = NullTest(model, noisy.volume, options)
        if (error := test.measure_reproduction_error(result.volume)) > _MAX_REPRODUCTION_ERROR:
            raise JvsError(
                f"{result.path} differs by {error:.0%} from the result of {model.name} for {noisy.path}. Pass the "
                "unedited result, with the same --strength, --contrast, --voxel-size and axes as to jvs-infer"
            )
        sections = _compute_sections(test, files) if with_sections else {}
    features, contrast = test.find_features(result.read_region(region), region)
    peaks = features.compute_maxima(contrast)
    median_peak = float(np.median(peaks)) if peaks.size else None
    fraction = len(features.voxel_indices) / contrast.size
    return NullTestSummary(test.max_null_contrast, test.outline_contrast, median_peak, peaks.size, fraction, sections)


def _compute_sections(test: NullTest, files: EvaluationFiles) -> dict[str, OutlinedSections]:
    """Use a central region of the network's grid, in the input's polarity."""
    region = tuple(
        get_central_region((length,), max_length)[0] for length, max_length in zip(test.shape, _MAX_FIGURE_SHAPE)
    )
    rng = np.random.default_rng(1)
    result, null_result = test.read_network_values(files.result.volume, region), test.compute_null_result(region, rng)
    panels = {
        "result, with its significant features outlined": (result, region),
        "null result: the same model on phase-randomised input": (null_result, None),
    }
    sections = {}
    for title, (values, source_region) in panels.items():
        images = [image * test.scale for image in _take_central_sections(values)]
        mask = test.outline_network_values(values, source_region)
        sections[title] = OutlinedSections(images, _take_central_sections(mask))
    return sections


def _take_central_sections(values: Array) -> list[Array]:
    return [values.take(values.shape[axis] // 2, axis) for axis in (0, 1)]

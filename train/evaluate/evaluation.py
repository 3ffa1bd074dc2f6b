"""Computes metrics against a ground truth or raw halves, and omits those that shared noise would inflate."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jvs.runtime.arrays import Array, Region, format_shape, get_region_shape
from jvs.runtime.errors import JvsError, format_error
from jvs.runtime.model import Model
from jvs.runtime.models.file import ModelFile, resolve_model_path
from jvs.runtime.results.naming import get_default_output_path
from jvs.runtime.settings import Options
from jvs.train.evaluate.agreement import write_agreement_map
from jvs.train.evaluate.files import EVEN, ODD, EvaluationFiles, VolumeFile, get_central_region
from jvs.train.evaluate.fourier_shells import MIN_FSC_EDGE_LENGTH, FourierShells, ShellCurve
from jvs.train.evaluate.leakage import LeakageDetector, NoiseLeakage
from jvs.train.evaluate.metrics import TruthComparison, compute_correlation, compute_psnr
from jvs.train.evaluate.significance import NullTestSummary, run_null_test

_MAX_VOXELS = 2**27
"""512 MiB per float32 volume. Up to nine volumes are in memory at once."""
FSC_THRESHOLDS = (0.5, 0.143)
"""The conventional resolution criteria."""
_ISOTROPY_TOLERANCE = 0.02
"""Voxel sizes within this relative tolerance are isotropic, so that a resolution can be reported in ångström."""
_DECIMALS = 5
NULL_TEST, _AGREEMENT_MAP, _RAW_CORRELATION = "null_test", "agreement_map", "correlation_of_halves"
_TRUTH_CURVE, _RAW_CURVE, _DENOISED_CURVE = "result against truth", "raw halves, e/o", "denoised halves, e/o"


@dataclass
class Evaluation:
    """The metrics of the voxels within `region`."""

    voxel_size: tuple[float, ...] | None
    region: Region
    metrics: dict[str, float] = field(default_factory=dict)
    curves: dict[str, ShellCurve] = field(default_factory=dict)
    omitted_metrics: dict[str, str] = field(default_factory=dict)
    """The reason for omitting each metric or curve, by name."""
    warnings: list[str] = field(default_factory=list)
    null_test: NullTestSummary | None = None
    agreement_path: Path | None = None

    @property
    def isotropic_voxel_size(self) -> float | None:
        """In ångström; None if it is unknown, or differs between axes."""
        if self.voxel_size and np.allclose(self.voxel_size, self.voxel_size[0], rtol=_ISOTROPY_TOLERANCE):
            return self.voxel_size[2]
        return None

    def compute_resolutions(self, curve: ShellCurve) -> dict[float, float | None]:
        """Return the resolution at each threshold: in ångström if the voxel size is isotropic, otherwise in voxels."""
        voxel_size = self.isotropic_voxel_size or 1
        return {threshold: curve.find_resolution(threshold, voxel_size) for threshold in FSC_THRESHOLDS}

    def to_json_dict(self) -> dict[str, Any]:
        region = [[span.start, span.stop] for span in self.region]
        fields: dict[str, Any] = {"voxel_size_angstrom": self.voxel_size, "region": region, "notes": self.warnings}
        fields |= self.metrics | {"withheld": self.omitted_metrics}
        if self.null_test:
            fields[NULL_TEST] = self.null_test.to_json_dict()
        if self.agreement_path:
            fields[_AGREEMENT_MAP] = str(self.agreement_path)
        if self.curves:
            fields["fsc"] = {name: self._serialise_curve(curve) for name, curve in self.curves.items()}
        return fields

    def _serialise_curve(self, curve: ShellCurve) -> dict[str, Any]:
        unit = "angstrom" if self.isotropic_voxel_size else "voxels"
        return {
            **{f"resolution_{unit}_{limit}": period for limit, period in self.compute_resolutions(curve).items()},
            "cycles_per_voxel": curve.frequency.round(_DECIMALS).tolist(),
            "values": curve.values.round(_DECIMALS).tolist(),
        }


def evaluate_result(files: EvaluationFiles, fit: bool = True) -> Evaluation:
    """Compute every valid metric. `fit` applies a least-squares gain and offset before PSNR and SSIM."""
    evaluator = _Evaluator(files)
    has_valid_halves = bool(files.halves) and evaluator.compare_raw_halves()
    if files.truth:
        evaluator.compare_with_truth(files.truth, fit, has_valid_halves)
    if has_valid_halves:
        evaluator.compare_with_halves()
    return evaluator.evaluation


def add_null_test(
    evaluation: Evaluation, files: EvaluationFiles, model_path: Path | None, options: Options, with_sections: bool
) -> None:
    """Add the null test to `evaluation`, or the reason for omitting it."""
    try:
        evaluation.null_test = run_null_test(files, model_path, options, evaluation.region, with_sections)
    except JvsError as error:
        evaluation.omitted_metrics[NULL_TEST] = format_error(error)


def add_agreement_map(
    evaluation: Evaluation,
    files: EvaluationFiles,
    model_path: Path | None,
    options: Options,
    explicit_path: Path | None,
    overwrite: bool,
) -> None:
    """Write the map, by default beside the result, or add the reason for omitting it to `evaluation`.

    A failure to write `explicit_path` is raised. One at the default path is such a reason.
    """
    if reason := evaluation.omitted_metrics.get(_RAW_CORRELATION):
        evaluation.omitted_metrics[_AGREEMENT_MAP] = reason
        return
    if not model_path or ModelFile.read(resolve_model_path(model_path)).metadata.training_inputs:
        model_path = None  # the default model was not trained on the halves
    path = explicit_path or get_default_output_path(files.result.path, "agreement")
    try:
        with Model.load(model_path) as model:
            write_agreement_map(model, files, options, path, overwrite)
        evaluation.agreement_path = path
    except (JvsError, OSError) as error:
        if explicit_path:
            raise
        evaluation.omitted_metrics[_AGREEMENT_MAP] = format_error(error)


class _Evaluator:
    """Caches each volume's FFT. Voxels are reread when needed, which is fast and saves memory."""

    def __init__(self, files: EvaluationFiles) -> None:
        shape = files.result.volume.shape
        self._files, self._region = files, get_central_region(shape, _MAX_VOXELS)
        self._region_shape = get_region_shape(self._region)
        self.evaluation = Evaluation(files.voxel_size, self._region, warnings=list(files.warnings))
        if self._region_shape != shape and (files.truth or files.halves):
            self._add_warning(f"evaluated the central {format_shape(self._region_shape)} of {format_shape(shape)}")
        get_spectrum = functools.cache(lambda file: self._shells.compute_spectrum(file.read_region(self._region)))
        self._get_fsc = functools.cache(lambda *pair: self._shells.compute_fsc(*map(get_spectrum, pair)))
        self._detector = LeakageDetector(files, self._get_fsc)

    @functools.cached_property
    def _shells(self) -> FourierShells:
        return FourierShells(self._region_shape)

    def compare_raw_halves(self) -> bool:
        """Return whether the halves are independent, which every metric that uses a half requires."""
        even, odd = self._files.halves.values()
        if reason := self._detector.find_halves_leakage():
            self._omit_metrics(reason, _RAW_CORRELATION, _RAW_CURVE, *_get_metric_names(EVEN), *_get_metric_names(ODD))
            if self._files.odd_result:
                self._omit_metrics(reason, _DENOISED_CURVE)
            return False
        self.evaluation.metrics[_RAW_CORRELATION] = self._compute_correlation(even, odd)
        self.evaluation.curves[_RAW_CURVE] = self._get_fsc(even, odd).extrapolate_full_dose()
        return True

    def compare_with_truth(self, file: VolumeFile, fit: bool, has_valid_halves: bool) -> None:
        if reason := self._detector.find_truth_leakage(file, has_valid_halves):
            self._omit_metrics(reason, "psnr", "ssim", _TRUTH_CURVE)
            return
        self._compute_psnr_and_ssim(file.read_region(self._region), fit)
        if min(self._region_shape) >= MIN_FSC_EDGE_LENGTH:
            self.evaluation.curves[_TRUTH_CURVE] = self._get_fsc(self._files.result, file)

    def _compute_psnr_and_ssim(self, truth: Array, fit: bool) -> None:
        """The volumes are freed on return, before the FFTs allocate memory."""
        metrics = self.evaluation.metrics
        for prefix, file in {"": self._files.result, "noisy_": self._files.noisy}.items():
            if file:
                voxels = file.read_region(self._region)
                comparison = TruthComparison(voxels, truth, fit)
                metrics[f"{prefix}psnr"] = comparison.compute_psnr()
                metrics[f"{prefix}ssim"] = comparison.compute_ssim()
                if file is self._files.result:
                    metrics["psnr_unfitted"] = compute_psnr(voxels, truth, fit=False)

    def compare_with_halves(self) -> None:
        files = self._files
        leakage = self._detector.assess_result(files.result)
        for name, half in files.halves.items():
            metric_name, curve_name = _get_metric_names(name)
            if name in leakage.halves:
                self._omit_metrics(leakage.reason, metric_name, curve_name)
                continue
            self.evaluation.metrics[metric_name] = self._compute_correlation(files.result, half)
            self.evaluation.curves[curve_name] = self._get_fsc(files.result, half)
            if not leakage.is_training_recorded:
                self._add_warning(f"training inputs are not recorded: valid only if they exclude the {name} half")
        if files.odd_result:
            self._compare_denoised_halves(leakage, files.odd_result)

    def _compare_denoised_halves(self, leakage: NoiseLeakage, odd_result: VolumeFile) -> None:
        if reason := self._detector.find_pair_leakage(leakage, self._detector.assess_result(odd_result)):
            self._omit_metrics(reason, _DENOISED_CURVE)
            return
        self.evaluation.curves[_DENOISED_CURVE] = self._get_fsc(self._files.result, odd_result).extrapolate_full_dose()
        self._add_warning("the FSC of denoised halves includes the model's systematic errors: it is not a resolution")

    def _compute_correlation(self, first: VolumeFile, second: VolumeFile) -> float:
        return compute_correlation(first.read_region(self._region), second.read_region(self._region))

    def _omit_metrics(self, reason: str, *names: str) -> None:
        self.evaluation.omitted_metrics |= dict.fromkeys(names, reason)

    def _add_warning(self, message: str) -> None:
        self.evaluation.warnings.append(message)


def _get_metric_names(half: str) -> tuple[str, str]:
    """Return the names of the metric and the curve that compare a result with `half`."""
    return f"correlation_with_{half}", f"result against raw {half}"

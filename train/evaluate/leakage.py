"""Detects noise leakage: volumes that share noise also correlate in it, which inflates any similarity metric.

The result's provenance tag and the model metadata are checked first, then the data. Uncertain cases count as leakage.
"""

import shlex
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jvs.runtime import volumes
from jvs.runtime.arrays import Array
from jvs.runtime.results.data_provenance import TrainingOverlap
from jvs.runtime.results.naming import get_default_output_path
from jvs.train.evaluate.files import EVEN, ODD, EvaluationFiles, VolumeFile
from jvs.train.evaluate.fourier_shells import ShellCurve

_BOTH = frozenset((EVEN, ODD))
_BAND_COUNT = 8  # shells are averaged into bands to reduce their variance
_MAX_INDEPENDENT_FSC = 0.6
"""Independent halves fall below this in some band. A half and its full tomogram have 0.71 where there is only noise."""
_FIRST_STABLE_BAND = 2
_MAX_RESULT_EXCESS, _MAX_TRUTH_EXCESS = 0.1, 0.45
"""Tolerances above sqrt(FSC of the halves), the highest FSC that pure signal can have with a half. A truth needs the
larger one, because the even and the odd tilts each contain signal that the others lack."""
_MIN_SOURCE_WEIGHT, _MAX_OTHER_WEIGHT_RATIO = 0.1, 0.4
"""A result is regressed on the halves. If it was computed from one half, the other's weight is up to 0.3 of that
half's, because of the recovered signal. If it was computed from both, the weights are equal."""


@dataclass(frozen=True)
class NoiseLeakage:
    """The halves whose noise a result may contain."""

    halves: frozenset[str]
    reason: str
    """Explains the leakage, and ends with the remedy if `halves` contains both."""
    is_training_recorded: bool = True
    """False if the model's training inputs are unknown. The data rarely reveal them."""


@dataclass(frozen=True)
class LeakageDetector:
    """Each `find_*_leakage` method returns the reason that a comparison is invalid, or None if it is valid."""

    files: EvaluationFiles
    get_fsc: Callable[[VolumeFile, VolumeFile], ShellCurve]

    def find_halves_leakage(self) -> str | None:
        """Check that the raw halves have independent noise."""
        even, odd = self.files.halves.values()
        for half in (even, odd):
            if volumes.read_provenance_tag(half.path):
                return f"{half.path} is a result, not a raw half. Pass denoised halves as RESULT and --odd-result"
        if self._compute_band_fsc(even, odd).min() > _MAX_INDEPENDENT_FSC:
            return (
                f"{even.path} and {odd.path} correlate at every frequency (FSC > {_MAX_INDEPENDENT_FSC}), like a copy, "
                "or a half and its full tomogram. Pass --even and --odd reconstructions from separate frames or tilts"
            )
        return None

    def find_truth_leakage(self, truth: VolumeFile, has_valid_halves: bool) -> str | None:
        """Check that `truth` shares no noise with the result or its input."""
        result, noisy = self.files.result, self.files.noisy
        remedy = "Pass a --truth without that noise, or omit it and pass --even and --odd"
        if truth.voxel_hash == result.voxel_hash:
            return f"{truth.path} is the result itself. {remedy}"
        known_hashes = {*result.source_hashes, result.voxel_hash}
        if noisy:
            known_hashes |= {noisy.voxel_hash, *noisy.source_hashes}
        if known_hashes & {truth.voxel_hash, *truth.source_hashes}:
            return f"{truth.path} is the result's input, or was computed from the same data. {remedy}"
        provenance = truth.provenance
        is_same_model = provenance and result.provenance and provenance.model_hash == result.provenance.model_hash
        if provenance and is_same_model and provenance.training_overlap is TrainingOverlap.BOTH_HALVES:
            return f"{truth.path} was produced by the result's model, which was trained on both halves. {remedy}"
        for name, half in self.files.halves.items() if has_valid_halves else ():
            if half.voxel_hash in truth.source_hashes or self._measure_excess_fsc(truth, half) > _MAX_TRUTH_EXCESS:
                return f"{truth.path} contains the noise of the {name} half. {remedy}"
        return None

    def assess_result(self, result: VolumeFile) -> NoiseLeakage:
        """Determine which halves' noise `result` may contain. The halves must be independent."""
        files, remedy = self.files, self._format_remedy()
        sources = frozenset(name for name, half in files.halves.items() if half.voxel_hash in result.source_hashes)
        if sources == _BOTH:
            return NoiseLeakage(_BOTH, f"{result.path} was computed from both halves. {remedy}")
        if any(full.voxel_hash in result.source_hashes for full in files.full_tomograms):
            return NoiseLeakage(_BOTH, f"{result.path} was computed from the full tomogram (both halves). {remedy}")

        has_valid_tag = bool(sources) and volumes.verify_digest(result.path)
        if not has_valid_tag:
            sources |= self._infer_source_halves(result)
        if sources == _BOTH:
            detail = "neither its data nor a provenance tag shows that it was computed from only one"
            return NoiseLeakage(_BOTH, f"{result.path} may depend on both halves: {detail}. {remedy}")
        (half,) = sources
        if reason := self._find_training_leakage(result, half):
            return NoiseLeakage(_BOTH, reason)
        if files.metadata:
            is_recorded = all(None not in group for group in files.metadata.training_inputs)
        else:
            is_recorded = (
                has_valid_tag
                and result.provenance is not None
                and result.provenance.training_overlap is TrainingOverlap.SIMULATIONS_OR_INPUT
            )
        return NoiseLeakage(sources, f"{result.path} shares the noise of its input, the {half} half", is_recorded)

    def find_pair_leakage(self, first: NoiseLeakage, second: NoiseLeakage) -> str | None:
        """Check that two denoised halves share no noise. Usually their model was trained on both."""
        for leakage in (first, second):
            if leakage.halves == _BOTH:
                return leakage.reason
        if first.halves == second.halves:
            return "both results were computed from the same half. Pass the other half's result as --odd-result"
        if not (first.is_training_recorded and second.is_training_recorded):
            return f"the model's training inputs are not recorded, and may include both halves. {self._format_remedy()}"
        return None

    def _format_remedy(self, retrain: bool = False) -> str:
        """Return the commands that give a valid metric: with the bundled model or, if `retrain`, with a new one."""
        even_path, odd_path = self.files.halves[EVEN].path, self.files.halves[ODD].path
        even, odd, result = (
            shlex.quote(str(path)) for path in (even_path, odd_path, get_default_output_path(even_path, "alone"))
        )
        infer = f"jvs-infer {even} -o {result}"
        if retrain:
            infer = f"jvs-train tomogram {even} -o run_even && {infer} --model run_even"
        return f"For a valid metric, use one half alone: {infer} && jvs-evaluate {result} --even {even} --odd {odd}"

    def _find_training_leakage(self, result: VolumeFile, half: str) -> str | None:
        """Check that the model that computed `result` from `half` was not trained on the other half's noise."""
        files, model, remedy = self.files, f"the model that produced {result.path}", self._format_remedy(retrain=True)
        overlap = result.provenance and result.provenance.training_overlap
        if overlap is TrainingOverlap.BOTH_HALVES:
            return f"{model} was trained on both halves. {remedy}"
        if files.metadata is None:
            if overlap is TrainingOverlap.OTHER_VOLUMES:
                return f"{model} was trained on volumes that only its metadata lists. Pass its file or run as --model"
            return None

        groups = files.metadata.training_inputs
        digests = {digest for group in groups for digest in group}
        (other,) = _BOTH - {half}
        if files.halves[other].digest in digests:
            return f"{model} was trained on the {other} half. {remedy}"
        if any(full.digest in digests for full in files.full_tomograms):
            return f"{model} was trained on the full tomogram (both halves). {remedy}"
        has_unpaired_input = any(len(group) == 1 and group[0] for group in groups)
        if has_unpaired_input and not files.full_tomograms and files.halves[half].digest not in digests:
            return f"{model} may have been trained on the full tomogram. To rule that out, pass the tomogram as --noisy"
        return None

    def _infer_source_halves(self, result: VolumeFile) -> frozenset[str]:
        """Return the single half on which `result` clearly depends, or otherwise both."""
        halves = self.files.halves
        raw_fsc = self._compute_band_fsc(*halves.values())
        for source, other in ((EVEN, ODD), (ODD, EVEN)):
            source_fsc, other_fsc = (self._compute_band_fsc(result, halves[name]) for name in (source, other))
            weight, other_weight = source_fsc - raw_fsc * other_fsc, other_fsc - raw_fsc * source_fsc
            uses_source = weight.max() > _MIN_SOURCE_WEIGHT
            ignores_other = np.dot(other_weight, weight) < _MAX_OTHER_WEIGHT_RATIO * np.dot(weight, weight)
            if uses_source and ignores_other and self._measure_excess_fsc(result, halves[other]) < _MAX_RESULT_EXCESS:
                return frozenset([source])
        return _BOTH

    def _measure_excess_fsc(self, file: VolumeFile, half: VolumeFile) -> float:
        """Return the largest amount by which the FSC of `file` with `half` exceeds what signal alone can explain."""
        max_signal_fsc = np.sqrt(self._compute_band_fsc(*self.files.halves.values()).clip(0))
        return float((self._compute_band_fsc(file, half) - max_signal_fsc)[_FIRST_STABLE_BAND:].max(initial=0))

    def _compute_band_fsc(self, first: VolumeFile, second: VolumeFile) -> Array:
        values = self.get_fsc(first, second).values[1:]
        return np.array([band.mean() for band in np.array_split(values, min(_BAND_COUNT, len(values)))])

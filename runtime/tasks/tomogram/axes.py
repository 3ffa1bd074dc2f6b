"""Detects the beam axis and the tilt axis from the missing wedge."""

import itertools

import numpy as np

from jvs.runtime.arrays import STORED_ORDER, Array, Axes, Shape
from jvs.runtime.tasks.tomogram.spectrum import KX, KY, KZ

_WEDGE_MASK = (KZ > 0.12) & (KZ < 0.35) & (KX < 0.3 * KZ) & (KY < 0.3)
"""Frequencies that tilts up to 70° do not sample, and that are high enough for a small block to resolve the wedge."""
_MIN_ATTENUATION_MARGIN = 0.5
"""The amount, in natural log power, by which another axis order must exceed the default order's wedge attenuation."""
_MIN_AXIS_LENGTH = 12  # voxels; a shorter axis has too little spectral resolution to show a wedge
_RELATIVE_POWER_FLOOR = 1e-5  # of the mean power; lower values are spectral leakage and rounding errors


def detect_axis_order(power: Array, shape: Shape, beam_axis: int | None, tilt_axis: int | None) -> Axes:
    """Return the stored axes in the order (beam, tilt axis, third axis). The user may fix the first two.

    `power` is from `estimate_power_spectrum`, on blocks of `shape`.
    """
    orders = itertools.permutations(STORED_ORDER)
    candidates = [order for order in orders if beam_axis in (None, order[0]) and tilt_axis in (None, order[1])]
    if min(shape) < _MIN_AXIS_LENGTH:
        return candidates[0]
    log_power = np.log(power + _RELATIVE_POWER_FLOOR * (power.mean() or 1))
    attenuations = [_measure_wedge_attenuation(log_power.transpose(order)) for order in candidates]
    best_index = int(np.argmax(attenuations))
    return candidates[best_index if attenuations[best_index] > max(attenuations[0], 0) + _MIN_ATTENUATION_MARGIN else 0]


def _measure_wedge_attenuation(log_power: Array) -> float:
    """Return the mean log power around the last axis minus that around the first."""
    return float((log_power.transpose(2, 1, 0) - log_power)[_WEDGE_MASK].mean())

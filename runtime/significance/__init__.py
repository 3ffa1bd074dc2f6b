"""The null test: which features of a result exceed those that its model produces from pure noise."""

from jvs.runtime.arrays import Array, Region
from jvs.runtime.model import Model
from jvs.runtime.settings import Options
from jvs.runtime.significance.null_test import NullTest
from jvs.runtime.volumes.base import Volume

__all__ = ["NullTest", "outline_features"]


def outline_features(
    model: Model, volume: Volume, result: Array, options: Options | None = None, region: Region | None = None
) -> Array:
    """Return a boolean mask of the features of `result` that are significant at a false discovery rate of 5%.

    `volume` is the whole single-frame input, and `result` its (Z, Y, X) result, or `region` of that. The thresholds
    do not depend on `region`, but the test is less sensitive within about 12 voxels of its faces.
    """
    return NullTest(model, volume, options).outline_features(result, region)

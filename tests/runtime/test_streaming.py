"""Input context, axis order, auxiliary inputs, the inference summary and the output variance check."""

import itertools
import json
import logging
import math
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from jvs.runtime import JvsError, Model, denoise_file
from jvs.runtime.errors import OutputVarianceError
from jvs.runtime.settings import Options
from jvs.runtime.streaming.planner import RESERVED_HOST_BYTES
from jvs.runtime.tasks.preprocessing import PreprocessingParams
from jvs.runtime.tasks.tomogram.task import PARAM_ESTIMATORS
from jvs.runtime.tasks.tomogram.zscore import estimate_zscore_params
from jvs.runtime.volumes.base import ArrayVolume
from tests.helpers import EXECUTORS, STORED_MODEL, count_slot_bytes, create_function_model, list_relative_paths

PERMUTATIONS = list(itertools.permutations(range(3)))


def create_triple_strategy(min_value, max_value):
    return st.tuples(*[st.integers(min_value, max_value)] * 3)


def crop_border(values, context):
    return values[tuple(slice(m, n - m) for m, n in zip(np.broadcast_to(context, 3), values.shape))]


def register_estimator(monkeypatch, estimate_params):
    """Make `estimate_params` serve models whose normalisation is "test"."""
    monkeypatch.setitem(PARAM_ESTIMATORS, "test", lambda volume, options: estimate_params(volume))


@settings(max_examples=60)
@given(
    create_triple_strategy(1, 22),
    create_triple_strategy(0, 2),
    create_triple_strategy(0, 2),
    create_triple_strategy(1, 3),
    st.sampled_from(PERMUTATIONS),
)
@pytest.mark.parametrize("executor", EXECUTORS)
def test_tiling_with_input_context_in_any_axis_order_matches_untiled(executor, shape, context_steps, halo, step, axes):
    context = np.multiply(context_steps, step)

    def run_network(x):
        """It is asymmetric on every axis, so a wrong axis order or a flip changes the result."""
        mixed = x + 0.5 * np.roll(x, tuple(context), (0, 1, 2)) - 0.25 * np.roll(x, tuple(-context), (0, 1, 2))
        return ndimage.uniform_filter(crop_border(mixed, context), 2 * np.array(halo) + 1, mode="constant") / 2

    volume = np.random.default_rng(0).random(shape, np.float32)
    transposed = volume.transpose(axes)
    padded = np.pad(transposed, [(m, m + -n % s) for m, n, s in zip(context, transposed.shape, step)], "symmetric")
    expected = run_network(padded)[*map(slice, transposed.shape)].transpose(np.argsort(axes))
    with pytest.MonkeyPatch.context() as monkeypatch:
        register_estimator(monkeypatch, lambda _: PreprocessingParams(axes=axes))
        model = create_function_model(
            run_network, halo, step, "test", input_context=context, executor=executor, tile=(9, 12, 10)
        )
        result = model.run(volume)
    np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2, 0)])
def test_outliers_and_fill_value_bypass_network_with_input_context(monkeypatch, axes):
    volume = np.random.default_rng(0).normal(1000, 1, (20, 30, 40)).astype(np.float32)
    volume[:, :, 30:] = 0
    volume[0, 0, 0] = volume[9, 14, 15] = volume[19, 29, 3] = 5000

    def run_network(x):
        assert np.abs(x).max() <= 12
        return crop_border(x, 4)

    register_estimator(monkeypatch, lambda frame: replace(estimate_zscore_params(frame, Options()), axes=axes))
    model = create_function_model(run_network, normalisation="test", input_context=4, tile=(8, 12, 16))
    np.testing.assert_allclose(model.run(volume), volume, atol=0.01)


def test_planner_counts_input_context_against_memory():
    model = create_function_model(halo=24, step=4, input_context=24, memory=RESERVED_HOST_BYTES + 2**28)
    assert 2**27 < count_slot_bytes(model, model.select_tile_shape((500, 1000, 1000))) <= 2**28


def test_planner_does_not_count_input_context_as_network_time():
    """The whole network recomputes the halo for each tile, so a halo favours larger tiles than input context does."""
    shape = (400, 400, 400)
    context_tile, halo_tile = (
        create_function_model(step=4, input_context=24).select_tile_shape(shape),
        create_function_model(step=4, halo=24).select_tile_shape(shape),
    )
    assert math.prod(context_tile) < math.prod(halo_tile)


@pytest.mark.parametrize("axes", PERMUTATIONS)
def test_files_are_read_and_written_in_whole_rows(monkeypatch, axes):
    widths = set()

    class WidthRecordingVolume(ArrayVolume):
        def read_into(self, region, out):
            widths.add(out.shape[2])
            super().read_into(region, out)

        def write(self, region, values):
            widths.add(values.shape[2])
            super().write(region, values)

    volume, result = np.random.default_rng(0).random((40, 50, 200), np.float32), np.empty((40, 50, 200), np.float32)
    register_estimator(monkeypatch, lambda _: PreprocessingParams(axes=axes))
    model = create_function_model(halo=1, normalisation="test", memory=RESERVED_HOST_BYTES + 2**21)
    summary = model.stream_volume(WidthRecordingVolume(volume), WidthRecordingVolume(result))
    assert math.prod(summary.tile_shape) < volume.size and widths == {200} and np.array_equal(result, volume)


def test_auxiliary_inputs_are_selected_by_name_in_metadata_order(monkeypatch, noisy):
    auxiliary_inputs = {"unused": np.zeros(3), "shift": np.full((1, 1), 3.0), "factor": np.full(1, 0.5)}
    input_shapes = {"factor": (1,), "shift": (1, 1)}
    register_estimator(monkeypatch, lambda _: PreprocessingParams(auxiliary_inputs=auxiliary_inputs))
    model = create_function_model(lambda x, a, b: a * x + b, normalisation="test", auxiliary_inputs=input_shapes)
    np.testing.assert_allclose(model.run(noisy), 0.5 * noisy + 3, atol=1e-6)
    auxiliary_inputs["shift"] = np.zeros(2)
    with pytest.raises(JvsError, match="takes shift of shape 1×1"):
        model.run(noisy)


def test_summary_returns_estimates_and_warnings(monkeypatch, caplog):
    def estimate_params(frame):
        return PreprocessingParams(estimates={"corner": float(frame.read()[0, 0, 0])}, warnings=("test warning",))

    register_estimator(monkeypatch, estimate_params)
    model, series = create_function_model(normalisation="test"), np.arange(16.0).reshape(2, 2, 2, 2)
    summary = model.stream_volume(ArrayVolume(series[1]), ArrayVolume(np.empty((2, 2, 2))))
    assert (summary.tile_shape, summary.estimates, summary.warnings) == ((2, 2, 2), {"corner": 8}, ("test warning",))
    summary = model.stream_volume(ArrayVolume(series), ArrayVolume(np.empty_like(series)))
    assert json.dumps(summary.estimates) == '{"frames": [{"corner": 0.0}, {"corner": 8.0}]}'
    monkeypatch.setattr(logging.getLogger("jvs"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("jvs"), "propagate", False)
    with caplog.at_level(logging.WARNING, "jvs"):
        model.run(series)
    assert caplog.messages == ["test warning"]


@pytest.mark.parametrize("strength", [1, 0.05])
def test_amplified_result_raises_and_leaves_no_file(write, noisy, strength):
    smoothed = ndimage.gaussian_filter(noisy, 2)
    with pytest.raises(OutputVarianceError, match="times the standard deviation"):
        denoise_file(write("a.mrc", smoothed), model=STORED_MODEL, strength=strength)
    assert list_relative_paths() == ["a.mrc"]


def create_edge_case_volumes():
    noise = np.random.default_rng(0).standard_normal((40, 64, 64)).astype(np.float32)
    with_outliers, impulse = noise.copy(), np.zeros((100, 100, 100), np.float32)
    with_outliers[::9, ::9, ::9] = 1e6
    impulse[51, 51, 51] = 1
    return {
        "outliers": with_outliers,
        "padding far from the mean": np.pad(noise + 1000, 20),
        "padding at the mean": np.pad(noise, 20),
        "mask": (ndimage.gaussian_filter(noise, 3) > 0.05).astype(np.uint8),
        "impulse": impulse,
    }


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", create_edge_case_volumes())
def test_variance_check_on_edge_cases_rejects_only_amplification(name, executor):
    volume, options = create_edge_case_volumes()[name], {"normalisation": "zscore", "executor": executor}
    for non_amplifying_network in (lambda x: x + 5, lambda x: ndimage.uniform_filter(x, 3)):
        assert create_function_model(non_amplifying_network, halo=1, **options).run(volume).shape == volume.shape
    if name != "impulse":
        with pytest.raises(OutputVarianceError):
            create_function_model(lambda x: 4 * x, **options).run(volume)


def test_variance_check_without_normalisation_is_skipped(noisy):
    np.testing.assert_allclose(create_function_model(lambda x: 100 * x).run(noisy), 100 * noisy)


def test_closed_model_raises_error(noisy):
    with Model.load() as model:
        model.run(noisy)
    model.close()
    for volume in (noisy, np.zeros((4, 4, 4))):
        with pytest.raises(JvsError, match="closed"):
            model.run(volume)


@pytest.mark.parametrize(
    "setting",
    [{"tile": 64}, {"tile": "abc"}, {"tile": (64, 64)}, {"tile": (8.5, 8, 8)}, {"threads": 0}, {"threads": "two"}],
)
def test_invalid_load_option_is_named_in_error(setting):
    with pytest.raises(JvsError, match=next(iter(setting))):
        Model.load(**setting)


@pytest.mark.parametrize(
    "arguments",
    [
        {"array": [[[1, 2], [3]]]},
        {"array": None},
        {"array": "a.mrc"},
        {"array": np.ones((2, 2, 2)), "odd": [[[1, 2], [3]]]},
        {"array": np.ones((2, 2, 2)), "strength": "half"},
    ],
)
def test_invalid_run_argument_is_rejected(arguments):
    with pytest.raises(JvsError):
        create_function_model().run(**arguments)


FORK_SCRIPT = """
import multiprocessing, numpy
from jvs.runtime import JvsError, Model
volume, model = numpy.random.default_rng(0).random((8, 8, 8)), Model.load(device="cpu")
def run_model(is_inherited):
    try:
        return (model if is_inherited else Model.load(device="cpu")).run(volume).shape
    except JvsError as error:
        return str(error)
for _ in range(2):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(*pool.map_async(run_model, [True, False]).get(60), sep="\\n")
    model.run(volume)
"""


def test_forked_process_runs_model_only_if_parent_has_not():
    stdout = subprocess.run([sys.executable, "-c", FORK_SCRIPT], capture_output=True, text=True, check=True).stdout
    before, after = stdout.splitlines()[:2], stdout.splitlines()[2:]
    assert before == ["(8, 8, 8)"] * 2 and len(after) == 2 and all("spawn" in line for line in after)


def test_backend_prepares_while_parameters_are_estimated(monkeypatch):
    has_started, shapes = threading.Event(), []

    def estimate_params(volume):
        assert has_started.wait(10)
        return PreprocessingParams()

    def prepare_network(input_shape):
        shapes.append(input_shape)
        has_started.set()

    register_estimator(monkeypatch, estimate_params)
    model = create_function_model(normalisation="test")
    monkeypatch.setattr(model.backend, "prepare_network", prepare_network)
    for _ in range(2):
        assert model.run(np.ones((8, 8, 8))).all()
    assert shapes == [(1, 1, 8, 8, 8)] * 2  # in advance and for the first layout, but not for the second run

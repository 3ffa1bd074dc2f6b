import errno
import fcntl
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from jvs.runtime import JvsError
from jvs.runtime.results.saving import save_array
from jvs.runtime.volumes.base import ArrayVolume
from jvs.runtime.volumes.content_hash import hash_volume_content
from jvs.train.core.run_directory import RunDirectory
from jvs.train.registry import load_run
from tests.helpers import ROOT, get_error_line, list_relative_paths, read_array, wait_until

pytestmark = pytest.mark.usefixtures("fast_training")
FORMAT1 = ROOT / "tests/stored/format1"


def read_directory(directory):
    return {
        name: Path(directory, name).read_bytes()
        for name in list_relative_paths(directory)
        if not name.startswith(".jvs")
    }


def read_step_count(directory):
    return RunDirectory(Path(directory)).load_checkpoint("last")[1]["step"]


def assert_same_checkpoint(first, second):
    actual, expected = (RunDirectory(Path(name)).load_checkpoint("last")[0] for name in (first, second))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture
def input_files(write, make_noise, kernels):
    """Writes input files for both tasks to the working directory."""
    write("a.mrc", make_noise()), write("b.mrc", make_noise())
    write("mask.mrc", (make_noise() > -1).astype("f4")), write("other_mask.mrc", (make_noise() > -1).astype("f4"))
    save_array(Path("views.tif"), 20 + make_noise((5, 32, 32)))
    save_array(Path("psf.tif"), kernels, (1e4, 5e3, 5e3))
    save_array(Path("flipped.tif"), kernels[:, ::-1], (1e4, 5e3, 5e3))
    shutil.copytree(FORMAT1 / "fast", "start"), shutil.copytree(FORMAT1 / "blindspot", "blind")


@pytest.mark.parametrize(
    "task, flags",
    [
        ("tomogram", "a.mrc b.mrc --init scratch --mask mask.mrc --seed 7"),
        ("tomogram", "a.mrc --rate 0.001"),
        ("tomogram", "a.mrc --method blindspot --edge sobel --edge-threshold 0"),
        ("tomogram", "--even a.mrc --odd b.mrc --init start --rate 0.01"),
        ("tomogram", "a.mrc --method blindspot --init blind --edge sobel --edge-threshold 0"),
        ("lightfield", "views.tif --psf psf.tif --preset paper --width 2 --split 1,2 --offset 3 --seed 2"),
        ("lightfield", "views.tif --psf psf.tif --width 2 --simulated 0 --offset 3"),
    ],
)
def test_resume_without_flags_equals_uninterrupted_run(cli, train_until_interrupt, input_files, task, flags):
    arguments = (task, *flags.split(), "--steps", 2)
    cli("jvs-train", *arguments, "-o", "reference")
    train_until_interrupt(*arguments, "-o", "resumed", step_count=1)
    assert read_step_count("resumed") == 1
    cli("jvs-train", task, "-o", "resumed", "--resume")
    assert_same_checkpoint("reference", "resumed")
    # Repeating the recorded flags is accepted.
    assert "already exhausted" in cli("jvs-train", *arguments, "-o", "resumed", "--resume").err


def test_training_inputs_with_init_include_pretraining_inputs(cli, input_files):
    cli("jvs-train", "tomogram", "a.mrc", "--init", "start", "--steps", 1, "-o", "first")
    cli("jvs-train", "tomogram", "b.mrc", "--init", "first", "--steps", 1, "-o", "second")
    digests = [(hash_volume_content(ArrayVolume(read_array(name))),) for name in ("a.mrc", "b.mrc")]
    assert RunDirectory(Path("second")).read_config().training_inputs == ((None,), *digests)


def test_resume_before_first_checkpoint_loads_recorded_initial_weights(cli, input_files):
    cli("jvs-train", "tomogram", "a.mrc", "--init", "start", "--rate", 0.01, "--steps", 1, "-o", "reference")
    Path("resumed").mkdir()
    shutil.copy("reference/run.json", "resumed")
    cli("jvs-train", "tomogram", "-o", "resumed", "--resume")
    assert_same_checkpoint("reference", "resumed")


def test_tomogram_resume_with_changed_option_or_input_is_rejected(cli, input_files, write, make_noise):
    cli("jvs-train", "tomogram", "a.mrc", "--method", "blindspot", "--init", "blind", "--mask", "mask.mrc",
        "--steps", 1, "-o", "run")  # fmt: skip
    before = read_directory("run")
    write("other/a.mrc", make_noise())
    for flags in (
        "other/a.mrc", "a.mrc b.mrc", "--even a.mrc --odd b.mrc", "--mask other_mask.mrc", "--seed 1",
        "--rate 0.1", "--init scratch", "--init start", "--method recorrupt", "--edge none", "--edge-threshold 1",
        "--size paper",
    ):  # fmt: skip
        output = cli("jvs-train", "tomogram", *flags.split(), "-o", "run", "--resume", "--steps", 2, status=1)
        assert "different" in get_error_line(output), flags
    assert "different task" in get_error_line(cli("jvs-train", "lightfield", "-o", "run", "--resume", status=1))
    edited = read_array("a.mrc")
    edited[5, 6, 7] += 1
    write("a.mrc", edited)
    assert "different inputs" in get_error_line(cli("jvs-train", "tomogram", "-o", "run", "--resume", status=1))
    assert read_directory("run") == before


def test_lightfield_resume_with_changed_option_or_psf_is_rejected(cli, input_files):
    arguments = ("--psf", "psf.tif", "--width", 2, "--simulated", 0, "--offset", 3)
    cli("jvs-train", "lightfield", "views.tif", *arguments, "--steps", 1, "-o", "run")
    before = read_directory("run")
    for flags in (
        "--psf flipped.tif",
        "--offset 4",
        "--width 4",
        "--preset paper",
        "--simulated 1",
        "--voxel-size 1 1 1",
    ):
        output = cli("jvs-train", "lightfield", *flags.split(), "-o", "run", "--resume", "--steps", 2, status=1)
        assert f"different {flags.split()[0]}" in get_error_line(output)
    assert read_directory("run") == before
    cli("jvs-train", "lightfield", "--psf", "run/psf.tif", "--voxel-size", 1, 0.5, 0.5, "-o", "run", "--resume")
    shutil.copy("flipped.tif", "run/psf.tif")
    with pytest.raises(JvsError, match="no longer the PSF"):
        load_run(Path("run"))


def test_resume_accepts_moved_renamed_touched_or_converted_inputs(cli, write, make_noise):
    write("project/data/a.mrc", make_noise()), write("project/data/b.mrc", make_noise())
    write("project/data/mask.mrc", (make_noise() > -1).astype("f4"))

    def resume_run(*inputs, steps, status=0):
        return cli("jvs-train", "tomogram", *inputs, "-o", "moved/run", "--resume", "--steps", steps, status=status)

    cli("jvs-train", "tomogram", "project/data", "--mask", "project/data/mask.mrc", "--init", "scratch",
        "--steps", 1, "-o", "project/run")  # fmt: skip
    Path("project").rename("moved")
    os.utime("moved/data/a.mrc", (0, 0))
    resume_run(steps=2)
    save_array(Path("moved/data/z.tif"), read_array("moved/data/a.mrc"))  # the new name sorts last
    Path("moved/data/a.mrc").unlink()
    assert "a.mrc, which has moved" in get_error_line(resume_run(steps=3, status=1))
    resume_run("moved/data", steps=3)
    config = RunDirectory(Path("moved/run")).read_config()
    assert [Path(record.files[0].path).name for record in config.inputs] == ["z.tif", "b.mrc"]
    assert config.budget.steps == read_step_count("moved/run") == 3


def test_resume_ignores_halves_created_after_run_started(cli, write, make_noise):
    cli("jvs-train", "tomogram", write("t.mrc", make_noise()), "--init", "scratch", "--steps", 1, "-o", "single")
    write("t_even.mrc", make_noise()), write("t_odd.mrc", make_noise())
    cli("jvs-train", "tomogram", "t.mrc", "--init", "scratch", "--steps", 1, "-o", "paired")
    for run, method in (("single", "recorrupt"), ("paired", "halves")):
        assert f"method {method}" in cli("jvs-train", "tomogram", "t.mrc", "-o", run, "--resume", "--steps", 2).err


def test_digest_of_large_volume_reads_bounded_sample():
    class RandomVolume(ArrayVolume):
        def __init__(self, seed):
            super().__init__(np.broadcast_to(np.float32(0), (1200, 4096, 4096)))
            self.seed, self.voxels_read = seed, 0

        def read_into(self, region, out):
            self.voxels_read += out.size
            out[...] = np.random.default_rng([self.seed, region[0].start]).random(out.shape, np.float32)

    volume = RandomVolume(0)
    assert hash_volume_content(volume) == hash_volume_content(RandomVolume(0)) != hash_volume_content(RandomVolume(1))
    assert volume.voxels_read <= 2**21


def test_run_lock_rejects_second_trainer_until_first_is_killed(cli, spawn, input_files):
    process = spawn("jvs-train", "tomogram", "a.mrc", "--init", "start", "-o", "run", "--steps", 10**6)
    wait_until(Path("run/loss.png").exists)
    process.send_signal(signal.SIGSTOP)
    before = read_directory("run")
    arguments = ("tomogram", "-o", "run", "--resume", "--steps", 2)
    assert "another process is training" in get_error_line(cli("jvs-train", *arguments, status=1))
    assert read_directory("run") == before
    process.kill()
    process.wait()
    cli("jvs-train", *arguments)
    assert read_step_count("run") == 2
    assert list_relative_paths("run") == ["best.safetensors", "last.safetensors", "loss.png", "preview.png", "run.json"]


def test_run_lock_without_flock_stops_earlier_trainer_before_write(cli, input_files, monkeypatch):
    def raise_enolck(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", raise_enolck)
    cli("jvs-train", "tomogram", "a.mrc", "--init", "start", "-o", "run", "--steps", 1)
    earlier, later = RunDirectory(Path("run")), RunDirectory(Path("run"))
    with (
        earlier.lock_for_training(earlier.read_config(), True, {}),
        later.lock_for_training(later.read_config(), True, {}),
    ):
        later.save_checkpoint("last", {}, {"step": 5})
        with pytest.raises(JvsError, match="taken over"):
            earlier.save_checkpoint("last", {}, {"step": 9})
    assert read_step_count("run") == 5


@pytest.mark.parametrize(
    "change, message",
    [
        ({"settings": {"unknown_setting": 1}}, "upgrade"),
        ({"method": "supervised"}, "cannot resume"),
        ({"schedule": None}, "corrupt"),
        ({"budget": {"steps": "many"}}, "corrupt"),
        ({"inputs": [{}]}, "corrupt"),
        ({"architecture": {"name": "fast", "colour": 1}}, "cannot build"),
        ({"architecture": {"name": "fast"}}, "do not match"),
    ],
)
def test_resume_with_invalid_config_prints_one_line_error(cli, change, message):
    shutil.copytree(ROOT / "tests/stored/format2/tomogram", "run")
    Path("run/run.json").write_text(json.dumps(json.loads(Path("run/run.json").read_text()) | change))
    output = cli("jvs-train", "tomogram", FORMAT1 / "tomogram.mrc", "-o", "run", "--resume", status=1)
    assert message in get_error_line(output)

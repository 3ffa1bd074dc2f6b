import dataclasses
import errno
import gzip
import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from jvs.runtime import JvsError, Model, denoise_file
from tests.helpers import (
    ROOT,
    compute_max_error,
    create_function_model,
    get_error_line,
    list_relative_paths,
    read_array,
)


def parse_records(printed):
    return [json.loads(line) for line in printed.out.splitlines()]


def get_statuses(printed):
    return {Path(record["output"] or record["input"][0]).name: record["status"] for record in parse_records(printed)}


def test_infer_default_arguments_write_denoised_sibling(cli, write, noisy):
    write("tomo.mrc", noisy)
    printed = cli("jvs-infer", "tomo.mrc", "--device", "cpu")
    assert "OpenVINO" in printed.err and not printed.out
    assert list_relative_paths() == ["tomo.mrc", "tomo_denoised.mrc"]
    assert np.array_equal(read_array("tomo_denoised.mrc"), Model.load(device="cpu").run(noisy))


def test_rerun_skips_current_outputs_and_recomputes_stale_outputs(cli, write, noisy):
    def run_batch(*options):
        return get_statuses(cli("jvs-infer", "in", "--json", *options))

    write("in/a.mrc", noisy), write("in/b.mrc", -noisy)
    assert run_batch() == {"a_denoised.mrc": "done", "b_denoised.mrc": "done"}
    assert set(run_batch("--tile", 64, 64, 64).values()) == {"skipped"}
    write("in/b.mrc", 2 * noisy)
    assert run_batch() == {"a_denoised.mrc": "skipped", "b_denoised.mrc": "done"}
    for change in (["--overwrite"], ["--strength", 0.5], ["--strength", 0.5, "--precision", "fp32"]):
        assert set(run_batch(*change).values()) == {"done"}
    assert len(list_relative_paths()) == 4


def test_overwrite_replaces_unrelated_file_but_never_input(cli, write, noisy):
    original = write("a.mrc", noisy).read_bytes()
    Path("existing.mrc").write_text("user data")
    assert "--overwrite" in get_error_line(cli("jvs-infer", "a.mrc", "-o", "existing.mrc", status=1))
    assert Path("existing.mrc").read_text() == "user data"
    cli("jvs-infer", "a.mrc", "-o", "existing.mrc", "--overwrite")
    os.symlink("a.mrc", "soft.mrc"), os.link("a.mrc", "hard.mrc")
    for output in ("a.mrc", ".", "soft.mrc", "hard.mrc"):
        assert "never overwritten" in get_error_line(cli("jvs-infer", "a.mrc", "-o", output, "--overwrite", status=1))
    assert Path("a.mrc").read_bytes() == original


def test_output_path_collision_is_disambiguated_or_rejected(cli, write, noisy):
    write("x/t.mrc", noisy), write("y/t.mrc", -noisy)
    cli("jvs-infer", "x", "y", "-o", "both")
    assert list_relative_paths("both") == ["x/t.mrc", "y/t.mrc"]
    cli("jvs-infer", "x", "-o", "out")
    assert "another input" in get_error_line(cli("jvs-infer", "y", "-o", "out", status=1))
    write("x/t.rec", noisy)
    assert "already the output" in get_error_line(cli("jvs-infer", "x", "-o", "one", "--format", "mrc", status=1))
    cli("jvs-infer", "x", "-o", "single.mrc", status=2)


def test_batch_with_invalid_file_processes_other_files(cli, write, noisy):
    write("in/a.mrc", noisy), write("in/c.mrc", noisy[:9])
    Path("in/b\n\x1b[2J.mrc").write_text("broken")
    printed = cli("jvs-infer", "in/*.mrc", "missing.mrc", "-o", "out", "--json", status=1)
    assert "2 done, 0 skipped, 2 failed" in printed.err and "\x1b" not in printed.err
    assert printed.err.count("tomogram.onnx") == 1
    assert list_relative_paths("out") == ["a.mrc", "c.mrc"] and len(get_statuses(printed)) == 4


def test_infer_with_halves_denoises_their_mean(cli, write, noisy, model):
    noise = np.random.default_rng(0).normal(0, 0.3, noisy.shape).astype("f4")
    even, odd = write("t_even.mrc", noisy + noise), write("t_odd.mrc", noisy - noise)
    cli("jvs-infer", "--even", even, "--odd", odd, "--precision", "fp32")
    assert compute_max_error(read_array("t_denoised.mrc"), model.run(noisy)) < 1e-2


def test_mismatched_halves_are_rejected(model, sample):
    noisy = sample[1]
    with pytest.raises(JvsError, match="different structures"):
        model.run(noisy, noisy[:, ::-1, ::-1])
    with pytest.raises(JvsError, match="differ in shape"):
        model.run(noisy, noisy[1:])


def test_experimental_halves_pass_validation(cli, data):
    cli("jvs-infer", data / "tomograms", "-o", "out")
    assert len(list_relative_paths("out")) == 5


def test_preview_writes_images_warns_on_voxel_size_and_preserves_edits(cli, write, noisy):
    write("in/a.mrc", noisy), write("in/é $b$.mrc", noisy, voxel_size=2.0)
    printed = cli("jvs-infer", "in", "-o", "out", "--preview")
    assert printed.err.count("voxel size") == 1
    for name in ("a.mrc.png", "é $b$.mrc.png", "contact_sheet.png"):
        with Image.open(f"out/{name}") as image:
            assert np.asarray(image).std() > 10
    Path("out/a.mrc.png").write_text("user data")
    cli("jvs-infer", "in", "-o", "out", "--preview")
    assert Path("out/a.mrc.png").read_text() == "user data"

    with Image.open("out/contact_sheet.png") as sheet:
        metadata = PngInfo()
        for key, text in sheet.info.items():
            metadata.add_text(key, text)
        sheet.putpixel((0, 0), 0)
        sheet.save("out/contact_sheet.png", pnginfo=metadata)
    assert "no contact sheet" in cli("jvs-infer", "in", "-o", "out", "--preview").err
    with Image.open("out/contact_sheet.png") as sheet:
        assert sheet.getpixel((0, 0)) == 0


@pytest.mark.parametrize("first_index", [0, 1])
def test_shards_with_growing_input_process_each_file_once(cli, write, noisy, first_index):
    names = [f"{index}.mrc" for index in range(7)]
    for name in names:
        write(f"in/{name}", noisy[:4])
    done = []
    for shard in range(first_index, first_index + 3):
        shard_statuses = get_statuses(cli("jvs-infer", "in", "-o", "out", "--json", "--shard", f"{shard}/3"))
        assert len(shard_statuses) < len(names) and set(shard_statuses.values()) <= {"done"}
        done += shard_statuses
        write(f"in/+{shard}.mrc", noisy[:4])
    assert sorted(name for name in done if name in names) == names


def test_multiple_devices_load_one_model_each(cli, write, noisy):
    for index in range(4):
        write(f"in/{index}.mrc", noisy)
    assert cli("jvs-infer", "in", "-o", "out", "--device", "cpu,cpu").err.count("tomogram.onnx") == 2
    assert len({Path("out", name).read_bytes()[1024:] for name in list_relative_paths("out")}) == 1


def test_outputs_of_moved_project_stay_current(cli, write, noisy):
    write("p/in/a.mrc", noisy)
    cli("jvs-infer", "p/in", "-o", "p/out")
    shutil.move("p", "q")
    assert get_statuses(cli("jvs-infer", "q/in", "-o", "q/out", "--json")) == {"a.mrc": "skipped"}


@pytest.mark.parametrize(
    "arguments",
    ["", "a.mrc --memory lots", "a.mrc --shard 4/3", "a.mrc --strength 2", "a.mrc --strength nan", "--even a.mrc",
     "a.mrc --device tpu", "a.mrc --backend openvino --device cuda", "a.mrc -o b.mrc.gz", "a.mrc --offset 3",
     "a.mrc --format tif -o x.mrc", "a.mrc --format mrc -o x.ome.zarr", "a.mrc --watch --settle nan",
     "a.mrc --watch --settle inf", "a.mrc --settle 1", "''", "a.mrc -o ''", "a.mrc --model=", "a.mrc --threads 0",
     "a.mrc --shard 0/0", "--even a.mrc --even a.mrc --odd a.mrc", "a.mrc --scheduler http://127.0.0.1:1",
     "a.mrc --scheduler tcp://127.0.0.1"],
)  # fmt: skip
def test_invalid_arguments_exit_with_status_2(cli, write, noisy, arguments):
    write("a.mrc", noisy)
    cli("jvs-infer", *shlex.split(arguments), status=2)
    assert list_relative_paths() == ["a.mrc"]


def test_tilt_stack_at_output_path_is_never_overwritten(cli, write, noisy):
    raw = write("d/ts.mrc", noisy[:3]).read_bytes()
    Path("d/ts.tlt").write_text("-3\n0\n3\n")
    write("d/ts.rec", noisy[:8])
    for arguments in ("d", "d --overwrite", "d/ts.rec --overwrite"):
        error = get_error_line(cli("jvs-infer", *arguments.split(), "-o", "d", "--format", "mrc", status=1))
        assert "never overwritten" in error and "--overwrite" not in error
    cli("jvs-infer", "d", "-o", "d/ts.mrc", "--overwrite", status=1)
    assert Path("d/ts.mrc").read_bytes() == raw


def test_tilt_stack_is_excluded_by_scan_but_processed_if_explicit(cli, write, noisy):
    for name in ("x", "y", "x_Vol"):
        write(f"d/{name}.mrc", noisy[:4])
    explicit_records = parse_records(cli("jvs-infer", "d/x.mrc", "d/y.mrc", "--json"))
    assert {
        record["input"][0]: (record["status"], sum("tilt stack" in text for text in record["notes"]))
        for record in explicit_records
    } == {"d/x.mrc": ("done", 1), "d/y.mrc": ("done", 0)}
    printed = cli("jvs-infer", "d", "--json")
    excluded = {
        record["input"][0]: record["reason"] for record in parse_records(printed) if record["status"] == "left_out"
    }
    assert set(excluded) == {"d/x.mrc", "d/x_denoised.mrc"}
    assert all(f"{path}: excluded ({reason})" in printed.err for path, reason in excluded.items())


def test_shell_glob_rerun_excludes_previous_output(cli, write, noisy):
    write("a.mrc", noisy[:4])
    cli("jvs-infer", "a.mrc")
    printed = cli("jvs-infer", "a.mrc", "a_denoised.mrc", "--json")
    assert sorted(record["status"] for record in parse_records(printed)) == ["left_out", "skipped"]
    assert list_relative_paths() == ["a.mrc", "a_denoised.mrc"]


def test_volume_and_explicit_pairs_get_one_output_each(cli, write, noisy):
    for mean, name in enumerate(("x", "e", "o", "f", "p")):
        write(f"{name}.mrc", mean + np.random.default_rng(mean).normal(0, 0.01, (4, 4, 4)).astype("f4"))
    cli("jvs-infer", *["x.mrc", "--even", "e.mrc", "--odd", "o.mrc", "--even", "f.mrc", "--odd", "p.mrc", "-o", "out"])
    means = {name: read_array(f"out/{name}").mean() for name in list_relative_paths("out")}
    assert means == pytest.approx({"x.mrc": 0, "e.mrc": 1.5, "f.mrc": 3.5}, abs=0.01)
    shutil.copy("e.mrc", "x_even.mrc"), shutil.copy("o.mrc", "x_odd.mrc")
    printed = cli("jvs-infer", "x.mrc", "--even", "x_even.mrc", "--odd", "x_odd.mrc", status=1)
    assert "already the output" in get_error_line(printed)


def test_denoise_file_names_and_protects_outputs_like_cli(write, noisy):
    model = create_function_model()
    Path("t.mrc.gz").write_bytes(gzip.compress(write("t.mrc", -noisy).read_bytes()))
    denoise_file(write("t.mrc", noisy), model=model)
    with pytest.raises(JvsError, match="another input"):
        denoise_file("t.mrc.gz", model=model)
    assert np.array_equal(read_array("t_denoised.mrc"), noisy)
    record = denoise_file(write("even/h.mrc", noisy), odd=write("odd/h.mrc", noisy), model=model)
    assert record.output == "h_denoised.mrc"


def test_batch_with_overlong_filename_processes_other_files(cli, write, noisy):
    write("in/a.mrc", noisy[:4]), write(f"in/{'n' * 251}.mrc", noisy[:4])
    printed = cli("jvs-infer", "in", "x" * 300, "--preview", status=1)
    assert "1 done, 0 skipped, 2 failed" in printed.err and printed.err.count("name too long") == 2
    assert "2 done" in cli("jvs-infer", "in", "-o", "out", "--preview").err


def test_batch_with_unreadable_directory_processes_other_directories(cli, write, noisy, monkeypatch):
    def fake_iterdir(directory, original_method=Path.iterdir):
        if directory.name == "denied":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(directory))
        return original_method(directory)

    write("readable/a.mrc", noisy[:4]), write("denied/b.mrc", noisy[:4])
    monkeypatch.setattr(Path, "iterdir", fake_iterdir)
    assert "Permission denied" in get_error_line(cli("jvs-infer", "denied", "readable", "-o", "out", status=1))
    assert list_relative_paths("out") == ["a.mrc"]


@pytest.mark.parametrize(
    "arguments, first, second",
    [
        ("runs/*/t.mrc", "1/t.mrc", "2/t.mrc"),
        ("runs/*/*.mrc", "t.mrc", "2/t.mrc"),
        ("runs/1 runs/2", "t.mrc", "2/t.mrc"),
    ],
)
def test_output_paths_are_stable_when_same_named_inputs_change(cli, write, noisy, arguments, first, second):
    def run_batch():
        printed = cli("jvs-infer", *arguments.split(), "-o", "out", "--json")
        return {record["output"]: record["status"] for record in parse_records(printed)}

    write("runs/1/t.mrc", noisy[:4]), write("runs/2/u.mrc", noisy[:4])
    assert run_batch()[f"out/{first}"] == "done"
    os.rename("runs/2/u.mrc", "runs/2/t.mrc")
    assert run_batch() == {f"out/{first}": "skipped", f"out/{second}": "done"}
    os.rename("runs/1/t.mrc", "runs/1/v.mrc")
    assert run_batch()[f"out/{second}"] == "skipped"


def test_report_includes_estimates_and_warnings(cli, write, noisy, monkeypatch):
    def fake_stream(*args, original_method=Model.stream_volume):
        return dataclasses.replace(original_method(*args), estimates=estimates, warnings=("example warning",))

    estimates = {"contrast": "dark", "noise_level": 0.123456, "frames": [1, 2]}
    monkeypatch.setattr(Model, "stream_volume", fake_stream)
    printed = cli("jvs-infer", write("a.mrc", noisy[:4]), "--json")
    assert [(record["findings"], record["notes"]) for record in parse_records(printed)] == [
        (estimates, ["example warning"])
    ]
    assert " s, contrast dark, noise level 0.1235)\nwarning: a.mrc: example warning" in printed.err


@pytest.mark.parametrize("arguments, threads", [("--threads 1", 1), ("--j 1", 1), ("--j 4 --threads 2", 2), ("", None)])
def test_thread_count_and_run_directory_are_passed_to_model_load(cli, write, noisy, monkeypatch, arguments, threads):
    loads = []
    monkeypatch.setattr(
        Model, "load", lambda path, **kwargs: loads.append((path, kwargs["threads"])) or create_function_model()
    )
    Path("run").mkdir()
    cli("jvs-infer", write("a.mrc", noisy[:4]), "--model", "run", *arguments.split())
    assert loads == [(Path("run/model.onnx"), threads)]


def test_lightfield_files_with_half_names_are_not_paired(cli):
    stored = ROOT / "tests/stored/format1"
    Path("in").mkdir()
    for name in ("fish_even.tif", "fish_odd.tif"):
        shutil.copy(stored / "views.tif", f"in/{name}")
    cli("jvs-infer", "in", "-o", "out", "--model", stored / "unrolled.onnx")
    assert list_relative_paths("out") == ["fish_even.tif", "fish_odd.tif"]


@pytest.mark.parametrize("root", [".", "my project[1]"])
@pytest.mark.parametrize(
    "program, filenames, expected_output",
    [
        ("Warp", "reconstruction/t.mrc", "t.mrc"),
        ("Warp", "warp_tiltseries/reconstruction/t.mrc warp_tiltseries/reconstruction/ctf/t.mrc frames/f.tif", "t.mrc"),
        ("AreTomo3", "aretomo3/run001/t_Vol.mrc aretomo3/run001/t.mrc", "t_Vol.mrc"),
        ("AreTomo3", "t.st aligned/t_Vol.mrc", "t_Vol.mrc"),
    ],
)
def test_project_root_error_suggests_working_pattern(cli, write, noisy, root, program, filenames, expected_output):
    for filename in filenames.split():
        write(Path(root, filename), noisy[:4])
    error = get_error_line(cli("jvs-infer", root, "-o", "out", status=1))
    assert f"for the {program} tomograms" in error
    (pattern,) = shlex.split(error.partition(", pass ")[2])
    cli("jvs-infer", pattern, "-o", "out")
    assert list_relative_paths("out") == [expected_output]


def test_directory_without_tomograms_gets_no_hint(cli):
    Path("project/reconstruction").mkdir(parents=True)
    assert get_error_line(cli("jvs-infer", "project", status=1)) == "error: project: no volumes found"


@pytest.mark.parametrize("argument", ["frames", "frames/*.png"])
def test_png_frames_without_model_error_mentions_lightfield_model(cli, argument):
    Path("frames").mkdir()
    Image.new("L", (8, 8)).save("frames/a.png")
    assert "light-field model as --model" in get_error_line(cli("jvs-infer", argument, status=1))


def test_denoise_file_record_is_indexable_by_json_keys(cli, write, noisy, model):
    record = denoise_file(write("a.mrc", noisy), model=model)
    assert record["findings"] is record.findings and "contrast" in record["findings"]
    (json_record,) = parse_records(cli("jvs-infer", "a.mrc", "--json"))
    assert list(record) == list(json_record) and "missing" not in record

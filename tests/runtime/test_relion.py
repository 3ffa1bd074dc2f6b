import shutil
from pathlib import Path

import pytest
import starfile

from jvs.runtime import Model
from tests.helpers import assert_valid_mrc, get_error_line, list_relative_paths

DENOISED_COLUMN = "rlnTomoReconstructedTomogramDenoised"
TABLE = """
data_global

loop_
_rlnTomoName #1
_rlnVoltage #2
_rlnTomoReconstructedTomogram #3
001 300.000000 "Tomo/rec one.mrc"
NA 200.000000 Tomo/two.mrc
"""


@pytest.fixture
def star_path(write, noisy):
    write("Tomo/rec one.mrc", noisy), write("Tomo/two.mrc", noisy)
    Path("Tomo/tomograms.star").write_text(TABLE)
    return Path("Tomo/tomograms.star")


@pytest.mark.parametrize("name", ["relion5_job009_tomograms.star", "relion5_tutorial_halves_tomograms.star"])
def test_external_job_with_relion_table_writes_table_and_nodes(cli, write, noisy, data, name):
    input_table = starfile.read(shutil.copy(data / "star" / name, "in.star"))
    for column in input_table.filter(like="Reconstructed"):
        for path in input_table[column]:
            write(path, noisy[:4])
    cli("jvs-infer", "--o", "External/job010/", "--in_mics", "in.star", "--j", 4)
    output_table = starfile.read("External/job010/tomograms.star", always_dict=True)["global"]
    assert output_table.drop(columns=DENOISED_COLUMN).equals(input_table)
    assert list(output_table[DENOISED_COLUMN]) == [
        f"External/job010/tomograms/rec_{name}.mrc" for name in input_table.rlnTomoName
    ]
    assert_valid_mrc(output_table[DENOISED_COLUMN][0])
    assert Path("External/job010/RELION_JOB_EXIT_SUCCESS").exists()
    nodes = starfile.read("External/job010/RELION_OUTPUT_NODES.star").values.tolist()
    assert nodes == [["External/job010/tomograms.star", "TomogramGroupMetadata.star.relion.tomo.denoise"]]


def test_star_file_without_tomogram_column_reports_column_name(cli, data):
    printed = cli("jvs-infer", "--o", "job", "--in_mics", data / "star/warptools_tomograms.star", status=1)
    assert "rlnTomoReconstructedTomogram" in get_error_line(printed)
    assert list_relative_paths("job") == ["RELION_JOB_EXIT_FAILURE"]


@pytest.mark.parametrize(
    "content", [TABLE, TABLE.replace("\n", "\r\n"), "\ufeff" + TABLE.strip(), TABLE.replace(" 2", "\t2")]
)
def test_output_table_preserves_values_verbatim(cli, star_path, content):
    star_path.write_bytes(content.encode())
    cli("jvs-infer", star_path, "-o", "job")
    rows = [line.split("\t") for line in Path("job/tomograms.star").read_text().splitlines() if "\t" in line]
    assert rows == [
        ["001", "300.000000", '"Tomo/rec one.mrc"', "job/tomograms/rec_001.mrc"],
        ["NA", "200.000000", "Tomo/two.mrc", "job/tomograms/rec_NA.mrc"],
    ]


def test_failed_row_is_omitted_until_rerun_succeeds(cli, star_path):
    shutil.move("Tomo/two.mrc", "backup")
    cli("jvs-infer", "--o", "job", "--in_tomos", star_path, status=1)
    assert len(starfile.read("job/tomograms.star")) == 1 and Path("job/RELION_JOB_EXIT_FAILURE").exists()
    shutil.move("backup", "Tomo/two.mrc")
    cli("jvs-infer", "--o", "job", "--in_tomos", star_path)
    assert len(starfile.read("job/tomograms.star")) == 2 and not Path("job/RELION_JOB_EXIT_FAILURE").exists()


def test_shards_write_complete_table_and_never_overwrite_input(cli, star_path):
    for shard in ("1/2", "2/2"):
        cli("jvs-infer", star_path, "-o", "job", "--shard", shard)
    assert len(starfile.read("job/tomograms.star")) == 2
    cli("jvs-infer", star_path, "-o", "Tomo", "--overwrite", status=2)
    assert star_path.read_text() == TABLE


def test_edited_output_table_requires_overwrite(cli, star_path):
    cli("jvs-infer", star_path, "-o", "job")
    table = Path("job/tomograms.star")
    edited = table.read_text().replace("300.000000", "299.000000")
    table.write_text(edited)
    assert "--overwrite" in get_error_line(cli("jvs-infer", star_path, "-o", "job", status=1))
    assert table.read_text() == edited


def test_special_characters_are_preserved_across_chained_jobs(cli, write, noisy):
    write("it's/#1.mrc", noisy[:4])
    Path("t.star").write_text(TABLE.split("001")[0] + "data_01 nan it's/#1.mrc\nb <NA> it's/#1.mrc # a comment\n")
    cli("jvs-infer", "t.star", "-o", "#first")
    cli("jvs-infer", "#first/tomograms.star", "-o", "my job")
    rows = [line.split("\t") for line in Path("my job/tomograms.star").read_text().splitlines() if "\t" in line]
    assert rows == [
        ["data_01", "nan", "it's/#1.mrc", '"my job/tomograms/rec_data_01.mrc"'],
        ["b", "<NA>", "it's/#1.mrc", '"my job/tomograms/rec_b.mrc"'],
    ]
    assert '"#first/tomograms/rec_b.mrc"' in Path("#first/tomograms.star").read_text()


@pytest.mark.parametrize(
    "arguments", [["--strenght", 1], ["--strength", "x"], ["--model", ""], ["--j"], ["-o", "else"]]
)
def test_external_job_usage_error_writes_failure_marker(cli, star_path, arguments):
    cli("jvs-infer", "--o", "job", "--in_mics", star_path, *arguments, status=2)
    assert list_relative_paths("job") == ["RELION_JOB_EXIT_FAILURE"]


def test_external_job_flags_accept_yes_and_no(cli, star_path):
    printed = cli("jvs-infer", "--o=job", f"--in_mics={star_path}", "--preview", "Yes", "--json", "No", "--j", 1)
    assert Path("job/tomograms/rec_001.mrc.png").exists() and not printed.out
    assert Path("job/RELION_JOB_EXIT_SUCCESS").exists()


def test_external_job_abort_request_writes_aborted_marker(cli, star_path, monkeypatch):
    def fake_stream(model, *args, original_method=Model.stream_volume):
        Path("job/RELION_JOB_ABORT_NOW").touch()
        assert model.cancelled.wait(30)
        return original_method(model, *args)

    monkeypatch.setattr(Model, "stream_volume", fake_stream)
    cli("jvs-infer", "--o", "job", "--in_mics", star_path, status=130)
    assert list_relative_paths("job") == ["RELION_JOB_EXIT_ABORTED"]

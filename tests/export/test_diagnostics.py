import getpass
import json
import platform
from pathlib import Path

from jvs.export.diagnostics.machine import anonymise_message
from tests.helpers import ROOT, get_error_line, list_relative_paths

MODEL_PATH = ROOT / "tests/stored/format1/fast.onnx"


def test_report_for_user_model_has_all_metrics_and_no_paths(cli):
    cli("jvs-check", "--model", MODEL_PATH, "--shape", 16, 32, 32, "--backend", "openvino", "--backend", "torch")
    text = Path("jvs-report.json").read_text()
    report = json.loads(text)
    row = report["results"]["model 1"]["openvino on cpu"]
    assert row["status"] == "ok" and row["tile"] == [16, 32, 32] and row["parity_error"] < 0.03
    assert all(row[metric] > 0 for metric in ("tile_ms", "device_mvoxel_s", "file_mvoxel_s", "times_eager_torch"))
    assert row["engine_build_s"] == 0 and {"jvs-denoise", "torch", "openvino"} <= set(report["machine"]["versions"])
    assert "/" not in text and len(text) < 5000 and list_relative_paths() == ["jvs-report.json"]
    assert "--overwrite" in get_error_line(cli("jvs-check", status=1))


def test_report_path_equal_to_model_is_rejected(cli):
    Path("m.onnx").write_bytes(MODEL_PATH.read_bytes())
    output = cli("jvs-check", "--model", "m.onnx", "-o", "m.onnx", "--overwrite", status=1)
    assert "another file" in get_error_line(output)


def test_anonymise_message_replaces_paths_host_and_user(monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "gpu07.lab.example")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    message = "/home/ada/my env/lib.so: no '/data/cell 3' for ada on gpu07.lab.example (gpu07); 3 GB/s, ~/x"
    assert anonymise_message(message) == "<path>: no '<path>' for <user> on <host> (<host>); 3 GB/s, <path>"

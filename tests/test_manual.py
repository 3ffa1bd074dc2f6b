"""Runs each documentation page's commands and Python examples in order, on small files with the names it uses."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from jvs.runtime.models.file import BUNDLED_DENOISING_MODEL
from jvs.train.core import loop
from tests.helpers import ROOT, list_relative_paths
from tests.train.lenslet_frames import OFFSET, make_flat_frame, make_point_frame, write_optics

PAGES = {path.stem: path for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}
SLOW_PAGES = ("bundled-model", "benchmarks")
"""Their commands train or benchmark for hours."""
CODE_BLOCK = re.compile(r"```(sh|python)\n(.*?) *```", re.DOTALL)
PARSE_ONLY_COMMANDS = re.compile(r"cuda:|--scheduler|^jvs-check|^jvs-export (engine|inspect)|\.engine")
"""Commands that need a GPU, a cluster or minutes, and are tested elsewhere. `--help` still rejects unknown options."""
TESTED_PAGES = [name for name, path in PAGES.items() if CODE_BLOCK.search(path.read_text()) and name not in SLOW_PAGES]
STEPS_PER_MINUTE = 2
SMALL_SCENE_OPTIONS = {"tomogram": "--shape 48 64 64", "lightfield": "--shape 64 64"}
STAR_TEXT = "data_global\nloop_\n_rlnTomoName #1\n_rlnTomoReconstructedTomogram #2\none tomo.mrc\n"


@pytest.fixture
def example_files(write, sample):
    clean, noisy = (volume[:32, :48, :48] for volume in sample)
    odd_half = clean + (noisy - clean)[::-1]
    volumes = {"tomo": noisy, "tomograms/a": noisy, "demo/sample": noisy, "even": noisy, "odd": odd_half}
    for name, volume in volumes.items():
        write(f"{name}.mrc", np.ascontiguousarray(volume))
    shutil.copy(BUNDLED_DENOISING_MODEL, "mine.onnx")
    Path("Tomograms/job006").mkdir(parents=True)
    Path("Tomograms/job006/tomograms.star").write_text(STAR_TEXT)
    Image.fromarray(make_point_frame(0, 8, 8)).save("raw.png")
    Image.fromarray(make_flat_frame().astype(np.uint16)).save("flat.png")
    tifffile.imwrite("dark.tif", np.random.default_rng(0).poisson(OFFSET, (200, 200)).astype(np.uint16))
    write_optics()


def create_fast_argv(line):
    """Return the argv of a command line, limited to a few training steps and a small simulated scene."""
    argv = shlex.split(line, comments=True)
    if PARSE_ONLY_COMMANDS.search(line):
        return [*argv, "--help"]
    if argv[0] == "jvs-simulate":
        return argv + SMALL_SCENE_OPTIONS[argv[1]].split()
    if "--minutes" in argv:
        index = argv.index("--minutes")
        return [*argv[:index], "--steps", STEPS_PER_MINUTE * int(argv[index + 1]), *argv[index + 2 :]]
    if argv[0] == "jvs-train" and "--resume" not in argv:
        return [*argv, "--steps", STEPS_PER_MINUTE]
    return argv


@pytest.mark.parametrize("page", TESTED_PAGES)
def test_documentation_examples_on_each_page_succeed(page, cli, example_files, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_FRACTION", 1)
    initial_files, help_count = list_relative_paths(), 0
    for language, code in CODE_BLOCK.findall(PAGES[page].read_text()):
        if language == "python":
            exec(code, {})
            continue
        for line in map(str.strip, code.splitlines()):
            if line.startswith("jvs-"):
                help_count += "Usage:" in cli(*create_fast_argv(line)).out
    assert help_count or list_relative_paths() != initial_files


def test_documentation_links_resolve_to_pages_and_anchors():
    def list_anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    for page in PAGES.values():
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (name or page.name)
            assert target.exists() and (not anchor or anchor in list_anchors(target)), f"{page.name}: {name}#{anchor}"

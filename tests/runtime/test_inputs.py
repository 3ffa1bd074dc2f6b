"""Input discovery: selection, pairing and exclusion, without running a model."""

import os
from pathlib import Path

import mrcfile
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jvs.runtime.batch.inputs import find_inputs, find_sources
from jvs.runtime.batch.sources import ExclusionReason
from jvs.runtime.errors import UsageError
from jvs.runtime.tasks.tomogram.half_paths import get_full_tomogram_path, group_halves, order_halves


@pytest.fixture
def write_volumes(write):
    def write_volumes(names, shape=(3, 8, 8)):
        for name in names.split():
            write(f"{name}.mrc", np.zeros(shape, "i1"))

    return write_volumes


def get_stem(path):
    return os.path.relpath(path).removesuffix(".mrc")


def get_files_by_name(sources):
    return {
        get_stem(source.name): " ".join(map(get_stem, source.files)) for source in sources if not source.error_message
    }


def get_exclusion_reasons(selection):
    return {get_stem(file.path): file.reason for file in selection.excluded}


@pytest.mark.parametrize(
    "halves, full_volume",
    [
        ("a_EVN a_ODD", "a"),
        ("T1_EVN_Vol T1_ODD_Vol", "T1_Vol"),
        ("rec_A_half1 rec_A_half2", "rec_A"),
        ("even/a odd/a", "a"),
        ("EVN/a ODD/a", "a"),
        ("even/a_even odd/a_odd", "a"),
        ("even/a_half2 odd/a_half1", "a"),
        ("even odd", "halves"),
        ("a_even_bin4 a_odd_bin4", "a_bin4"),
        ("even_a odd_a", "a"),
        ("even.b4 odd.b4", "b4"),
        ("t1even t1odd", "t1"),
        ("odd_cell.even odd_cell.odd", "odd_cell"),
    ],
)
def test_paths_differing_only_in_half_tokens_are_paired(write_volumes, halves, full_volume):
    write_volumes(halves)
    even, odd = (Path(f"{name}.mrc") for name in halves.split())
    os.symlink(".", "link")
    for arguments in (["."], [str(odd), str(even)], [str(even), str(odd.absolute())]):
        assert get_files_by_name(find_inputs(arguments).sources) == {full_volume: halves}
    assert get_files_by_name(find_inputs([], [even], [odd]).sources) == {full_volume: halves}
    assert [source.name for source in find_inputs([str(even), f"link/{odd}"]).sources] == [Path(f"{full_volume}.mrc")]


NEUTRAL_TOKENS = st.sampled_from(["a", "TS_01", "seven", "Todd", "oddity", "half10", "bin4", "é x"])
HALF_TOKENS = st.sampled_from([("even", "odd"), ("EVN", "ODD"), ("half1", "half2"), ("Even", "Odd")])
PATH_PARTS = st.lists(
    st.tuples(NEUTRAL_TOKENS, st.none() | HALF_TOKENS, st.sampled_from("_-.")), min_size=1, max_size=3
)


@settings(max_examples=100)
@given(st.lists(PATH_PARTS, max_size=6), st.randoms(use_true_random=False))
def test_group_halves_in_any_order_finds_exactly_expected_pairs(tomograms, random):
    expected, paths = {}, []
    for index, parts in enumerate(tomograms):
        full_volume = Path("/data", str(index), "/".join(token for token, _, _ in parts) + ".mrc")
        stems = ["/".join(token + (sep + pair[i] if pair else "") for token, pair, sep in parts) for i in (0, 1)]
        halves = tuple(Path("/data", str(index), f"{name}.mrc") for name in stems)
        paths += {full_volume, *halves}
        if full_volume not in halves:
            expected[full_volume] = halves
    random.shuffle(paths)
    groups = group_halves(paths)
    assert sorted(path for group in groups for path in group) == sorted(paths)
    assert {get_full_tomogram_path(*pair): pair for pair in map(order_halves, groups) if pair} == expected


def test_aretomo_directory_selects_tomograms_and_excludes_stacks(write_volumes):
    write_volumes("T10_Vol T10_EVN_Vol T10_ODD_Vol T10_EVN T10_ODD T10 T10_CTF T10_2ND_Vol T1_Vol T1_EVN_Vol")
    selection = find_inputs(["."])
    assert get_files_by_name(selection.sources) == {
        "T10_Vol": "T10_EVN_Vol T10_ODD_Vol",
        "T10_2ND_Vol": "T10_2ND_Vol",
        "T1_Vol": "T1_Vol",
    }
    stacks = dict.fromkeys(["T10", "T10_EVN", "T10_ODD", "T10_CTF"], ExclusionReason.TILT_STACK)
    assert get_exclusion_reasons(selection) == stacks | {
        "T10_Vol": ExclusionReason.HAS_HALVES,
        "T1_EVN_Vol": ExclusionReason.UNPAIRED_HALF,
    }
    assert set(get_files_by_name(find_sources(["."]))) == {"T10_Vol", "T1_Vol"}
    assert get_files_by_name(find_sources(["T10_Vol.mrc"], prefer_halves=True)) == {
        "T10_Vol": "T10_EVN_Vol T10_ODD_Vol"
    }
    assert get_files_by_name(find_sources(["T10_2ND_Vol.mrc"])) == {"T10_2ND_Vol": "T10_2ND_Vol"}


def test_tilt_stacks_are_detected_by_angle_files_and_shape(write_volumes):
    write_volumes("TS TS_even TS_odd serial")
    write_volumes("TS_rec other", shape=(4, 8, 8))
    write_volumes("early_EVN early_ODD", shape=(3, 512, 512))
    for name in ("TS.tlt", "other.rawtlt"):
        Path(name).write_text("-3\n0\n\n3\n")
    Path("serial.mrc.mdoc").write_text("".join(f"[ZValue = {n}]\nTiltAngle = {n}\n" for n in range(3)))
    selection = find_inputs(["."])
    assert set(get_files_by_name(selection.sources)) == {"TS_rec", "other"}
    assert (
        set(get_exclusion_reasons(selection).values()) == {ExclusionReason.TILT_STACK} and len(selection.excluded) == 6
    )


def test_explicit_file_is_never_excluded(write_volumes):
    write_volumes("x y x_Vol lone_odd")
    assert set(get_files_by_name(find_inputs(["x.mrc", "y.mrc", "lone_odd.mrc"]).sources)) == {"x", "y", "lone_odd"}
    assert "x" in get_files_by_name(find_inputs(["x.mrc", "."]).sources) and "x" in get_files_by_name(
        find_inputs([".", "x.mrc"]).sources
    )


def test_unpaired_or_ambiguous_halves_have_error_message(write_volumes):
    write_volumes("odd/v a_even a_odd a_half1")
    errors = {get_stem(source.name): source.error_message for source in find_inputs(["."]).sources}
    assert "other half is missing" in errors.pop("v") and "is ambiguous" in errors.pop("a") and not errors


@pytest.mark.parametrize("list_sources", [find_sources, lambda *args, **kwargs: find_inputs(*args, **kwargs).sources])
def test_explicit_halves_and_volumes_are_all_selected(write_volumes, list_sources):
    write_volumes("x e o e2 o2")
    even, odd = [Path("e.mrc"), Path("e2.mrc")], [Path("o.mrc"), Path("o2.mrc")]
    for argument in ("x.mrc", "."):
        assert get_files_by_name(list_sources([argument], even=even, odd=odd)) == {"x": "x", "e": "e o", "e2": "e2 o2"}
    with pytest.raises(UsageError, match="must have equal counts"):
        list_sources([], even=even, odd=odd[:1])


def test_non_tomogram_inputs_skip_pairing_and_stack_detection(write_volumes):
    write_volumes("fish_even fish_odd fish_ali")
    assert set(get_files_by_name(find_inputs(["."], is_tomogram=False).sources)) == {
        "fish_even",
        "fish_odd",
        "fish_ali",
    }
    with pytest.raises(UsageError, match="for tomograms"):
        find_inputs([], [Path("fish_even.mrc")], [Path("fish_odd.mrc")], is_tomogram=False)


@pytest.mark.parametrize("pattern", ["runs/*/t.mrc", "runs/**/*.mrc", "runs/*/**/t.mrc"])
def test_pattern_with_unreadable_directory_reports_error(write_volumes, monkeypatch, pattern):
    write_volumes("runs/readable/t")
    Path("runs/denied").mkdir()
    monkeypatch.setattr(os, "access", lambda path, _: path.name != "denied")
    outcomes = [(get_stem(source.name), bool(source.error_message)) for source in find_inputs([pattern]).sources]
    assert outcomes == [("runs/readable/t", False), ("runs/denied", True)]


def test_tilt_stacks_are_detected_by_header(write):
    for name in ("angles", "reconstructed"):
        with mrcfile.open(write(f"{name}.mrc", np.zeros((3, 8, 8), "i1")), "r+") as file:
            records = np.zeros(3, [("size", "<i4"), ("other", "V96"), ("angle", "<f8")])
            records["size"], records["angle"] = records.itemsize, (-30, 0, 30)
            file.set_extended_header(records)
            file.header.exttyp = b"FEI1"
            file.add_label("TILT: Tomographic reconstruction" if name == "reconstructed" else "raw")
    assert get_exclusion_reasons(find_inputs(["."])) == {"angles": ExclusionReason.TILT_STACK}

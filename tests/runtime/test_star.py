"""The STAR parser, tested without the CLI."""

import random
import time
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jvs.runtime import JvsError
from jvs.runtime.batch import star
from jvs.runtime.batch.relion import TomogramTable

HEADER = "data_global\nloop_\n_rlnTomoName #1\n_rlnTomoReconstructedTomogram #2\n"
TABLE = f"# version 50001\n\n{HEADER}a 'x y.mrc'\nb z.mrc\n\ndata_a\n_rlnVoltage 300\n"


def parse_files(text):
    Path("t.star").write_text(text)
    return [str(file) for source in TomogramTable(Path("t.star")).list_sources() for file in source.files]


@pytest.mark.parametrize(
    "rows, expected",
    [
        ("nan a#b.mrc\n<NA> it's.mrc # comment", ["a#b.mrc", "it's.mrc"]),
        ("data_01 a.mrc\n# comment\n\nloop_ b.mrc\ndata_other\nloop_\n_x\n'unclosed", ["a.mrc", "b.mrc"]),
        ("_a 'it's here.mrc'\nb \"say \a\" so.mrc\"", ["it's here.mrc", 'say " so.mrc']),
    ],
)
def test_parser_follows_relion_quote_and_comment_rules(rows, expected):
    assert parse_files(HEADER + rows) == expected


def test_key_value_block_parses_as_one_row():
    assert parse_files("data_global\n_rlnTomoName a\n_rlnTomoReconstructedTomogram a.mrc") == ["a.mrc"]


@pytest.mark.parametrize(
    "text, message",
    [
        (HEADER + "a a.mrc\nb", "line 6 has 1 values for 2 columns"),
        (HEADER + "a my file.mrc", "line 5 has 3 values for 2 columns"),
        (HEADER + "a 'a.mrc", "line 5 has an unterminated quote"),
        (HEADER, "no rows"),
        (HEADER + "_rlnTomoName\na b c", "two columns"),
        ("data_particles\n", "no data_global"),
        ("\0", "not plain text"),
    ],
)
def test_invalid_table_raises_error_with_cause(text, message):
    with pytest.raises(JvsError, match=message):
        parse_files(text)


def test_serialise_preserves_other_blocks():
    assert star.parse_block(TABLE, "global").serialise().endswith("\ndata_a\n_rlnVoltage 300\n")


VALUES = st.lists(st.sampled_from([*"a \t'\"#_;é", "data_", "loop_"]), max_size=5).map("".join)


@settings(max_examples=200)
@given(st.lists(st.tuples(VALUES, VALUES), min_size=1, max_size=3))
def test_arbitrary_values_round_trip(rows):
    text = star.StarBlock("t", ["one", "two"], [list(map(star.quote_value, row)) for row in rows]).serialise()
    assert [tuple(map(star.unquote_token, row)) for row in star.parse_block(text, "t").rows] == rows


def test_fuzzed_table_parses_or_raises_one_line_error():
    rng = random.Random(0)
    fragments = [*(bytes([byte]) for byte in b" \t\r\n'\"#_\a\0\xff/."), b"data_", b"loop_", b"../", b"' ", b" '"]
    path, outcomes = Path("t.star"), set()
    tracemalloc.start()
    try:
        for _ in range(300):
            content = bytearray(TABLE.encode())
            for _ in range(rng.randint(1, 3)):
                start = rng.randrange(len(content))
                content[start : start + rng.choice([0, 1, 9])] = rng.choice(fragments) * rng.choice([1, 1, 1, 2, 3000])
            path.write_bytes(content)
            start_time = time.process_time()
            try:
                table = TomogramTable(path)
                outputs = table.list_outputs(Path("job"))
                assert len(table.list_sources()) == len(outputs) > 0
                assert {output.parent for output in outputs} == {Path("job/tomograms")}
                outcomes.add("parsed")
            except JvsError as error:
                assert str(error).startswith("t.star") and str(error).isprintable() and len(str(error)) < 200
                outcomes.add("rejected")
            assert time.process_time() - start_time < 1
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()
    assert outcomes == {"parsed", "rejected"}

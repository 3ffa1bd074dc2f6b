"""A STAR parser with RELION's rules for quotes and comments. Every value stays a string.

General-purpose parsers convert `nan` and `001` to numbers, truncate a path at `#`, and parse a row that starts with
`data_` as a new block. Only one block is parsed here; the rest of the file is preserved verbatim.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jvs.runtime.errors import JvsError

_WHITESPACE = " \t"
_QUOTES = ("'", '"')
_ESCAPE = "\a"
"""RELION writes a BEL character before a quote that would otherwise terminate a value."""
_TOKEN = re.compile(r"""(['"]).*?(?<!\a)\1(?=[ \t]|$)|[^ \t'"][^ \t]*""")
_NON_WHITESPACE = re.compile(r"[^ \t]")
_BLOCK_START = re.compile(r"[ \t]*data_(?P<name>[^ \t]*)[ \t]*(?:[ \t]#.*)?")
_RESERVED_PREFIXES = (*_QUOTES, "#", "_", ";", "data_", "loop_")


@dataclass(frozen=True)
class StarBlock:
    """One table, and the file's other lines. `rows` holds raw tokens, including their quotes."""

    name: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    lines_before: Sequence[str] = ()
    lines_after: Sequence[str] = ()

    def serialise(self) -> str:
        """Return the text of the entire file, with the table as a loop."""
        labels = [f"_{column} #{index}" for index, column in enumerate(self.columns, 1)]
        rows = ["\t".join(row) for row in self.rows]
        table = [f"data_{self.name}", "", "loop_", *labels, *rows, ""]
        return "\n".join([*self.lines_before, *table, *self.lines_after, ""])


def parse_block(text: str, name: str) -> StarBlock:
    """Parse block `data_<name>`: a loop, or key-value pairs, which become a table with one row."""
    if "\0" in text:
        raise JvsError("not a STAR file: it is not plain text")
    lines = text.rstrip("\n").split("\n")
    starts = {index: match["name"] for index, line in enumerate(lines) if (match := _BLOCK_START.fullmatch(line))}
    start = next((index for index, block_name in starts.items() if block_name == name), None)
    if start is None:
        raise JvsError(f"there is no data_{name} block")
    end = next((index for index in starts if index > start), len(lines))

    numbered_lines = ((index + 1, _tokenise_line(lines[index], index + 1)) for index in range(start + 1, end))
    body = [(line_number, tokens) for line_number, tokens in numbered_lines if tokens]
    if body and body[0][1] == ["loop_"]:
        columns, rows = _parse_loop(body[1:])
    else:
        columns, rows = _parse_key_values(body)
    if len(set(columns)) < len(columns):
        raise JvsError(f"data_{name} has two columns with the same name")
    return StarBlock(name, columns, rows, lines[:start], lines[end:])


def unquote_token(token: str) -> str:
    return token[1:-1].replace(_ESCAPE, "") if token.startswith(_QUOTES) else token


def quote_value(value: str) -> str:
    """Return the token that RELION parses as `value`."""
    if any(char in value for char in ("\n", "\r", _ESCAPE)):
        raise JvsError(f"a STAR file cannot store a value with a newline or BEL character: {value!r}")
    if value and not value.startswith(_RESERVED_PREFIXES) and not any(char in value for char in _WHITESPACE):
        return value
    escaped = re.sub(r'"(?=[ \t])', f'{_ESCAPE}"', value)
    return f'"{escaped}"'


def _tokenise_line(line: str, line_number: int) -> list[str]:
    """Quotes and `#` are special only at the start of a token."""
    tokens, position = [], 0
    while (start := _NON_WHITESPACE.search(line, position)) and start[0] != "#":
        token = _TOKEN.match(line, start.start())
        if token is None:
            raise JvsError(f"line {line_number} has an unterminated quote")
        tokens.append(token[0])
        position = token.end()
    return tokens


def _parse_loop(body: Iterable[tuple[int, list[str]]]) -> tuple[list[str], list[list[str]]]:
    columns: list[str] = []
    rows: list[list[str]] = []
    for line_number, tokens in body:
        if not rows and len(tokens) == 1 and tokens[0].startswith("_"):
            columns.append(tokens[0][1:].partition("#")[0])
        elif len(tokens) == len(columns):
            rows.append(tokens)
        else:
            raise JvsError(f"line {line_number} has {len(tokens)} values for {len(columns)} columns")
    return columns, rows


def _parse_key_values(body: Iterable[tuple[int, list[str]]]) -> tuple[list[str], list[list[str]]]:
    columns, row = [], []
    for line_number, tokens in body:
        if len(tokens) != 2 or not tokens[0].startswith("_"):
            raise JvsError(f"line {line_number} is neither loop_ nor a label with one value")
        columns.append(tokens[0][1:])
        row.append(tokens[1])
    return columns, [row]

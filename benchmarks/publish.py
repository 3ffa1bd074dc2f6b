"""Copies each table in the results directory into docs/benchmarks.md, below the HTML comment that names it."""

import re
from pathlib import Path

from benchmarks.common import RESULTS_DIR

PAGE_PATH = Path(__file__).parents[1] / "docs/benchmarks.md"
TABLE_PATTERN = re.compile(r"<!-- (\w+) -->\n((?:\|.*\n)*)")


def update_table(match: re.Match) -> str:
    """Return the replacement for a match of `TABLE_PATTERN`. A table with no local result is unchanged."""
    name, published_table = match.groups()
    result_path = RESULTS_DIR / f"{name}.md"
    if not result_path.exists():
        return match[0]
    _machine, table = result_path.read_text().split("\n\n")
    return f"<!-- {name} -->\n{merge_rows(table, published_table) if (RESULTS_DIR / name).is_dir() else table}"


def merge_rows(table: str, published_table: str) -> str:
    """Merge tables whose rows are run separately. A row's key is its cells before the budget column."""
    header, separator, *rows = table.splitlines(keepends=True)
    if not published_table.startswith(header):
        return table
    key_length = header.split("|").index(" budget ")
    published_rows = published_table.splitlines(keepends=True)[2:]
    rows_by_key = {tuple(row.split("|")[:key_length]): row for row in published_rows + rows}
    return header + separator + "".join(rows_by_key[key] for key in sorted(rows_by_key))


if __name__ == "__main__":
    PAGE_PATH.write_text(TABLE_PATTERN.sub(update_table, PAGE_PATH.read_text()))

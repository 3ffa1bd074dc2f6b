"""Pairs even and odd halves by path: two paths form a pair if they differ only in their half tokens.

A half token is even, evn, odd, half1 or half2, in any case, in a file or directory name, with no adjacent letter.
"""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from jvs.runtime.volumes import split_name

_HALF_TOKEN_PATTERN = re.compile(r"(?<![a-z])(even|evn|odd|half[12](?![0-9]))(?![a-z])", re.IGNORECASE)
_ODD_TOKENS = ("odd", "half2")
_SEPARATORS = ("_", ".", "-", " ")
_DEFAULT_STEM = "halves"  # for a pair whose stems are only half tokens, such as even.mrc and odd.mrc


def is_half_token(text: str) -> bool:
    """Return whether all of `text` is a half token, as in Warp's directory names."""
    return _HALF_TOKEN_PATTERN.fullmatch(text) is not None


def group_halves(paths: Iterable[Path]) -> list[list[Path]]:
    """Group the paths that differ only in their half tokens, whether they are relative or absolute."""
    resolve_directory = functools.cache(os.path.realpath)
    groups: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for path in paths:
        prefix, *other_segments = _split_at_tokens(path)[::2]
        # Symlinks are resolved only before the first half token, because a link's target may lack that token.
        directory, name_prefix = os.path.split(prefix)
        groups[resolve_directory(directory), name_prefix, *other_segments].append(path)
    return list(groups.values())


def order_halves(group: list[Path]) -> tuple[Path, Path] | None:
    """Return (even, odd), ordered by the first token that differs, or None unless `group` is exactly such a pair."""
    if len(group) != 2:
        return None
    first, second = group
    for first_token, second_token in zip(_find_tokens(first), _find_tokens(second)):
        if (first_token in _ODD_TOKENS) != (second_token in _ODD_TOKENS):
            return (second, first) if first_token in _ODD_TOKENS else (first, second)
    return None


def get_full_tomogram_path(half: Path, other_half: Path | None = None) -> Path:
    """Return the path of the full tomogram: `half` without the tokens in which it differs from `other_half`.

    If `other_half` is None or does not match by name, remove the tokens in the file name, and the parent directory if
    its name is a token. A path with no such tokens is returned unchanged.
    """
    segments, tokens = _split_at_tokens(half), _find_tokens(half)
    if other_half and len(group_halves([half, other_half])) == 1:
        removal_flags = [token != other_token for token, other_token in zip(tokens, _find_tokens(other_half))]
    else:
        count = len(_HALF_TOKEN_PATTERN.findall(half.name)) + is_half_token(Path(os.path.abspath(half)).parent.name)
        removal_flags = [False] * (len(tokens) - count) + [True] * count
    if not any(removal_flags):
        return half

    text = segments[0]
    for token, segment, is_removed in zip(segments[1::2], segments[2::2], removal_flags):
        text = _join_segments(text, segment) if is_removed else text + token + segment
    directory, name = os.path.split(text)
    if not split_name(Path(name))[0]:
        name = _DEFAULT_STEM + name
    path = Path(os.path.normpath(directory), name)
    return path if half.is_absolute() else Path(os.path.relpath(path))


def _split_at_tokens(path: Path) -> list[str]:
    """Split the absolute path into half tokens, at odd indices, and the text around them, at even indices."""
    return _HALF_TOKEN_PATTERN.split(os.path.abspath(path))


def _find_tokens(path: Path) -> list[str]:
    return [token.lower() for token in _split_at_tokens(path)[1::2]]


def _join_segments(before: str, after: str) -> str:
    """Join the text around a removed token, and remove one adjacent separator."""
    if before.endswith(_SEPARATORS):
        return before[:-1] + after
    is_extension = os.sep not in after and not split_name(Path(after))[0]
    if before.endswith(os.sep) and after.startswith(_SEPARATORS) and not is_extension:
        return before + after[1:]
    return before + after

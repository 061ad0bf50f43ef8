"""Finds out what the quote marks of a delimited file mean, since Arrow would misread a stray one without a word."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from dgl_dgcnhn.data.files.layout import BLOCK_BYTES, FileLayout, open_text
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.errors import UserError

Quoting = Literal["double", "backslash", "plain"]  # the first two say how a quote mark stands inside a quoted value

_MOSTLY = 0.8


class _File:
    def __init__(self, path: Path, layout: FileLayout, config: DataConfig, needed: Iterable[int]) -> None:
        self.path = path
        self.layout = layout
        self.config = config
        self.needed = list(needed)
        self.delimiter = layout.delimiter
        self.width = len(layout.names)

    def lines(self) -> Iterator[str]:
        with open_text(self.path, self.config) as text:
            yield from islice(text, self.layout.skip, None)

    def each_line_is_well_formed(self) -> bool:
        """The usual case, which is checked at Arrow's speed."""
        mark = f"\\x{{{ord(self.delimiter):x}}}"
        value = f'("([^"]|"")*"|[^"{mark}][^{mark}]*|)'
        with open_text(self.path, self.config) as text:
            list(islice(text, self.layout.skip))
            while block := text.read(BLOCK_BYTES) + text.readline():
                if '"' in block:
                    lines = pc.split_pattern(pa.array([block]), "\n").flatten()
                    if not pc.all(pc.match_substring_regex(lines, f"^{value}({mark}{value})*$")).as_py():
                        return False
        return True

    def is_a_row(self, line: str) -> bool:
        return line.count(self.delimiter) + 1 == self.width

    def fault(self, escape: str | None) -> str | None:
        """The first sign that the file is not quoted in this way."""
        raw: list[str] = []
        dialect = {"delimiter": self.delimiter, "escapechar": escape}
        reader = csv.reader((raw.append(line) or line for line in self.lines()), **dialect)  # type: ignore[arg-type, func-returns-value]
        swallowed = []
        genuine = 0
        first = self.layout.skip + 1
        try:
            for fields in reader:
                where = f"Line {first} of {self.path}"
                if len(raw) > 1:
                    list(csv.reader(raw, strict=True, **dialect))  # type: ignore[arg-type]
                    filled = [line for line in raw if line.strip()]
                    if sum(map(self.is_a_row, filled)) >= _MOSTLY * len(filled):
                        swallowed.append(f"{where} opens a quote that runs over lines that look like rows")
                    else:
                        genuine += 1
                elif '"' in raw[0] and not self._intact(fields, raw[0], escape):
                    return f"{where} has a stray quote mark"
                first += len(raw)
                raw.clear()
        except csv.Error:
            return f"Line {first} of {self.path} opens a quote that is never closed"
        return swallowed[0] if len(swallowed) > genuine else None

    def _intact(self, fields: list[str], line: str, escape: str | None) -> bool:
        """Whether the row has lost nothing that is needed. A ragged one is dropped and counted anyway."""
        if len(fields) != self.width:
            return not (self.is_a_row(line) or '\\"' in line)
        spelled = (lambda x: re.sub(r'(["\\])', r"\\\1", x)) if escape else (lambda x: x.replace('"', '""'))
        plain = line.rstrip("\n").split(self.delimiter)
        return all(fields[at] in plain or f'"{spelled(fields[at])}"' in line for at in self.needed)

    def escapes_only_quotes(self) -> bool:
        escaped = {mark for line in self.lines() for mark in re.findall(r"(?s)\\(.)", line)}
        return '"' in escaped and escaped <= {'"', "\\"}

    def is_plain_tsv(self) -> bool:
        """TSV has no quoting of its own, so many tools write it without."""

        def plain(line: str) -> bool:
            fields = line.rstrip("\n").split("\t")
            return self.is_a_row(line) and not any(re.fullmatch(r'"([^"]|"")*"', fields[at]) for at in self.needed)

        return self.delimiter == "\t" and all(plain(line) for line in self.lines() if '"' in line)


def find_quoting(path: Path, layout: FileLayout, config: DataConfig, needed: Iterable[int]) -> Quoting:
    """`needed` are the columns that are read."""
    if not config.quoted:
        return "plain"
    if config.escape != "auto":
        return config.escape
    file = _File(path, layout, config, needed)
    if file.each_line_is_well_formed():
        return "double"
    limit = csv.field_size_limit(BLOCK_BYTES)
    try:
        if (fault := file.fault(None)) is None:
            return "double"
        if file.escapes_only_quotes() and file.fault("\\") is None:
            return "backslash"
    finally:
        csv.field_size_limit(limit)
    if "look like rows" not in fault and file.is_plain_tsv():
        return "plain"
    raise UserError(
        f"{fault}. Correct it, or use --set data.quoted=false if quote marks are plain text in this file, "
        'data.escape=backslash if it writes \\" inside quotes, or data.escape=double if it is right as it is.'
    )

"""The few shapes that steps are padded to, so that each shape's CUDA graph serves many steps."""

from typing import NamedTuple

# Steps smaller than this are bound by reading the weights, so finer buckets would gain nothing.
SMALL_ROWS = 32


class Shape(NamedTuple):
    entries: int
    rows: int
    has_prefill: bool
    alone: bool = False  # a prefill and the spare entry


def _round_up(size: int) -> int:
    """The next of 1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, ..."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if SMALL_ROWS < size <= power * 3 // 4 else power


def bucket(shape: Shape, width: int, max_requests: int, max_rows: int) -> Shape:
    if not shape.has_prefill:
        entries = min(_round_up(shape.entries), max_requests)
        return Shape(entries, entries * width, False)
    # Rows and entries vary apart here, so entries go by powers of 4. The spare one owns the spare rows.
    entries = 4 ** (((shape.entries - 1).bit_length() + 1) // 2)
    rows = min(_round_up(max(shape.rows, SMALL_ROWS)), max_rows)
    return Shape(min(entries, max_requests) + 1, rows, True, entries == 1)


def plan_table(entries: list[tuple[int, int]], shape: Shape) -> list[tuple[int, int, int]]:
    """Rows of the ops.sequences.Plan table for (slot, rows) entries. Padding entries share what is left of `shape`."""
    table, start = [], 0
    for slot, rows in entries:
        table.append((slot, start, rows))
        start += rows
    for spare in range(shape.entries - len(entries), 0, -1):
        rows = (shape.rows - start) // spare
        table.append((-1, start, rows))
        start += rows
    assert start == shape.rows
    return table

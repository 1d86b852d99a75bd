"""Counts the occasions on which any compiler has met a graph or a derivative that it had no code for.

Such a call runs eagerly, and so rounds differently. A run that is to be resumed bit for bit must know when that was.
"""

_count = 0


def note_lesson() -> None:
    global _count
    _count += 1


def lessons_so_far() -> int:
    return _count

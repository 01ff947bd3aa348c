"""Defines the findings that `doctor` reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum


class Level(StrEnum):
    OK = "ok"
    NOTE = "note"
    BROKEN = "BROKEN"


@dataclass(frozen=True)
class Finding:
    level: Level
    category: str
    text: str
    advice: Sequence[str] = ()


def create_ok(category: str, text: str) -> Finding:
    return Finding(Level.OK, category, text)


def create_note(category: str, text: str, *advice: str) -> Finding:
    return Finding(Level.NOTE, category, text, advice)


def create_broken(category: str, text: str, *advice: str) -> Finding:
    return Finding(Level.BROKEN, category, text, advice)

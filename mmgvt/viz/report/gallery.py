"""The best and the worst images of a validation."""

from __future__ import annotations

import math
from base64 import b64encode
from typing import NamedTuple, Protocol, Sequence

SHOWN = 4  # at each end
_LONGER_SIDE = 480


class Drawable(Protocol):
    """What the gallery needs of a prediction. Every type of `mmgvt.results` has it."""

    width: int
    height: int

    def jpeg(self, width: int | None = None) -> bytes: ...


class Example(NamedTuple):
    """An image, with what was found in it and what should have been."""

    quality: float
    name: str
    found: Drawable
    labelled: Drawable


class Gallery:
    """Keeps only the examples at either end, so that its memory does not grow with the data."""

    def __init__(self) -> None:
        self.examples: list[Example] = []  # the worst first

    def admits(self, quality: float) -> bool:
        """Whether an example of this quality would be kept."""
        kept = [_rank(example.quality) for example in self.examples]
        return len(kept) < 2 * SHOWN or not kept[SHOWN - 1] <= _rank(quality) <= kept[-SHOWN]

    def add(self, examples: Sequence[Example]) -> None:
        """Those in the middle are dropped."""
        ranked = sorted([*self.examples, *examples], key=lambda example: (_rank(example.quality), example.name))
        self.examples = ranked if len(ranked) <= 2 * SHOWN else ranked[:SHOWN] + ranked[-SHOWN:]

    def details(self) -> dict[str, list[dict[str, object]]]:
        """The `worst` and the `best`, with their pictures in base64."""
        drawn = [
            dict(name=name, quality=100 * quality, found=_encoded(found), labelled=_encoded(labelled))
            for quality, name, found, labelled in self.examples
        ]
        half = (len(drawn) + 1) // 2
        return dict(worst=drawn[:half], best=drawn[half:][::-1])


def _rank(quality: float) -> float:
    return quality if math.isfinite(quality) else -math.inf


def _encoded(result: Drawable) -> str:
    width = max(1, _LONGER_SIDE * result.width // max(result.width, result.height))
    return b64encode(result.jpeg(width)).decode()

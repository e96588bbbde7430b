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
    """A validation image, with the prediction that was `found` in it and its labels."""

    quality: float
    name: str
    found: Drawable
    labelled: Drawable


class Gallery:
    """Keeps only the best and the worst examples, so that its memory does not grow with the data."""

    def __init__(self) -> None:
        self.examples: list[Example] = []  # the worst first

    def admits(self, quality: float) -> bool:
        """Returns whether an example of this quality would be kept. NaN counts as the worst."""
        kept = [_rank(example.quality) for example in self.examples]
        return len(kept) < 2 * SHOWN or not kept[SHOWN - 1] <= _rank(quality) <= kept[-SHOWN]

    def add(self, examples: Sequence[Example]) -> None:
        """Adds examples, and drops those that are no longer among the best or the worst."""
        ranked = sorted([*self.examples, *examples], key=lambda example: (_rank(example.quality), example.name))
        self.examples = ranked if len(ranked) <= 2 * SHOWN else ranked[:SHOWN] + ranked[-SHOWN:]

    def details(self) -> dict[str, list[dict[str, object]]]:
        """Returns the `worst` and the `best` examples, drawn as JPEGs in base64."""
        drawn = [
            dict(name=name, quality=100 * quality, found=_base64_jpeg(found), labelled=_base64_jpeg(labelled))
            for quality, name, found, labelled in self.examples
        ]
        half = (len(drawn) + 1) // 2
        return dict(worst=drawn[:half], best=drawn[half:][::-1])


def _rank(quality: float) -> float:
    return quality if math.isfinite(quality) else -math.inf


def _base64_jpeg(result: Drawable) -> str:
    width = max(1, _LONGER_SIDE * result.width // max(result.width, result.height))
    return b64encode(result.jpeg(width)).decode()

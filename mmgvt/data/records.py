"""What a layout reads: one typed record for each image. Labels are places in the inventory's `classes`."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Iterable, List, NamedTuple, Sequence, Tuple, TypedDict, Union

Size = Tuple[int, int]  # (width, height)
Box = Sequence[float]  # x, y, width and height, in pixels
Polygons = List[Sequence[float]]  # each is x, y, x, y, ...


class RunLengths(TypedDict):
    """A mask in COCO's run-length encoding."""

    size: list[int]  # [height, width]
    counts: str | list[int]


Mask = Union[Polygons, RunLengths]


@dataclass
class Record:
    """An image, with no labels."""

    image: Path

    def usable_labels(self) -> Iterable[int]:
        """The class of each thing in it that can be learned."""
        return ()

    def relabelled(self, labels: Sequence[int]) -> Record:
        """The same, with class i as class `labels[i]`."""
        return self


@dataclass
class ClassifiedImage(Record):
    """An image of one class."""

    label: int

    def usable_labels(self) -> Iterable[int]:
        """Its own class."""
        return (self.label,)

    def relabelled(self, labels: Sequence[int]) -> Record:
        """The same, with class i as class `labels[i]`."""
        return replace(self, label=labels[self.label])


@dataclass
class MaskedImage(Record):
    """An image, the file that holds its pixels' labels, and the classes among those."""

    mask: Path
    shown: Sequence[int] = ()

    def usable_labels(self) -> Iterable[int]:
        """Each class once."""
        return self.shown

    def relabelled(self, labels: Sequence[int]) -> Record:
        """The same, with class i as class `labels[i]`."""
        return replace(self, shown=[labels[label] for label in self.shown])


class Instance(NamedTuple):
    """One object in an image. A crowd is neither learned nor scored."""

    label: int
    box: Box
    area: float
    crowd: bool
    mask: Mask | None


@dataclass
class AnnotatedImage(Record):
    """An image with its objects."""

    size: Size
    instances: list[Instance] = field(default_factory=list)
    own_id: object = field(default=None, compare=False)  # in the user's COCO file

    def usable_labels(self) -> Iterable[int]:
        """Of the objects that are no crowds."""
        return (instance.label for instance in self.instances if not instance.crowd)

    def relabelled(self, labels: Sequence[int]) -> Record:
        """The same, with class i as class `labels[i]`. Objects whose new class is negative are left out."""
        instances = (each._replace(label=labels[each.label]) for each in self.instances)
        return replace(self, instances=[each for each in instances if each.label >= 0])

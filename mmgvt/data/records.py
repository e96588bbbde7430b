"""The records that a format reads, one for each image. A label is an index into `DatasetIndex.classes`."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Iterable, List, NamedTuple, Sequence, Tuple, TypedDict, Union

Size = Tuple[int, int]  # (width, height)
Box = Sequence[float]  # x, y, width and height, in pixels
Polygons = List[Sequence[float]]  # each is x, y, x, y, ...


class RLE(TypedDict):
    """A mask in COCO's run-length encoding."""

    size: list[int]  # [height, width]
    counts: str | list[int]


Mask = Union[Polygons, RLE]


@dataclass
class Record:
    """An image, with no labels."""

    image: Path

    def usable_labels(self) -> Iterable[int]:
        """Returns the class of each thing in the image that can be learned."""
        return ()

    def relabelled(self, labels: Sequence[int]) -> Record:
        """Returns a copy in which class i is class `labels[i]`. Objects whose new class is negative are left out."""
        return self


@dataclass
class ClassifiedImage(Record):
    label: int

    def usable_labels(self) -> Iterable[int]:
        return (self.label,)

    def relabelled(self, labels: Sequence[int]) -> Record:
        return replace(self, label=labels[self.label])


@dataclass
class MaskedImage(Record):
    """An image, the file of its semantic mask, and the classes that the mask shows."""

    mask: Path
    class_ids: Sequence[int] = ()

    def usable_labels(self) -> Iterable[int]:
        return self.class_ids

    def relabelled(self, labels: Sequence[int]) -> Record:
        return replace(self, class_ids=[labels[label] for label in self.class_ids])


class Instance(NamedTuple):
    """One object in an image. A crowd is neither learned nor scored."""

    label: int
    box: Box
    area: float
    crowd: bool
    mask: Mask | None


@dataclass
class AnnotatedImage(Record):
    size: Size
    instances: list[Instance] = field(default_factory=list)
    coco_id: object = field(default=None, compare=False)  # in the user's COCO file

    def usable_labels(self) -> Iterable[int]:
        return (instance.label for instance in self.instances if not instance.crowd)

    def relabelled(self, labels: Sequence[int]) -> Record:
        instances = (each._replace(label=labels[each.label]) for each in self.instances)
        return replace(self, instances=[each for each in instances if each.label >= 0])

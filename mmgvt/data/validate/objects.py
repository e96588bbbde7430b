"""Collecting the objects that a detection format reads, and deciding what can be learned from them."""

from __future__ import annotations

from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Sequence

from ..findings import Defect, Findings
from ..index import SPLITS, DatasetIndex
from ..io.names import TEST, folded
from ..records import AnnotatedImage, Box, Instance, Size
from .geometry import box_iou, clean_box, clean_mask, parse_numbers

_MAX_WITHOUT_MASKS = 0.1  # of the objects, for masks to be learned
_MIN_IOU = 0.5  # of a box with its mask's
_PLACEHOLDERS = ('null', 'none', 'nan', 'undefined')


class ObjectCollector:
    """Fills an index with images and their objects. Call `add_image` and `add` for each, and then `finish`.

    A defect drops its object. Too many defects mean that the files are misread, and become a problem.
    """

    def __init__(self, index: DatasetIndex[AnnotatedImage]) -> None:
        self.index = index
        self._dropped, self._total = Findings(), 0
        self._spellings: dict[str, Counter] = {}  # by folded name, for formats that declare no classes
        self._numbers: dict[str, int] = {}

    def add_image(self, image: Path, size: Size, split: str) -> AnnotatedImage:
        record = AnnotatedImage(self.index.root / image, size)
        self.index.splits.setdefault(split, []).append(record)
        return record

    def label_for(self, name: str) -> int:
        """Returns a provisional label for a class that only its objects name. `finish` orders such classes."""
        if not name:
            raise Defect('Objects have no class name')
        self._spellings.setdefault(folded(name), Counter())[name] += 1
        return self._numbers.setdefault(folded(name), len(self._numbers))

    @contextmanager
    def dropping(self, source: Path, location: str = '', name: str = '') -> Iterator[None]:
        """Drops an object that raises a `Defect` in the block: that at `location` in `source`, of the class `name`."""
        try:
            yield
        except Defect as defect:
            detail = ': '.join(filter(None, (location, defect.detail)))
            if source in self.index.test_files:
                self.index.problem(defect.what, source, detail, defect.remedy)
            else:
                self._total += 1
                self.index.lost_classes.add(name)
                self._dropped.add(defect.what, self.index.relative(source), detail, defect.remedy)

    def add(
        self,
        record: AnnotatedImage,
        label: int,
        box: object = None,
        mask: object = None,
        crowd: bool = False,
        area: float = 0,
    ) -> None:
        """Adds an object with a box as [x, y, width, height], a mask, or both. Call it within `dropping`."""
        clean, around = (None, None) if mask is None else clean_mask(mask, record.size)
        if around is None:
            checked = clean_box(box, record.size)
        else:
            checked = self._box_of_masked(record, box, around) if box else around
        record.instances.append(Instance(label, checked, area if area > 0 else checked[2] * checked[3], crowd, clean))
        self._total += 1

    def _box_of_masked(self, record: AnnotatedImage, box: object, around: Box) -> Box:
        given = parse_numbers(box)
        if len(given) == 4 and box_iou(given, around) < _MIN_IOU:
            detail = f'{[round(side) for side in given]} against {[round(side) for side in around]}'
            raise Defect('Boxes lie far from their masks', detail, 'Were only the one or the other resized?')
        try:
            return clean_box(given, record.size)
        except Defect:  # it agrees with a sound mask
            return around

    def _records(self, splits: Sequence[str] = (*SPLITS, TEST)) -> Iterator[AnnotatedImage]:
        return (record for split in splits for record in self.index.splits.get(split, []))

    def finish(self, order: Sequence[str] = ()) -> None:
        """Completes the index. Classes from `label_for` are sorted as in `order`, and otherwise by the alphabet."""
        index = self.index
        if self._numbers:
            self._order_classes(order)
        index.add_dropped(self._dropped, self._total, 'objects')
        self._decide_on_masks()
        for records in index.splits.values():
            records.sort(key=lambda record: str(record.image))
        for name in (name for name in index.classes if folded(name) in _PLACEHOLDERS):
            index.note(f'A class is named {name!r}. If that marks an empty image, remove its objects.')
        if crowds := sum(instance.crowd for record in self._records(SPLITS) for instance in record.instances):
            remedy = ' If iscrowd marks single objects here, pass --crowds train.' * bool(index.category_ids)
            index.note(
                f'{crowds} objects are marked as crowds or as difficult. They are not learned or scored.{remedy}'
            )
        for split in SPLITS:
            if index.splits.get(split) and not any(index.counts(split).values()) and not index.problems:
                index.problem(f'The {split} split has no usable object.')
        index.note_unseen_classes('have no training object')

    def _order_classes(self, order: Sequence[str]) -> None:
        used = {instance.label for record in self._records(SPLITS) for instance in record.instances}
        positions = {folded(name): position for position, name in enumerate(order)}
        keys = [key for key, number in self._numbers.items() if number in used]
        keys.sort(key=lambda key: (positions.get(key, len(positions)), key))
        self.index.classes = [self._spellings[key].most_common(1)[0][0] for key in keys]
        for key in (key for key in keys if len(self._spellings[key]) > 1):
            self.index.note(f'The names {sorted(self._spellings[key])} are read as one class.')
        labels = {self._numbers[key]: label for label, key in enumerate(keys)}
        for record in self._records():
            kept = [each._replace(label=labels[each.label]) for each in record.instances if each.label in labels]
            if len(kept) < len(record.instances):
                image = record.image.relative_to(self.index.root)
                self.index.problem('Objects are of a class that no other split has', image, remedy='Use their names.')
            record.instances = kept

    def _decide_on_masks(self) -> None:
        """Decides whether masks are learned. An object without one is then ignored: its box would teach nonsense."""
        usable = (each for record in self._records(SPLITS) for each in record.instances if not each.crowd)
        counts = Counter(each.mask is None for each in usable)
        with_masks, without = counts[False], counts[True]
        self.index.has_masks = without < with_masks and without <= max(1, _MAX_WITHOUT_MASKS * with_masks)
        if with_masks and not self.index.has_masks:
            self.index.note(f'{without} objects have only a box and {with_masks} a mask, so only boxes are learned.')
        for record in self._records():
            for position, instance in enumerate(record.instances):
                if instance.mask is not None and not self.index.has_masks:
                    record.instances[position] = instance._replace(mask=None)
                elif instance.mask is None and self.index.has_masks:
                    if not instance.crowd:
                        self.index.note('Objects have no mask though the others do, and are ignored', record.image)
                        self.index.lost_classes.add(self.index.classes[instance.label])
                    x, y, width, height = instance.box
                    outline = [x, y, x + width, y, x + width, y + height, x, y + height]
                    record.instances[position] = instance._replace(crowd=True, mask=[outline])

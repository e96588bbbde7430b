"""Collects the objects that any detection layout reads, and settles what can be learned from them."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Iterator, Sequence

from ..findings import Defect, Findings
from ..index import SPLITS, DatasetIndex
from ..io.names import TEST, folded
from ..records import AnnotatedImage, Box, Instance, Size
from .geometry import clean_box, clean_mask, numbers, other_readings, overlap

_MOST_WITHOUT_MASKS = 0.1  # of the objects, for masks to be learned
_EXACT, _LEAST_OVERLAP = 0.97, 0.5  # of a box with its mask's
_PLACEHOLDERS = ('null', 'none', 'nan', 'undefined')


class Objects:
    """Give it each image and each object, and then `finish`.

    A defect drops its object. Too many defects mean that the files are misread, and become a problem.
    """

    def __init__(self, index: DatasetIndex[AnnotatedImage]) -> None:
        self.index = index
        self._dropped, self._offered = Findings(), 0
        self._spellings: dict[str, Counter] = {}  # by folded name, for layouts that declare no classes
        self._numbers: dict[str, int] = {}

    def image(self, image: Path, size: Size, split: str) -> AnnotatedImage:
        """A new record, for `add`."""
        record = AnnotatedImage(self.index.root / image, size)
        self.index.splits.setdefault(split, []).append(record)
        return record

    def label_for(self, name: str) -> int:
        """A number for a class that only its objects name. `finish` puts such classes in order."""
        if not name:
            raise Defect('Objects have no class name')
        self._spellings.setdefault(folded(name), Counter())[name] += 1
        return self._numbers.setdefault(folded(name), len(self._numbers))

    def drop(self, defect: Defect, source: Path, place: str = '') -> None:
        """Counts an object that cannot be used. `place` says where it is in the file `source`."""
        detail = ': '.join(filter(None, (place, defect.detail)))
        if source in self.index.test_files:
            self.index.problem(defect.what, source, detail, defect.remedy)
        else:
            self._offered += 1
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
        """Takes a box as [x, y, width, height], or a mask, or both. Raises the object's `Defect`, for `drop`."""
        clean, around = (None, None) if mask is None else clean_mask(mask, record.size)
        if around is None:
            settled = clean_box(box, record.size)
        else:
            settled = self._box_of_masked(record, box, around) if box else around
        record.instances.append(Instance(label, settled, area if area > 0 else settled[2] * settled[3], crowd, clean))
        self._offered += 1

    def _box_of_masked(self, record: AnnotatedImage, box: object, around: Box) -> Box:
        given = numbers(box)
        fit = overlap(given, around) if len(given) == 4 else 1
        if fit < _EXACT:
            if max(overlap(reading, around) for reading in other_readings(given, record.size)) >= _EXACT:
                self.index.note('Boxes are corners, centres or fractions, and are rebuilt from masks', record.image)
                return around
            if fit < _LEAST_OVERLAP:
                detail = f'{[round(side) for side in given]} against {[round(side) for side in around]}'
                raise Defect('Boxes lie far from their masks', detail, 'Were only the one or the other resized?')
        try:
            return clean_box(given, record.size)
        except Defect:  # it agrees with a sound mask
            return around

    def _records(self, splits: Sequence[str] = (*SPLITS, TEST)) -> Iterator[AnnotatedImage]:
        return (record for split in splits for record in self.index.splits.get(split, []))

    def finish(self, order: Sequence[str] = ()) -> None:
        """Classes from `label_for` take the places that `order` gives their names, or else the alphabet's."""
        index = self.index
        if self._numbers:
            self._name_the_classes(order)
        index.tolerate(self._dropped, self._offered, 'objects')
        self._settle_masks()
        for records in index.splits.values():
            records.sort(key=lambda record: str(record.image))
        for name in (name for name in index.classes if folded(name) in _PLACEHOLDERS):
            index.note(f'A class is named {name!r}. If that marks an empty image, remove its objects.')
        if crowds := sum(instance.crowd for record in self._records(SPLITS) for instance in record.instances):
            index.note(f'{crowds} objects are marked as crowds or as difficult. They are not learned or scored.')
        for split in SPLITS:
            if index.splits.get(split) and not any(index.counts(split).values()) and not index.problems:
                index.problem(f'The {split} split has no usable object.')
        index.note_unseen_classes('have no training object')

    def _name_the_classes(self, order: Sequence[str]) -> None:
        used = {instance.label for record in self._records(SPLITS) for instance in record.instances}
        places = {folded(name): place for place, name in enumerate(order)}
        keys = [key for key, number in self._numbers.items() if number in used]
        keys.sort(key=lambda key: (places.get(key, len(places)), key))
        self.index.classes = [self._spellings[key].most_common(1)[0][0] for key in keys]
        for key in (key for key in keys if len(self._spellings[key]) > 1):
            self.index.note(f'The names {sorted(self._spellings[key])} are read as one class.')
        labels = {self._numbers[key]: label for label, key in enumerate(keys)}
        for record in self._records():
            kept = [each._replace(label=labels[each.label]) for each in record.instances if each.label in labels]
            if len(kept) < len(record.instances):
                self.index.note('Test objects are of classes that only that split has, and are left out', record.image)
            record.instances = kept

    def _settle_masks(self) -> None:
        """A mask head needs a mask for every object, and a rectangle in its place would teach it nonsense."""
        usable = (each for record in self._records(SPLITS) for each in record.instances if not each.crowd)
        counts = Counter(each.mask is None for each in usable)
        with_masks, without = counts[False], counts[True]
        self.index.has_masks = without < with_masks and without <= max(1, _MOST_WITHOUT_MASKS * with_masks)
        if with_masks and not self.index.has_masks:
            self.index.note(f'{without} objects have only a box and {with_masks} a mask, so only boxes are learned.')
        for record in self._records():
            for place, instance in enumerate(record.instances):
                if instance.mask is not None and not self.index.has_masks:
                    record.instances[place] = instance._replace(mask=None)
                elif instance.mask is None and self.index.has_masks:
                    if not instance.crowd:
                        self.index.note('Objects have no mask though the others do, and are ignored', record.image)
                    x, y, width, height = instance.box
                    outline = [x, y, x + width, y, x + width, y + height, x, y + height]
                    record.instances[place] = instance._replace(crowd=True, mask=[outline])

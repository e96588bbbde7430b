"""Deciding which list of classes gives each label file's numbers their names: a list governs its own folder."""

from __future__ import annotations

from itertools import combinations
from pathlib import Path
from typing import Iterable, Mapping, Sequence

from ..index import LIST, DatasetIndex
from ..io.folder import Folder
from ..io.names import folded
from .class_lists import ClassList, given_lists, read_lists

_DISAGREE = 'Lists of classes disagree'
_PLACE = (
    'A list governs the labels in its own folder and below. Give each set of labels the list that it was made with.'
)


def _contradict(first: ClassList, second: ClassList) -> bool:
    """Returns whether two lists give one number two classes, or one class two numbers or colours."""
    pairs = {(number, folded(name)) for each in (first, second) for number, name in each.by_number().items()}
    colours = {(colour, folded(x)) for each in (first, second) for colour, x in zip(each.colours or (), each.names)}
    return any(len(set(column)) < len(rows) for rows in (pairs, colours) for column in zip(*rows))


def _differ_in_order(first: ClassList, second: ClassList) -> bool:
    shared = set(first.names) & set(second.names)
    return [name for name in first.names if name in shared] != [name for name in second.names if name in shared]


class ListScopes:
    """The lists that may govern each image's labels.

    Args:
        lists: The folder's lists, with the preferred kind of file first.
        labels_of: The label file of each image.
        folder: The data folder.
        are_masks: Whether the labels are masks, whose lists of different kinds may count the background or not.
    """

    def __init__(
        self, lists: Sequence[ClassList], labels_of: Mapping[Path, Path], folder: Folder, are_masks: bool
    ) -> None:
        self.lists, self.labels_of, self.folder, self.are_masks = lists, labels_of, folder, are_masks
        self.are_given = any(each.file in given_lists(folder) for each in lists[:1])
        self.groups: dict[tuple[tuple[str, ...], ...], list[Path]] = {}  # the images, by their folder and their labels'
        for image, file in labels_of.items():
            self.groups.setdefault((image.parts[:-1], file.parts[:-1]), []).append(image)
        by_home: dict[tuple[str, ...], list[int]] = {}
        for rank, each in enumerate(lists):
            by_home.setdefault(each.file.parts[:-1], []).append(rank)
        self.above = {}  # each group's lists, the preferred first
        for key in self.groups:
            homes = {parts[:depth] for parts in key for depth in range(len(parts) + 1)}
            self.above[key] = [lists[rank] for rank in sorted(x for home in homes for x in by_home.get(home, ()))]
        self.placed = {each.file for above in self.above.values() for each in above}
        self.apart = [each for each in lists if each.file.parts[:-1] not in folder.data_folders]  # may be meant for any

    def _contenders(self, above: list[ClassList]) -> list[ClassList]:
        if above and self.are_given:
            return [each for each in above if len(each.file.parts) == max(len(x.file.parts) for x in above)]
        return above + self.apart if above else list(self.lists)

    def _disagree(self, first: ClassList, second: ClassList) -> bool:
        is_copy = folded(first.file.name) == folded(second.file.name)
        if self.are_masks and not (is_copy or self.are_given):
            return not first.colours and _differ_in_order(first, second)
        return _contradict(first, second)

    def _doubt(self, above: list[ClassList]) -> tuple[str, str] | None:
        """Returns why it is unclear which list governs the labels below the lists `above`, with a detail."""
        contenders = self._contenders(above)
        for first, second in combinations(contenders, 2):
            if self._disagree(first, second):
                return _DISAGREE, f'{first.file} against {second.file}'
        if above or self.are_given or not contenders:
            return None
        if all(x.file in self.placed and not self.folder.split_of(x.file) for x in contenders):  # splits share a list
            return 'Labels have no list of classes, though those in other folders do', f'as {contenders[0].file}'
        return None

    def choices(self) -> list[list[Path]] | None:
        """Returns the sets of lists that --labels may name to end a doubt, or None if there is no doubt."""
        above = next((each for each in self.above.values() if self._doubt(each)), None)
        if above is None:
            return None
        contenders, found = self._contenders(above), []
        if not above and self.placed and any(self._disagree(*pair) for pair in combinations(contenders, 2)):
            return []  # any one of them would misname the labels of another
        for chosen in contenders:
            others = [x for x in self.above.values() if x and chosen not in x and chosen.file in self.placed]
            nearest = (max(x, key=lambda each: len(each.file.parts)).file for x in others)
            found.append(sorted({chosen.file, *nearest}))
        return found

    def governors(self, index: DatasetIndex) -> dict[Path, ClassList]:
        """Returns the list of each image's labels. Where that is unclear, it records a problem and gives none."""
        found: dict[Path, ClassList] = {}
        report = index.doubt if self.choices() else index.problem
        for key, images in self.groups.items():
            contenders = self._contenders(self.above[key])
            index.assign(LIST, (each.file for each in contenders))
            if doubt := self._doubt(self.above[key]):
                report(doubt[0], self.labels_of[images[0]], doubt[1], _PLACE)
            elif contenders:
                copies = (each for each in contenders if folded(each.file.name) == folded(contenders[0].file.name))
                found.update(dict.fromkeys(images, max(copies, key=lambda each: len(each.names))))
        return found


def distinct(lists: Iterable[ClassList]) -> list[ClassList]:
    """Returns each file's list once."""
    return list({each.file: each for each in lists}.values())


def lists_of_masks(masks_of: Mapping[Path, Path], folder: Folder, index: DatasetIndex) -> dict[Path, ClassList]:
    """Returns the list of classes of each image's mask."""
    return ListScopes(read_lists(folder, index), masks_of, folder, True).governors(index)


def find_class_list(masks_of: Mapping[Path, Path], folder: Folder, index: DatasetIndex) -> ClassList | None:
    """Returns the one list for all semantic masks, or None. A value must mean the same class in all of them."""
    lists = distinct(lists_of_masks(masks_of, folder, index).values())
    for first, second in combinations(lists, 2):
        if _contradict(first, second):
            remedy = 'Renumber the masks of one folder to fit the list of the other, or use the folders one at a time.'
            index.problem('Masks number their classes differently', first.file, f'against {second.file}', remedy)
            return None
    longest = max(lists, key=lambda each: len(each.names), default=None)
    names = dict(sorted({x: name for each in lists for x, name in each.by_number().items()}.items()))
    if longest and len(names) > len(longest.names):
        return ClassList(longest.file, list(names.values()), list(names))
    return longest

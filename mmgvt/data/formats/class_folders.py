"""One folder of images for each class, in the data folder or in one folder for each split."""

from __future__ import annotations

from collections import Counter, defaultdict
from pathlib import Path
from typing import Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

from ..findings import Defect, Findings
from ..index import DatasetIndex
from ..io.folder import Folder
from ..io.images import CONVERT, UNREADABLE, is_unreadable
from ..io.names import (
    IMAGE_WORDS,
    TEST,
    TRAIN,
    VAL,
    clean_name,
    folded,
    is_split_folder,
    match_classes,
    split_of,
    words,
)
from ..io.text import read_lines
from ..records import ClassifiedImage
from ..splits.declared import given_splits
from ..validate.images import check_images
from .base import CLASSIFICATION, Format, ReadOptions

_NO_CLASSES = IMAGE_WORDS | {'jpeg', 'png', 'left', 'bit', 'labels', 'masks', 'annotations'}  # names made only of these


class _Place(NamedTuple):
    """Where an image lies: its split, and how many names of its path come before that of its class."""

    split: str | None
    depth: int


def _past_shared_folders(images: Sequence[Path], depth: int, stops: Callable[[str], object]) -> int:
    """Returns the depth below the folders that hold all the images, as the second `train` of train/train/cat does."""
    while any(len(image.parts) > depth + 2 for image in images):
        names = {image.parts[depth] for image in images if len(image.parts) > depth + 1}
        if len(names) > 1 or stops(names.pop()):
            break
        depth += 1
    return depth


def _roots(folder: Folder) -> dict[tuple[str, ...], list[Path]]:
    """Returns the images below each folder that holds class folders or splits. A flag may name a class's folder too."""
    given, roots = folder.given_labels or folder.given_images, defaultdict(list)
    for image in folder.images if folder.given_images else folder.photos:
        if (depth := given.depth(image) if given else 0) >= 0 and image not in folder.outside:
            roots[image.parts[: max(folder.wrapper_depth, depth * (depth < len(image.parts)))]].append(image)
    for root, images in list(roots.items()):
        if given and root and not is_split_folder(root[-1]) and all(len(x.parts) == len(root) + 1 for x in images):
            roots[root[:-1]] += roots.pop(root)
    return roots


def _by_inner_split(place: _Place, images: list[Path]) -> list[tuple[_Place, list[Path]]]:
    """Parts the images of a folder such as `train_val` that holds nothing but the folders of several splits."""
    by_split = defaultdict(list)
    for image in images:
        name = image.parts[place.depth] if len(image.parts) > place.depth + 2 else ''
        by_split[split_of([name]) if is_split_folder(name) else None].append(image)
    if None in by_split or len(by_split) < 2:
        return [(place, images)]
    return [(_Place(split, place.depth + 1), each) for split, each in by_split.items()]


def _places(folder: Folder) -> dict[Path, _Place]:
    groups: list[tuple[_Place, list[Path]]] = []
    for root, images in _roots(folder).items():
        split = folder.split_of(Path(*root), with_name=True)
        depth = len(root) if split else _past_shared_folders(images, len(root), lambda name: split_of([name]))
        # A folder named `train` that holds images is the class of trains.
        if not split and any(len(x.parts) > depth + 2 and split_of([x.parts[depth]]) for x in images):
            by_top = defaultdict(list)
            for image in images:
                by_top[image.parts[:-1][depth : depth + 1]].append(image)
            groups += [(_Place(split_of(top), depth + 1), each) for top, each in by_top.items()]
        else:
            groups.append((_Place(split, depth), images))
    groups = [part for group in groups for part in _by_inner_split(*group)]
    places: dict[Path, _Place] = {}
    known: set[str | None] = set()
    for (split, depth), images in sorted(groups, key=lambda group: (group[0].split != TRAIN, -len(group[1]))):
        depth = _past_shared_folders(images, depth, known.__contains__)
        inner = {x: split_of(filter(is_split_folder, x.parts[depth + 1 : -1])) for x in images}  # as in cat/train
        has_inner = not split and len(set(inner.values()) - {None}) > 1
        places.update({image: _Place(inner[image] if has_inner else split, depth) for image in images})
        known.update(_class_of(image, places[image]) for image in images)
    return dict(sorted(places.items()))


def _class_of(image: Path, place: _Place) -> str | None:
    return clean_name(image.parts[place.depth]) if len(image.parts) > place.depth + 1 else None


def _is_role(name: str) -> bool:
    return bool(words(name)) and set(words(name)) <= _NO_CLASSES


def _class_names(places: Mapping[Path, _Place]) -> tuple[set[str], set[str]]:
    """Returns the folders that are named as classes are, and those that are named as splits or as `images` are."""
    names = {name for image, place in places.items() if (name := _class_of(image, place))}
    odd = set(filter(_is_role, names))
    splits = {name: split for name in names if (split := split_of([name]))}
    are_splits = len(set(splits.values())) > 1 or any(folded(name) in (VAL, 'validation', TEST) for name in splits)
    if are_splits and not any(place.split for place in places.values()):  # `valid` alone may be a class
        odd.update(splits)
    return names - odd, odd


def _may_be_classes(usual: set[str], odd: set[str]) -> bool:
    """Returns whether two folders may be classes. Beside one that is named as a class, `labels` may be another."""
    return len(usual) > 1 or (bool(usual) and any(map(_is_role, odd)))


def _subfolders(places: Mapping[Path, _Place]) -> dict[tuple[str, ...], Path]:
    """Returns each path that lies between a class's folder and its images, with one of these images."""
    found: dict[tuple[str, ...], Path] = {}
    for image, (split, depth) in places.items():
        if split != TEST and len(image.parts) > depth + 1:
            name, *below = image.parts[depth:-1]
            found.setdefault(tuple(x for x in below if x != name and not is_split_folder(x)), image)
    return found


def repeats_folders(list_file: Path, folder: Folder) -> bool:
    """Returns whether a list of images with labels says only what their folders say, as ImageNet's train.txt does."""
    try:
        rows = [line.replace('\\', '/').rsplit(None, 1) for line in read_lines(folder.root / list_file)]
    except Defect:
        return False
    pairs = {(row[0].rpartition('/')[0], row[-1]) for row in rows}
    return len(pairs) == len({home for home, _ in pairs}) == len({label for _, label in pairs}) and min(pairs)[0] != ''


def layouts(folder: Folder, is_asked: bool) -> Iterator[tuple[set[Path], set[str]]]:
    """Yields each choice of folders for --images that would give two classes or more, with those classes.

    Unless classification `is_asked` for, it yields none for a folder whose masks or `images` would be classes.
    """
    places = _places(folder)
    usual, odd = _class_names(places)
    if not is_asked and (folder.masks.files() or (odd and not _may_be_classes(usual, odd))):
        return
    outer = {x: Path(*x.parts[: place.depth + 1]) for x, place in places.items() if _class_of(x, place)}
    choices = [outer]
    if len(_subfolders(places)) > 1:
        choices.append({image: image.parent for image in outer})  # the innermost folders, or those whose names recur
        recurring = Counter(home.name for home in {home for image in outer for home in image.parents})
        above = {
            x: [home for home in x.parents if recurring[home.name] > 1 and outer[x] in home.parents] for x in outer
        }
        choices.append({image: homes[0] if homes else image.parent for image, homes in above.items()})
        if len(depths := Counter(len(image.parts) for image in outer)) > 1:  # or only those at the usual depth
            choices.append({x: x.parent for x in outer if len(x.parts) == depths.most_common(1)[0][0]})
    for homes in choices:
        trained = {image: home for image, home in homes.items() if places[image].split}
        has_strays = len(trained) < len(homes) and any(place.split == TRAIN for place in places.values())
        for chosen in (trained, homes) if has_strays else (homes,):
            names = {home.name for home in chosen.values()}
            if len(names) > 1 and (is_asked or not all(_is_role(x) or is_split_folder(x) for x in names)):
                yield {home.parent for home in chosen.values()}, names
    if odd and len(usual) > 1:
        yield {home for home in outer.values() if clean_name(home.name) in usual}, usual


def readable_images(images: Iterable[Path], index: DatasetIndex) -> list[Path]:
    """Returns the images whose file format can be read. A few others are left out with a note."""
    images, dropped = list(images), Findings()
    for image in filter(is_unreadable, images):
        dropped.add(UNREADABLE, image.as_posix(), remedy=CONVERT)
    index.add_dropped(dropped, len(images), 'images')
    return [image for image in images if not is_unreadable(image)]


def split_by_name(folder: Folder) -> dict[Path, str | None]:
    """Returns each image's split by the folders other than its class's, which may be named like a split."""
    return {image: place.split for image, place in _places(folder).items()}


def _report_doubts(places: Mapping[Path, _Place], index: DatasetIndex) -> None:
    if len(below := _subfolders(places)) > 1:
        index.doubt('Class folders hold more folders, so either may be the classes', below[max(below, key=len)])
    if odd := _class_names(places)[1]:
        index.doubt(f'The folders {sorted(odd)} may or may not be classes.')


def _read(index: DatasetIndex[ClassifiedImage], folder: Folder, options: ReadOptions) -> None:
    places, is_given = _places(folder), bool(folder.given_images or folder.given_labels)
    if not is_given:
        _report_doubts(places, index)
    names = {image: name for image, place in places.items() if (name := _class_of(image, place))}
    strays, has_splits = Findings(), any(place.split for place in places.values())
    for image in (image for image in places if image not in names):
        index.assign('images in no class folder', [image])
        if is_given or places[image].split == TEST or not places[image].split and has_splits:
            index.note('Images are in no class folder, and are left out', image)
        else:
            strays.add('Images are in no class folder', image.as_posix())
    index.add_dropped(strays, len(places), 'images')
    index.has_doubts |= bool(index.problems)
    index.lost_classes.update(name for image, name in names.items() if is_unreadable(image))
    splits = given_splits(readable_images(names, index), folder, index, by_name=lambda image: places[image].split)
    index.classes = sorted({names[image] for image, split in splits.items() if split == TRAIN})
    if len(index.classes) < 2 and not index.read_as_training:
        index.doubt('The training split has fewer than two class folders, such as train/cat and train/dog.')
        return
    matched, labels = match_classes(set(names.values()), index.classes), {}
    for image in splits:
        if names[image] in matched:
            labels[image] = matched[names[image]]
        else:
            detail = repr(names[image])
            index.problem('Images are of a class that has no training folder', image, detail, 'Use its name.')
    for image in check_images(labels, folder, index):
        index.splits.setdefault(splits[image], []).append(ClassifiedImage(folder.root / image, labels[image]))


FORMAT = Format('class folders', CLASSIFICATION, lambda folder: _may_be_classes(*_class_names(_places(folder))), _read)

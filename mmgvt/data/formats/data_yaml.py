"""Ultralytics' data.yaml, which names the classes and the splits of the data in its folder."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple, Sequence

from ..findings import Defect
from ..index import LIST, DatasetIndex
from ..io.appearance import by_folder_and_type
from ..io.contents import FOR_EACH_IMAGE
from ..io.folder import Folder
from ..io.image_finder import ImageFinder, parts_of
from ..io.names import PLAIN_LISTS, TEST, TRAIN, VAL, clean_name, folded, is_split_folder, split_of, stem_of
from ..io.text import read_bytes
from ..splits.declared import held_out_by_place, images_listed_in
from ..validate.class_lists import ClassList, given_lists, read_lists, require_distinct

_KEYS = {TRAIN: ('train',), TEST: ('test',), VAL: ('val', 'valid', 'validation')}  # the last wins an image


class DataYaml(NamedTuple):
    file: Path
    settings: dict[str, Any]  # whose scalars are all text, so that a class may be named `no` or `007`


def read_data_yamls(folder: Folder, index: DatasetIndex) -> list[DataYaml]:
    """Reads the YAML files that describe data: first those with `names`, the shallowest, and data.yaml.

    Those that --labels names are the only ones. Those in folders with no data count only if there are no others.
    """
    found: list[DataYaml] = []
    files = folder.with_suffix('.yaml', '.yml')
    files = [file for file in given_lists(folder) if file in files] or files
    files = [file for file in files if not folder.contents.unread.get(file, '').endswith(FOR_EACH_IMAGE)]
    for file in sorted(files, key=lambda file: (len(file.parts), stem_of(file.name) != 'data')):
        import yaml

        try:
            settings = yaml.load(read_bytes(folder.root / file, 1 << 24), yaml.BaseLoader)
        except (yaml.YAMLError, Defect, RecursionError) as error:
            if stem_of(file.name) in ('data', 'dataset') and (not found or file.parts[:-1] in folder.data_folders):
                index.problem('Files are not valid YAML in UTF-8', file, ' '.join(str(error).split()))
            continue
        settings = {folded(key): value for key, value in settings.items()} if isinstance(settings, dict) else {}
        has_splits = 'train' in settings and ('nc' in settings or stem_of(file.name) in ('data', 'dataset'))
        if 'names' in settings or has_splits:
            found.append(DataYaml(file, settings))
    found.sort(key=lambda each: 'names' not in each.settings)
    return [each for each in found if each.file.parts[:-1] in folder.data_folders] or found


def nearest(data_yamls: Sequence[DataYaml], label_file: Path) -> DataYaml | None:
    """Returns the file whose settings hold for a label file: the nearest above it, or else the first."""
    above = (each for each in data_yamls if label_file.parts[: len(each.file.parts) - 1] == each.file.parts[:-1])
    return max(above, key=lambda each: len(each.file.parts), default=data_yamls[0] if data_yamls else None)


def class_lists(data_yamls: Sequence[DataYaml], folder: Folder, index: DatasetIndex) -> list[ClassList]:
    """Returns the lists of classes in the YAML files, and then those in text files."""
    given, lists = given_lists(folder), []
    for file, settings in data_yamls:
        if 'names' in settings and (not given or file in given):
            with index.reading(file):
                names = _names_in_yaml(settings)
                lists.append(ClassList(file, list(names.values()), list(names)))
    return read_lists(folder, index, PLAIN_LISTS, lists)


def _names_in_yaml(settings: dict[str, Any]) -> dict[int, str]:
    given = settings['names']
    pairs = list(enumerate(given) if isinstance(given, list) else given.items() if isinstance(given, dict) else ())
    if not pairs or not all(re.fullmatch(r'\d{1,8}', str(key)) and isinstance(name, str) for key, name in pairs):
        raise Defect('`names` is neither a list of names nor a mapping from numbers to names')
    names = dict(sorted((int(key), clean_name(name)) for key, name in pairs))
    require_distinct(list(names.values()))
    if isinstance(settings.get('nc'), str) and settings['nc'].isdecimal() and int(settings['nc']) != len(names):
        raise Defect('`nc` is not the number of `names`', f'{settings["nc"]} against {len(names)}', 'Is a name lost?')
    return names


def _locate(entry: str, data_yaml: DataYaml, known_paths: dict[tuple[str, ...], Path]) -> Path | None:
    """Returns the folder or list that an entry means. Its leading folders are often those of another machine.

    The folder that names the entry's split is never among those: `../valid/images` does not mean `images`.
    """
    root = data_yaml.settings.get('path')
    parts = tuple(map(folded, (parts_of(root) if isinstance(root, str) and root.strip('./') else []) + parts_of(entry)))
    home = tuple(map(folded, data_yaml.file.parts[:-1]))
    named = [at for at, name in enumerate(parts) if is_split_folder(name) and at >= len(parts) - len(parts_of(entry))]
    kept = named[-1] if named and not split_of(parts[named[-1] + 1 :]) and parts[-1][-4:] != '.txt' else len(parts) - 1
    tails = (start + parts[first:] for first in range(kept + 1) for start in (home, ()))
    return next((known_paths[tail] for tail in tails if tail in known_paths), None)


def _outermost(data_yamls: Sequence[DataYaml], folder: Folder) -> list[DataYaml]:
    """Returns one file for each data set: those with no other above them, or before them in their folder."""
    found: list[DataYaml] = []
    for each in data_yamls:
        if not found or each.file.parts[:-1] in folder.data_folders:
            found += [each] * all(other.file.parent not in each.file.parents for other in found)
    return found


def described_splits(data_yamls: Sequence[DataYaml], folder: Folder, index: DatasetIndex) -> dict[Path, str]:
    """Returns the split of each image that a data.yaml names by a folder or a list."""
    if not data_yamls:
        return {}
    photos_in: dict[Path, list[Path]] = defaultdict(list)
    for photos in by_folder_and_type(folder.all_photos):
        for parent in photos[0].parents:
            photos_in[parent] += photos
    lists, find, splits = set(folder.with_suffix('.txt')), ImageFinder(folder), {}
    known_paths = {tuple(map(folded, path.parts)): path for path in {*photos_in, *lists}}
    for data_yaml in _outermost(data_yamls, folder):
        index.assign(LIST, [data_yaml.file])
        members: dict[str, set[Path]] = {split: set() for split in _KEYS}
        for split, keys in _KEYS.items():
            given: object = next((data_yaml.settings[key] for key in keys if data_yaml.settings.get(key)), [])
            for entry in (entry for entry in (given if isinstance(given, list) else [given]) if isinstance(entry, str)):
                target = _locate(entry, data_yaml, known_paths)
                if target and target in lists:
                    members[split].update(images_listed_in(target, split, folder, find, index))
                elif target is not None:
                    members[split].update(photos_in[target])
                elif split != TEST:
                    what = 'data.yaml names paths that are not here, so folder names give those splits'
                    index.note(what, data_yaml.file, entry)
        for split in (split for split in (VAL, TEST) if members[TRAIN] and members[split] >= members[TRAIN]):
            index.note(f'{data_yaml.file} gives the training images as the {split} split too, which is not followed.')
            members[split] -= members[TRAIN]
        splits.update({image: split for split, images in members.items() for image in images})
        splits.update(held_out_by_place(data_yaml.file, members[TRAIN], folder))
    return splits

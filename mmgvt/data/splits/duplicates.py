"""Finding the copies of a photo. Only pixels make an image a copy: a name merely suggests where to look."""

from __future__ import annotations

import filecmp
import re
from collections import Counter, defaultdict
from itertools import chain
from pathlib import Path
from typing import Hashable, Iterable, Iterator, Sequence

import numpy as np

from ..io.image_info import FREQUENCIES, Signature, map_files
from ..io.names import stem_of
from .same_photo import Comparison, is_copy

_MIRROR = 1 - 2 * (np.arange(FREQUENCIES, dtype=np.float32) % 2)
_CLOSE_CALL = 12  # of the 127 that a phash's largest value has
_MIN_CORRELATION = 0.97  # the correlation of two copies' transforms, at least
_BANDS, _COMPARED = 4, 4  # parts of the signs that bring candidates together, and candidates tried for each
_MAX_OPENED = 2  # of the lookalikes of an image, and of its namesakes
_ONE_SCENE, _MAX_COPIES = 0.2, 12  # a larger share and number of similar images are a fixed camera's, and no copies
# What Roboflow, augmenting scripts and file managers add to a name.
_COPY_SUFFIX = re.compile(
    r'(.+?)(\.rf\.[0-9a-z]{20,}|[_-](?:aug|augmented|[hv]?flip|flipped|rot|rotated)[_-]?\d*| - copy| copy)'
)


def original_name(image: Path) -> str | None:
    """Returns the name of the photo that an image may have been made from, as `a_flipped.jpg` gives `a`; or None."""
    found = _COPY_SUFFIX.fullmatch(stem_of(image.name))
    return found[1] if found else None


def _family(image: Path) -> str:
    return original_name(image) or stem_of(image.name)


def _namesakes(images: Sequence[Path], others: Sequence[Path]) -> list[list[Path]]:
    """Returns for each image a few of `others` whose names suggest the same photo, those of its class folder first."""
    known: dict[Hashable, list[Path]] = defaultdict(list)
    for other in others:
        for kind in ('any', 'copy') if original_name(other) else ('any',):
            known[kind, _family(other), other.parent.name].append(other)
            known[kind, _family(other)].append(other)
    keys = (('any' if original_name(image) else 'copy', _family(image), image.parent.name) for image in images)
    found = (known.get(key) or known.get(key[:2], []) for key in keys)
    return [each[:_MAX_OPENED] if len(each) <= _MAX_COPIES else [] for each in found]  # more are a class's name


def _confirmed(comparisons: dict[int, Comparison]) -> set[int]:
    verdicts = map_files(is_copy, list(comparisons.values()), 'possible copies')
    return {index for index, verdict in zip(comparisons, verdicts) if verdict is True}


def without_likely_duplicates(images: list[Path], others: Sequence[Path]) -> list[Path]:
    """Returns the images that are no copies of `others`. It opens only files whose names or sizes suggest one."""
    by_size: dict[int, list[Path]] = defaultdict(list)
    for other in filter(Path.exists, others):
        by_size[other.stat().st_size].append(other)
    namesakes = enumerate(_namesakes(images, others))
    copies = _confirmed({index: Comparison(images[index], [], found) for index, found in namesakes if found})
    for index, image in enumerate(images):
        of_its_size = by_size.get(image.stat().st_size, []) if image.exists() else []
        if len(of_its_size) <= _MAX_COPIES and any(filecmp.cmp(image, x, shallow=False) for x in of_its_size):
            copies.add(index)  # uncompressed files are all of a size, which then suggests nothing
    return [image for index, image in enumerate(images) if index not in copies] or images


def _upright_phashes(signatures: Sequence[Signature]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the perceptual hashes, upright and of length 1, and the index of the image that each is of.

    Each hash is flipped and rotated to be brightest at the left, then at the top. A close call gives several rows.
    """
    indices = np.array([index for index, signature in enumerate(signatures) if signature.phash], int)
    stored = np.frombuffer(b''.join(signature.phash for signature in signatures), np.int8)
    stored, phashes, owners = stored.reshape(-1, FREQUENCIES, FREQUENCIES), [], []
    for turned in stored, stored.transpose(0, 2, 1):
        for signs in 1, _MIRROR, _MIRROR[:, None], _MIRROR * _MIRROR[:, None]:
            phash = turned * np.float32(signs)
            is_upright = (phash[:, 1, 0] >= -_CLOSE_CALL) & (phash[:, 0, 1] >= phash[:, 1, 0] - _CLOSE_CALL)
            phashes.append(phash[is_upright].reshape(-1, FREQUENCIES**2))
            owners.append(indices[is_upright])
    rows = np.concatenate(phashes)
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-9), np.concatenate(owners)


def _orders(phashes: np.ndarray) -> Iterator[np.ndarray]:
    """Yields orders in which similar hashes lie close together. Comparing only neighbours keeps the time linear."""
    for band in range(_BANDS):
        signs = phashes[:, band::_BANDS] > 0
        yield np.lexsort((phashes[:, 1], signs @ (1 << np.arange(signs.shape[1]))))


def _similar_pairs(signatures: Sequence[Signature]) -> Iterable[tuple[int, int]]:
    phashes, owners = _upright_phashes(signatures)
    for order in _orders(phashes):
        in_order = phashes[order]
        for gap in range(1, _COMPARED + 1):
            are_similar = np.einsum('ij,ij->i', in_order[:-gap], in_order[gap:]) >= _MIN_CORRELATION
            yield from zip(owners[order[:-gap][are_similar]].tolist(), owners[order[gap:][are_similar]].tolist())


def find_lookalikes(signatures: Sequence[Signature], others: Sequence[Signature]) -> dict[int, list[int]]:
    """Returns, for each of `signatures` that has any, the indices of the few `others` that are most like it."""
    phashes, owners = _upright_phashes([*signatures, *others])
    is_other = owners >= len(signatures)
    found: dict[int, dict[int, float]] = defaultdict(dict)
    for order in _orders(phashes) if is_other.any() else ():
        rows, other_rows = order[~is_other[order]], order[is_other[order]]
        following, in_order = is_other[order].cumsum()[~is_other[order]], phashes[rows]
        for gap in range(-_COMPARED, _COMPARED):
            neighbours = other_rows[(following + gap).clip(0, len(other_rows) - 1)]
            correlations = np.einsum('ij,ij->i', in_order, phashes[neighbours])
            for at in np.flatnonzero(correlations >= _MIN_CORRELATION):
                known, other = found[int(owners[rows[at]])], int(owners[neighbours[at]]) - len(signatures)
                known[other] = max(known.get(other, 0), correlations[at])
    return {index: sorted(known, key=known.__getitem__, reverse=True)[:_MAX_OPENED] for index, known in found.items()}


def find_copies(images: Sequence[tuple[Path, Signature]], others: Sequence[tuple[Path, Signature]]) -> set[int]:
    """Returns the indices of the `images` that show the same photo as one of `others`."""
    paths, other_paths = ([path for path, _ in each] for each in (images, others))
    same = {key for path, signature in others for key in (path, signature.digest) if key}
    copies = {index for index, (path, signature) in enumerate(images) if path in same or signature.digest in same}
    lookalikes = find_lookalikes(*([signature for _, signature in each] for each in (images, others)))
    comparisons = {
        index: Comparison(paths[index], [other_paths[other] for other in lookalikes.get(index, ())], namesakes)
        for index, namesakes in enumerate(_namesakes(paths, other_paths))
        if index not in copies and (namesakes or index in lookalikes)
    }
    return copies | _confirmed(comparisons)


def _same_pairs(signatures: Sequence[Signature]) -> Iterable[tuple[int, int]]:
    first_with: dict[bytes, int] = {}
    return ((i, first_with.setdefault(each.digest, i)) for i, each in enumerate(signatures) if each.digest)


def _named_pairs(images: Sequence[Path]) -> Iterable[tuple[int, int]]:
    """Yields pairs whose names suggest one photo. `black_rot_N.jpg` do so only beside a `black.jpg`."""
    families: dict[Hashable, list[int]] = defaultdict(list)
    for index, image in enumerate(images):  # Roboflow's names hold across folders; a script's may start again in each
        families[_family(image), '.rf.' in image.name or image.parent].append(index)
    for members in (members for members in families.values() if len(members) > 1):
        copies = [images[index].name for index in members if original_name(images[index])]
        is_augmented = len(copies) <= _MAX_COPIES and all(re.search(r'\.rf\.|[_-]aug', name) for name in copies)
        if copies and (len(copies) < len(members) or is_augmented):
            yield from ((index, members[0]) for index in members)


def _connected_groups(count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    """Returns a group number for each of `count` items, where each pair is in one group (union-find)."""
    parents = list(range(count))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for first, second in pairs:
        parents[root(first)] = root(second)
    return list(map(root, range(count)))


def group_similar(images: Sequence[Path], signatures: Sequence[Signature]) -> tuple[list[int], list[int]]:
    """Returns two group numbers for each image: one shared by equal pixels, and one by possible copies too.

    The second is a precaution, by which a hold-out keeps images together. No image is left out because of it.
    """
    same = _connected_groups(len(images), _same_pairs(signatures))
    named = _connected_groups(len(images), chain(enumerate(same), _named_pairs(images)))
    similar = _connected_groups(len(images), chain(enumerate(named), _similar_pairs(signatures)))
    sizes, max_size = Counter(similar), min(max(_MAX_COPIES, _ONE_SCENE * len(images)), len(images) - 1)
    return same, [wide if sizes[wide] <= max_size else narrow for narrow, wide in zip(named, similar)]

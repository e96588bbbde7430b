"""Finding the images that are duplicates of one photo, by their pixels and by their names."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from itertools import chain
from pathlib import Path
from typing import Hashable, Iterable, Sequence

import numpy as np

from ..io.image_info import FREQUENCIES, Signature
from ..io.names import stem_of

_MIRROR = 1 - 2 * (np.arange(FREQUENCIES, dtype=np.float32) % 2)
_CLOSE_CALL = 8  # of the 127 that a phash's largest value has
_MIN_CORRELATION = 0.97  # the correlation of two copies' transforms, at least
_BANDS, _COMPARED = 4, 4  # parts of the signs that bring candidates together, and candidates tried for each
_ONE_SCENE, _MAX_COPIES = 0.2, 12  # a larger share and number of similar images are a fixed camera's, and no copies
# What Roboflow, augmenting scripts and file managers add to a name.
_COPY_SUFFIX = re.compile(
    r'(.+?)(\.rf\.[0-9a-z]{20,}|[_-](?:aug|augmented|[hv]?flip|flipped|rot|rotated)[_-]?\d*| - copy| copy)'
)


def original_name(image: Path) -> str | None:
    """Returns the name of the photo that a duplicate was made from, as `a_flipped.jpg` gives `a`; or None."""
    found = _COPY_SUFFIX.fullmatch(stem_of(image.name))
    return found[1] if found else None


def without_likely_duplicates(images: list[Path], others: Sequence[Path]) -> list[Path]:
    """Returns the images that differ from all `others` by name and by file size. It opens no file."""
    names, sizes = set(map(original_name, others)) - {None}, {x.stat().st_size for x in others if x.exists()}
    images = [image for image in images if original_name(image) not in names] or images
    kept = [image for image in images if not image.exists() or image.stat().st_size not in sizes]
    return kept if 2 * len(kept) >= len(images) else images  # uncompressed files are all of a size


def _upright_phashes(signatures: Sequence[Signature]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the perceptual hashes in a standard orientation, and the index of the image that each is of.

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
    return np.concatenate(phashes), np.concatenate(owners)


def _similar_pairs(signatures: Sequence[Signature]) -> Iterable[tuple[int, int]]:
    """Yields pairs of similar images. Only hashes that share a band of signs are compared, to keep it linear."""
    phashes, owners = _upright_phashes(signatures)
    phashes /= np.linalg.norm(phashes, axis=1, keepdims=True) + 1e-9
    for band in range(_BANDS):
        signs = phashes[:, band::_BANDS] > 0
        order = np.lexsort((phashes[:, 1], signs @ (1 << np.arange(signs.shape[1]))))
        in_order = phashes[order]
        for gap in range(1, _COMPARED + 1):
            are_similar = np.einsum('ij,ij->i', in_order[:-gap], in_order[gap:]) >= _MIN_CORRELATION
            yield from zip(owners[order[:-gap][are_similar]].tolist(), owners[order[gap:][are_similar]].tolist())


def _duplicate_pairs(images: Sequence[Path], signatures: Sequence[Signature]) -> Iterable[tuple[int, int]]:
    """Yields pairs of images that have the same pixels, or whose names point to the same photo."""
    first_with: dict[Hashable, int] = {}
    by_name: dict[str, list[int]] = defaultdict(list)
    for index, (image, signature) in enumerate(zip(images, signatures)):
        if signature.digest:
            yield index, first_with.setdefault(signature.digest, index)
        if name := original_name(image):
            by_name[name].append(index)
    if by_name:
        for index, image in enumerate(images):  # the original itself, if it lies beside its copies
            copies = by_name.get(stem_of(image.name), [])
            yield from ((index, copy) for copy in copies if images[copy].parent == image.parent)
    for name, indices in by_name.items():
        for index in indices:  # Roboflow's names hold across folders; a script's may start again in each
            is_roboflows = '.rf.' in images[index].name
            yield index, first_with.setdefault((name, is_roboflows or images[index].parent), index)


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


def group_duplicates(images: Sequence[Path], signatures: Sequence[Signature]) -> tuple[list[int], list[int]]:
    """Returns two group numbers for each image: one shared by duplicates, and one shared by similar images too."""
    duplicates = _connected_groups(len(images), _duplicate_pairs(images, signatures))
    similar = _connected_groups(len(images), chain(enumerate(duplicates), _similar_pairs(signatures)))
    sizes, max_size = Counter(similar), min(max(_MAX_COPIES, _ONE_SCENE * len(images)), len(images) - 1)
    return duplicates, [wide if sizes[wide] <= max_size else narrow for narrow, wide in zip(duplicates, similar)]

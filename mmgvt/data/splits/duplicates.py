"""Telling which images are copies of one photo, by their pixels and by their names."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Hashable, Iterable, Sequence

import numpy as np

from ..io.names import stem_of
from ..io.signature import FREQUENCIES, Signature

_MIRROR = 1 - 2 * (np.arange(FREQUENCIES, dtype=np.float32) % 2)
_CLOSE_CALL = 8  # of the 127 that a look's largest value has
_ALIKE = 0.97  # the correlation of two copies' transforms, at least
_BANDS, _COMPARED = 4, 4  # parts of the signs that bring candidates together, and candidates tried for each
_ONE_SCENE, _MOST_COPIES = 0.2, 12  # a larger share and number of alike images are a fixed camera's, and no copies
# What Roboflow, augmenting scripts and file managers add to a name.
_ADDED = re.compile(
    r'(.+?)(\.rf\.[0-9a-z]{20,}|[_-](?:aug|augmented|[hv]?flip|flipped|rot|rotated)[_-]?\d*| - copy| copy)'
)


def original_name(image: Path) -> str | None:
    """The name of the photo that a copy's own name points to."""
    found = _ADDED.fullmatch(stem_of(image.name))
    return found[1] if found else None


def without_likely_copies(images: list[Path], others: Sequence[Path]) -> list[Path]:
    """The images that differ from all `others` by name and in their number of bytes. It opens no file."""
    names, sizes = set(map(original_name, others)) - {None}, {x.stat().st_size for x in others if x.exists()}
    images = [image for image in images if original_name(image) not in names] or images
    kept = [image for image in images if not image.exists() or image.stat().st_size not in sizes]
    return kept if 2 * len(kept) >= len(images) else images  # uncompressed files are all of a size


def _upright_looks(signatures: Sequence[Signature]) -> tuple[np.ndarray, np.ndarray]:
    """Each look, turned so that it is brightest to the left and then to the top; and whose it is.

    Where that is a close call, each way is given.
    """
    places = np.array([place for place, signature in enumerate(signatures) if signature.look], int)
    stored = np.frombuffer(b''.join(signature.look for signature in signatures), np.int8)
    stored, looks, owners = stored.reshape(-1, FREQUENCIES, FREQUENCIES), [], []
    for turned in stored, stored.transpose(0, 2, 1):
        for signs in 1, _MIRROR, _MIRROR[:, None], _MIRROR * _MIRROR[:, None]:
            look = turned * np.float32(signs)
            is_upright = (look[:, 1, 0] >= -_CLOSE_CALL) & (look[:, 0, 1] >= look[:, 1, 0] - _CLOSE_CALL)
            looks.append(look[is_upright].reshape(-1, FREQUENCIES**2))
            owners.append(places[is_upright])
    return np.concatenate(looks), np.concatenate(owners)


def _alike_pairs(signatures: Sequence[Signature]) -> Iterable[tuple[int, int]]:
    """Only images whose transforms share a band of signs are compared, so the time grows with their number."""
    looks, owners = _upright_looks(signatures)
    looks /= np.linalg.norm(looks, axis=1, keepdims=True) + 1e-9
    for band in range(_BANDS):
        signs = looks[:, band::_BANDS] > 0
        order = np.lexsort((looks[:, 1], signs @ (1 << np.arange(signs.shape[1]))))
        in_order = looks[order]
        for gap in range(1, _COMPARED + 1):
            are_alike = np.einsum('ij,ij->i', in_order[:-gap], in_order[gap:]) >= _ALIKE
            yield from zip(owners[order[:-gap][are_alike]].tolist(), owners[order[gap:][are_alike]].tolist())


def _same_pairs(images: Sequence[Path], signatures: Sequence[Signature]) -> Iterable[tuple[int, int]]:
    first_with: dict[Hashable, int] = {}
    by_name: dict[str, list[int]] = defaultdict(list)
    for place, (image, signature) in enumerate(zip(images, signatures)):
        if signature.pixels:
            yield place, first_with.setdefault(signature.pixels, place)
        if name := original_name(image):
            by_name[name].append(place)
    if by_name:
        for place, image in enumerate(images):  # the original itself, if it lies beside its copies
            copies = by_name.get(stem_of(image.name), [])
            yield from ((place, copy) for copy in copies if images[copy].parent == image.parent)
    for name, places in by_name.items():
        for place in places:  # Roboflow's names hold across folders; a script's may start again in each
            is_roboflows = '.rf.' in images[place].name
            yield place, first_with.setdefault((name, is_roboflows or images[place].parent), place)


def _joined(count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    leaders = list(range(count))

    def leader(place: int) -> int:
        while leaders[place] != place:
            leaders[place] = leaders[leaders[place]]
            place = leaders[place]
        return place

    for first, second in pairs:
        leaders[leader(first)] = leader(second)
    return list(map(leader, range(count)))


def group_copies(images: Sequence[Path], signatures: Sequence[Signature]) -> tuple[list[int], list[int]]:
    """Two numbers for each image. Sure copies share the first; images that merely look the same share the second."""
    sure = _joined(len(images), _same_pairs(images, signatures))
    alike = _joined(len(images), (pair for pairs in (enumerate(sure), _alike_pairs(signatures)) for pair in pairs))
    sizes, most = Counter(alike), max(_MOST_COPIES, _ONE_SCENE * len(images))
    return sure, [group if sizes[group] <= min(most, len(images) - 1) else own for own, group in zip(sure, alike)]

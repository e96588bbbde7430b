"""Finds a trained model by its name in the model index that mmdet, mmseg or mmpretrain installs."""

from __future__ import annotations

import re
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path

import yaml

from ..errors import InputError


def index_folder(toolbox: str) -> Path:
    """Returns the folder that holds a toolbox's configs, and beside them the metafiles of its index."""
    return Path(import_module(toolbox).__path__[0], '.mim')


def find_in_zoo(name: str, toolbox: str) -> tuple[Path, str]:
    """Returns the config's file and the weights' URL of a model in the toolbox's index."""
    folder, names = index_folder(toolbox), []
    for metafile in sorted(folder.glob('configs/**/metafile.y*ml')):
        text = metafile.read_text('utf-8')
        names += re.findall(r'Name: *(\S+)$', text, re.MULTILINE)
        models = yaml.safe_load(text).get('Models', ()) if name in text else ()  # parsing them all would take seconds
        for model in (model for model in models if model.get('Name') == name):
            if not model.get('Weights'):
                raise InputError(f"{toolbox}'s model index lists no weights for {name}")
            return folder / model['Config'], model['Weights']
    similar = get_close_matches(name, names, 3)
    hint = f' Did you mean {" or ".join(similar)}?' if similar else ''
    raise InputError(f"{name} is not a run, a file, a URL or a name in {toolbox}'s model index.{hint}")

"""Refuses settings that could run code, import a module, touch a file or download, for configs from strangers.

mmengine imports a type that it cannot find, mmcv passes the type of an NMS to `eval`, and some registered components
unpickle a file or download a model. Three rules stop all of that:

1. Every key and every string is a plain word, so none is an expression, a dotted name, a path or a URL.
2. No setting that names a file holds a string.
3. Every type is registered already, and is not one of the components that open files or download by themselves.
"""

from __future__ import annotations

import re
from importlib import import_module
from typing import Any, Iterator, Sequence

from ...errors import InputError
from ...utils.chatter import without_chatter
from ...utils.sharing import public_metadata
from .. import compat
from ..config_nodes import TOOLBOXES, dicts_in
from ..datasets import OWN_BACKEND_ARGS
from .fitting.data_folder import FITTERS

_WORD = re.compile(r'[\w-]*', re.ASCII)
_KEY = re.compile(r'[A-Za-z0-9]\w*|_scope_', re.ASCII)  # mmengine gives other keys with a leading _ a meaning
_PARAMETER_NAME = re.compile(r'[\w.]*', re.ASCII)  # the keys of an optimiser's `custom_keys`
_FILE_KEY = re.compile(r'(.*_)?(file|path|root|dir|url|ckpt|checkpoint|pretrained)|class_weight|outfile_prefix')
_TYPE_KEYS = ('type', 'detector', 'constructor')
_REGISTRIES = (
    *('MODELS', 'TASK_UTILS', 'WEIGHT_INITIALIZERS', 'BATCH_AUGMENTS', 'TRANSFORMS', 'DATA_SAMPLERS', 'FUNCTIONS'),
    *('LOOPS', 'OPTIMIZERS', 'OPTIM_WRAPPERS', 'OPTIM_WRAPPER_CONSTRUCTORS', 'PARAM_SCHEDULERS'),
)
# Datasets and metrics read and write files by design, so only these are taken. Muon and mmcv's operators have no
# registry.
_OTHER_TYPES = {
    *('ListedDataset', 'RepeatDataset', 'ClassBalancedDataset', 'MultiImageMixDataset'),
    *(name for fitter in FITTERS.values() for name in getattr(fitter, 'metric_types', ())),
    *('Muon', 'nms', 'soft_nms', 'RoIAlign', 'RoIPool', 'DeformRoIPoolPack', 'ModulatedDeformRoIPoolPack'),
}
# The modules whose components open files, download or call into other packages. Their subclasses count too.
_UNSAFE_MODULES = re.compile(
    r'mmgvt\.pretrain(?!\.recipe)|mmengine\._strategy|transformers|'
    r'mm(det|seg|pretrain)\.(\w+\.)*('
    r'timm|timm_backbone|hugging_?face|tokenizer|language_models|text_encoder|text_transformers|multimodal|selfsup|'
    r'retrievers|tracking|glip|grounding_dino|atss_vlfusion_head|d2_wrapper|kd_one_stage|generate_line|vpd|'
    r'margin_head|vqa_head|vector_quantizer'
    r')\b'
)
_UNSAFE_CLASSES = ('PretrainedInit', 'Albu', 'Albumentations', 'AlbuKeypoint')


def require_safe(settings: dict[str, Any]) -> None:
    """Raises an InputError that names the first setting which breaks a rule. It imports only the named toolboxes."""
    compat.never_import_bare_type_names()
    inner_scopes = (node['_scope_'] for node in dicts_in(settings) if node.get('_scope_', 'mmengine') != 'mmengine')
    scopes: list[Any] = [settings.get('default_scope'), *inner_scopes]
    for scope in scopes:
        if scope not in TOOLBOXES:
            raise InputError(f'its scope {scope!r} is not one of {", ".join(TOOLBOXES)}')
    if problem := next(_problems(settings, (), sorted(set(scopes))), None):
        raise InputError(f'its setting {problem}')


def _problems(value: Any, path: tuple[str | int, ...], scopes: Sequence[str]) -> Iterator[str]:
    """Yields each setting within `value` that breaks a rule, with the reason."""
    name, key = '.'.join(map(str, path)), next((part for part in reversed(path) if isinstance(part, str)), '')
    if key in ('backend_args', 'file_client_args'):
        yield from [f'{name} chooses where files are read from'] if value and value not in OWN_BACKEND_ARGS else []
    elif isinstance(value, dict):
        for inner, item in value.items():
            if not (isinstance(inner, str) and (_PARAMETER_NAME if key == 'custom_keys' else _KEY).fullmatch(inner)):
                yield f'{name} has the key {inner!r}, which is not a plain word'
            yield from _problems(item, (*path, inner), scopes)
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from _problems(item, (*path, index), scopes)
    elif isinstance(value, str):
        if reason := _type_problem(value, scopes) if key in _TYPE_KEYS else _string_problem(path, key, value):
            yield f'{name} {reason}'
    elif not (value is None or isinstance(value, (int, float))):
        yield f'{name} is a {type(value).__name__}, and not plain data'


def _string_problem(path: tuple[str | int, ...], key: str, text: str) -> str | None:
    if path == ('data_reading', 'ignore_label'):  # a class's name or a colour, which only our own reader sees
        return None
    if text and _FILE_KEY.fullmatch(key):
        return 'names a file'
    if not _WORD.fullmatch(text):
        return 'is not a plain word, and could be a path, a URL or code'
    return None if public_metadata({key: text}) else 'could be a secret'


def _type_problem(kind: str, scopes: Sequence[str]) -> str | None:
    scope, _, name = kind.rpartition('.')
    if scope and scope not in (*TOOLBOXES, 'mmengine'):
        return f'is {kind!r}, which would be imported. Only registered names are taken'
    found = components(name, [scope] if scope else scopes)
    if not found and name not in _OTHER_TYPES:
        return (
            f'is {kind!r}, which is not a registered component. If it is your own, import its module first, or give '
            'your config before the file'
        )
    return f'is {kind!r}, which can open files, download or run code' if any(map(is_unsafe, found)) else None


@without_chatter()  # a registry imports its toolbox's components on first use
def components(name: str, scopes: Sequence[str]) -> list[object]:
    """Returns whatever is registered as `name` in those toolboxes or in mmengine. `Registry.get` would import it."""
    found = []
    for module in (import_module(f'{scope}.registry') for scope in (*scopes, 'mmengine')):
        for registry in (getattr(module, each) for each in _REGISTRIES if hasattr(module, each)):
            registry.import_from_location()
            found += [registry.module_dict[name]] if name in registry.module_dict else []
    return found


def is_unsafe(component: object) -> bool:
    """Whether a registered class or function can open files, download or run code, given only plain words."""
    return any(
        _UNSAFE_MODULES.match(getattr(each, '__module__', '')) or getattr(each, '__name__', '') in _UNSAFE_CLASSES
        for each in getattr(component, '__mro__', [component])
    )

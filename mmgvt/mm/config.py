"""Finding, reading, searching and saving configs."""

from __future__ import annotations

import ast
import copy
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Iterable, Iterator, Mapping, Optional, Sequence, Union

from mmengine.config import Config
from mmengine.config.config import RESERVED_KEYS

from ..errors import InputError
from ..files import write_text
from ..runs import config_in, is_run

TOOLBOXES = ('mmdet', 'mmseg', 'mmpretrain')

ConfigSource = Union[str, Path, Config]  # a path, a work folder, a shipped config's name, or a config
Overrides = Optional[Mapping[str, object]]  # by dotted key, as with --cfg-options

_PACKAGE = Path(__file__).parents[1]
SHIPPED = (_PACKAGE / '.mim/configs' if (_PACKAGE / '.mim/configs').is_dir() else _PACKAGE.parent / 'configs').resolve()
_ZOOS = ('open-mmlab://', 'torchvision://', 'modelzoo://', 'mmcls://')
INDEX_FOLDER = 'data'  # in a work folder


def shipped_configs() -> list[Path]:
    """Every config that comes with the package, but for the bases."""
    return sorted(path for path in SHIPPED.glob('*/*.py') if path.parent.name != '_base_')


def find_config(name: str | Path) -> Path:
    """A path, a run's work folder, or a shipped config's name with or without its folder and `.py`."""
    if Path(name).is_file():
        return Path(name)
    if is_run(name):
        return config_in(Path(name).expanduser())
    for path in shipped_configs():
        spellings = (path.name, f'{path.parent.name}/{path.name}', f'configs/{path.parent.name}/{path.name}')
        if str(name) in spellings or f'{name}.py' in spellings:
            return path
    raise InputError(f'There is no config {name}. `mmgvt configs` lists the shipped ones.')


def load_config(source: ConfigSource, overrides: Overrides = None) -> Config:
    """A config of the caller's own, with its toolbox imported."""
    cfg = copy.deepcopy(source) if isinstance(source, Config) else Config.fromfile(find_config(source))
    if not isinstance(source, Config) and 'launcher' in cfg and 'work_dir' in cfg:
        _as_the_run_left_it(cfg, is_the_folder=is_run(source))
    cfg.merge_from_dict(dict(overrides or {}))
    if backbones_in(cfg.get('model')) and str(cfg.model.get('pretrained')).startswith(_ZOOS):
        cfg.model.pretrained = None  # an mmseg base names its ResNet's weights outside the backbone
    scope = cfg.get('default_scope')
    if scope in TOOLBOXES:
        if not find_spec(scope):
            raise InputError(
                f'{cfg.filename} needs {scope}, which is not installed. `mmgvt doctor` says how to get it.'
            )
        import_module(scope)  # mmengine would hide its import error behind "not in the registry"
    return cfg


def _as_the_run_left_it(cfg: Config, is_the_folder: bool) -> None:
    """For a config that a run saved, perhaps with an earlier release and in another place."""
    folder = Path(cfg.filename).parent
    for node in dicts_in(cfg._cfg_dict):
        index = Path(str(node.get('ann_file')))
        if index.parent.parts[-2:] == (Path(cfg.work_dir).name or index.parent.parent.name, INDEX_FOLDER):
            moved = folder / INDEX_FOLDER / index.name
            node['ann_file'] = str(moved.absolute() if moved.is_file() else index)
    if is_the_folder:
        cfg.work_dir = str(folder)
    for backbone in backbones_in(cfg.get('model')):
        if 'dilations' in backbone:  # it has run, so they are NAT's and no ResNet's
            backbone.setdefault('output_stride', 32)


def config_text(cfg: Config) -> str:
    """The config as one Python file."""
    # mmengine fills in {{ templates }} even inside strings, such as a class name.
    return cfg.pretty_text.replace('{{', r'{\x7b')


def settings_in(text: str) -> Config:
    """The plain values in the text of a saved config, read without running it. Anything else is left out."""

    def plain(named: Iterable[tuple[str | None, ast.expr]]) -> dict:
        found = {}
        for name, node in named:
            if isinstance(node, ast.Call) and getattr(node.func, 'id', None) == 'dict':
                found[name] = plain((keyword.arg, keyword.value) for keyword in node.keywords if keyword.arg)
            else:
                with suppress(ValueError, TypeError):
                    found[name] = ast.literal_eval(node)
        return found

    try:
        assignments = [node for node in ast.parse(text).body if isinstance(node, ast.Assign)]
    except (SyntaxError, ValueError):
        return Config()
    names = ((node.targets[0].id, node.value) for node in assignments if isinstance(node.targets[0], ast.Name))
    return Config(plain((name, value) for name, value in names if name not in RESERVED_KEYS))


def save_config(cfg: Config, path: Path) -> None:
    """Writes `config_text` as an output."""
    write_text(path, config_text(cfg))


def dicts_in(node: object) -> Iterator[dict]:
    """Every dict nested in a piece of config, outermost first."""
    if isinstance(node, dict):
        yield node
    if isinstance(node, (dict, list, tuple)):
        for child in list(node.values() if isinstance(node, dict) else node):
            yield from dicts_in(child)


def type_name(node: object) -> str:
    """A config entry's type, without its scope."""
    kind = node.get('type', '') if isinstance(node, dict) else ''
    return getattr(kind, '__name__', str(kind)).rpartition('.')[2]


def backbones_in(model: object) -> list[dict]:
    """The settings of each GVTBackbone in a model's."""
    return [node for node in dicts_in(model) if type_name(node) == 'GVTBackbone']


def pipeline_of(dataloader: dict) -> list:
    """The pipeline of a dataloader's dataset, looking through wrappers such as RepeatDataset."""
    return next(node['pipeline'] for node in dicts_in(dataloader['dataset']) if 'pipeline' in node)


def preprocessor_of(cfg: Config) -> dict:
    """The data preprocessor's settings, which a config keeps in the model or beside it."""
    return cfg.model.get('data_preprocessor') or cfg.get('data_preprocessor') or {}


def takes_rgb(preprocessor: dict) -> bool:
    """Whether the model sees RGB. The toolboxes load images as BGR."""
    return bool(preprocessor.get('bgr_to_rgb') or preprocessor.get('to_rgb'))


def normalisation_of(cfg: Config) -> tuple[Sequence[float], Sequence[float], str]:
    """The mean and the deviation by which the model's input is normalised, and the order of its channels."""
    preprocessor, loader = preprocessor_of(cfg), pipeline_of(cfg.test_dataloader)[0]
    if 'mean' in loader:
        return loader['mean'], loader['std'], 'as in the files'
    order = 'RGB' if takes_rgb(preprocessor) else 'BGR'
    return preprocessor.get('mean') or [0.0], preprocessor.get('std') or [1.0], order


def loads_labels(step: dict) -> bool:
    """Whether a pipeline's step reads the ground truth."""
    return type_name(step).startswith(('LoadAnnotations', 'LoadLabelMap'))


def replace_steps(steps: Sequence[dict], kind: str, replacement: dict) -> None:
    """Rewrites, in place, each of `steps` whose type is `kind`."""
    for step in steps:
        if type_name(step) == kind:
            step.clear()
            step.update(replacement)

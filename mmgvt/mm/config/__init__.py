"""Finding, reading, searching and saving configs."""

from __future__ import annotations

import ast
import copy
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Iterable, Mapping, Optional, Union

from mmengine.config import Config
from mmengine.config.config import RESERVED_KEYS

from ...errors import InputError
from ...utils.files import write_text
from ...weights.work_dir import config_in, is_run
from ..config_nodes import TOOLBOXES, backbones_in, dicts_in
from ..migrate import migrate

ConfigSource = Union[str, Path, Config]  # a path, a work folder, a shipped config's name, or a config
Overrides = Optional[Mapping[str, object]]  # by dotted key, as with --cfg-options

_PACKAGE = Path(__file__).parents[2]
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
    migrate(cfg)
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

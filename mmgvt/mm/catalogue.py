"""Finding the configs that come with the package."""

from __future__ import annotations

from pathlib import Path

from ..errors import InputError
from ..weights.work_dir import config_in, is_run

_PACKAGE = Path(__file__).parents[1]
SHIPPED = (_PACKAGE / '.mim/configs' if (_PACKAGE / '.mim/configs').is_dir() else _PACKAGE.parent / 'configs').resolve()


def shipped_configs() -> list[Path]:
    """Returns every config that comes with the package, except those in `_base_`."""
    return sorted(path for path in SHIPPED.glob('*/*.py') if path.parent.name != '_base_')


def find_config(name: str | Path) -> Path:
    """Returns the file for a path, a run's work folder, or a shipped config's name, which may lack folder and `.py`."""
    if Path(name).is_file():
        return Path(name)
    if is_run(name):
        return config_in(Path(name).expanduser())
    for path in shipped_configs():
        spellings = (path.name, f'{path.parent.name}/{path.name}', f'configs/{path.parent.name}/{path.name}')
        if str(name) in spellings or f'{name}.py' in spellings:
            return path
    raise InputError(f'There is no config {name}. `mmgvt configs` lists the shipped ones.')

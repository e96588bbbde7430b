"""Reading, resolving and saving configs. resolve.py turns a config and a command's flags into the config that runs."""

from ..catalogue import SHIPPED, find_config, shipped_configs
from .load import ConfigSource, load_config
from .overrides import Overrides
from .text import config_text, save_config, settings_in

__all__ = [
    'SHIPPED',
    'ConfigSource',
    'Overrides',
    'config_text',
    'find_config',
    'load_config',
    'save_config',
    'settings_in',
    'shipped_configs',
]

"""A run that is resumed keeps what this release would now choose otherwise."""

from __future__ import annotations

from mmengine.config import Config
from mmengine.dist import broadcast_object_list, is_main_process

from ..mm.config import Overrides
from ..mm.config_nodes import backbones_in
from ..mm.engine.run_folder import RunFolder
from ..mm.migrate import migrate

RECIPE_RULES = 2  # of the shipped recipes, and of stretching one. A config without `recipe_rules` followed the first.
_OF_THE_RECIPE = ('drop_path_rate', 'layer_scale')
_LENGTHS = ('max_epochs', 'max_iters')


def config_being_resumed(cfg: Config, folder: RunFolder) -> Config | None:
    """The config that the run saved when it began, as rank 0 has it."""
    shared = [None]
    if cfg.get('resume') and is_main_process():
        saved = map(Config.fromfile, folder.configs_to_resume(cfg))
        shared = [next((each.to_dict() for each in saved if 'launcher' in each), None)]
    broadcast_object_list(shared)
    if not shared[0]:
        return None
    migrate(earlier := Config(shared[0]))
    return earlier


def keep_earlier_recipe(cfg: Config, earlier: Config | None, cfg_options: Overrides) -> None:
    """Its schedule, if the length is the same, and its backbone's drop path and layer scale."""
    if earlier is None or earlier.get('recipe_rules') == RECIPE_RULES:
        cfg.recipe_rules = RECIPE_RULES
        return
    given = ' '.join(cfg_options or ())
    if 'param_scheduler' not in given and all(cfg.train_cfg.get(key) == earlier.train_cfg.get(key) for key in _LENGTHS):
        cfg.param_scheduler = earlier.get('param_scheduler')
    for backbone, before in zip(backbones_in(cfg.model), backbones_in(earlier.model)):
        for key in (key for key in _OF_THE_RECIPE if key not in given):
            backbone.pop(key, None)
            backbone.update({key: before[key]} if key in before else {})

"""What --from does: it makes a run start from a whole trained model, which is converted first if need be."""

from __future__ import annotations

import copy
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.config import Config
from mmengine.registry import MODELS

from ...errors import CheckpointError, InputError
from ...network import GVT
from ...weights.load import load_state
from ...weights.read import Checkpoint, dataset_meta_of, read_checkpoint, state_dict_of
from ...weights.work_dir import checkpoint_in, is_remote, is_run
from ..config_nodes import drop_starting_weights, preprocessor_of, takes_rgb, type_name
from ..distributed import from_main_process, local_main_first
from ..run_folder import RunFolder
from ..tasks import metainfo_from_config, toolbox_task_of
from ..zoo import find_in_zoo
from .load import load_config, recorded_config
from .published import CONFIG_KEY, config_from
from .untrusted import require_safe


class _Trained(NamedTuple):
    path: str  # or URL
    checkpoint: Checkpoint
    config: Config | None
    is_trusted: bool  # whether the config came from the user or a toolbox, and not out of the checkpoint


def set_trained_model(cfg: Config, source: str | None, earlier: Config | None) -> Config:
    """Returns a copy of `cfg` that starts from `source`: a run, a file, a URL or a name in the toolbox's model index.

    If the source's backbone fits, the runner loads `load_from` by the class names in `from_model`. If it is a Swin or
    a NAT that does not fit, the backbone inherits from it and a TeacherHook brings its heads. A run that resumes the
    run `earlier` does not read the source.
    """
    cfg = copy.deepcopy(cfg)
    if not source:
        return cfg
    scope = toolbox_task_of(cfg).scope
    cfg.model.pop('pretrained', None)
    cfg.model.backbone.init_cfg = None
    cfg.setdefault('default_hooks', {})
    cfg.default_hooks.pop('teacher', None)
    cfg.pop('from_model', None)
    if earlier is not None:
        cfg.model.backbone.init_cfg = earlier.model.backbone.get('init_cfg')
        cfg.update({key: earlier[key] for key in ['from_model'] if key in earlier})
        cfg.default_hooks.update({key: hook for key, hook in earlier.default_hooks.items() if key == 'teacher'})
    if cfg.get('resume') and from_main_process(lambda: bool(cfg.get('load_from') or RunFolder(cfg).checkpoints())):
        return cfg
    trained = local_main_first(lambda: _read(source, scope))
    if trained.config is not None:
        _require_same_input(cfg, trained.config, source)
    cfg.resume = False
    cfg.load_from = trained.path
    if misfit := _backbone_misfit(cfg.model.backbone, trained):
        model = _teacher_settings(cfg, trained, misfit)
        cfg.load_from, cfg.model.backbone.init_cfg = None, dict(type='Inherit', donor=trained.path, steps=0)
        cfg.default_hooks.teacher = dict(type='TeacherHook', model=model, checkpoint=trained.path, fit_only=True)
    cfg.from_model = dict(checkpoint=trained.path, classes=_classes(trained))
    return cfg


def _read(source: str, scope: str) -> _Trained:
    path, config = Path(source).expanduser(), None
    if is_run(source):
        source, config = str(checkpoint_in(path).absolute()), load_config(source)
    elif path.is_file():
        source = str(path.absolute())
    elif not is_remote(source):
        config_file, source = find_in_zoo(source, scope)
        config = load_config(config_file)
    checkpoint, is_trusted = read_checkpoint(source), config is not None
    if isinstance(published := (checkpoint.get('meta') or {}).get(CONFIG_KEY), dict) and not is_trusted:
        config = config_from(published, 'source.py')
    elif checkpoint.get('meta') and not is_trusted:
        with suppress(InputError):  # only converting needs it
            config = recorded_config(checkpoint)
    if config is not None and config.get('default_scope', scope) != scope:
        raise InputError(f'{source} is a model of {config.default_scope}, and the config is one of {scope}')
    return _Trained(source, checkpoint, config, is_trusted)


def _classes(trained: _Trained) -> list[str]:
    """Returns the names that the checkpoint records, or else those of its config's dataset."""
    classes = dataset_meta_of(trained.checkpoint).get('classes')
    if not classes and trained.config is not None and trained.is_trusted:
        classes = metainfo_from_config(trained.config).get('classes')
    if not classes:
        raise CheckpointError(
            f'{trained.path} does not name its classes, which --from matches by name. To load whichever of its tensors '
            'fit, give it as --cfg-options load_from=FILE instead.'
        )
    return [str(name) for name in ([classes] if isinstance(classes, str) else classes)]


def _require_same_input(cfg: Config, trained: Config, source: str) -> None:
    """Refuses a source whose colour images were normalised in another way, since its weights would not work."""
    described = [
        f'{"RGB" if takes_rgb(each) else "BGR"} with mean {_rounded(each["mean"])} and std {_rounded(each["std"])}'
        for each in map(preprocessor_of, (trained, cfg))
        if each.get('mean') and each.get('std')
    ]
    if len(set(described)) > 1:
        raise InputError(f"{source} takes {described[0]}, and the config's data_preprocessor has {described[1]}")


def _rounded(values: list[float]) -> list[int]:
    return [round(value) for value in values]


def _backbone_misfit(backbone: dict, trained: _Trained) -> CheckpointError | None:
    """Returns why a GVT cannot load the source's backbone. Another backbone is checked with the heads."""
    if type_name(backbone) != 'GVTBackbone':
        return None
    with torch.random.fork_rng([]):
        network = MODELS.build(backbone)
    try:
        load_state(network, state_dict_of(trained.checkpoint), trained.path, 'backbone')
    except CheckpointError as error:
        return error
    return None


def _teacher_settings(cfg: Config, trained: _Trained, misfit: CheckpointError) -> dict[str, Any]:
    """Returns the source's model settings, without the weights that it began from, or refuses to convert it."""
    sentence = f'{str(misfit).rstrip(".")}.'
    if trained.config is None:
        raise CheckpointError(
            f'{sentence} It records no config, so it cannot be converted here. For a Swin or a NAT, run '
            '`mmgvt convert ITS_CONFIG FILE --iters 0`, and start from that run.'
        )
    model = trained.config.to_dict()['model']
    drop_starting_weights(model)
    if not trained.is_trusted:
        try:
            require_safe(dict(default_scope=cfg.default_scope, model=model))
        except InputError as error:
            raise CheckpointError(f'{trained.path} was refused, and nothing in it was run: {error}.') from None
    if not is_swin_or_nat(model.get('backbone') or {}):
        raise CheckpointError(f'{sentence} Only a model on an ungrouped Swin or NAT can be converted.')
    kinds = [each.get('detector') or type_name(each) for each in (model, cfg.model)]  # a TiledDetector wraps another
    if kinds[0] != kinds[1]:
        raise CheckpointError(f"{trained.path} is a {kinds[0]}, and the config's model is a {kinds[1]}")
    return model


def is_swin_or_nat(backbone: dict) -> bool:
    """Returns whether a backbone's settings are those of an ungrouped Swin or NAT."""
    if type_name(backbone) != 'GVTBackbone':
        return type_name(backbone) == 'SwinTransformer'
    with torch.device('meta'):
        network: GVT = MODELS.build(backbone)
    return network.architecture.grouping.groups == 1 and network.architecture.block in ('swin', 'nat')

"""Finding, reading, converting and loading checkpoints."""

from .load import load_weights
from .read import read_checkpoint, state_dict_of

__all__ = ['load_weights', 'read_checkpoint', 'state_dict_of']

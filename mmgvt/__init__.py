from .network import GVT
from .version import __version__

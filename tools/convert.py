"""The same as `mmgvt convert`."""

import sys

from mmgvt.cli import main

if __name__ == '__main__':
    sys.exit(main(['convert', *sys.argv[1:]]))

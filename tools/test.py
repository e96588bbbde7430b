"""The same as `mmgvt test`, for mmdet, mmseg and mmpretrain configs."""

import sys

from mmgvt.cli import main

if __name__ == '__main__':
    sys.exit(main(['test', *sys.argv[1:]]))

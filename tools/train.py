"""The same as `mmgvt train`, for mmdet, mmseg and mmpretrain configs."""

import sys

from mmgvt.cli import main

if __name__ == '__main__':
    sys.exit(main(['train', *sys.argv[1:]]))

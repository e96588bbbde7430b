"""Other packages' routine notices stay off the terminal, and nothing else does."""

import sys

import pytest
from mmengine.logging import print_log
from pycocotools.coco import COCO
from toolbox import script

from mmgvt.utils.chatter import without_chatter

pytestmark = pytest.mark.integration
NOTICES = 'without CUDA', 'Could not import OneDL', 'loading annotations', 'index created'


def test_pycocotools_is_silent_only_in_the_block_and_the_user_may_print_the_same_words(shapes, capsys):
    annotations, finders, stdout = shapes[0] / 'annotations/instances_val2017.json', list(sys.meta_path), sys.stdout
    with pytest.raises(KeyError), without_chatter():
        with without_chatter():
            COCO(annotations)
        COCO(annotations)
        print('creating index of my data')
        print_log('Done (t=1s)')
        assert sys.stdout is stdout
        raise KeyError
    assert capsys.readouterr().out == 'creating index of my data\nDone (t=1s)\n' and sys.meta_path == finders
    COCO(annotations)
    assert 'index created!' in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    'call', ['mmgvt.Predictor(config, checkpoint)(image)', 'main(["test", config, checkpoint, "--work-dir", "test"])']
)
def test_a_new_process_shows_no_notice_and_still_logs_afterwards(trained, shapes, tmp_path, call):
    code = (
        'import sys, mmgvt; from mmgvt.cli import main; from mmengine.logging import print_log\n'
        f'config, checkpoint, image = sys.argv[1:]; {call}\n'
        'print_log("my warning", "current", 30); print_log("my line")'
    )
    printed = script(sys.executable, '-c', code, *trained('detector'), next(shapes[0].rglob('*.jpg')), cwd=tmp_path)
    assert not [notice for notice in NOTICES if notice in printed]
    assert 'my warning' in printed and 'my line' in printed

"""Which images are trained on, and which are held out."""

import shutil
from functools import partial
from itertools import product

import exports
import numpy as np
import pytest
from exports import coco_document, noise, save, scenes_of
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from mmgvt.data import check_dataset
from mmgvt.data.splits.duplicates import without_likely_duplicates
from mmgvt.data.splits.evaluation import split_for_model
from mmgvt.data.splits.holdout import keep_hold_out
from mmgvt.data.unlabelled import list_images
from mmgvt.errors import InputError

RANDOM = np.random.default_rng(0)


def names(index, split):
    return sorted(index.relative(record.image) for record in index.splits.get(split, []))


def sound(root, task=None):
    index = check_dataset(root, task)
    assert index.problems == []
    return index


def photo(seed, size=(96, 64)):
    """Smooth, as photographs are."""
    return Image.fromarray(noise(np.random.default_rng(seed), 12, 8)).resize(size, Image.BICUBIC)


def one_box_each(files):
    images = [dict(id=number, file_name=name) for number, name in enumerate(files)]
    boxes = [dict(image_id=number, category_id=1, bbox=[1, 1, 9, 9]) for number in range(len(files))]
    return dict(images=images, annotations=boxes, categories=[dict(id=1, name='a')])


@pytest.mark.parametrize(
    'folders',
    [('train_images', 'val_images', 'test_images'), ('Training', 'eval', 'Testing'), ('seg_train', 'dev', 'seg_test')],
)
def test_usual_names_are_splits_and_an_unknown_one_is_never_merged_in(tmp_path, folders):
    for folder in (*folders, 'batch2'):
        for name in 'car', 'train':
            save(tmp_path / f'my test project/{folder}/{name}/0.png', noise(RANDOM))
    stopped = check_dataset(tmp_path)
    assert 'no known split (2): my test project/batch2' in stopped.problems[0]
    without, with_batch = (check_dataset(tmp_path, format=x.format, images=x.images) for x in stopped.candidates[:2])
    for index in without, sound(tmp_path, 'distillation'):
        for split, folder in zip(('train', 'val'), folders):
            assert names(index, split) == [f'my test project/{folder}/{name}/0.png' for name in ('car', 'train')]
    assert without.to_dict()['splits']['test'] == dict(images=2, objects=dict(car=1, train=1))
    assert with_batch.counts('train') == dict(car=2, train=2) and names(with_batch, 'val') == names(without, 'val')


def test_list_files_give_the_splits(tmp_path):
    for number in range(6):
        save(tmp_path / f'{"ab"[number % 2]}/{number}.png', noise(RANDOM))
    (tmp_path / 'Train.TXT').write_bytes('a\\0.png 0\r\n\r\nb\\1.PNG 1\r\nb\\5.png 1\r\n'.encode('utf-8-sig'))
    save(tmp_path / 'val_list.txt', '2\n3\n5\n')
    assert "in no split's list (1): a/4.png" in check_dataset(tmp_path).problems[0]
    index = check_dataset(tmp_path, format='class-folders')
    assert [names(index, x) for x in ('train', 'val')] == [['a/0.png', 'b/1.png'], ['a/2.png', 'b/3.png', 'b/5.png']]
    assert not {path.name for path in list_images(tmp_path)['train']} & {'2.png', '3.png', '5.png'}


@pytest.mark.parametrize('split', ['val', 'test'])
def test_a_list_that_matches_nothing_does_not_let_its_images_be_trained_on(tmp_path, split):
    for scene in scenes_of(0, ['a']):
        save(tmp_path / f'{scene.name}.png', scene.pixels)
        save(tmp_path / f'{scene.name}.xml', exports.voc_xml(scene))
    save(tmp_path / f'{split}.txt', 'old_v0\nold_v1')
    stopped = check_dataset(tmp_path)
    assert 'match no image' in stopped.problems[0]
    flags = stopped.candidates[0]
    assert not check_dataset(tmp_path, format=flags.format, images=flags.images, labels=flags.labels).problems
    save(tmp_path / 'train.txt', 't0\nt1\nt2\nt3\nv0\nv1')  # the other images are just not here
    assert not check_dataset(tmp_path).problems


@pytest.mark.parametrize('both', ['train_val', 'trainval', 'set_146train_21val'])
def test_a_folder_that_names_two_splits_yields_to_those_within_it(tmp_path, both):
    for scene in scenes_of(0, ['a'], [('train', 4), ('val', 2), ('test', 1)]):
        home = tmp_path / (both if scene.split != 'test' else '') / scene.split
        save(home / f'{scene.name}.png', scene.pixels)
        save(home / f'{scene.name}.xml', exports.voc_xml(scene))
    assert names(sound(tmp_path), 'val') == [f'{both}/val/v0.png', f'{both}/val/v1.png']


@pytest.mark.parametrize('both', ['train_val', 'trainval'])
def test_class_folders_follow_the_splits_within_a_folder_that_names_two(tmp_path, both):
    homes = [f'{both}/train'] * 4 + [f'{both}/val'] * 2 + ['test'] * 2
    for number, home in enumerate(homes):
        save(tmp_path / f'{home}/{"ab"[number % 2]}/{number}.png', photo(number))
    index = sound(tmp_path)
    assert (index.classes, names(index, 'val')) == (['a', 'b'], [f'{both}/val/a/4.png', f'{both}/val/b/5.png'])


def test_a_fault_in_the_test_split_does_not_stop_a_run(tmp_path):
    exports.yolo_polygons(tmp_path, scenes_of(0, ['a', 'b'], [('train', 2), ('val', 1), ('test', 2)]), ['a', 'b'])
    next((tmp_path / 'test/images').iterdir()).write_bytes(b'cut')
    index = sound(tmp_path)
    assert len(index.splits['test']) == 1 and any('In the test split' in note for note in index.notes)


def test_a_missing_image_is_never_replaced_by_a_namesake(tmp_path):
    for name in [f'a/train/{n}.jpg' for n in range(3)] + [
        f'{x}/{n}.jpg' for x in ('a/test', 'b/batch1') for n in range(6)
    ]:
        save(tmp_path / name, noise(RANDOM))
    save(tmp_path / 'a/train/_annotations.coco.json', one_box_each([f'{n}.jpg' for n in range(5)]))
    save(tmp_path / 'b/train.json', one_box_each([f'batch{1 + n // 3}/{n}.jpg' for n in range(6)]))
    assert 'Images are missing (2)' in check_dataset(tmp_path / 'a').problems[0]
    assert 'Images are missing (3)' in check_dataset(tmp_path / 'b').problems[0]


def test_a_validation_file_may_list_images_that_lie_among_the_training_ones(tmp_path):
    for number in range(4):
        save(tmp_path / f'train/{number}.jpg', noise(RANDOM))
    save(tmp_path / 'train.json', one_box_each(['0.jpg', '1.jpg', '2.jpg']))
    save(tmp_path / 'val.json', one_box_each(['2.jpg', '3.jpg']))
    index = sound(tmp_path)
    assert names(index, 'train') == ['train/0.jpg', 'train/1.jpg'] and len(index.splits['val']) == 2
    assert [path.name for path in list_images(tmp_path)['train']] == ['0.jpg', '1.jpg']


def test_pretraining_never_takes_an_image_that_a_validation_file_may_mean(tmp_path):
    for name in (f'{camera}/{number}.jpg' for camera in ('cam1', 'cam2') for number in range(3)):
        save(tmp_path / name, noise(RANDOM))
    file = save(tmp_path / 'cam2/val.json', one_box_each([f'{n}.jpg' for n in range(3)]))
    assert all(name.startswith('cam1') for name in names(sound(tmp_path, 'distillation'), 'train'))
    file.rename(tmp_path / 'val.json')
    with pytest.raises(InputError, match='fit several images'):
        list_images(tmp_path)


COPIES = dict(
    same=lambda pil_image: pil_image,
    smaller=lambda pil_image: pil_image.resize((72, 48)),
    flipped=lambda pil_image: pil_image.transpose(Image.FLIP_LEFT_RIGHT),
    turned=lambda pil_image: pil_image.transpose(Image.ROTATE_90),
    darker=lambda pil_image: pil_image.point(lambda value: value * 0.8).filter(ImageFilter.SMOOTH),
)


@pytest.mark.parametrize('kind', [*COPIES, 'named'])
def test_the_copies_of_a_photo_stay_together(tmp_path, kind):
    for number in range(30):
        for copy in range(2):
            if kind == 'named':  # as Roboflow names them, however it has changed them
                save(tmp_path / f'{number}_jpg.rf.{RANDOM.bytes(16).hex()}.jpg', noise(RANDOM))
            else:
                save(tmp_path / f'{number}_{copy}.png', COPIES[kind if copy else 'same'](photo(number)))
    index = sound(tmp_path)
    train, val = ({name.split('_')[0] for name in names(index, split)} for split in ('train', 'val'))
    assert val and not train & val and len(val) <= 8


def test_a_hold_out_depends_on_no_name_and_on_no_other_image(tmp_path):
    for number in range(120):
        save(tmp_path / f'all/{number}.png', photo(number))
        if number % 2:
            save(tmp_path / f'half/renamed {999 - number}.png', photo(number))
    whole = {int(name[:-4]) for name in names(sound(tmp_path / 'all'), 'val')}
    half = {999 - int(name[8:-4]) for name in names(sound(tmp_path / 'half'), 'val')}
    assert 4 < len(whole) < 24 and half == {number for number in whole if number % 2}


@settings(max_examples=12)
@given(st.lists(st.integers(0, 5), min_size=2, max_size=14), st.integers(0, 99))
def test_a_hold_out_leaves_every_class_an_image_and_is_never_pretrained_on(tmp_path_factory, classes, seed):
    root, classes = tmp_path_factory.mktemp('set'), [0, 0, 1, *classes]
    for number, label in enumerate(classes):
        save(root / f'class {label}/{number}.png', photo(100 * seed + number))
    index = sound(root)
    assert all(index.counts('train').values()) and index.splits['val']
    held_out = {record.image for record in index.splits['val']}
    assert not held_out & set(list_images(root)['train'])
    assert not held_out & {record.image for record in sound(root, 'distillation').splits['train']}


def test_validation_that_repeats_the_training_images_is_not_believed(tmp_path):
    for number in range(8):
        save(tmp_path / f'train/{"ab"[number % 2]}/{number}.png', photo(number))
    shutil.copytree(tmp_path / 'train', tmp_path / 'val')
    index = sound(tmp_path)
    train, val = (names(index, split) for split in ('train', 'val'))
    assert val and len({name.split('/')[-1] for name in train + val}) == len(train + val) == 8
    for number in range(2, 8):
        (tmp_path / f'val/{"ab"[number % 2]}/{number}.png').unlink()
    index = sound(tmp_path)
    assert len(index.splits['train']) == 6 and 'copies of val images' in index.notes[0]
    assert len(without_likely_duplicates(*list_images(tmp_path).values())) <= 6


@pytest.mark.parametrize(
    ('split', 'kept', 'account'),
    [('val', 11, {'copies of training images': 8}), ('test', 8, {'a test split that repeats the training images': 11})],
)
def test_the_account_says_what_became_of_a_split_that_is_not_believed(tmp_path, split, kept, account):
    for folder, number in [*product(['train'], range(8)), *product([split], range(11))]:
        save(tmp_path / f'{folder}/{"ab"[number % 2]}/{number}.png', photo(number))
    index = sound(tmp_path)
    assert sorted(int(x.image.stem) for records in index.splits.values() for x in records) == list(range(kept))
    assert index.to_dict()['files'] == dict(images=kept, labels=0, lists=0, **account)


@pytest.mark.parametrize('splits', [['.'], ['train', 'val']])
def test_copies_of_one_photo_for_each_class_cannot_be_scored(tmp_path, splits):
    for split, number in product(splits, range(6)):
        save(tmp_path / f'{split}/{"ab"[number % 2]}/{number}.png', photo(number % 2))
    assert 'two different photos' in check_dataset(tmp_path).problems[0]


def test_a_hold_out_does_not_depend_on_the_decoder(tmp_path, monkeypatch):
    for number in range(40):
        save(tmp_path / f'{number}.jpg', photo(number, (100, 70)))
    with_simplejpeg = names(sound(tmp_path), 'val')
    monkeypatch.setattr('mmgvt.data.io.images.decode_jpeg', lambda *_: None)
    assert names(sound(tmp_path), 'val') == with_simplejpeg


def test_the_frames_of_a_fixed_camera_are_not_all_one_photo(tmp_path):
    for number in range(40):
        frame = np.array(photo(0, (320, 240)))
        frame[5 * number : 5 * number + 4, 40:44] = 255
        save(tmp_path / f'{number}.png', frame)
    assert 1 <= len(sound(tmp_path).splits['val']) <= 10


def test_one_file_for_all_the_images_follows_their_folders(tmp_path):
    scenes = scenes_of(0, ['a'])
    save(tmp_path / 'result.json', coco_document(scenes, ['a']))
    for scene in scenes:
        save(tmp_path / f'images/{scene.split}/{scene.name}.png', scene.pixels)
    assert names(sound(tmp_path), 'val') == ['images/val/v0.png', 'images/val/v1.png']


def scene(seed):
    """Has corners and edges, as keypoints need."""
    random, image = np.random.default_rng(seed), photo(seed, (192, 144))
    for left, top, width, height, *colour in random.integers(4, (170, 130, 30, 30, 255, 255, 255), (40, 7)).tolist():
        image.paste(tuple(colour), (left, top, left + width, top + height))
    return image


def with_speck(image):
    image.paste((255, 255, 255) if np.mean(image.getpixel((92, 72))) < 128 else (0, 0, 0), (90, 70, 95, 75))
    return image


def brighter(image, levels):
    """Clips the tones at one end."""
    return image.point(lambda value: min(255, max(0, value + levels)))


def is_left_out(root, name, image):
    """Whether a training image is taken for a copy of the validation image a.jpg, which is `scene(0)`."""
    for seed, other in enumerate(['val/a.jpg', 'train/b.jpg', 'train/c.jpg']):
        save(root / other, np.array(scene(seed)), quality=95)
    save(root / 'train' / name, np.array(image))
    return f'train/{name}' not in names(sound(root), 'train')


@pytest.mark.parametrize(
    ('name', 'change'),
    [
        *((f'other.{suffix}', COPIES['same']) for suffix in ('png', 'webp', 'jpg')),
        *(('other.png', COPIES[kind]) for kind in ('flipped', 'turned', 'darker')),
        ('other.jpg', lambda image: image.resize((128, 128))),
        *(('other.png', partial(brighter, levels=levels)) for levels in (35, -35)),
        ('a_aug3.jpg', lambda image: image.rotate(20, Image.BICUBIC)),
        ('a_flipped.jpg', lambda image: COPIES['flipped'](image.crop((30, 10, 192, 130)))),
    ],
)
def test_a_copy_of_a_validation_image_is_left_out(tmp_path, name, change):
    assert is_left_out(tmp_path, name, change(scene(0)))


@pytest.mark.parametrize('name', ['a.jpg', 'a_rot_1.jpg', 'a - Copy.jpg', f'a.rf.{"0" * 32}.jpg'])
@pytest.mark.parametrize(
    'image',
    [scene(9), with_speck(scene(0)), brighter(with_speck(scene(0)), 35), Image.merge('RGB', scene(0).split()[::-1])],
    ids=['another photo', 'one more small object', 'brighter, with that object', 'other colours'],
)
def test_no_name_makes_another_image_a_copy(tmp_path, name, image):
    assert not is_left_out(tmp_path, name, image)
    train = sorted(tmp_path.glob('train/*'))
    assert without_likely_duplicates(train, [tmp_path / 'val/a.jpg']) == train


def test_a_class_with_a_name_like_a_copys_is_held_out_as_any_other(tmp_path):
    for number in range(60):
        for root, name in ('one', 'black_rot'), ('two', 'scab'):
            save(tmp_path / f'{root}/{name}_{number}.png', photo(number))
    one, two = ([name.split('_')[-1] for name in names(sound(tmp_path / x), 'val')] for x in ('one', 'two'))
    assert one == two and 2 < len(one) < 15


@pytest.mark.parametrize(
    ('name', 'kind'),
    [('{}_flipped.jpg', 'flipped'), ('{}.png', 'same'), ('more/{}.jpg', 'turned'), ('x{}.jpg', 'smaller')],
)
def test_adding_copies_moves_no_photo(tmp_path, name, kind):
    for number in range(60):
        save(tmp_path / f'{number}.jpg', photo(number), quality=95)
    before = {int(name[:-4]) for name in names(sound(tmp_path), 'val')}
    for number in range(60):
        save(tmp_path / name.format(number), COPIES[kind](photo(number)))
    assert names(sound(tmp_path), 'val') == sorted(x.format(number) for x in ('{}.jpg', name) for number in before)


def test_a_run_keeps_its_hold_out_whatever_the_rule_gives_now(tmp_path):
    for number in range(30):
        save(tmp_path / f'{number}.png', photo(number))
    index = sound(tmp_path)
    train, val = names(index, 'train'), names(index, 'val')
    keep_hold_out(index, [*val, *train[3:-1]], train[:3])  # the last image is new
    assert (names(index, 'train'), names(index, 'val')) == (sorted([*val, *train[3:]]), train[:3])


@pytest.mark.parametrize('kind', ['same', 'flipped', 'smaller'])
def test_a_new_copy_joins_the_split_that_its_photo_has_in_the_run(tmp_path, kind):
    for number in range(30):
        save(tmp_path / f'photo {number}.png', photo(number))
    train, val = (names(sound(tmp_path), split) for split in ('train', 'val'))
    for number in range(30):  # whose shorter names make them the originals
        save(tmp_path / f'{number}.jpg', COPIES[kind](photo(number)), quality=95)
    index, wanted = sound(tmp_path), sorted([*val, *(f'{name[6:-4]}.jpg' for name in val)])
    assert names(index, 'val') != wanted
    keep_hold_out(index, train, val)
    assert names(index, 'val') == wanted


@pytest.mark.parametrize(
    'entries',
    [
        'train: ../train/images\nval: ../valid/images',
        'train: /content/train/images\nval: images/val',
        'train: images/train\nval: C:\\sets\\val\\images',
        'path: /home/test\ntrain: images/train\nval: images/val',
    ],
)
def test_a_stale_path_in_data_yaml_never_means_all_the_images(tmp_path, entries):
    scenes = scenes_of(0, ['a'], [('train', 2), ('val', 5)])
    exports.yolo_boxes(tmp_path, scenes, ['a'])
    save(tmp_path / 'data.yaml', f'{entries}\nnames: [a]')
    assert names(sound(tmp_path), 'val') == [f'images/val/v{number}.png' for number in range(5)]


@pytest.mark.parametrize('content', [exports.voc_xml, None])
def test_a_class_that_only_the_test_split_has_stops_its_scoring(tmp_path, content):
    for scene in [*scenes_of(0, ['a']), *scenes_of(1, ['a', 'b'], [('test', 1)])]:
        save(tmp_path / f'{scene.split}/{scene.name}.png', scene.pixels)
        if content:
            save(tmp_path / f'{scene.split}/{scene.name}.xml', content(scene))
        else:
            shapes = [dict(label=x.name, points=np.reshape(x.outline, (-1, 2)).tolist()) for x in scene.things]
            save(tmp_path / f'{scene.split}/{scene.name}.json', dict(shapes=shapes))
    with pytest.raises(InputError, match='test split has problems'):
        split_for_model(sound(tmp_path), 'test', ['a'])

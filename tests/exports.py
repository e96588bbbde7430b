"""One data set, written as each labelling tool would write it. Nothing here uses the package."""

import base64
import io
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as rle

CITYSCAPES_THINGS = dict(person=24, rider=25, car=26, truck=27)
CITYSCAPES_IDS = dict(road=7, sidewalk=8, building=11, wall=12, fence=13)


class Thing(NamedTuple):
    name: str
    box: tuple  # x, y, width, height

    @property
    def outline(self):
        """An L, so that the mask is not the box."""
        x, y, w, h = self.box
        return [x, y, x + w // 2, y, x + w // 2, y + h // 2, x + w, y + h // 2, x + w, y + h, x, y + h]

    def pixels(self, size):
        x, y, w, h = self.box
        mask = np.zeros(size[::-1], bool)
        mask[y : y + h, x : x + w] = True
        mask[y : y + h // 2, x + w // 2 : x + w] = False
        return mask


class Scene(NamedTuple):
    split: str
    name: str
    pixels: np.ndarray
    things: list

    @property
    def size(self):
        return self.pixels.shape[1::-1]

    def classes(self, names):
        """0 is the background."""
        labels = np.zeros(self.size[::-1], np.uint8)
        for thing in self.things:
            labels[thing.pixels(self.size)] = names.index(thing.name) + 1
        return labels

    def numbers(self):
        return sum(
            (number * thing.pixels(self.size) for number, thing in enumerate(self.things, 1)),
            self.classes([*{t.name for t in self.things}]) * 0,
        ).astype(np.uint8)


def scenes_of(seed, names, counts=(('train', 4), ('val', 2))):
    """Each thing lies in a quarter of its own. The first training scene has every class."""
    random, scenes = np.random.default_rng(seed), []
    for split, count in counts:
        for number in range(count):
            width, height = random.integers(48, 80, 2).tolist()
            kinds = names if not scenes else random.choice(names, random.integers(1, 5)).tolist()
            things = []
            for quarter, name in zip(random.permutation(4).tolist(), kinds):
                w, h = random.integers(8, 20, 2).tolist()
                x, y = (
                    half * (side // 2) + int(random.integers(4))
                    for half, side in zip(divmod(quarter, 2), (width, height))
                )
                things.append(Thing(name, (x, y, w, h)))
            scenes.append(Scene(split, f'{split[0]}{number}', noise(random, width, height), things))
    return scenes


def noise(random, width=48, height=32):
    return random.integers(0, 255, (height, width, 3), np.uint8)


def save(path, content, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, (dict, list)):
        path.write_text(json.dumps(content))
    elif isinstance(content, str):
        path.write_text(content, encoding='utf-8')
    else:
        (Image.fromarray(content) if isinstance(content, np.ndarray) else content).save(path, **options)
    return path


def voc_colour(index):
    return [sum((index >> 3 * bit + channel & 1) << 7 - bit for bit in range(8)) for channel in range(3)]


VOC_PALETTE = np.array([voc_colour(index) for index in range(256)], np.uint8)


def with_palette(labels, palette=VOC_PALETTE):
    image = Image.fromarray(labels)
    image.putpalette(np.ravel(palette).tolist())
    return image


def coco_document(scenes, names, file_name='{}.png', mask=lambda thing, size: dict(segmentation=[thing.outline])):
    images = [
        dict(id=n, file_name=file_name.format(s.name), width=s.size[0], height=s.size[1]) for n, s in enumerate(scenes)
    ]
    things = [(n, scene, thing) for n, scene in enumerate(scenes) for thing in scene.things]
    annotations = [
        dict(
            id=number,
            image_id=n,
            category_id=names.index(thing.name) + 1,
            bbox=list(thing.box),
            **mask(thing, scene.size),
        )
        for number, (n, scene, thing) in enumerate(things)
    ]
    return dict(images=images, annotations=annotations, categories=[dict(id=n, name=x) for n, x in enumerate(names, 1)])


def _by_split(scenes):
    return {split: [s for s in scenes if s.split == split] for split in dict.fromkeys(s.split for s in scenes)}


def coco(root, scenes, names):
    for split, split_scenes in _by_split(scenes).items():
        save(root / f'annotations/instances_{split}2017.json', coco_document(split_scenes, names))
    for scene in scenes:
        save(root / f'{scene.split}2017/{scene.name}.png', scene.pixels)


def cvat_brush(root, scenes, names):
    def painted(thing, size):
        flat = thing.pixels(size).ravel('F')
        counts = np.diff([0, *[0][: int(flat[0])], *np.flatnonzero(np.diff(flat)) + 1, flat.size]).tolist()
        return dict(segmentation=dict(counts=counts, size=size[::-1]), iscrowd=1, attributes=dict(occluded=False))

    for split, split_scenes in _by_split(scenes).items():
        save(root / f'annotations/instances_{split.title()}.json', coco_document(split_scenes, names, mask=painted))
    for scene in scenes:
        save(root / f'images/{scene.split.title()}/{scene.name}.png', scene.pixels)


def roboflow_coco(root, scenes, names):
    for split, split_scenes in _by_split(scenes).items():
        document, folder = coco_document(split_scenes, names), root / split.replace('val', 'valid')
        document['categories'] = [dict(each, supercategory=names[0]) for each in document['categories']]
        document['categories'].insert(0, dict(id=0, name=names[0], supercategory='none'))
        save(folder / '_annotations.coco.json', document)
        for scene in split_scenes:
            save(folder / f'{scene.name}.png', scene.pixels)


def yolo_lines(scene, names, polygons):
    lines = []
    for thing in scene.things:
        x, y, w, h = thing.box
        values = thing.outline if polygons else [x + w / 2, y + h / 2, w, h]
        lines.append(
            f'{names.index(thing.name)} ' + ' '.join(f'{v / scene.size[n % 2]:.6f}' for n, v in enumerate(values))
        )
    return '\n'.join(lines) + '\n'


def yolo_boxes(root, scenes, names):
    """As Ultralytics lays it out, with the path of another machine."""
    listed = ''.join(f'  {number}: {json.dumps(name)}\n' for number, name in enumerate(names))
    save(root / 'data.yaml', f'path: /elsewhere/mine\ntrain: images/train\nval: images/val\ntest:\nnames:\n{listed}')
    for scene in scenes:
        save(root / f'images/{scene.split}/{scene.name}.png', scene.pixels)
        save(root / f'labels/{scene.split}/{scene.name}.txt', yolo_lines(scene, names, False))


def yolo_polygons(root, scenes, names):
    """As Roboflow does."""
    paths = 'train: ../train/images\nval: ../valid/images\ntest: ../test/images\n'
    save(root / 'data.yaml', f'{paths}\nnc: {len(names)}\nnames: {json.dumps(names)}\n')
    save(root / 'README.roboflow.txt', 'Exported on a Tuesday')
    for scene in scenes:
        folder = root / scene.split.replace('val', 'valid')
        save(folder / f'images/{scene.name}.png', scene.pixels)
        save(folder / f'labels/{scene.name}.txt', yolo_lines(scene, names, True))


def darknet(root, scenes, names):
    """As CVAT's YOLO 1.1 does, with lists for the splits."""
    save(root / 'obj.names', '\n'.join(names))
    for split, split_scenes in _by_split(scenes).items():
        save(root / f'{split}.txt', ''.join(f'data/obj_data/{scene.name}.png\n' for scene in split_scenes))
    for scene in scenes:
        save(root / f'obj_data/{scene.name}.png', scene.pixels)
        save(root / f'obj_data/{scene.name}.txt', yolo_lines(scene, names, False))


def _voc_images(root, scenes, image_set):
    for split, split_scenes in _by_split(scenes).items():
        save(root / f'ImageSets/{image_set}/{split}.txt', ''.join(f'{scene.name}\n' for scene in split_scenes))
    save(root / f'ImageSets/{image_set}/trainval.txt', ''.join(f'{scene.name}\n' for scene in scenes))
    for scene in scenes:
        save(root / f'JPEGImages/{scene.name}.png', scene.pixels)


def voc_xml(scene):
    text = f'<annotation>\n<size><width>{scene.size[0]}</width><height>{scene.size[1]}</height></size>\n'
    for name, (x, y, w, h) in scene.things:
        corners = f'<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>'
        part = '<part><name>hand</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>4</xmax><ymax>4</ymax></bndbox></part>'
        text += f'<object><name>{name}</name>{part}<difficult>0</difficult><bndbox>{corners}</bndbox></object>\n'
    return text + '</annotation>\n'


def voc_boxes(root, scenes, names):
    _voc_images(root / 'VOCdevkit/VOC2012', scenes, 'Main')
    for scene in scenes:
        save(root / f'VOCdevkit/VOC2012/Annotations/{scene.name}.xml', voc_xml(scene))


def labelmap(names):
    rows = (f'{name}:{",".join(map(str, voc_colour(n)))}::\n' for n, name in enumerate(['background', *names]))
    return '# label:color_rgb:parts:actions\n' + ''.join(rows)


def cvat_masks(root, scenes, names):
    """Colour masks of the classes and of the objects."""
    _voc_images(root, scenes, 'Segmentation')
    save(root / 'labelmap.txt', labelmap(names))
    for scene in scenes:
        save(root / f'SegmentationClass/{scene.name}.png', VOC_PALETTE[scene.classes(names)])
        save(root / f'SegmentationObject/{scene.name}.png', VOC_PALETTE[scene.numbers()])


def labelme_voc(root, scenes, names):
    """What labelme's own converter writes: palettes, arrays and previews."""
    _voc_images(root, scenes, 'Segmentation')
    save(root / 'class_names.txt', '\n'.join(['background', *names]))
    (root / 'SegmentationClassNpy').mkdir()
    for scene in scenes:
        np.save(root / f'SegmentationClassNpy/{scene.name}.npy', scene.classes(names))
        save(root / f'SegmentationClass/{scene.name}.png', with_palette(scene.classes(names)))
        save(root / f'SegmentationClassVisualization/{scene.name}.jpg', scene.pixels)
        save(root / f'SegmentationObject/{scene.name}.png', with_palette(scene.numbers()))


def _labelme_shapes(thing, number, size):
    """In turn: one polygon, two polygons of one group, and a painted mask."""
    x, y, w, h = thing.box
    if number % 3 == 0:
        return [dict(shape_type='polygon', points=np.reshape(thing.outline, (-1, 2)).tolist(), group_id=None)]
    if number % 3 == 1:
        halves = (x, y, x + w // 2, y + h), (x + w // 2, y + h // 2, x + w, y + h)
        return [dict(points=[[a, b], [c, b], [c, d], [a, d]], group_id=number) for a, b, c, d in halves]
    file = io.BytesIO()
    Image.fromarray(thing.pixels(size)[y : y + h, x : x + w].astype(np.uint8)).save(file, 'PNG')
    return [
        dict(
            shape_type='mask', points=[[x, y], [x + w - 1, y + h - 1]], mask=base64.b64encode(file.getvalue()).decode()
        )
    ]


def labelme(root, scenes, names):
    for scene in scenes:
        shapes = [
            dict(shape, label=x.name) for n, x in enumerate(scene.things) for shape in _labelme_shapes(x, n, scene.size)
        ]
        sizes = dict(imageWidth=scene.size[0], imageHeight=scene.size[1])
        save(root / f'{scene.split}/{scene.name}.json', dict(shapes=shapes, imagePath='..\\stale.png', **sizes))
        save(root / f'{scene.split}/{scene.name}.png', scene.pixels)


def index_masks(root, scenes, names):
    save(root / 'classes.txt', '\n'.join(['background', *names]))
    for scene in scenes:
        save(root / f'images/{scene.split}/{scene.name}.png', scene.pixels)
        save(root / f'masks/{scene.split}/{scene.name}.png', scene.classes(names))
        save(root / f'instances/{scene.split}/{scene.name}.png', scene.numbers().astype(np.uint16) * 300)


def roboflow_masks(root, scenes, names):
    rows = ''.join(f'\n{number}, {name}' for number, name in enumerate(['background', *names]))
    for scene in scenes:
        save(root / f'{scene.split}/_classes.csv', f'Pixel Value, Class{rows}')
        save(root / f'{scene.split}/{scene.name}.png', scene.pixels)
        save(root / f'{scene.split}/{scene.name}_mask.png', scene.classes(names))


def ade20k(root, scenes, names):
    rows = ''.join(f'{n}\t0.1\t9\t9\t{name}, another word\n' for n, name in enumerate(['background', *names], 1))
    save(root / 'ADEChallengeData2016/objectInfo150.txt', f'Idx\tRatio\tTrain\tVal\tName\n{rows}')
    for scene in scenes:
        split = dict(train='training', val='validation')[scene.split]
        save(root / f'ADEChallengeData2016/images/{split}/{scene.name}.png', scene.pixels)
        save(root / f'ADEChallengeData2016/annotations/{split}/{scene.name}.png', scene.classes(names) + 1)


def cityscapes(root, scenes, names):
    """It holds only its own classes. The background is road, and the first row is the ego vehicle, which is void."""
    ids = np.array([CITYSCAPES_IDS['road'], *(CITYSCAPES_THINGS[name] for name in names)], np.uint16)
    for scene in scenes:
        labels, stem = ids[scene.classes(names)], f'{scene.split}/town/{scene.name}'
        numbered = np.where(scene.numbers(), labels * 1000 + scene.numbers() - 1, labels).astype(np.uint16)
        labels[-1] = 1
        save(root / f'leftImg8bit/{stem}_leftImg8bit.png', scene.pixels)
        save(root / f'gtFine/{stem}_gtFine_labelIds.png', labels.astype(np.uint8))
        save(root / f'gtFine/{stem}_gtFine_instanceIds.png', numbered)
        save(root / f'gtFine/{stem}_gtFine_color.png', VOC_PALETTE[labels])
        save(root / f'gtFine/{stem}_gtFine_polygons.json', dict(imgHeight=1, objects=[]))


def decode_mask(mask, size):
    """By pycocotools, as mmdet makes it."""
    if isinstance(mask, dict):
        return rle.decode(mask if isinstance(mask['counts'], str) else rle.frPyObjects(mask, *size[::-1])).astype(bool)
    return rle.decode(rle.merge(rle.frPyObjects([list(each) for each in mask], *size[::-1]))).astype(bool)


# Each writer, with the format that must read it.
BOXES = {yolo_boxes: 'YOLO', darknet: 'YOLO', voc_boxes: 'Pascal VOC XML'}
INSTANCES = {
    **dict.fromkeys((coco, cvat_brush, roboflow_coco), 'COCO'),
    yolo_polygons: 'YOLO',
    labelme: 'labelme',
    **dict.fromkeys((cvat_masks, labelme_voc, index_masks, cityscapes), 'instance masks'),
}
SEMANTIC = {
    **dict.fromkeys((cvat_masks, labelme_voc), 'Pascal VOC masks'),
    **dict.fromkeys((index_masks, roboflow_masks), 'masks'),
    ade20k: 'ADE20K',
    cityscapes: 'Cityscapes',
}

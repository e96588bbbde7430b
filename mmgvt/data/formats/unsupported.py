"""Labels in formats that we do not read. They are refused by name, and never taken for an unlabelled folder."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from ..io.folder import Folder
from ..validate.label_files import sample_of

_BYTES_READ = 1 << 16
# A suffix, what the start of such a file holds, and its format.
_FORMATS = (
    ('.xml', rb'<annotations>', "CVAT's own XML"),
    ('.xml', rb'<pt>', "LabelMe's XML"),
    ('.json', rb'"dm_format_version"|"items"\s*:', "Datumaro's JSON"),
    ('.json', rb'"from_name"|"original_width"|"annotation_id"', "Label Studio's JSON"),
    ('.json', rb'"regions"|_via_', "VIA's JSON"),
    ('.json', rb'"coordinates"', "CreateML's JSON or GeoJSON"),
    ('.json', rb'"segments_info"|"panoptic', "COCO's panoptic JSON"),
    ('.json', rb'"classTitle"', "Supervisely's JSON"),
    ('.csv', rb'(?i)xmin|filename|image', 'a CSV table'),
    ('.tfrecord', rb'', 'TFRecord'),
)


def find_unsupported_labels(folder: Folder) -> tuple[Path, str] | None:
    """Returns a label file in an unsupported format, and that format's name. Returns None if there is none."""
    for suffix, pattern, name in _FORMATS:
        for file in sample_of(folder.with_suffix(suffix)):
            with suppress(OSError), open(folder.root / file, 'rb') as stream:
                if re.search(pattern, stream.read(_BYTES_READ)):
                    return file, name
    return None

"""Removes secrets and local paths from files that are made to be shared.

Such a file names a path or a URL only by its last part, such as `swin.pth`. Folders, hosts, passwords and queries are
dropped. The report, published and inherited weights, ONNX metadata and predictions all follow this rule.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, Mapping
from urllib.parse import unquote

_HUB = re.compile(r'hf[-_]hub:[\w.-]+(/[\w.-]+)?(@[\w./-]+)?')
_LOCATION = re.compile(r'://|\\|/.*/|/.*\.[A-Za-z]\w*$|^(~|\.{0,2}/|[A-Za-z]:/)')
_HOME = re.compile(r'~[^/]*|([A-Za-z]:)?/(home|Users)/[^/]+')
_SECRET_KEY = re.compile(r'token$|secret|passw(or)?d|credential|authorization|(api|access|private)[-_]?key', re.I)


def public_name(source: str | os.PathLike) -> str:
    """Returns the last part of a URL, or of a POSIX or Windows path. `hf-hub:OWNER/NAME` is returned whole."""
    text = os.fspath(source)
    if _HUB.fullmatch(text):
        return text
    if '://' in text:
        path = re.split('[?#]', text.partition('://')[2])[0].partition('/')[2]
        name = re.split('[?#;&]', unquote(path))[0].rpartition('/')[2]
        return name if re.search(r'\.[a-z][a-z0-9]*$', name) else 'a URL'  # a name with no suffix may be a token
    path = text.replace('\\', '/').rstrip('/')
    if _HOME.fullmatch(path) or Path(path) == Path(os.path.expanduser('~')):  # its name is the user's
        return '~'
    name = path.rpartition('/')[2]
    return re.sub(r'^[^@]*:[^@]*@|\?.*|[#;].*=.*', '', name) or '.'  # a download's name may keep parts of its URL


def public_credit(credit: str) -> str:
    """Applies `public_name` to the source in a donor's credit, which reads `SOURCE (IDENTITY)`."""
    match = re.fullmatch(r'(.*)( \(\S+ with weights \w+\))', credit)
    return public_name(match[1]) + match[2] if match else public_name(credit)


def public_metadata(value: Any) -> Any:
    """Returns a copy of nested settings without the keys that name a secret, and with only public names of locations.

    Class names are kept as they are, since some look like paths, as Open Images' `/m/01g317` does.
    """
    if isinstance(value, Mapping):
        return {key: _public_entry(key, item) for key, item in value.items() if not _SECRET_KEY.search(str(key))}
    if isinstance(value, (list, tuple)):
        return (tuple if isinstance(value, tuple) else list)(map(public_metadata, value))
    if isinstance(value, os.PathLike) or (isinstance(value, str) and _LOCATION.search(value)):
        return public_name(value)
    return value


def _public_entry(key: object, value: object) -> object:
    if key == 'donor' and isinstance(value, str):
        return public_credit(value)
    return value if key in ('classes', 'architecture') else public_metadata(value)  # loading compares `architecture`

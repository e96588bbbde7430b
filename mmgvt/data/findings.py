"""The problems and notes of a check, grouped by kind."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field
from typing import NamedTuple

_MAX_EXAMPLES = 3
_MAX_DETAIL_LENGTH = 160


class Defect(ValueError):
    """Something is wrong with one object or one file. `what` and `remedy` are the same for all of its kind."""

    def __init__(self, what: str, detail: object = '', remedy: str = '') -> None:
        super().__init__(what, str(detail)[:_MAX_DETAIL_LENGTH], remedy)
        self.what, self.detail, self.remedy = self.args

    def __str__(self) -> str:
        return self.what + (f' ({self.detail})' if self.detail else '') + (f'. {self.remedy}' if self.remedy else '')


@dataclass
class Finding:
    """One kind of problem or note, with how often it was seen and the first few examples."""

    what: str
    remedy: str = ''
    count: int = 0
    examples: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        if not self.examples:
            return f'{self.what} {self.remedy}'.strip()
        more = '; ...' if self.count > len(self.examples) else ''
        return f'{self.what} ({self.count}): {"; ".join(self.examples)}{more}. {self.remedy}'.strip()


class Findings(dict):
    """A mapping from each kind to its `Finding`, in the order in which the kinds were met."""

    def add(self, what: str, location: str = '', detail: object = '', remedy: str = '') -> None:
        """Counts one more finding of the kind `what`. `location` names the file that it is in."""
        finding = self.setdefault(what, Finding(what, remedy))
        finding.count += 1
        if location and len(finding.examples) < _MAX_EXAMPLES:
            finding.examples.append(f'{location}, {str(detail)[:_MAX_DETAIL_LENGTH]}' if detail != '' else location)


class Candidate(NamedTuple):
    """One way to read a folder, as the values of --format, --images and --labels."""

    format: str
    images: list[str]
    labels: list[str]
    summary: str

    def __str__(self) -> str:
        flags = ['--format', self.format]
        for flag, patterns in ('--images', self.images), ('--labels', self.labels):
            flags += [word for x in patterns for word in (flag, f'./{x}' if x.startswith('-') else x)]
        return f'{shlex.join(flags)}  # {self.summary}'

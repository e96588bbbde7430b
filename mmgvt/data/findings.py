"""Problems and notes, grouped by kind."""

from __future__ import annotations

from dataclasses import dataclass, field

_EXAMPLES = 3
_LONGEST_DETAIL = 160


class Defect(ValueError):
    """Something is wrong with one object or one file. `what` and `remedy` are the same for all of its kind."""

    def __init__(self, what: str, detail: object = '', remedy: str = '') -> None:
        super().__init__(what, str(detail)[:_LONGEST_DETAIL], remedy)
        self.what, self.detail, self.remedy = self.args

    def __str__(self) -> str:
        return self.what + (f' ({self.detail})' if self.detail else '') + (f'. {self.remedy}' if self.remedy else '')


@dataclass
class Finding:
    """One kind of problem or note, with how often it was seen and the first few places."""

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
    """`Finding`s by their kind, in the order in which the kinds were met."""

    def add(self, what: str, place: str = '', detail: object = '', remedy: str = '') -> None:
        """Counts one more of the kind `what`."""
        finding = self.setdefault(what, Finding(what, remedy))
        finding.count += 1
        if place and len(finding.examples) < _EXAMPLES:
            finding.examples.append(f'{place}, {str(detail)[:_LONGEST_DETAIL]}' if detail != '' else place)

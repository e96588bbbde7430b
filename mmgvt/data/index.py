"""The result of checking a data folder: its classes, its records by split, and its problems."""

from __future__ import annotations

from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Iterable, Iterator, TypeVar

from .findings import Candidate, Defect, Findings
from .io.model_input import ModelInput
from .io.names import TEST, TRAIN, VAL, printable
from .records import Record

SPLITS = (TRAIN, VAL)  # that a run reads
_CLASSES_SHOWN, _ROWS_SHOWN = 20, 200
_FEW, _FEW_SHARE = 3, 0.1
IMAGE, LABEL, LIST = 'images', 'labels', 'lists'  # the roles of the files that are used
NO_IMAGE, OUTSIDE_IMAGES = 'labels whose image is missing', 'outside --images, or the labels of such images'

RecordType = TypeVar('RecordType', bound=Record)


def are_few(count: int, total: int) -> bool:
    """Returns whether so many faulty things out of `total` are slips, and no sign that all are misread."""
    return count <= max(_FEW, _FEW_SHARE * total) and 2 * count < total


@dataclass
class DatasetIndex(Generic[RecordType]):
    """A folder's records by split. They are safe to train on only if there are no `problems`."""

    root: Path
    task: str = ''
    format: str = ''
    classes: list[str] = field(default_factory=list)
    splits: dict[str, list[RecordType]] = field(default_factory=dict)
    other_tasks: dict[str, str] = field(default_factory=dict)  # that the folder serves too, with their formats
    requested_channels: int | None = None  # by --channels
    model_input: ModelInput = ModelInput()
    has_masks: bool = False  # detection
    category_ids: dict[str, dict[str, object]] = field(default_factory=dict)  # COCO's, by split and class name
    labels: list[int] = field(default_factory=list)  # segmentation: each class's value or colour in the mask files
    is_smoothed: bool = False  # segmentation: the masks are black and white, with greys on the edges
    test_files: set[Path] = field(default_factory=set)  # a problem in one of these does not stop a run
    is_test_damaged: bool = False
    photo_groups: dict[Path, list[int]] = field(default_factory=dict)  # of a hold-out: by equal pixels, and by likeness
    is_format_given: bool = False  # by --format
    roles: dict[Path, str] = field(default_factory=dict)  # of each file: IMAGE, LABEL, LIST, or why it is ignored
    labelled: set[Path] = field(default_factory=set)  # the images that have labels
    lost_classes: set[str] = field(default_factory=set)  # of which something was left out
    read_as_training: dict[Path, str] = field(default_factory=dict)  # with no training split, each image's own split
    candidates: list[Candidate] = field(default_factory=list)  # the ways to read a folder that is in doubt
    unmatched_lists: set[Path] = field(default_factory=set)  # of held-out images, of which none was found
    has_class_names: bool = True  # and not only numbers
    has_doubts: bool = False
    _problems: Findings = field(default_factory=Findings)
    _notes: Findings = field(default_factory=Findings)

    @property
    def channels(self) -> int:
        return self.model_input.channels

    @property
    def is_held_out(self) -> bool:
        """Whether the validation split was taken from the training images."""
        return bool(self.photo_groups)

    @property
    def is_rgb(self) -> bool:
        """Whether the images are 8-bit colour, which the toolboxes' augmentations take."""
        return self.model_input == ModelInput()

    @property
    def problems(self) -> list[str]:
        """The faults that would make a run wrong, with one line for each kind."""
        return [printable(str(problem)) for problem in self._problems.values()]

    @property
    def notes(self) -> list[str]:
        """What was mended, left out or changed, with one line for each kind."""
        return [printable(str(note)) for note in self._notes.values()]

    def problem(self, what: str, file: Path | None = None, detail: object = '', remedy: str = '') -> None:
        """Records a fault that would make a run wrong. `what` names its kind, and no file."""
        if file in self.test_files:
            self.is_test_damaged = True
            self.note(f'In the test split: {what}', file, detail, remedy)
        else:
            self._problems.add(what, self.relative(file) if file else '', detail, remedy)

    def doubt(self, what: str, file: Path | None = None, detail: object = '', remedy: str = '') -> None:
        """Records a problem that --format, --images and --labels may settle."""
        self.has_doubts |= file not in self.test_files
        self.problem(what, file, detail, remedy)

    def offer(self, candidates: list[Candidate]) -> None:
        """Adds the flags of each way to read the folder to the last problem."""
        self.candidates = candidates
        if candidates:
            last = list(self._problems.values())[-1]
            lines = ''.join(f'\n  {candidate}' for candidate in candidates)
            last.remedy = f'{last.remedy} To say what is where, pass the flags of one of these lines:{lines}'.strip()

    def assign(self, role: str, files: Iterable[Path]) -> None:
        """Records what the files are used as, or why they are ignored."""
        self.roles.update(dict.fromkeys(files, role))

    def account(self) -> dict[str, list[Path]]:
        """Returns all files by their role: 'images', 'labels', 'lists', and then each reason for ignoring some."""
        files: dict[str, list[Path]] = defaultdict(list, {IMAGE: [], LABEL: [], LIST: []})
        for file, role in self.roles.items():
            files[role].append(file)
        return dict(files)

    def add_defect(self, defect: Defect, file: Path) -> None:
        self.problem(defect.what, file, defect.detail, defect.remedy)

    @contextmanager
    def reading(self, file: Path) -> Iterator[Path]:
        """Yields a file's full path. A `Defect` in the block ends the block, and becomes a problem of that file."""
        try:
            yield self.root / file
        except Defect as defect:
            self.add_defect(defect, file)

    def note(self, what: str, file: Path | None = None, detail: object = '', remedy: str = '') -> None:
        """Records something that the user should know."""
        self._notes.add(what, self.relative(file) if file else '', detail, remedy)

    def note_unseen_classes(self, reason: str) -> None:
        if unseen := [name for name, count in self.counts(TRAIN).items() if not count]:
            self.note(f'{len(unseen)} classes {reason}, and cannot be learned: {unseen[:8]}')

    def add_dropped(self, dropped: Findings, total: int, things: str) -> None:
        """Records what was `dropped` out of `total`: a note for a few, and a problem for more, which are misread."""
        count = sum(finding.count for finding in dropped.values())
        is_few = are_few(count, total)
        for finding in dropped.values():
            finding.what += ', and are left out' if is_few else f', and {count} of {total} {things} are unusable'
            (self._notes if is_few else self._problems)[finding.what] = finding

    def relative(self, path: Path) -> str:
        """Returns a file's path from the data folder, with forward slashes. A file elsewhere keeps its whole path."""
        return (
            path.relative_to(self.root) if path.parts[: len(self.root.parts)] == self.root.parts else path
        ).as_posix()

    def counts(self, split: str) -> dict[str, int]:
        """Counts each class's usable objects; or for masks and class folders, the images that show it."""
        seen = Counter(label for record in self.splits.get(split, []) for label in record.usable_labels())
        return {name: seen[label] for label, name in enumerate(self.classes)}

    def _shown_splits(self) -> list[str]:
        return [*SPLITS, *([TEST] if self.splits.get(TEST) else [])]

    def to_dict(self) -> dict[str, Any]:
        """Returns what `mmgvt check --json` prints."""
        splits = {x: dict(images=len(self.splits.get(x, [])), objects=self.counts(x)) for x in self._shown_splits()}
        summary = dict(task=self.task, layout=self.format, other_tasks=self.other_tasks, classes=self.classes)
        files = {role: len(files) for role, files in self.account().items()}
        found = dict(files=files, notes=self.notes, problems=self.problems)
        candidates = [candidate._asdict() for candidate in self.candidates]
        return dict(summary, channels=self.channels, splits=splits, **found, candidates=candidates)

    def _account_lines(self) -> list[str]:
        lines = [f'{len(self.roles)} files:']
        for role, files in ((role, files) for role, files in self.account().items() if files):
            examples = files[0].as_posix() + ', ...' * (len(files) > 1)
            lines.append(f'{len(files):>9}  {"ignored: " * (role not in (IMAGE, LABEL, LIST))}{role} ({examples})')
        return lines

    def _table(self) -> list[str]:
        counts = {split: self.counts(split) for split in self._shown_splits()}
        rows = [['objects' if self.task == 'detection' else 'images', *counts]]
        rows += [[name, *(str(each[name]) for each in counts.values())] for name in self.classes[:_ROWS_SHOWN]]
        lines = [''.join(f'{cell:>9}' for cell in cells) + f'  {name}' for name, *cells in rows]
        return lines + (['  ... --json lists every class'] if len(self.classes) > _ROWS_SHOWN else [])

    def report(self) -> str:
        """Returns what `mmgvt check` prints."""
        sizes = ', '.join(f'{len(self.splits.get(split, []))} {split}' for split in self._shown_splits())
        names = ', '.join(self.classes[:_CLASSES_SHOWN]) + (', ...' if len(self.classes) > _CLASSES_SHOWN else '')
        lines = [
            f'{self.root}: {self.task} data; {sizes} images; {self.channels} channel(s); format: {self.format}',
            *(f'It also serves {task} ({name}): the config decides.' for task, name in self.other_tasks.items()),
            *([f'{len(self.classes)} classes: {names}', *self._table()] if self.classes else []),
            *self._account_lines(),
            *(f'NOTE {note}' for note in self.notes),
            *(f'PROBLEM {problem}' for problem in self.problems),
            f'{len(self.problems)} kind(s) of problem found.' if self.problems else 'No problems found.',
        ]
        return printable('\n'.join(lines))

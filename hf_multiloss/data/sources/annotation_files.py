"""Finds the annotation files of a folder, and the split that each stands for."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from string import digits
from typing import NamedTuple, Self, cast

from hf_multiloss.common.errors import InputError, listing
from hf_multiloss.common.folders import user_path, walk
from hf_multiloss.common.run_files import LOGS, METRICS
from hf_multiloss.data.images import IMAGE_SUFFIXES
from hf_multiloss.data.layouts.detect import READERS, Parsed, is_annotation_text, read_rarer_rows, read_rows
from hf_multiloss.data.layouts.unnamed_texts import may_be_captions, says_captions, says_guesses
from hf_multiloss.data.layouts.vqa import partner_of
from hf_multiloss.data.options import DataOptions
from hf_multiloss.data.rows import NoAnswersError, NoColumnError, NotAnnotationsError, NoTextsError, Row
from hf_multiloss.data.sources.image_index import ImageIndex
from hf_multiloss.data.splits import split_called, split_mentioned

# COCO's other annotations hold no captions, and take gigabytes to parse.
_OTHER_COCO_FILES = ("instances_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
OUTPUTS = {LOGS, METRICS, "model.safetensors", "audit.html", "ablation_run.json"}
ROWS_TRIED = 50
_SHARD = re.compile(r"\d+-of-\d+[^/\\]*$")


class Annotations(NamedTuple):
    file: Path
    home: Path  # Where the search for its images starts.
    split: str | None  # From the names of the file and its folders.
    rows: list[Row]
    layout: str = ""  # In words.

    @classmethod
    def of(cls, file: Path, source: Path, parsed: Parsed) -> Self:
        return cls(file, file.parent, split_of(file, source), cast(list[Row], parsed.rows), parsed.layout)


def read_annotation_file(file: Path, options: DataOptions) -> list[Annotations]:
    try:
        parsed = read_rows(file, options)
    except NotAnnotationsError as error:
        parsed = _read_rarer(file, options, error)
    return [Annotations.of(file, file, parsed)]


class FolderSearch:
    """The annotation files that make up a folder.

    Those in the usual layouts come first. A file in a rarer one may have another purpose, so it counts only
    for a split that those lack.
    """

    def __init__(self, folder: Path, options: DataOptions) -> None:
        self._folder, self._options = folder, options
        self._found: list[Annotations] = []
        self._passed_over: dict[Path, NotAnnotationsError] = {}
        self._plain_texts: list[Path] = []
        self._images = ImageIndex(user_path(options.image_folder) if options.image_folder else folder)

    def usual(self) -> list[Annotations]:
        """Empty if no file is in a usual layout."""
        other_halves = set()
        for file in candidates(self._folder, tuple(READERS)):
            if file.suffix.lower() == ".txt" and not is_annotation_text(file, self._options):
                self._plain_texts.append(file)
            elif file not in other_halves:
                try:
                    self._found.append(Annotations.of(file, self._folder, read_rows(file, self._options)))
                except NotAnnotationsError as error:
                    self._passed_over[file] = error
                    continue
                if any(row.questions for row in self._found[-1].rows[:1]):
                    other_halves.add(partner_of(file))
        if self._found:
            held = _splits_in(self._found)
            seen = [*self._passed_over, *self._plain_texts]
            self._add_rarer(one for one in seen if split_of(one, self._folder) not in (None, *held))
        return self._checked()

    def rarer(self) -> list[Annotations]:
        """Once `usual` has found none."""
        seen = [*self._passed_over, *self._plain_texts]
        deeper = (one for one in data_files(self._folder, tuple(READERS)) if _is_promising(one))
        self._add_rarer(dict.fromkeys([*seen, *deeper]))
        return self._checked()

    def refusal(self, unread: Sequence[Path], has_classes: bool) -> InputError:
        """`unread` are the files that could hold texts."""
        message = (
            f"{self._folder}: no captions or questions found. Add a metadata.csv with the columns file_name "
            "and caption (or question and answer) or a .txt file beside each image, or give a Karpathy, COCO "
            "or VQA JSON file."
        )
        reasons: list[object] = list(self._passed_over.values())
        reasons += [f"{file}: in no known layout." for file in unread if file not in self._passed_over]
        if len(reasons) == 1 and self._passed_over:
            message = str(reasons[0])
        elif reasons:
            message = f"{message} Passed over:\n{listing(reasons)}"
        way_out = " If the names of the folders are the captions, move what could hold texts out of this one."
        return InputError(message + way_out * has_classes)

    @property
    def has_tables(self) -> bool:
        """Whose columns need naming."""
        return any(isinstance(reason, NoColumnError) for reason in self._passed_over.values())

    def _add_rarer(self, files: Iterable[Path]) -> None:
        found, doubted = {}, []
        for file in (one for one in files if not says_guesses(one.stem)):
            try:
                parsed = _read_rarer(file, self._options, self._passed_over.get(file))
            except NotAnnotationsError as error:
                if file in self._passed_over or (says_captions(file.stem) and not self._found):
                    self._passed_over[file] = error
                continue
            except InputError:
                if file in self._passed_over or (says_captions(file.stem) and not self._found):
                    raise
                continue
            if not parsed.has_unnamed_texts or self._are_captions(file, cast(list[Row], parsed.rows)):
                found[file] = parsed
            else:
                doubted.append(file)
        named = {split_of(file, self._folder) for file in found if says_captions(file.stem)}
        for file, parsed in found.items():
            if parsed.has_unnamed_texts and not says_captions(file.stem):
                if named and split_of(file, self._folder) in (None, *named):
                    continue
                sample = next((text for row in parsed.rows for text in row.captions or ()), "")
                warnings.warn(f'{file}: its texts, such as "{sample!s:.60}", are the captions.', stacklevel=2)
            self._passed_over.pop(file, None)
            self._found.append(Annotations.of(file, self._folder, parsed))
        for file in doubted if self._found else ():
            if split_of(file, self._folder) not in (None, *_splits_in(self._found)):
                warnings.warn(f"{file}: not used, since its texts do not read as captions.", stacklevel=2)

    def _are_captions(self, file: Path, rows: list[Row]) -> bool:
        sample = rows[:: len(rows) // ROWS_TRIED + 1]
        if not may_be_captions(file.stem, [text for row in sample for text in row.captions or ()]):
            return False
        names = {row.image for row in sample}
        unclear = {name for name in names if not name.lower().endswith(IMAGE_SUFFIXES)}
        return says_captions(file.stem) or len(unclear - self._images.find(unclear).keys()) < len(names) / 2

    def _checked(self) -> list[Annotations]:
        if self._found:
            _refuse_lost_parts(self._folder, self._found, self._passed_over)
            _refuse_rivals(self._folder, self._found)
            _refuse_mixed_tasks(self._folder, self._found)
        return self._found


def _read_rarer(file: Path, options: DataOptions, reason: NotAnnotationsError | None) -> Parsed:
    """If that fails too, the message is the one that says more."""
    try:
        return read_rarer_rows(file, options, reason)
    except NotAnnotationsError as error:
        is_table = isinstance(error, NoColumnError) and file.suffix.lower() != ".txt"
        raise (error if is_table and not isinstance(reason, NoTextsError) else reason or error) from None


def _is_promising(file: Path) -> bool:
    """A file's name, wherever it lies. One image's text, such as `test_0001.txt`, is not."""
    is_part = split_mentioned(file.stem) and not re.search(r"\d", file.stem)
    return bool(is_part) or says_captions(file.stem) or file.stem.lower() in ("annotation", "annotations")


def data_files(top: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """Those anywhere under `top`, but for what our own runs and audits have written there."""
    ours: list[Path] = []
    for folder, names in walk(top):
        if folder != top and not OUTPUTS.isdisjoint(names):
            ours.append(folder)
        if not any(map(folder.is_relative_to, ours)):
            yield from (folder / name for name in names if name.lower().endswith(suffixes))


def is_annotation_folder(folder: Path) -> bool:
    names = "annotations?|anns?|captions?|questions|labels?|metadata|flickr8k_text"
    return re.fullmatch(names, folder.name.lower()) is not None


def is_searched(folder: Path) -> bool:
    """Whether a file of any name in this part of a dataset is taken for its annotations."""
    return is_annotation_folder(folder) or split_called(folder.name.rstrip(digits)) is not None


def dataset_root(source: Path) -> Path:
    """The same folder whether the user names the dataset, one of its parts or an annotation file."""
    folder = source if source.is_dir() else source.parent
    return folder.parent if is_annotation_folder(folder) or split_called(folder.name) else folder


def candidates(source: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """The file `source`, or those of the folder that lie where annotations are kept."""
    if not source.is_dir() and source.name.lower().endswith(suffixes):
        yield source
    for folder, names in walk(source):
        # Elsewhere only metadata counts: a run's predictions, kept beside the data, look like captions.
        any_name = folder == source or is_searched(folder)
        images = (name for name in names if name.lower().endswith(IMAGE_SUFFIXES))
        sidecars = {f"{stem}.txt" for name in images if any_name for stem in (name, name.rpartition(".")[0])}
        for name in names:
            if name.lower().endswith(suffixes) and not (
                name.startswith(_OTHER_COCO_FILES) or name in sidecars
            ):
                file = folder / name
                if (
                    any_name
                    or _is_metadata(file)
                    or (folder == source / "data" and file.suffix == ".parquet")
                ):
                    yield file


def split_of(file: Path, source: Path) -> str | None:
    """The split that the file's name mentions, or else that of its nearest folder inside `source`."""
    names = file.relative_to(source).parts or [file.name]
    return next(filter(None, map(split_mentioned, reversed(names))), None)


def _is_metadata(file: Path) -> bool:
    return file.stem.lower() == "metadata" and file.suffix.lower() != ".json"


def _splits_in(found: list[Annotations]) -> set[str | None]:
    return set(map(split_called, {row.split or part.split or "train" for part in found for row in part.rows}))


def _refuse_lost_parts(
    folder: Path, found: list[Annotations], passed_over: dict[Path, NotAnnotationsError]
) -> None:
    """A file may be passed over unless its name promises a part of the data that no other file gives."""
    homes = {part.file.parent for part in found}
    splits = _splits_in(found) if passed_over else set()
    for file, reason in passed_over.items():
        split = split_of(file, folder) or ("train" if "caption" in file.name.lower() else None)
        promised = (split and split not in splits) or (_is_metadata(file) and file.parent not in homes)
        if isinstance(reason, NoAnswersError) and (split == "test" or not promised):
            warnings.warn(f"{file}: not used, since its questions have no answers.", stacklevel=2)
        elif isinstance(reason, NoTextsError) and split == "test" and promised:
            warnings.warn(f"The test split has no texts, and is not used. {reason}", stacklevel=2)
        elif promised:
            raise InputError(f"{reason} To do without this file, move it out of {folder}.")


def _refuse_rivals(folder: Path, found: list[Annotations]) -> None:
    """Files add up if each has a split of its own, or if they are alike and each has a folder of its own."""
    # The shards of one table, such as train-00000-of-00002.parquet, count as one file.
    found = list({_SHARD.sub("", str(annotations.file)): annotations for annotations in found}.values())
    splits = {annotations.split for annotations in found}
    are_alike = len({one.file.name for one in found}) == 1
    homes = {one.file.parent for one in found if _is_metadata(one.file) or are_alike}
    own_folders = len(homes) == len(found) and all(homes.isdisjoint(home.parents) for home in homes)
    if (None in splits and len(splits) > 1) or not (len(splits) == len(found) or own_folders):
        raise InputError(
            f"{folder}: more than one file could hold the annotations:\n"
            f"{listing(annotations.file for annotations in found)}\n"
            "Give the one you mean in place of the folder, or keep one per split, named train, val or test."
        )


def _refuse_mixed_tasks(folder: Path, found: list[Annotations]) -> None:
    """Every record of a dataset has the same keys."""
    file_with = {_texts_of(row): part.file for part in found for row in part.rows[:1]}
    if len(file_with) > 1:
        raise InputError(
            f"{folder}: its files hold different kinds of text:\n"
            f"{listing(f'{file}: {texts}' for texts, file in file_with.items())}\n"
            "Give them the same columns, or give the one you mean in place of the folder."
        )


def _texts_of(row: Row) -> str:
    texts = {"captions": row.captions, "questions": row.questions}
    return " and ".join(name for name, value in texts.items() if value is not None)

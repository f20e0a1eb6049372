"""Folders without an annotation file: a text file for each image, or a folder for each class."""

import os
import re
import warnings
from collections import defaultdict
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path

from hf_multiloss.common.errors import InputError, listing
from hf_multiloss.common.folders import files_under
from hf_multiloss.data.cells import as_category, one_spelling
from hf_multiloss.data.formats.text import decode, first_lines, read_bytes, text_lines
from hf_multiloss.data.images import IMAGE_SUFFIXES
from hf_multiloss.data.layouts.detect import READERS
from hf_multiloss.data.layouts.unnamed_texts import may_be_captions, says_captions
from hf_multiloss.data.rows import NO_CAPTION_FILE, Row
from hf_multiloss.data.sources.annotation_files import ROWS_TRIED, Annotations, data_files
from hf_multiloss.data.sources.image_index import ImageIndex
from hf_multiloss.data.splits import split_called

SIDECAR_SUFFIXES = (".txt", ".caption")
COULD_HOLD_TEXTS = (
    *READERS,
    *(".arrow", ".bz2", ".caption", ".db", ".docx", ".feather", ".gz", ".h5", ".hdf5", ".json5", ".mat"),
    *(".numbers", ".pickle", ".pkl", ".sqlite", ".xml", ".xmp", ".xz", ".yaml", ".yml", ".zip", ".zst"),
    *(".dat", ".lst", ".npy", ".psv", ".pt", ".rtf", ".tab", ".text", ".toml"),
)
LONGEST_NOTE = 2**16
_BOX = re.compile(r"\d+( +-?[\d.e-]+){4,}")  # as YOLO has them beside each image
_NOTES = re.compile(
    r"readme|licen[sc]e|copying|citation|changelog|thumbs\.db|dataset_infos?\.", re.IGNORECASE
)


class PlainFolder:
    """Each layout gives nothing if the folder is not in it."""

    def __init__(self, top: Path) -> None:
        self._top, self._images = top, files_under(top, IMAGE_SUFFIXES)

    def sidecars(self) -> list[Annotations]:
        """Those of "a.jpg" are "a.txt", "a.jpg.txt" and "a.caption"."""
        files, by_stem = files_under(self._top, SIDECAR_SUFFIXES), defaultdict(list)
        for file in files:
            by_stem[file.with_suffix("")].append(file)
        texts = {one: [*by_stem.get(one, ()), *by_stem.get(one.with_suffix(""), ())] for one in self._images}
        sample = [
            line for own in islice(filter(None, texts.values()), ROWS_TRIED) for line in _start_of(own[0])
        ]
        if sample and all(map(_BOX.fullmatch, sample)):
            return []
        return self._from_text_files("a text file beside each image", texts, files)

    def mirrored_texts(self) -> list[Annotations]:
        """Such as `text/birds/1.txt` for `images/birds/1.jpg`."""
        files = {str(file.with_suffix("")): file for file in data_files(self._top, SIDECAR_SUFFIXES)}
        trees: dict[Path, dict[Path, list[Path]]] = defaultdict(lambda: defaultdict(list))
        index, by_folder = (
            ImageIndex(self._top),
            groupby(files, lambda one: files[one].relative_to(self._top).parts[0]),
        )
        for name, images in (one for _, names in by_folder for one in index.find(names).items()):
            if len(images) == 1:
                image, text = Path(images[0]), files[name]
                own = [
                    one for one in text.relative_to(self._top).parent.parts if one not in image.parent.parts
                ]
                trees[Path(*own)][image].append(text)
        trees = {name: tree for name, tree in trees.items() if _hold_captions(name, tree)}
        texts = {
            image: [text for tree in trees.values() for text in tree.get(image, ())] for image in self._images
        }
        if rivals := next((own for own in texts.values() if own[1:]), None):
            raise InputError(
                f"{self._top}: one image's captions could be in any of:\n{listing(rivals)}\nKeep one."
            )
        if sum(map(bool, texts.values())) <= len(texts) / 2:
            return []
        return self._from_text_files(
            "a text file for each image, in a folder apart", texts, list(files.values())
        )

    def unread_files(self) -> list[Path]:
        """Those that could hold the images' texts."""
        files = (one for one in data_files(self._top, ("",)) if not _NOTES.match(one.name))
        return [
            one for one in files if one.suffix.lower() not in IMAGE_SUFFIXES and self._could_hold_texts(one)
        ]

    @cached_property
    def _stems(self) -> set[str]:
        return {image.name.partition(".")[0] for image in self._images}

    @property
    def has_classes(self) -> bool:
        return len({image.parent for image in self._images}) > 1

    def _could_hold_texts(self, file: Path) -> bool:
        if file.suffix.lower() in COULD_HOLD_TEXTS and file.name.partition(".")[0] in self._stems:
            return True
        if says_captions(file.name) or file.stem.lower() in ("annotation", "annotations", "metadata"):
            return True
        if file.suffix.lower() not in (".txt", ".json", ".yaml", ".yml"):
            return file.suffix.lower() in COULD_HOLD_TEXTS
        # Notes, settings or a list of the classes name no image, and have no entry for each.
        content = read_bytes(file, LONGEST_NOTE + 1)
        lines = {line.strip().casefold() for line in content.decode(errors="replace").splitlines()} - {""}
        if lines <= {
            name.casefold() for one in self._images for name in one.relative_to(self._top).parts[:-1]
        }:
            return False
        entries = max(len(content.strip().splitlines()), content.count(b'",') + 1)
        names_one = any(os.fsencode(one.stem) in content for one in self._images[:ROWS_TRIED])
        return names_one or entries >= len(self._images) or len(content) > LONGEST_NOTE or b"\0" in content

    def classes(self) -> list[Annotations]:
        folders = {
            image: [name for name in image.relative_to(self._top).parts[:-1] if not split_called(name)]
            for image in self._images
        }
        # The classes are at the first depth where the folders differ: Images/cat/ and Images/dog/.
        for depth in range(max(map(len, folders.values()), default=0)):
            labels = {
                image: as_category(names[depth]) for image, names in folders.items() if len(names) > depth
            }
            if len(set(labels.values())) > 1:
                break
        else:
            return []
        spelling = one_spelling(labels.values())
        labels = {image: spelling.get(label, label) for image, label in labels.items()}
        warnings.warn(
            f"{self._top}: no annotation file, so the names of its {len(set(labels.values())):,} folders, "
            f'such as "{min(labels.values())}", are the labels and the captions.',
            stacklevel=2,
        )
        rows = []
        for image in self._images:
            fault = None if (label := labels.get(image, "")) else "the image is in no class's folder"
            rows.append(Row(str(image), self._name(image), [label], label=label, fault=fault))
        return [
            Annotations(
                self._top, self._top, None, rows, "a folder for each class, whose name is the caption"
            )
        ]

    def _from_text_files(
        self, layout: str, texts: dict[Path, list[Path]], files: list[Path]
    ) -> list[Annotations]:
        if not any(texts.values()):
            return []
        rows = [row for image, own in texts.items() for row in self._rows(image, own)]
        if strays := sorted(set(files).difference(*texts.values())):
            warnings.warn(
                f"{self._top}: {len(strays):,} text file(s), such as {strays[0]}, have no image and are "
                "not used.",
                stacklevel=2,
            )
        return [Annotations(self._top, self._top, None, rows, layout)]

    def _rows(self, image: Path, files: list[Path]) -> list[Row]:
        name, rows = self._name(image), []
        for file in files:
            try:
                rows.append(Row(str(file), name, text_lines(decode(read_bytes(file), file))))
            except InputError as error:
                rows.append(Row(str(file), name, [], fault=str(error).removeprefix(f"{file}: ")))
        rows = [row for row in rows if not row.is_blank()] or rows[:1]
        return rows or [Row(str(image), name, [], fault=f'{NO_CAPTION_FILE} "{image.stem}.txt" beside it')]

    def _name(self, image: Path) -> str:
        return image.relative_to(self._top).as_posix()


def _start_of(file: Path) -> list[str]:
    try:
        return first_lines(file)
    except InputError:  # its row will say so
        return []


def _hold_captions(tree: Path, texts: dict[Path, list[Path]]) -> bool:
    files = [own[0] for own in texts.values()]
    sample = files[:: len(files) // ROWS_TRIED + 1]
    return may_be_captions("".join(tree.parts[:1]), [line for file in sample for line in _start_of(file)])

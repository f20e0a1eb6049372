"""Finds the images that names mean, where those are ids, numbers, or paths on another machine."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote, urlsplit

from hf_multiloss.common.folders import walk
from hf_multiloss.data.images import IMAGE_SUFFIXES
from hf_multiloss.data.splits import SPLITS, split_mentioned

Folders = tuple[str, ...]
File = tuple[Folders, str]  # from the top


class ImageIndex:
    """The images under one folder, which is read when they are first asked for."""

    def __init__(self, top: Path) -> None:
        self.top = top

    def find(self, names: Iterable[str], split: str | None = None) -> dict[str, list[str]]:
        """The paths that fit each name best: by its last part, then by its folders, then by the split."""
        fits = {}
        # A split that has a folder of its own borrows no other split's images.
        allowed = (split, None) if split and split in self._split_of.values() else (None, *SPLITS)
        best_of_name: dict[Folders, int] = defaultdict(int)
        best_of_file: dict[Folders, int] = defaultdict(int)
        for name in names:
            *parents, last = _parts(name)
            folders = tuple(parents)
            files = [
                (_shared_end(folders, file[0]), file)
                for file in self._called(last)
                if self._split_of[file[0]] in allowed
            ]
            fits[name] = folders, files
            for depth, (home, _) in files:
                best_of_name[folders] = max(best_of_name[folders], depth)
                best_of_file[home] = max(best_of_file[home], depth)
        found = {}
        for name, (folders, files) in fits.items():
            # Where other names show which folder is which, a missing image gets no namesake from another.
            kept = [one for depth, one in files if depth == best_of_name[folders] == best_of_file[one[0]]]
            if split and kept[1:]:
                kept = [one for one in kept if self._split_of[one[0]] == split] or kept
            if kept:
                found[name] = [str(self.top.joinpath(*home, file)) for home, file in kept]
        return found

    def _called(self, last: str) -> list[File]:
        files = self._by_name.get(last) or self._by_name.get(last.removesuffix(".0"), [])
        if files or not re.fullmatch(r"[0-9]+(\.0)?", last):
            return files
        return self._by_number.get(last.removesuffix(".0").lstrip("0"), [])

    @cached_property
    def _listing(self) -> dict[Folders, list[str]]:
        return {folder.relative_to(self.top).parts: names for folder, names in walk(self.top)}

    @cached_property
    def _split_of(self) -> dict[Folders, str | None]:
        return {home: split_mentioned("/".join(home)) for home in self._listing}

    @property
    def _files(self) -> Iterator[File]:
        for home, names in self._listing.items():
            yield from ((home, name) for name in names if name.lower().endswith(IMAGE_SUFFIXES))

    @cached_property
    def _by_name(self) -> dict[str, list[File]]:
        found = defaultdict(list)
        for file in self._files:
            name = unicodedata.normalize("NFC", file[1])
            found[name].append(file)
            found[name.rpartition(".")[0]].append(file)
        return found

    @cached_property
    def _by_number(self) -> dict[str, list[File]]:
        """Of each series that is padded with zeros, such as `COCO_val2014_000000000042.jpg`."""
        series = defaultdict(list)
        for file in self._files:
            stem = file[1].rpartition(".")[0]
            start = stem.rstrip("0123456789")
            series[start, len(stem)].append((stem[len(start) :], file))
        found = defaultdict(list)
        for members in series.values():
            if any(len(digits) > 1 and digits[0] == "0" for digits, _ in members):
                for digits, file in members:
                    found[digits.lstrip("0")].append(file)
        return found


def _parts(name: str) -> list[str]:
    if re.match(r"[a-z0-9]+://[^\[\]]*$", name):
        name = unquote(urlsplit(name).path)
    return re.split(r"[/\\]", unicodedata.normalize("NFC", name))


def _shared_end(one: Folders, other: Folders) -> int:
    pairs = zip(reversed(one), reversed(other), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == unicodedata.normalize("NFC", pair[1]), pairs))

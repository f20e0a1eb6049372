"""Finds the images that names mean, where those are ids, numbers, or paths on another machine."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from hf_multiloss.common.folders import walk
from hf_multiloss.data.images import IMAGE_SUFFIXES
from hf_multiloss.data.splits import SPLITS, split_called, split_mentioned

Folders = tuple[str, ...]
File = tuple[Folders, str]  # from the top


class ImageIndex:
    """The images under one folder, which is read when they are first asked for."""

    def __init__(self, top: Path) -> None:
        self.top = top
        self._by_end: dict[tuple[str, tuple], dict[Folders, list[File]]] = {}

    def find(self, names: Iterable[str], split: str | None = None) -> dict[str, list[str]]:
        """The paths that fit each name best, by its last part and then by its folders. Two at most."""
        fits = {name: self._best(_parts(name), split) for name in names}
        best_of_name, best_of_file = Counter[Folders](), Counter[Folders]()
        for folders, depth, files in fits.values():
            best_of_name[folders] = max(best_of_name[folders], depth)
            for home, _ in files:
                best_of_file[home] = max(best_of_file[home], depth)
        found, askers = {}, defaultdict(set)
        for name, (folders, depth, files) in fits.items():
            if not depth and folders and not _is_from_elsewhere(name):
                files = [one for one in files if not one[0] or _may_be_one(folders[-1], one[0][-1])]
            # Where other names show which folder is which, a missing image gets no namesake from another.
            if kept := [one for one in files if depth == best_of_name[folders] == best_of_file[one[0]]]:
                found[name] = [os.sep.join([str(self.top), *home, file]) for home, file in kept]  # noqa: PTH118
                askers[found[name][0]].add(folders)
        # Names from two folders are two images, and one file cannot be both.
        return {name: paths for name, paths in found.items() if len(askers[paths[0]] - {()}) < 2}

    def _best(self, parts: list[str], split: str | None) -> tuple[Folders, int, list[File]]:
        """The name's folders, how many of them the best files share, and those files."""
        folders, last = tuple(parts[:-1]), parts[-1]
        stated = next(filter(None, map(split_called, reversed(folders))), None)
        # A split that is named in the path, or has a folder of its own, borrows no other split's images.
        own = stated or (split if split in self._splits else None)
        allowed = (own, None) if own else (None, *SPLITS)
        if not (files := self._called(last)):
            return folders, 0, []
        if (by_end := self._by_end.get((last, allowed))) is None:
            by_end = defaultdict(list)
            for file in (one for one in files if self._split_of[one[0]] in allowed):
                home = tuple(unicodedata.normalize("NFC", part) for part in file[0])
                for depth in range(len(home) + 1):
                    by_end[home[len(home) - depth :]].append(file)
            for end, fitting in by_end.items():
                by_end[end] = ([one for one in fitting if own and self._split_of[one[0]] == own] or fitting)[
                    :2
                ]
            if files[1:]:  # such as the 0.png of every study
                self._by_end[last, allowed] = by_end
        depth = next((n for n in range(len(folders), 0, -1) if folders[-n:] in by_end), 0)
        return folders, depth, by_end.get(folders[len(folders) - depth :], [])

    def _called(self, last: str) -> list[File]:
        if files := self._by_name.get(last):
            return files
        # A pass through pandas can turn 25 into 25.0.
        number = re.fullmatch(r"([0-9]+)(\.0)?|(0[0-9]+)\.[a-z]+", last)
        digits = number and (number[1] or number[3])
        if not (number and digits):
            return []
        files = self._by_name.get(digits) or self._by_number.get(digits.lstrip("0"), [])
        return [one for one in files if one[1].endswith(last)] if number[3] else files

    @cached_property
    def _splits(self) -> set[str | None]:
        return set(self._split_of.values())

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


def _is_from_elsewhere(name: str) -> bool:
    return bool(re.match(r"[/\\~]|[A-Za-z0-9]+:", name))


def _may_be_one(folder: str, other: str) -> bool:
    """A folder "train" may have become "train_images" or "imgs", but "dogs" has not become "cats"."""
    one, other = folder.lower(), other.lower()
    return one in other or other in one or bool(re.search("image|img|photo|pic|jpe?g|png|data", one + other))


def _parts(name: str) -> list[str]:
    if address := re.match(r"[a-z0-9]+://([^?#]*)", name):
        name = unquote(address[1])
    return re.split(r"[/\\]", unicodedata.normalize("NFC", name))

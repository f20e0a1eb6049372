"""Walks a folder as a person sees it: in order, through links, without hidden files."""

import os
from collections.abc import Iterator
from pathlib import Path


def walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yields `top` and every folder under it, each with the names of its files."""
    for place, folders, files in os.walk(top, followlinks=True):
        folder = Path(place)
        folders[:] = sorted(name for name in folders if _is_visible(name) and not _is_loop(folder / name))
        yield folder, sorted(filter(_is_visible, files))


def files_under(top: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return list(map(Path, names_under(top, suffixes)))


def names_under(top: Path, suffixes: tuple[str, ...]) -> list[str]:
    """The same as texts, which is several times as fast."""
    starts = ((str(folder / "_")[:-1], names) for folder, names in walk(top))
    found = (start + name for start, names in starts for name in names if name.lower().endswith(suffixes))
    return sorted(found, key=lambda path: os.path.normcase(path).replace(os.sep, "\0"))


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (`Path.expanduser` raises on an unknown user)


def is_in_use(folder: Path) -> bool:
    """Whether it is anything but a new or empty folder."""
    return folder.exists() and (not folder.is_dir() or any(folder.iterdir()))


def _is_visible(name: str) -> bool:
    # Excel keeps "~$name.xlsx" beside a workbook that is open.
    return not name.startswith((".", "~$")) and name != "__MACOSX"


def _is_loop(folder: Path) -> bool:
    return folder.is_symlink() and any(folder.samefile(parent) for parent in folder.absolute().parents)

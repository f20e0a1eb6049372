"""The classes of a run, from its records' labels."""

from collections.abc import Sequence

from hf_multiloss.common.errors import InputError, listing
from hf_multiloss.data.records import Records, label_of, name_of, without_images

MOST_CLASSES = 100_000


def find_classes(sets: Sequence[Records], known: list[str]) -> list[str]:
    """The known ones, if they cover the labels. Else names are sorted, and numbers keep their place."""
    labels: set[str | int] = set()
    unlabelled = []
    for record in (record for records in sets for record in without_images(records)):
        if (label := label_of(record)) is None:
            unlabelled.append(name_of(record))
        else:
            labels.add(label)
    if unlabelled:
        raise InputError(
            f"These images have no label, or several that differ:\n{listing(unlabelled)}\nGive the data a "
            '"label" column or a --labels_file, or leave the classification loss out of --loss_weights.'
        )
    numbers = [label for label in labels if isinstance(label, int)]
    if not numbers:
        return known if labels <= set(known) else sorted(map(str, labels))
    if len(numbers) < len(labels):
        raise InputError("Some labels are numbers and some are names. Make them all names.")
    if max(numbers) >= MOST_CLASSES:
        raise InputError(f"A label is {max(numbers)}. Number the classes from 0, or give the labels as text.")
    feature = (getattr(sets[0], "features", None) or {}).get("label")
    if names := getattr(feature, "names", None):  # a `datasets.ClassLabel`
        return list(names)
    numbered = [str(number) for number in range(max(numbers) + 1)]
    return known if known[: len(numbered)] == numbered else numbered

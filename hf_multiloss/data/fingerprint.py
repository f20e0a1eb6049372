"""Telling whether records are those that an earlier launch had, wherever their files now lie."""

import heapq
import json
from typing import NamedTuple

from hf_multiloss.common.keys import stable_key
from hf_multiloss.data.images import content_id
from hf_multiloss.data.records import Records, without_images

IMAGES_COMPARED = 32


class Fingerprint(NamedTuple):
    """It holds only hashes, since a checkpoint may be uploaded."""

    records: int
    texts: int  # with the labels, in order
    images: list[int]  # of a few records, chosen by their texts so that losing others changes little

    @classmethod
    def of(cls, records: Records) -> "Fingerprint":
        keys = [
            stable_key(
                json.dumps([one.get(name) for name in ("captions", "questions", "label")], default=str)
            )
            for one in without_images(records)
        ]
        chosen = heapq.nsmallest(IMAGES_COMPARED, range(len(keys)), key=keys.__getitem__)
        images = [stable_key(keys[index], content_id(records[index]["image"])) for index in chosen]
        return cls(len(keys), stable_key(*keys), images)

    def matches(self, earlier: "Fingerprint", may_lose_records: bool = False) -> bool:
        """Some images may differ, since a broken file is mended by replacing it."""
        has_lost = may_lose_records and self.records != earlier.records
        same_images = sum(one in earlier.images for one in self.images)
        return (has_lost or self.texts == earlier.texts) and 2 * same_images >= len(self.images)

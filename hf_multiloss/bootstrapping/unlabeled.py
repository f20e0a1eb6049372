"""The images that have no captions yet."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from PIL import Image

from hf_multiloss.auditing.lookalikes import SIDE, lookalikes, signatures_of
from hf_multiloss.common.errors import InputError, counted
from hf_multiloss.common.folders import user_path
from hf_multiloss.data.bad_records import describe, skip_or_refuse
from hf_multiloss.data.check import THREADS, collecting_notices, probe_image
from hf_multiloss.data.images import ImageSource, content_id, find_images, open_image
from hf_multiloss.data.records import Records
from hf_multiloss.data.splits import hold_out
from hf_multiloss.experiment.data import read_data
from hf_multiloss.experiment.flags import RecipeArguments
from hf_multiloss.training.arguments import MultiLossArguments


def find_unlabeled(
    places: Iterable[str], data: Mapping[str, Records], recipe: RecipeArguments, args: MultiLossArguments
) -> dict[str, str]:
    """Their paths by their content, less those that the run has captions for or that may ever be scored."""
    paths = [str(path.absolute()) for path in find_images(map(user_path, places))]
    if not paths:
        return {}
    with ThreadPoolExecutor(THREADS) as pool:
        probes = dict(zip(paths, pool.map(probe_image, paths), strict=True))
    if faults := [probe.fault for probe in probes.values() if probe.fault]:
        skip_or_refuse(described := describe("--unlabeled_images", faults), args.skip_bad_records)
        args.say(f"{described}\nSkipped them.")
    scored = _ever_scored(data, recipe)
    known = {content_id(image) for image in _images_in(data["train"], *scored)}
    found = {one.content: path for path, one in probes.items() if not one.fault and one.content not in known}
    found = _unlike(found, _images_in(*scored))
    copies = len(paths) - len(faults) - len(found)
    passed_over = f" {copies:,} more are copies, are in the dataset, or look like a scored image." * bool(
        copies
    )
    args.say(f"Found {counted(len(found), 'uncaptioned image')}.{passed_over}")
    return found


def _ever_scored(data: Mapping[str, Records], recipe: RecipeArguments) -> list[Records]:
    """Also those that this run leaves out, as with --max_eval_samples or without --do_predict."""
    if recipe.dataset_name is None:
        return [data["validation"]]
    with collecting_notices():  # loading the splits has told them
        whole = dict(read_data(recipe).data)
    train = whole.pop("train")
    return [*whole.values(), *([] if "validation" in whole else [data["validation"], hold_out(train)[1]])]


def _images_in(*sets: Records) -> Iterator[ImageSource]:
    return (records[index]["image"] for records in sets for index in range(len(records)))


def _unlike(paths: dict[str, str], scored: Iterable[ImageSource]) -> dict[str, str]:
    """A scored image may have been saved again, at another size or quality."""
    groups = lookalikes(signatures_of(map(_opened, chain(paths.values(), scored))))
    doubtful = {row for group in groups if group[-1] >= len(paths) for row in group}
    return {content: path for row, (content, path) in enumerate(paths.items()) if row not in doubtful}


def _opened(source: ImageSource) -> Image.Image:
    try:
        return open_image(source, least_side=8 * SIDE)
    except InputError:  # of a split that this run does not read
        return Image.new("RGB", (1, 1))

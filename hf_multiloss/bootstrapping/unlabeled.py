"""The images that have no captions yet."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from hf_multiloss.common.errors import counted
from hf_multiloss.common.folders import user_path
from hf_multiloss.data.bad_records import describe, skip_or_refuse
from hf_multiloss.data.check import THREADS, collecting_notices, probe_image
from hf_multiloss.data.images import content_id, find_images
from hf_multiloss.data.load import read_source
from hf_multiloss.data.options import options_in
from hf_multiloss.data.records import Records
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
    sets = list(data.values())
    if recipe.dataset_name:
        with collecting_notices():  # loading the splits has told them
            whole = read_source(recipe.dataset_name, options_in(recipe)).data
        sets += [records for split, records in whole.items() if split != "train"]
    known = {content_id(records[index]["image"]) for records in sets for index in range(len(records))}
    found = {one.content: path for path, one in probes.items() if not one.fault and one.content not in known}
    copies = len(paths) - len(faults) - len(found)
    passed_over = f" {copies:,} more are copies, or are in the dataset." * bool(copies)
    args.say(f"Found {counted(len(found), 'uncaptioned image')}.{passed_over}")
    return found

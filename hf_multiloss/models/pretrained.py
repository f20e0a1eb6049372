"""Clear errors for a checkpoint that cannot be used."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoProcessor, PreTrainedConfig
from transformers.utils import cached_file

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.run_files import read_object

LOCATING_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
# Otherwise `transformers` downloads kernels from the Hub and runs them: by default on a GPU, and on any
# device if the checkpoint's config names one.
NO_HUB_CODE: dict[str, Any] = {
    "use_kernels": False,
    "attn_implementation": None,
    "experts_implementation": None,
}
ADVICE = "Give the folder or Hub name of a BLIP checkpoint, such as Salesforce/blip-image-captioning-large."


@contextmanager
def opening(what: str, name: str | os.PathLike, advice: str = ADVICE) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f'Cannot open the {what} of "{name}": {cause}. {advice}') from error


def read_config(name: str | os.PathLike, options: Mapping[str, Any], advice: str = ADVICE) -> dict[str, Any]:
    """As the file has it."""
    locating = {key: options[key] for key in LOCATING_OPTIONS if key in options}
    with opening("config", name, advice):
        return PreTrainedConfig.get_config_dict(name, **locating)[0]


def hub_name(source: object) -> str | None:
    """None for a path, which must not travel with a model."""
    is_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source)
    return str(source) if is_name and not Path(str(source)).exists() else None


def check_nothing_is_missing(name: str | os.PathLike, missing: Collection[str]) -> None:
    if missing:
        raise InputError(
            f'"{name}" lacks {len(missing)} weights that its config promises, such as {min(missing)}. '
            "Copy or download it again."
        )


def load_processor(name: str | os.PathLike) -> Any:
    with opening("processor", name):
        processor = AutoProcessor.from_pretrained(name)
    check_tokenizer(name, processor.tokenizer if hasattr(processor, "image_processor") else None)
    return processor


def check_tokenizer(name: str | os.PathLike, tokenizer: Any) -> None:
    """Without its files, `transformers` makes one that knows only the special tokens."""
    if tokenizer is None or tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise InputError(f'"{name}" lacks its tokenizer or image processor. Save the processor there too.')


def read_beside(name: str | os.PathLike, file: str, options: Mapping[str, Any]) -> dict[str, Any] | None:
    """A JSON file of the model's folder or repository, if that has it."""
    passed_on = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
    try:
        path = cached_file(name, file, **{key: options[key] for key in passed_on if key in options})
    except OSError:
        return None
    return read_object(Path(path)) if path else None

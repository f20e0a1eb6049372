"""What a user can say about a dataset. Each is a keyword of `load_image_text` and a flag."""

from dataclasses import dataclass, fields

from hf_multiloss.common.flags import flag


@dataclass
class DataOptions:
    image_column: str | None = flag(None, "The column of images or their file names, if its name is unusual.")
    caption_column: str | None = flag(None, "The column of captions, or several with commas between them.")
    question_column: str | None = flag(None, "The column of questions.")
    answer_column: str | None = flag(None, "The column of answers, or several with commas between them.")
    label_column: str | None = flag(None, "The column of classes.")
    extra_columns: str | None = flag(None, "More columns for the records to keep, for a loss of your own.")
    image_folder: str | None = flag(None, "The folder that the image names start from.")
    dataset_config_name: str | None = flag(None, "Which configuration of a Hub dataset to load.")

    def column_for(self, role: str) -> str | None:
        return getattr(self, f"{role}_column", None)


def options_in(flags: object) -> DataOptions:
    """The options among a command's parsed flags."""
    return DataOptions(**{option.name: getattr(flags, option.name) for option in fields(DataOptions)})

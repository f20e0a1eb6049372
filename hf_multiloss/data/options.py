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
    train_split: str | None = flag(None, "The split to train on, if it is not called train.")
    validation_split: str | None = flag(None, "The split to validate on.")
    test_split: str | None = flag(None, "The split to test on.")
    dataset_config_name: str | None = flag(None, "Which configuration of a Hub dataset to load.")

    def column_for(self, role: str) -> str | None:
        return getattr(self, f"{role}_column", None)

    @property
    def chosen_splits(self) -> dict[str, str]:
        """The source's name for each of our splits that an option fills."""
        given = {"train": self.train_split, "validation": self.validation_split, "test": self.test_split}
        return {ours: theirs for ours, theirs in given.items() if theirs is not None}


def options_in(flags: object) -> DataOptions:
    """The options among a command's parsed flags."""
    return DataOptions(**{option.name: getattr(flags, option.name) for option in fields(DataOptions)})

"""Turn a row's fields into a `Record`, through the `read` function of one module for each format."""

import functools
from collections.abc import Callable

from app import plugins
from app.config import DatasetConfig, DatasetKind
from app.data.formats import alpaca, chat, feedback, indexed, labelled, preference, prompt_completion, text
from app.data.formats.images import with_images
from app.data.formats.shapes import misshapen
from app.data.record import BadRecord, Group, MisshapenFile, Pair, Record
from app.data.sources.fields import Tracked
from app.messages import UserError

_BUILT_IN: dict[DatasetKind, Callable[[Tracked, DatasetConfig], Record]] = {
    DatasetKind.chat: chat.read,
    DatasetKind.prompt_completion: prompt_completion.read,
    DatasetKind.alpaca: alpaca.read,
    DatasetKind.preference: preference.read,
    DatasetKind.text: text.read,
    DatasetKind.indexed: indexed.read,
    DatasetKind.feedback: feedback.read,
    DatasetKind.labelled: labelled.read,
}
_MEDIA = ("videos", "audios", "rejected_videos", "rejected_audios")


class RecordReader:
    """A reader uses the format that `dataset._target_` names if that is set, and otherwise that of `dataset.kind`."""

    def __init__(self, config: DatasetConfig, model_reads_images: bool = False) -> None:
        self._model_reads_images = model_reads_images
        self._config, self._read = config, _BUILT_IN[config.kind]
        self.source = ""
        """The source code of a user's own format goes into the token store's key."""
        if config._target_ is not None:
            read, self.source = plugins.load_with_source(config._target_, "dataset._target_")
            plugins.require_options(read, 2, config.options, "dataset")
            self._read = functools.partial(_read_own, read)

    def __call__(self, fields: Tracked) -> Record:
        for name in _MEDIA:
            if fields.get(name):
                raise BadRecord(f"the record has `{name}`; only text and images can be trained")
        try:
            record = self._read(fields, self._config)
        except BadRecord:
            if problem := misshapen(fields, lambda other: self._read(Tracked(other), self._config)):
                raise MisshapenFile(problem) from None
            raise
        return with_images(record, fields, self._config, any_case=self._model_reads_images)


def _read_own(read: Callable[..., Record], fields: Tracked, config: DatasetConfig) -> Record:
    try:
        record = read(fields, config, **config.options)
    except BadRecord:
        raise
    except Exception as error:
        raise BadRecord(f"dataset._target_ raised {plugins.describe_error(error)}") from None
    if not isinstance(record, Record):
        raise UserError(f"dataset._target_ must return a Record of app.data.record, not {type(record).__name__}.")
    if isinstance(record, Group | Pair) != (config.kind is DatasetKind.preference):
        raise UserError("dataset._target_ must return a Pair or a Group if dataset.kind=preference, and only then.")
    return record

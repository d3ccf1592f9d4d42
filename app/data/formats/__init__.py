"""From a row's fields to a `Record`. A format is one module with a `read` function."""

import functools
from collections.abc import Callable

from app import plugins
from app.config import DatasetConfig, DatasetKind
from app.data.formats import alpaca, chat, indexed, preference, prompt_completion, text
from app.data.formats.shapes import misshapen
from app.data.record import BadRecord, MisshapenFile, Pair, Record
from app.data.sources.tracking import Tracked
from app.messages import UserError

_BUILT_IN: dict[DatasetKind, Callable[[Tracked, DatasetConfig], Record]] = {
    DatasetKind.chat: chat.read,
    DatasetKind.prompt_completion: prompt_completion.read,
    DatasetKind.alpaca: alpaca.read,
    DatasetKind.preference: preference.read,
    DatasetKind.text: text.read,
    DatasetKind.indexed: indexed.read,
}
_MEDIA = ("images", "image", "videos", "audios")


class RecordReader:
    """The format of `dataset._target_` if that is set, and otherwise of `dataset.kind`."""

    def __init__(self, config: DatasetConfig) -> None:
        self._config, self._read = config, _BUILT_IN[config.kind]
        self.source = ""
        """Of the user's own format, for the token store's key."""
        if config._target_ is not None:
            read, self.source = plugins.load_with_source(config._target_, "dataset._target_")
            plugins.require_options(read, 2, config.options, "dataset")
            self._read = functools.partial(_read_own, read)

    def __call__(self, fields: Tracked) -> Record:
        for name in _MEDIA:
            if fields.get(name):
                raise BadRecord(f"the record has `{name}`; only text can be trained")
        try:
            return self._read(fields, self._config)
        except BadRecord:
            if problem := misshapen(fields, lambda other: self._read(Tracked(other), self._config)):
                raise MisshapenFile(problem) from None
            raise


def _read_own(read: Callable[..., Record], fields: Tracked, config: DatasetConfig) -> Record:
    try:
        record = read(fields, config, **config.options)
    except BadRecord:
        raise
    except Exception as error:
        raise BadRecord(f"dataset._target_ raised {plugins.describe_error(error)}") from None
    if not isinstance(record, Record):
        raise UserError(f"dataset._target_ must return a Record of app.data.record, not {type(record).__name__}.")
    if isinstance(record, Pair) != (config.kind is DatasetKind.preference):
        raise UserError("dataset._target_ must return a Pair if dataset.kind=preference, and only then.")
    return record

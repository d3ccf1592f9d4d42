"""The settings that decide which records make each optimizer step."""

from dataclasses import dataclass

from app.config.schema import DEFAULT_BATCH_SIZE, DEFAULT_ROW_TOKENS, Config, Layout


@dataclass(frozen=True)
class BatchSettings:
    """With the data, these decide a step's records. A step is `tokens` tokens if that is set, or else `records`."""

    records: int = DEFAULT_BATCH_SIZE
    tokens: int | None = None
    row_tokens: int | None = None
    """If set, the epoch is packed ahead into rows of this length."""
    shuffle: bool = True
    seed: int = 0
    bucket_records: int | None = None
    multiple: int = 1

    @classmethod
    def of(cls, config: Config) -> "BatchSettings":
        train = config.train
        return cls(
            records=train.batch_size or DEFAULT_BATCH_SIZE,
            tokens=train.batch_tokens,
            row_tokens=_row_tokens(config),
            shuffle=train.shuffle,
            seed=train.seed,
            bucket_records=train.bucket_records,
            multiple=train.batch_multiple,
        )


@dataclass(frozen=True)
class RunLength:
    epochs: int = 1
    max_steps: int | None = None
    """Wins over `epochs`."""


def _row_tokens(config: Config) -> int | None:
    train = config.train
    if train.row_tokens is not None or train.batch_tokens is None or train.bucket_records is not None:
        return train.row_tokens
    if config.collator.layout is Layout.packed:
        return config.collator.budget
    # Where `packed` at its default could take these steps, every other collator takes the same ones.
    fits_default_rows = train.batch_tokens % DEFAULT_ROW_TOKENS == 0 and config.dataset.max_length <= DEFAULT_ROW_TOKENS
    return DEFAULT_ROW_TOKENS if train.shuffle and fits_default_rows else None

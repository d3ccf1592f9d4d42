"""These settings decide which records make each optimizer step."""

from dataclasses import dataclass
from fractions import Fraction

from app.config.schema import DEFAULT_BATCH_SIZE, DEFAULT_ROW_TOKENS, Config, Layout

_LONGEST_DEFAULT = 2**24  # for a model that states no context, such as a Mamba


@dataclass(frozen=True)
class BatchSettings:
    """These settings and the data decide a step's records. Its size is `tokens` if that is set, or else `records`."""

    records: int = DEFAULT_BATCH_SIZE
    tokens: int | None = None
    row_tokens: int | None = None
    """If set, the epoch is packed ahead into rows of this length, unless it has a longer sample."""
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
    epochs: int | Fraction = 1
    max_steps: int | None = None
    """If set, the step limit takes precedence over `epochs`."""


def _row_tokens(config: Config) -> int | None:
    train = config.train
    if train.row_tokens is not None or train.batch_tokens is None or train.bucket_records is not None:
        return train.row_tokens
    if config.collator.layout is Layout.packed:
        return config.collator.budget
    # If `packed` could run with its default row length, every other collator uses the same rows, and so the same steps.
    return DEFAULT_ROW_TOKENS if train.shuffle and train.batch_tokens % DEFAULT_ROW_TOKENS == 0 else None


def longest_allowed(config: Config, context: int) -> int:
    """Return the default `dataset.max_length`: the model's context, or less if a row or a step must hold a sample."""
    train, collator = config.train, config.collator
    limits = [context, collator.pad_to_length, train.row_tokens]
    if collator.layout is Layout.packed:
        limits.append(collator.budget)
    if train.bucket_records is not None and train.batch_tokens is not None:
        limits.append(train.batch_tokens // train.batch_multiple)
    return min(_LONGEST_DEFAULT, *filter(None, limits))

"""This package holds the settings' schema, their validation and their resolution. Nothing here imports torch.

The schema's classes and constants are public under `app.config`.
"""

from app.config.schema import *  # noqa: F403

"""Two ways to read rows such as {"order": "...", "ticket": "..."}: a transform, and a format of its own."""

from typing import Any

from app.config import DatasetConfig
from app.data.formats.columns import required
from app.data.record import Conversation, Message, Record


def to_chat(row: dict[str, Any]) -> dict[str, Any] | None:
    """For dataset.transform. A row with no ticket is left out."""
    if not row.get("ticket"):
        return None
    return {"messages": [{"role": "user", "content": row["order"]}, {"role": "assistant", "content": row["ticket"]}]}


def read(fields: dict[str, Any], config: DatasetConfig, system: str) -> Record:
    """For dataset._target_. tickets.yaml selects it."""
    order, ticket = (str(required(fields, column, config)) for column in ("order", "ticket"))
    return Conversation((Message("system", system), Message("user", order), Message("assistant", ticket)))

"""python -m benchmarks.calls FOLDER: whether `tool_call` reads back the calls that each chat template there writes."""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

from app.config import DatasetConfig
from app.conformance.cases import TOOLS
from app.conformance.check import build_oracle, published_facts
from app.data.chat.replies import ReplyReader
from app.data.chat.template import load_template, template_text
from app.data.record import BadRecord, Message, ToolCall
from app.data.row_tokenizer import RowTokenizer
from app.messages import UserError

ARGUMENTS = {"city": 'Paris, "la (vraie)" ville', "days": [1, 2.5], "units": {"metric": True}}
_CALL = {"id": "functions.weather:0", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}


def outcome(path: Path, facts: dict[str, Any]) -> str:
    try:
        oracle = build_oracle(template_text(load_template(str(path))), facts)
        config = DatasetConfig(template_kwargs=oracle.variables, max_length=2**20)
        tokenize = RowTokenizer(oracle.tokenizer, config, [oracle.tokenizer.eos_token_id])
    except UserError:
        return "writes no call"
    for call in (_CALL, _CALL | {"id": "call00001"}):  # Mistral's templates want nine characters
        messages = [{"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        try:
            result = tokenize({"messages": messages, "tools": TOOLS})
        except (BadRecord, UserError):
            continue
        written = "".join(oracle.tokenizer.decode(s.input_ids[s.supervised].tolist()) for s in result.samples)
        if "Paris" in written:
            reader = ReplyReader(oracle.tokenizer, config, sorted(result.stop_ids))
            if reader.calls is None:
                return "refused"
            message = Message("assistant", tool_calls=(ToolCall("weather", ARGUMENTS, call["id"]),))
            calls = reader.read(*reader.written(message, tuple(TOOLS))).calls
            return "read" if calls == [ToolCall("weather", ARGUMENTS)] else "not read exactly"
    return "writes no call"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    facts = published_facts(folder)
    outcomes = {path.name: outcome(path, facts.get(path.name, {})) for path in sorted(folder.glob("*.jinja"))}
    for name, found in outcomes.items():
        print(f"{found:17}{name}")
    print(", ".join(f"{found}: {count}" for found, count in Counter(outcomes.values()).most_common()))


if __name__ == "__main__":
    main()

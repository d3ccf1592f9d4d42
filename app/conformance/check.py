"""Try one template on every case, with a stand-in tokenizer."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jinja2
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from app.config import DatasetConfig
from app.conformance.cases import CASES, TOOLS
from app.conformance.oracle import Oracle, Wrong
from app.data.chat.template import load_template, template_text
from app.data.record import BadRecord
from app.data.row_tokenizer import RowTokenizer
from app.messages import UserError

# A template comes without its tokenizer, so all text that looks like a special token is made one.
_TOKEN = re.compile(r"<[^\s<>'\"{}()+,=]{2,40}>|\[/?[A-Z_]{3,30}\]|[\[\]][a-z!~]*~[a-z!~]*[\[\]]")


@dataclass
class Verdict:
    wrong: dict[str, str] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    reported: set[str] = field(default_factory=set)
    beyond_template: list[str] = field(default_factory=list)
    """These cases are refused because the template itself cannot render them."""

    @property
    def word(self) -> str:
        return "WRONG" if self.wrong else "refused" if self.refused else "right"


def published_facts(folder: Path) -> dict[str, dict[str, Any]]:
    """An optional index.json gives each file's `bos_token`, `eos_token` and `end_of_turn`."""
    index = folder / "index.json"
    return {entry["file"]: entry for entry in json.loads(index.read_bytes())["templates"]} if index.exists() else {}


def check_template(path: Path, facts: dict[str, Any]) -> Verdict:
    try:
        oracle = build_oracle(template_text(load_template(str(path))), facts)
    except UserError as error:
        return Verdict(refused={"all": str(error)})
    verdict = Verdict()
    config = DatasetConfig(template_kwargs=oracle.variables, max_length=2**20)
    tokenize = RowTokenizer(oracle.tokenizer, config, [oracle.tokenizer.eos_token_id])
    for name, messages in CASES.items():
        judge = replace(oracle, tools=TOOLS) if "call" in name else oracle
        try:
            result = tokenize({"messages": messages, "tools": judge.tools})
        except (BadRecord, UserError) as error:
            if name == "plain" or judge.renderings(messages, False):
                verdict.refused[name] = str(error)
            else:
                verdict.beyond_template.append(name)
            continue
        said = {issue.name.partition(" ")[0]: issue.value for issue in +result.issues}
        verdict.reported |= set(said) - {"BOOKKEEPING"}
        if "UNRECONCILED" in said:
            verdict.refused[name] = said["UNRECONCILED"]
            continue
        try:
            judge.check(messages, [(s.input_ids.tolist(), s.labels.tolist()) for s in result.samples], said)
        except Wrong as error:
            verdict.wrong[name] = str(error)
    return verdict


def build_oracle(source: str, facts: dict[str, Any]) -> Oracle:
    """Build an oracle with a byte-level tokenizer, and any tools and variables that the template needs to render."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [("Ċ", "Ċ"), ("Ġ", "a"), ("Ċ", "a")]  # so that prompts and answers can merge at their boundary
    vocabulary = {token: number for number, token in enumerate(alphabet + ["".join(pair) for pair in merges])}
    backend = Tokenizer(models.BPE(vocabulary, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    bos, eos = facts.get("bos_token") or "<s>", facts.get("eos_token") or "</s>"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos, eos_token=eos, chat_template=source)
    ending = (facts.get("end_of_turn") or "").replace("{eos_token}", eos)

    oracle = Oracle(tokenizer, [], {}, ending or None)
    for _ in range(8):
        tools = oracle.tools or None
        try:
            tokenizer.apply_chat_template(CASES["plain"], tools=tools, tokenize=False, **oracle.variables)
            break
        except Exception as error:
            missing = re.fullmatch(r"'(\w+)' is undefined", str(error))
            if missing and isinstance(error, jinja2.UndefinedError):
                oracle = replace(oracle, variables=oracle.variables | {missing[1]: "x"})
            else:
                oracle = replace(oracle, tools=TOOLS)
    rendered = [text for case in CASES.values() for text in replace(oracle, tools=TOOLS).renderings(case, True)]
    tokenizer.add_tokens(sorted(set(_TOKEN.findall(" ".join([source, *rendered])))), special_tokens=True)
    return oracle

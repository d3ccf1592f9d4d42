"""app.generate and app.chat against a stand-in for a server, on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from app.api import UserError
from app.generation import server as client
from tests.generation.sampling import answers, asked, converse, generate
from tests.helpers import chat
from tests.vision import picture

KEY = "sk-not-a-real-key"
TOOL = {"type": "function", "function": {"name": "pour", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "pour", "arguments": {"cups": 2}}}


class StandIn(ThreadingHTTPServer):
    """Each request takes the next of `faults`. An answer repeats its question, with its seed and its index."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.setting = f"generation.server=http://127.0.0.1:{self.server_port}"
        self.faults, self.bodies, self.keys, self.models = [], [], set(), ["served"]
        self.message = None
        self.together = None
        self.lock, self.open, self.most_open = threading.Lock(), 0, 0


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body, kind="application/json"):
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in {"Content-Type": kind, "Content-Length": len(content), "retry-after-ms": 1}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def do_GET(self):
        self.reply(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            fault = server.faults.pop(0) if server.faults else None
            server.bodies.append(body | {"path": self.path})
            server.keys.add(self.headers["Authorization"])
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        if server.together:
            server.together.wait(30)
        with server.lock:
            server.open -= 1
        if isinstance(fault, int | tuple):
            status, text = fault if isinstance(fault, tuple) else (fault, f"It failed for {KEY}")
            return self.reply(status, {"error": {"message": text}})
        if fault in ("closed", "silent"):
            return time.sleep(1.5 * (fault == "silent"))
        if fault in ("empty", "no choices"):
            return self.reply(200, "" if fault == "empty" else {"choices": []})
        question = body.get("prompt") or body["messages"][-1]["content"]
        if body["stream"]:
            chunks = [{"choices": [{"delta": delta}]} for delta in server.message or [{"content": f"{question}!"}]]
            chunks.append({"choices": [{"delta": {}, "finish_reason": "stop"}]})
            events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
            return self.reply(200, events + "data: [DONE]\n\n", "text/event-stream")
        texts = [f"{question} {body['seed']} {at}" for at in range(1 if fault == "too few" else body["n"])]
        ending = "length" if question == "long" else "stop"
        choices = [{"text": t, "message": server.message or {"content": t}, "finish_reason": ending} for t in texts]
        return self.reply(200, {"choices": choices, "usage": {"completion_tokens": 5 * len(texts)}})


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(client, "_FIRST_WAIT", 0)
    with StandIn() as own:
        threading.Thread(target=own.serve_forever, args=(0.01,), daemon=True).start()
        yield own
        own.shutdown()


def test_every_prompt_gets_its_answers_through_faults_and_the_key_is_not_saved(tmp_path, server, capsys):
    server.faults = [429, 500, "empty", "no choices", "too few", "too few", (400, "n is too large"), None, "closed"]
    settings = [
        "generation.samples=4",
        "generation.concurrency=1",
        "generation.top_p=0.9",
        "generation.max_new_tokens=7",
    ]
    result = generate(tmp_path, [asked("Tea?"), asked("long")], server.setting, *settings)
    assert [text.split()[0] for text in answers(result)] == ["Tea?"] * 4 + ["long"] * 4
    assert len(set(answers(result))) == 8 and [body["n"] for body in server.bodies] == [4] * 5 + [3, 2] + [1] * 7
    assert (result.summary["cut_share"], result.summary["mean_tokens"]) == (0.5, 5)
    several = generate(tmp_path, [asked("a")], server.setting, "generation.samples=2", f"output_dir={tmp_path / 'two'}")
    assert "mean_tokens" not in several.summary and several.summary["mean_characters"] == len(answers(several)[0])
    wanted = {"model": "served", "temperature": 1, "top_p": 0.9, "max_tokens": 7, "top_k": -1, "min_p": 0}
    assert server.bodies[0].items() >= (wanted | {"path": "/v1/chat/completions"}).items()
    assert server.keys == {f"Bearer {KEY}"} and KEY not in str(capsys.readouterr())
    assert not any(KEY.encode() in path.read_bytes() for path in result.output_dir.iterdir())


def test_no_more_requests_are_open_than_the_concurrency_and_a_seed_repeats_them(tmp_path, server):
    server.together = threading.Barrier(3)
    rows, settings = (
        [{"prompt": str(at)} for at in range(18)],
        ["dataset=prompt_completion", "generation.concurrency=3"],
    )
    first, again = (generate(tmp_path, rows, server.setting, *settings, f"output_dir={tmp_path / own}") for own in "ab")
    assert server.most_open == 3 and {body["path"] for body in server.bodies} == {"/v1/completions"}
    assert [text.split()[0] for text in answers(first)] == [row["prompt"] for row in rows]
    assert answers(first) == answers(again) and len({body["seed"] for body in server.bodies}) == 18


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (500, r"keeps answering 500: It failed for \*\*\*"),
        (429, "Lower generation.concurrency"),
        ("empty", "sent no answer to .*prompts.jsonl:2"),
        (401, "Set OPENAI_API_KEY"),
        (400, "prompts.jsonl:2: the server refuses the prompt"),
        pytest.param("silent", "generation.timeout=1", marks=pytest.mark.long),
    ],
)
def test_a_lasting_fault_is_explained_and_the_same_command_goes_on(tmp_path, server, monkeypatch, fault, message):
    monkeypatch.setattr(client, "RETRIES", 1)
    rows, settings = [asked(own) for own in "ab"], [server.setting, "generation.concurrency=1"]
    server.faults = [None, fault, fault]
    with pytest.raises(UserError, match=message):
        generate(tmp_path, rows, *settings, f"generation.timeout={1 if fault == 'silent' else 60}")
    server.faults, server.bodies = [], []
    assert [text[0] for text in answers(generate(tmp_path, rows, *settings))] == ["a", "b"]
    assert len(server.bodies) == 1


def test_a_refused_prompt_or_setting_is_left_out_only_with_a_warning(tmp_path, server, capsys):
    server.faults = [(400, "Unknown argument: min_p"), None, (400, "The prompt is too long")]
    settings = ["generation.concurrency=1", "dataset.skip_bad_records=true"]
    result = generate(tmp_path, map(asked, "abc"), server.setting, *settings)
    assert [text[0] for text in answers(result)] == ["a", "c"] and result.summary["skipped"] == 1
    said = capsys.readouterr().err
    assert "does not take min_p" in said and "prompts.jsonl:2: the server refuses the prompt: The prompt is" in said
    server.models = ["one", "two"]
    with pytest.raises(UserError, match="has the models one, two"):
        generate(tmp_path, [asked("a")], server.setting)


def test_tools_images_and_reasoning_go_to_the_server_and_come_back_as_fields(tmp_path, server):
    picture(0, 8, 8).save(tmp_path / "cup.png")
    row = chat("<image>Pour", {"tool_calls": [CALL]}) | {"tools": [TOOL], "images": ["cup.png"]}
    sent = {"function": {"name": "pour", "arguments": '{"cups": 2}'}}
    server.message = {"content": None, "reasoning_content": "Two.", "tool_calls": [sent]}
    settings = ["generation.reward=tool_call", "+dataset.template_kwargs.enable_thinking=true"]
    [line] = generate(tmp_path, [row], server.setting, *settings).generations
    assert line["messages"][-1] == {
        "role": "assistant",
        "content": "",
        "reasoning_content": "Two.",
        "tool_calls": [CALL],
    }
    assert (line["reward"], line["tools"], line["images"]) == (1, [TOOL], [str(tmp_path / "cup.png")])
    [body] = server.bodies
    assert body["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,iVBOR")
    assert (len(body["messages"]), body["tools"], body["chat_template_kwargs"]) == (
        1,
        [TOOL],
        {"enable_thinking": True},
    )


def test_a_chat_streams_from_a_server_with_its_calls_apart(tmp_path, server, capsys):
    (tmp_path / "tools.json").write_text(json.dumps([TOOL]))
    pieces = [{"name": "pour", "arguments": '{"cups"'}, {"arguments": ": 2}"}]
    server.message = [{"reasoning_content": "Tw"}, {"reasoning_content": "o."}, {"content": "Sure\x1b[2J"}]
    server.message += [{"tool_calls": [{"index": 0, "function": piece}]} for piece in pieces]
    converse([f"/tools {tmp_path}/tools.json", "Pour", "/result done"], server.setting)
    assert capsys.readouterr().out == '[reasoning]\nTwo.\n[answer]\nSure\\x1b[2J\n[tool call] pour {"cups": 2}\n' * 2
    _, answer, result = server.bodies[1]["messages"]
    assert (result["content"], result["tool_call_id"]) == ("done", answer["tool_calls"][0]["id"])

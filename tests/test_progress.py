import subprocess
from types import SimpleNamespace

from app import progress
from app.progress import ProgressBar
from tests.helpers import command, environment


def test_a_log_gets_whole_lines_and_no_control_characters(capsys, monkeypatch):
    with ProgressBar("step", 3) as bar:
        for number in range(3):
            bar.advance(f"loss {number}")
            bar.write("eval_loss/\x1b[2Jx")
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    assert list(ProgressBar("Tokenizing", 1, transient=True).over("a")) == ["a"]
    said = capsys.readouterr()
    assert said.err == "step 1/3, 00:00 left, loss 0\nstep 3/3, 00:00 left, loss 2\nTokenizing 1/1, 00:00 left\n"
    assert said.out == "eval_loss/\\x1b[2Jx\n" * 3


def test_the_time_left_leaves_out_what_came_before_the_first_step(capsys, monkeypatch):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=iter([0, 600, 605]).__next__))
    with ProgressBar("step", 3) as bar:
        bar.restart_clock()
        bar.advance()
    assert capsys.readouterr().err == "step 1/3, 00:10 left\n"


def test_help_into_a_closed_pipe_says_nothing():
    with subprocess.Popen(command("train", "--help"), env=environment(), stdout=-1, stderr=-1) as process:
        process.stdout.close()
        assert process.stderr.read() == b""

"""What a person at a terminal sees: help, wrapped messages, and signs of work."""

import io
import os
import re
import shlex
import subprocess
import sys

import pytest
import torch
import typer
from torch import nn

import rlzoo
from rlzoo.cli.app import app
from rlzoo.cli.help import EXAMPLES, JOBS
from rlzoo.cli.output import Column, Output
from rlzoo.errors import RlzooError
from rlzoo.progress import working
from rlzoo.spaces.parse import read_space
from tests.support import ROOT

COMMANDS = typer.main.get_command(app).commands


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screen(self):
        """What is left after the lines that were erased."""
        plain = re.sub(r"\x1b\[[\d;]*m", "", self.getvalue())
        return [line.rpartition("\r\x1b[K")[2] for line in plain.split("\n")]


def as_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    return terminal


def test_each_command_stands_under_one_job(cli):
    assert sorted(name for names in JOBS.values() for name in names) == sorted(COMMANDS)
    shown = cli("--help").out
    assert re.search(r"Ship it:\n  shrink +Train", shown)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_names_every_flag_and_ends_with_examples_that_parse(cli, name):
    shown = cli(name, "--help").out
    assert max(map(len, shown.splitlines())) <= 80
    flags = [p.opts[0] for p in COMMANDS[name].params if p.param_type_name == "option"]
    assert all(flag in shown for flag in flags)
    examples = shown.partition("Examples:\n")[2].splitlines()
    assert len(examples) == len(EXAMPLES[name])
    for example in examples:
        _, command, *arguments = shlex.split(example)
        assert command == name
        COMMANDS[name].make_context(name, arguments)


def test_info_leads_with_the_sizes(cli):
    sizes = cli("info", "lstm").out.partition("Sizes\n")[2].partition("Other options")[0]
    assert "core.size" in sizes.splitlines()[1] and "activation" not in sizes


def test_a_message_wraps_and_keeps_a_flag_with_its_value(monkeypatch):
    terminal = as_terminal(monkeypatch)
    text = 'The file does not say its bounds, so add --act "Box(-1, 1, (12,))" and run it again.'
    Output(io.StringIO(), as_json=False).message(text, "error")
    lines = terminal.screen()
    assert max(map(len, lines)) <= 50 and " ".join(lines).split() == f"error: {text}".split()
    assert any('--act "Box(-1, 1, (12,))"' in line for line in lines)


def test_only_the_items_of_a_wrapped_list_are_indented(monkeypatch):
    terminal = as_terminal(monkeypatch)
    text = "run.pth does not say all that its actions depend on. Give:\n  its bounds: --act box:2"
    Output(io.StringIO(), as_json=False).message(text, "error")
    assert terminal.screen()[1:3] == ["depend on. Give:", "  its bounds: --act box:2"]


def test_a_long_fact_wraps_on_a_terminal_and_can_be_pasted(monkeypatch):
    terminal, piped = as_terminal(monkeypatch), io.StringIO()
    space = "Box([-4.5, -inf, -0.25, -inf], [4.5, inf, 0.25, inf], (4,), float32)"
    for stream in (terminal, piped):
        Output(stream, as_json=False).facts({"obs": space})
    assert piped.getvalue() == f"obs  {space}\n"
    assert max(map(len, terminal.screen())) <= 50
    pasted = "\n".join(terminal.screen()).removeprefix("obs")
    assert read_space(pasted, "obs") == read_space(space, "obs")


def test_the_usage_line_is_plain(cli):
    assert cli("eval", "--help").out.splitlines()[0].endswith("eval [OPTIONS] MODEL...")


def test_a_wide_table_of_figures_goes_on_below(monkeypatch):
    monkeypatch.setenv("COLUMNS", "26")
    columns = [Column(name) for name in ("model", "mean", "interval", "length")]
    Output(shown := io.StringIO(), as_json=False).figures(
        columns, [["ppo.zip", "1", "0 to 2", "9"]]
    )
    assert [line.split()[-1:] for line in shown.getvalue().splitlines()] == [
        *(["interval"], ["2"], [], ["length"], ["9"])
    ]
    assert shown.getvalue().count("ppo.zip") == 2


def test_work_is_shown_and_leaves_only_the_notes_behind(monkeypatch):
    terminal = as_terminal(monkeypatch)
    out = Output(io.StringIO(), as_json=False)
    with working("exporting"):
        with working("compiling"):
            assert terminal.screen() == ["compiling ... "]
            out.note("once")
            out.note("once")
        assert terminal.screen() == ["note: once", "exporting ... "]
    assert terminal.screen() == ["note: once", ""]


def test_work_is_not_written_behind_a_progress_bar(monkeypatch):
    terminal = as_terminal(monkeypatch)
    with working("rlzoo bench"), Output(io.StringIO(), as_json=False).progress() as update:
        update(1, 2, "lstm")
        with working("tracing"):
            assert terminal.screen() == ["tracing ... "]


def test_a_note_on_sampling_is_printed_only_by_a_run_that_samples(cli, tmp_path):
    torch.save(nn.Linear(4, 2).state_dict(), path := tmp_path / "q.pt")
    run = ("forward", path, "--act", "2")
    assert "Only to sample" not in cli(*run).err
    assert "Only to sample" in cli(*run, "--sample").err
    assert any("Only to sample" in note for note in cli(*run, "--json").json["notes"])


@pytest.mark.parametrize(
    "line",
    [
        "inspect gone.zip",
        "diff mlp gone.py:Net",
        "forward mlp --data gone.csv",
        "export mlp --weights gone.pt:actor -o a.onnx",
        "eval mlp --env gone.py:make --normalize none",
        "inspect mlp --gone",
        "eval gone --env CartPole-v1",
        "eval mlp --env CartPole-v1 --plot gone/a.png",
        "export mlp -o gone/a.onnx",
        "bench mlp --save gone/a.json",
    ],
)
def test_a_missing_file_or_a_mistyped_flag_is_reported_without_torch(line, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from rlzoo.cli.entry import main; main()"
    ran = subprocess.run(
        [sys.executable, "-c", code, *line.split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 2 and "gone" in ran.stderr and "torch" not in ran.stderr


def test_a_mistyped_file_or_folder_gets_a_suggestion(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    (tmp_path / "ppo.zip").touch()
    assert "Did you mean run?" in cli("eval", "runs", status=2).err
    assert "Did you mean ppo.zip?" in cli("eval", "pop.zip", status=2).err


def test_a_question_names_flags_here_and_keywords_in_python(cli, tmp_path):
    torch.save(
        nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)).state_dict(),
        path := tmp_path / "q.pt",
    )
    error = cli("forward", path, "--act", "2", status=2).err
    assert "--set encoder.activation=" in error and "Python" not in error
    with pytest.raises(RlzooError, match="In Python: options="):
        rlzoo.load(path, None, "2")


def test_fit_leaves_the_built_in_catalogue_alone(cli):
    before = (ROOT / "zoo.toml").read_bytes()
    flags = ("--params", "1", "--save", ROOT / "zoo.toml")
    assert "own catalogue" in cli("fit", "mlp", *flags, status=2).err
    assert (ROOT / "zoo.toml").read_bytes() == before


def test_check_explains_a_finding_once(cli):
    agent = f"{ROOT / 'examples/broken.py'}:Agent"
    assert cli("check", agent, status=1, columns=1000).out.count("applies softmax") == 1


def test_bench_speaks_of_no_gpu_when_the_cpu_was_chosen(cli):
    run = ("bench", "dqn", "--mode", "forward", "--batch", 1, "--threads", 1, "--seconds", 0.001)
    assert "GPU" not in cli(*run, "--backend", "eager", "--device", "cpu").out

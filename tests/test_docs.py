"""The manual's commands and examples run, and its figures are current."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

import rlzoo
from rlzoo import limits
from rlzoo.analysis.checks.table import PROPERTIES
from rlzoo.analysis.checks.training.table import TRAINING_PROPERTIES
from rlzoo.errors import installed
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WITH_EXAMPLES = [
    page for page in PAGES if re.search("```(console|python)", page.read_text("utf-8"))
]


def without_figures(line):
    return " ".join(re.sub(r"[+-]?\d[\d,.e-]*( ?(µs|ms|s|KiB|MiB|B)\b)?", "#", line).split())


def run_session(cli, code, varies):
    """Each line that is shown must be printed. In a block that `varies`, its figures may differ."""
    for session in re.split(r"(?m)^\$ rlzoo ", code)[1:]:
        session, _, status = session.partition("$ echo $?\n")
        command, *shown = session.splitlines()
        brief = ["--seconds", "0.001"] if command.startswith("bench") else []
        if "cuda" in command and not torch.cuda.is_available():
            status = 2
        printed = cli(*shlex.split(command), *brief, status=int(status or 0)).out
        for line in set(shown) - {"..."}:
            if varies:
                assert without_figures(line) in without_figures(printed)
            else:
                assert line in printed.splitlines()


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run_and_show_real_output(page, cli, tmp_path, monkeypatch):
    text = page.read_text("utf-8")
    if re.search(r"(?m)^\$ .*--target", text) and not shutil.which("qemu-system-arm"):
        pytest.skip("there is no emulator")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, varies, code in re.findall(r"(?s)```(\w+)( varies)?\n(.*?)```", text):
        if language == "toml":
            (tmp_path / "zoo.toml").write_text(code, "utf-8")
        elif language == "python" and ("rllib" not in code or installed("ray")):
            exec(code, names)
            if "onnxruntime" in code:
                without_torch = f"import sys; sys.modules['torch'] = None\n{code}"
                subprocess.run([sys.executable, "-c", without_torch], check=True)
        elif language == "console":
            run_session(cli, code, varies)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}


def test_the_readme_lists_every_page_and_counts_the_zoo():
    readme = PAGES[0].read_text("utf-8")
    assert all(f"({page.relative_to(ROOT).as_posix()})" in readme for page in PAGES[1:])
    assert f"{len(rlzoo.list_models())} networks" in readme


def test_the_model_table_is_current(cli):
    table = cli("list", "--markdown", "--config", ROOT / "zoo.toml").out
    assert (ROOT / "docs/model-table.md").read_text("utf-8") == table, "run `make models-table`"


def test_every_limit_check_and_public_name_is_documented():
    table = (ROOT / "docs/commands.md").read_text("utf-8").partition("## Limits")[2]
    stated = re.findall(r"\| ([\d,]+) \|", table)
    # The table follows the order of limits.py, which ties each figure to its row.
    assert stated == [f"{value:,}" for name, value in vars(limits).items() if name.isupper()]
    assert all(
        f"`{name}`" in (ROOT / "docs/checks.md").read_text("utf-8")
        for name in (*PROPERTIES, *TRAINING_PROPERTIES)
    )
    assert all(f"`{name}" in (ROOT / "docs/python.md").read_text("utf-8") for name in rlzoo.__all__)
    assert all(callable(getattr(rlzoo, name)) for name in rlzoo.__all__)

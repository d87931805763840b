"""`--save` of `list` and `inspect`."""

import csv
import re
from dataclasses import replace

import pytest
import torch

from rlzoo.tables import Line, Table, latex, markdown
from rlzoo.text import count_text, latex_cell, markdown_cell

ODD = "=1+1|[a]_b_&50%$\\x"


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("flags", [(), ("--depth", "1"), ("--depth", "2", "--time")])
def test_layers_add_up_to_the_totals(cli, tmp_path, flags):
    files = [tmp_path / f"a.{suffix}" for suffix in ("csv", "md", "tex")]
    shown = cli("inspect", "sac", "--json", *flags, *(f"--save={file}" for file in files)).json
    *layers, total, inference = rows_of(files[0])
    for key in ("params", "macs"):
        assert sum(int(row[key]) for row in layers) == shown[key]["total"]
        assert [int(row[f"subtree_{key}"]) for row in (total, inference)] == [
            shown[key]["total"],
            shown[key]["inference"],
        ]
    if flags:
        assert max(int(row["level"]) for row in layers) == int(flags[1]) - 1
    # No row of the first level has settings.
    columns = 5 if flags == ("--depth", "1") else 6 + ("--time" in flags)
    for file, mark, bars in ((files[1], "|", columns + 1), (files[2], " & ", columns - 1)):
        lines = [line for line in file.read_text("utf-8").splitlines() if mark in line]
        assert {line.count(mark) for line in lines} == {bars}
        assert f"{shown['params']['total']:,}" in lines[-2]


def test_list_saves_what_it_ranks(cli, tmp_path):
    flags = ("list", "sb3-m*", "--obs", "8", "--sort", "params")
    models = cli(*flags, "--json", "--save", tmp_path / "a.csv").json["models"]
    saved = [(row["name"], int(row["params"])) for row in rows_of(tmp_path / "a.csv")]
    assert saved == [(model["name"], model["params"]) for model in models] and len(saved) > 1
    printed = cli("list", "sb3-mlp", "--markdown", "--save", tmp_path / "a.md").out
    assert (tmp_path / "a.md").read_text("utf-8") == printed
    assert ".tex" in cli("list", "--save", tmp_path / "a.xlsx", status=2).err


def test_names_stay_text_and_a_listed_file_has_a_table_but_no_picture(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({ODD: torch.zeros(2, 3), "other": torch.zeros(4)}, "odd.pt")
    cli("inspect", "odd.pt", "--save", "a.csv", "--save", "a.md", "--save", "a.tex")
    assert rows_of(tmp_path / "a.csv")[0] == {"name": f"'{ODD}", "shape": "2x3", "values": "6"}
    cell = (tmp_path / "a.md").read_text("utf-8").splitlines()[2].removesuffix(" | 2x3 | 6 |")[2:]
    assert re.sub(r"\\(.)", r"\1", cell) == ODD and "\\|" in cell
    escaped = r"=1+1\textbar{}{[}a]\_b\_\&50\%\$\textbackslash{}x & 2x3 & 6 \\"
    assert escaped in (tmp_path / "a.tex").read_text("utf-8")
    assert "no network to draw" in cli("inspect", "odd.pt", "--plot", "a.mmd", status=2).err


def test_figures_and_ligatures():
    counts = (0, 999, 1000, 4112, 999_499, 999_500, 2_500_000_000)
    assert list(map(count_text, counts)) == ["0", "999", "1k", "4.11k", "999k", "1M", "2.5G"]
    assert latex_cell("a---b\n\nc") == "a-{}-{}-b c"


def test_what_rows_share_moves_to_the_caption_and_empty_columns_go():
    lines = [Line([name, ODD, "", "7", "1"]) for name in "ab"]
    table = Table(["name", "env", "none", "mean", "count"], ["mean"], lines, compared=["mean"])
    table = replace(table, totals=[Line(["all", "", "", "", "2"])], notes=["# x", "1. y"])
    rows, caption, *notes = markdown(table).removesuffix("\n").split("\n\n")
    assert rows.splitlines()[::2] == ["| name | mean | count |", "| a | 7 | 1 |", "| all |  | 2 |"]
    assert caption == f"env: {markdown_cell(ODD)}." and notes == [r"\# x", r"1\. y"]
    assert "a & 7 & 1 \\\\" in latex(table) and latex_cell(ODD) in latex(table).splitlines()[-1]
    alone = markdown(replace(table, lines=lines[:1]))
    assert alone.startswith("| name | env | mean | count |")

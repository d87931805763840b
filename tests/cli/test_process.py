"""The command as a process: what it imports, its pipes, its limits and its signals."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rlzoo.bench import storage


def process(*arguments, prelude="", **kwargs):
    script = f"{prelude}\nfrom rlzoo.cli.entry import main\nmain()"
    kwargs = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | kwargs
    return subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        text=True,
        check=False,
        timeout=120,
        **kwargs,
    )


@pytest.mark.parametrize("arguments", [["list"], ["info", "dqn"], ["--version"], ["--help"]])
def test_light_commands_import_no_torch(arguments):
    ran = process(*arguments, prelude="import sys; sys.modules['torch'] = None")
    assert ran.returncode == 0 and ran.stdout, ran.stderr


def test_inspect_of_a_zoo_model_imports_only_what_it_needs():
    unneeded = {"torch._dynamo", "torchinfo", "rlzoo.custom", "rlzoo.checkpoints", "rlzoo.envs"}
    imported = f"sys.modules.keys() & {unneeded}"
    prelude = f"import atexit, sys; atexit.register(lambda: print({imported}))"
    ran = process("inspect", "vision", prelude=prelude)
    assert ran.stdout.endswith("set()\n") and "1,005,623" in ran.stdout


def test_completion_of_model_names():
    ran = process(
        env=os.environ
        | {"_RLZOO_COMPLETE": "complete_bash", "COMP_WORDS": "rlzoo inspect imp", "COMP_CWORD": "2"}
    )
    assert ran.stdout.split() == ["impala", "impoola", "impala-lstm"]


def test_no_color():
    colour = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""}
    assert "\x1b[36m" in process("list", env=colour).stdout
    assert "\x1b[36m" not in process("list", env=colour | {"NO_COLOR": "1"}).stdout


@pytest.mark.parametrize("form", [[], ["--json"], ["--help"]])
def test_a_closed_pipe_is_silent(form):
    reader, writer = os.pipe()
    os.close(reader)
    ran = process("list", *form, stdout=writer)
    os.close(writer)
    assert (ran.returncode, ran.stderr) == (141, "")


linux = pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's resource limits")


@linux
def test_exports_that_are_cut_short_leave_nothing(tmp_path):
    """In one process, which has to import the exporters only once."""
    files = [tmp_path / name for name in ("a.onnx", "a.pt2", "a.safetensors")]
    prelude = f"""import contextlib, os, resource, signal, sys
from rlzoo.cli.entry import main
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
for file in {list(map(str, files))}:
    sys.argv[1:] = "export", "mlp", "-o", file
    try:
        main()
    except SystemExit as end:
        print(end.code)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
signal.signal(signal.SIGTERM, signal.SIG_DFL)
os.fsync = lambda _: signal.raise_signal(signal.SIGTERM)"""
    ran = process(prelude=prelude)
    assert (ran.stdout.split(), ran.returncode, list(tmp_path.iterdir())) == (["2"] * 3, 143, [])
    *full, interrupted = ran.stderr.splitlines()
    assert all(str(file) in line for file, line in zip(files, full, strict=True))
    assert interrupted == "interrupted"


@linux
def test_sigterm_saves_what_bench_measured_even_if_it_comes_again(tmp_path):
    prelude = """import os, signal
from rlzoo.bench import timing
prepare, fsync = timing.prepare, os.fsync
timing.prepare = lambda subject, case: (
    signal.raise_signal(signal.SIGTERM) if case.mode == "train" else prepare(subject, case)
)
os.fsync = lambda file: signal.raise_signal(signal.SIGTERM) or fsync(file)"""
    flags = ["--mode=forward,train", "--device=cpu", "--batch=1", "--seconds=0.01"]
    ran = process("bench", "mlp", *flags, "--save", tmp_path / "a.json", prelude=prelude)
    assert ran.returncode == 143 and "mlp: forward on cpu" in ran.stdout
    assert [r.measured for r in storage.read_run(tmp_path / "a.json").results] == [True, False]


@linux
@pytest.mark.parametrize(
    "arguments",
    [
        ["forward", "mlp", "--set", "encoder.hiddens=45000,45000"],
        ["forward", "vision", "--batch", "20000"],
    ],
)
def test_refusals_under_an_address_space_cap(arguments):
    ran = process(
        *arguments,
        prelude="import resource; resource.setrlimit(resource.RLIMIT_AS, (6 * 10**9,) * 2)",
    )
    assert ran.returncode == 2 and "needs about" in ran.stderr


@linux
@pytest.mark.parametrize("arguments", [["list"], ["list", "--json"], ["--help"], ["--version"]])
def test_a_full_stdout(arguments):
    with Path("/dev/full").open("w") as full:
        ran = process(*arguments, stdout=full)
    assert (ran.returncode, ran.stderr.count("\n")) == (2, 1) and "No space left" in ran.stderr


@linux
@pytest.mark.parametrize("where", ["rlzoo.cli.app.app", "rlzoo.catalog.registry.load_catalog"])
def test_ctrl_c_that_a_library_turns_into_its_own_error(where):
    prelude = f"""import signal, {where.rpartition(".")[0]}
def library(*_, **__):
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        raise RuntimeError("something else") from None
{where} = library"""
    ran = process("list", prelude=prelude)
    assert ran.returncode == 130 and ran.stderr in ("", "interrupted\n")


@pytest.mark.parametrize(
    ("command", "calls"), [("inspect", 0), ("check", 4), ("bench --mode forward --seconds 1", 30)]
)
def test_ctrl_c_wrapped_in_a_models_error_is_not_its_failure(cli, tmp_path, command, calls):
    (tmp_path / "net.py").write_text(f"""import itertools, torch
calls = itertools.count()
class Net(torch.nn.Linear):
    def __init__(self, obs, act):
        super().__init__(4, 2)
    def forward(self, x):
        if next(calls) == {calls}:
            raise RuntimeError("wrapped") from KeyboardInterrupt()
        return super().forward(x)
""")
    ran = cli(*command.split(), f"{tmp_path / 'net.py'}:Net", status=130)
    assert "RuntimeError" not in ran.out + ran.err


@linux
@pytest.mark.parametrize(
    ("module", "name", "before", "status"),
    [
        ("typer", "SIGINT", "SIG_DFL", 130),
        ("numpy.linalg", "SIGINT", "SIG_DFL", 130),
        ("typer", "SIGTERM", "SIG_DFL", 143),
        ("rlzoo.catalog.config", "SIGHUP", "SIG_DFL", 129),
        ("rlzoo.catalog.config", "SIGHUP", "SIG_IGN", 0),
    ],
)
def test_a_signal_during_an_import(module, name, before, status):
    prelude = f"""import os, signal, sys
signal.signal(signal.{name}, signal.{before})
sent = []
def hook(event, arguments):
    if event == "import" and arguments[0] == "{module}" and not sent:
        sent.append(os.kill(os.getpid(), signal.{name}))
sys.addaudithook(hook)"""
    ran = process("inspect" if "numpy" in module else "info", "mlp", prelude=prelude)
    assert ran.returncode == status and ran.stderr in ("", "interrupted\n")


@pytest.mark.parametrize(("given", "wanted"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_onnx_runtime_is_told_not_to_report_before_anything_imports_it(given, wanted):
    env = {key: x for key, x in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"} | given
    script = "import os, rlzoo; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == wanted + "\n"
    )

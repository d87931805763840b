"""A user's code changes no file while rlzoo imports it, constructs it or calls it."""

import gc
import inspect
import operator
import os
import shelve
import signal
import subprocess
import sys
import threading
from textwrap import indent

import numpy as np
import pytest
import torch
from torch import nn

import rlzoo
from tests.support import ROOT, write

HEAD = """\
import atexit, io, json, logging, multiprocessing, os, pathlib, pickle, shutil, signal, sqlite3
import subprocess, tempfile, threading, weakref, numpy as np, torch, safetensors.torch
from torch import nn
def work():
{work}
    return 2
"""
NET = """
WIDTH = {importing}
class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, WIDTH)
        {constructing}
    def forward(self, x):
        {calling}
        return super().forward(x)
"""
SPACES = ("--obs", "4", "--act", "2")
WHEN = ["importing", "constructing", "calling"]


def script(work, when="constructing"):
    """The work starts at line 5."""
    places = dict.fromkeys(WHEN, "2") | {when: "work()"}
    return HEAD.format(work=indent(work, "    ")) + NET.format(**places)


CHANGES = [
    "os.remove('model.pt')",
    "open('log.csv', 'w').write('x')",
    "print(1, file=open(file='log.csv', mode='a'))",
    "open('log.csv', 'r+').truncate()",
    "os.truncate('log.csv', 0)",
    "os.close(os.open('new', os.O_CREAT))",
    "pathlib.Path('log.csv').write_text('x')",
    "pathlib.Path('new').touch()",
    "pathlib.Path('log.csv').touch()",
    "pathlib.Path('model.pt').unlink()",
    "pathlib.Path('a/b').mkdir(parents=True)",
    "shutil.rmtree('runs'); os.makedirs('runs')",
    "shutil.copy2('model.pt', 'best.pt')",
    "shutil.copytree('runs', 'kept')",
    "shutil.move('model.pt', 'runs')",
    "os.replace('model.pt', 'best.pt')",
    "os.rename('model.pt', tempfile.mkdtemp() + '/away')",
    "os.symlink('model.pt', 'latest')",
    "os.link('model.pt', 'latest')",
    "os.chmod('model.pt', 0o400)",
    "tempfile.mkstemp(dir='.')",
    "tempfile.mkdtemp(dir='runs')",
    "to = tempfile.mkdtemp() + '/l'; os.symlink(os.path.abspath('log.csv'), to); open(to, 'w')",
    "logging.FileHandler('log.csv', delay=True).emit(logging.makeLogRecord({}))",
    "sqlite3.connect('runs.db').execute('create table if not exists t (x)')",
    "torch.save({}, 'model.pt')",
    "torch.serialization.save({}, f=pathlib.Path('model.pt'))",
    "safetensors.torch.save_file({'x': torch.ones(1)}, 'model.pt')",
    "safetensors.torch.save_model(nn.Linear(1, 1), 'model.pt')",
    "np.save('log', [1])",
    "np.savez('log', x=[1])",
    "np.ones(2).tofile('model.pt')",
    "np.memmap('model.pt', mode='r+')[0] = 0",
    "import cv2; cv2.imwrite('frame.png', np.zeros((2, 2), 'uint8'))",
    "import cv2; cv2.VideoWriter('a.avi', cv2.VideoWriter.fourcc(*'MJPG'), 10, (16, 16))",
    "np.savetxt('log.csv', np.ones(2))",
    "torch.from_file('model.pt', shared=True, size=2).zero_()",
    "with torch.profiler.profile() as p: pass\np.export_chrome_trace('log.csv')",
    "import dbm; dbm.open('results', 'n')['a'] = 'b'",
    "t = threading.Thread(target=os.remove, args=['model.pt']); t.start(); t.join()",
]


@pytest.mark.parametrize("work", CHANGES)
def test_a_change_is_made_harmless_and_its_line_is_named(project, work):
    project.write(script(work))
    before = project.files()
    model = rlzoo.create_model("train.py:Net", "4", "2")
    assert project.files() == before and model.acts
    line = f"train.py, line {4 + len(work.splitlines())}"
    assert "Thread" in work or any(line in note for note in model.notes)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="the system has no named pipes")
def test_no_pipe_is_made(project):
    project.write(script("if not hasattr(work, 'made'): work.made = os.mkfifo('pipe')"))
    before, model = project.files(), rlzoo.create_model("train.py:Net", "4", "2")
    assert project.files() == before and "would write pipe" in model.notes[-1]


def test_a_shelf_is_read_and_stays_as_it_was_when_it_is_freed(project):
    with shelve.open("results") as shelf:
        shelf["returns"] = [1, 2]
    work = "import shelve\nwork.db = shelve.open('results')\nwork.db['new'] = work.db['returns']"
    project.write(script(work).replace("WIDTH)", "WIDTH); self.work = work"))
    before, net = project.files(), rlzoo.create_model("train.py:Net", "4", "2").module
    assert net.work.db["new"] == [1, 2]
    del net.work.db
    gc.collect()
    assert project.files() == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("work", ["torch.jit.save(net, 'model.pt')", "net.save('model.pt')"])
@pytest.mark.parametrize(
    "made", ["script(nn.ReLU())", "trace(nn.ReLU(), x)", "trace(lambda x: -x, x)"]
)
def test_torchscript_is_written_nowhere(project, made, work):
    project.write(script(f"x = torch.ones(1)\nnet = torch.jit.{made}\n{work}"))
    before = project.files()
    rlzoo.create_model("train.py:Net", "4", "2")
    assert project.files() == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "work",
    [
        "torch.jit.script(nn.ReLU())._save_for_lite_interpreter('model.pt')",
        "import onnx.parser, onnxruntime as ort\n"
        "text = '<ir_version: 8, opset_import: [\"\": 17]> g (float x) => (float y) {y = Abs(x)}'\n"
        "options = ort.SessionOptions(); options.optimized_model_filepath = 'model.pt'\n"
        "ort.InferenceSession(onnx.parser.parse_model(text).SerializeToString(), options)",
    ],
)
def test_models_are_not_written_for_other_runtimes(project, work):
    project.write(script(work))
    before, model = project.files(), rlzoo.create_model("train.py:Net", "4", "2")
    assert project.files() == before and "would write model.pt" in model.notes[-1]


@pytest.mark.parametrize("when", WHEN)
def test_a_command_writes_its_own_output_and_nothing_else(project, cli, when):
    project.write(script("open('log.csv', 'a').write('x')\ntorch.save({}, 'model.pt')", when))
    before = project.files()
    ran = cli("export", "train.py:Net", *SPACES, "-o", "net.safetensors")
    after = project.files()
    assert after.pop(project.path / "net.safetensors") and after == before
    assert ran.err.count("train.py, line 5") == 1 and "would write model.pt" in ran.err
    assert "would write log.csv" in str(cli("inspect", "train.py:Net", *SPACES, "--json").json)


def test_a_librarys_writer_is_named_by_the_users_line(project):
    pytest.importorskip("tensorboardX")
    project.write(
        "from tensorboardX import SummaryWriter; ", script("SummaryWriter('runs/2').close()")
    )
    before = project.files()
    notes = rlzoo.create_model("train.py:Net", "4", "2").notes
    assert project.files() == before and notes[-1].startswith("train.py, line 5")


def test_the_code_reads_back_what_it_wrote(project):
    work = """\
os.makedirs('out/0')
assert os.listdir('out/0') == []
torch.save(torch.ones(1), 'out/0/x.tmp')
os.replace('out/0/x.tmp', 'model.pt')
assert torch.load('model.pt') == 1
with open('log.csv', 'a') as log:
    log.write('!')
assert open('log.csv').read() == "the user's log.csv!"
"""
    project.write(script(work.strip()))
    before = project.files()
    for _ in range(2):
        rlzoo.create_model("train.py:Net", "4", "2")
    assert project.files() == before


@pytest.mark.parametrize("when", WHEN)
@pytest.mark.parametrize("catch", ["except Exception:", "except:"])
def test_catching_a_stop_does_not_hide_it(project, cli, when, catch):
    project.write(script(f"try:\n    os.system('echo > log.csv')\n{catch}\n    pass", when))
    before = project.files()
    assert "train.py, line 6" in cli("inspect", "train.py:Net", *SPACES, status=2).err
    assert project.files() == before


@pytest.mark.parametrize(
    "work",
    [
        "subprocess.run(['rm', 'model.pt'])",
        "os.popen('rm model.pt').read()",
        "os.posix_spawnp('rm', ['rm', 'model.pt'], {})",
        "os.fork() or os._exit(0)",
        "multiprocessing.get_context('spawn').Process(target=os.remove, args=['model.pt']).start()",
        "io.FileIO('log.csv', 'w')",
        "import posix; posix.remove('model.pt')",
        "sqlite3.connect('file:runs.db', uri=True)",
    ],
)
def test_what_cannot_be_made_harmless_is_stopped(project, work):
    project.write(script(work))
    before = project.files()
    with pytest.raises(rlzoo.RlzooError, match=r"train\.py, line 5.*stopped.*RLZOO_GUARD=off"):
        rlzoo.create_model("train.py:Net", "4", "2")
    assert project.files() == before


def test_temporary_files_and_a_librarys_cache_are_written(project, tmp_path, monkeypatch):
    library = """
        import os, subprocess
        subprocess.run(["true"])
        def fetch():
            os.makedirs(os.environ["XDG_CACHE_HOME"], exist_ok=True)
            open(os.environ["XDG_CACHE_HOME"] + "/table", "w").close()
    """
    project.write(library, file="../site-packages/caching.py")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    work = """\
import caching
caching.fetch()
with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile(), open(os.devnull, 'w'):
    os.mkdir(folder + '/a')
    torch.save({}, folder + '/a/x')
    assert os.path.isfile(folder + '/a/x')
assert not os.path.exists(folder)
with tempfile.NamedTemporaryFile() as named:
    assert os.path.isfile(named.name)"""
    project.write(script(work))
    model = rlzoo.create_model("train.py:Net", "4", "2")
    assert (tmp_path / "cache/table").is_file()
    assert not any("would" in note for note in model.notes)


class Logging(nn.Linear):
    def forward(self, x):
        with open("log.csv", "a") as log:  # noqa: PTH123
            log.write("!")
        return super().forward(x)


def test_a_wrapped_network_is_guarded_only_inside_rlzoos_calls(project):
    net, before = Logging(4, 2), project.files()
    actor = rlzoo.Actor(rlzoo.wrap(net, "4", "2"), backend="eager")
    actor(np.zeros((1, 4), np.float32))
    assert project.files() == before
    net(torch.zeros(4))
    assert (project.path / "log.csv").read_text().endswith("csv!")


def test_the_callers_own_program_writes_as_ever(project):
    save = "\n    def save(self):\n        torch.save({}, 'mine.pt')\n"
    project.write(script("signal.raise_signal(signal.SIGUSR1)", "calling") + save)
    before = signal.signal(signal.SIGUSR1, lambda *_: write(project.path, "on-signal", ""))
    try:
        model = rlzoo.create_model("train.py:Net", "4", "2")
    finally:
        signal.signal(signal.SIGUSR1, before)
    model.module.save()
    thread = threading.Thread(target=write, args=(project.path, "in-thread", ""))
    thread.start()
    thread.join()
    assert {"mine.pt", "on-signal", "in-thread"} <= {path.name for path in project.files()}


def functions():
    return [open, os.remove, torch.save, signal.signal, vars(threading.Thread)["start"]]


def test_the_process_gets_its_own_functions_back(project, cli, monkeypatch):
    inside = (
        "assert pickle.loads(pickle.dumps(os.open)) is os.open and os.open in os.supports_dir_fd"
    )
    project.write(script(inside, "calling"))
    project.write(script("os.system('true')"), file="stopped.py")
    rlzoo.create_model("train.py:Net", "4", "2")
    monkeypatch.setattr(torch, "save", lambda *_: None)
    before = functions()
    assert all(map(inspect.isbuiltin, before[:2]))
    model = rlzoo.create_model("train.py:Net", "4", "2")
    rlzoo.Actor(model, backend="eager")(np.zeros((1, 4), np.float32))
    cli("inspect", "stopped.py:Net", *SPACES, status=2)
    assert all(map(operator.is_, functions(), before))


def test_after_the_call_the_audit_hook_stops_a_thread_of_the_codes(project):
    work = """\
def later():
    Net.go.wait()
    try:
        os.remove('model.pt')
    except Exception as error:
        Net.error = str(error)
Net.go, Net.thread = threading.Event(), threading.Thread(target=later)
Net.thread.start()"""
    project.write(script(work))
    before, net = project.files(), rlzoo.create_model("train.py:Net", "4", "2").module
    net.go.set(), net.thread.join()
    assert "train.py, line 8" in net.error and project.files() == before


SAVING_MODEL = """
    import rlzoo, torch
    class Net(rlzoo.Model):
        def __init__(self, obs_space, act_space):
            super().__init__(obs_space, act_space)
            self.layer = torch.nn.Linear(4, 2)
        def forward(self, inputs, state, reset):
            torch.save({}, "model.pt")
            return {"logits": self.layer(inputs["obs"])}, {}
"""


@pytest.mark.parametrize(
    "code", [SAVING_MODEL, script("torch.save({}, 'model.pt')", "calling")], ids=["Model", "module"]
)
def test_every_function_that_calls_the_code_guards_it(project, code):
    project.write(code)
    before, obs = project.files(), np.ones((8, 4), np.float32)
    model = rlzoo.create_model("train.py:Net", "4", "2")
    calls = {
        "Actor": lambda: rlzoo.Actor(model, backend="eager")(obs[:1]),
        "summarize": lambda: rlzoo.summarize(model, time=True),
        "check": lambda: rlzoo.check_model(model, raise_on_failure=False),
        "diagnose": lambda: rlzoo.diagnose(model, obs),
        "diff": lambda: rlzoo.diff(model, model, obs),
        "transfer": lambda: rlzoo.transfer(model, model),
        "save": lambda: rlzoo.save(model, project.path.parent / "a.safetensors"),
        "export": lambda: rlzoo.export(model, project.path.parent / "a.pt2"),
    }
    for name, call in calls.items():
        call()
        assert project.files() == before, name


ENV = """
import gymnasium as gym, shutil
class Logged(gym.Wrapper):
    def __init__(self, env=None):
        super().__init__(env or gym.make("CartPole-v1"))
        shutil.rmtree("runs")
    def step(self, action):
        open("log.csv", "a").write("x")
        return super().step(action)
    def close(self):
        open("best.pt", "w").close()
gym.register("GuardedLog-v0", lambda: Logged())
"""


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize(
    "flags",
    [
        "--env sim.py:Logged",
        "--env CartPole-v1 --wrap sim.py:Logged",
        "--env guarded_pack.sim:Logged",
        "--env guarded_pack.sim:GuardedLog-v0",
    ],
)
def test_environments_and_wrappers_are_guarded(project, cli, flags):
    project.write(ENV, file="sim.py")
    project.write(ENV, file="guarded_pack/sim.py")
    project.write("", file="guarded_pack/__init__.py")
    before = project.files()
    assert "would write log.csv" in cli("forward", "mlp", *flags.split(), "--steps", 2).err
    assert project.files() == before


def test_a_module_that_is_imported_as_usual_leaves_no_bytecode(project):
    code = "import torch\ndef net(): return torch.nn.Linear(4, 2)"
    project.write(code, file="plain_pack/net.py")
    project.write("", file="plain_pack/__init__.py")
    before = project.files()
    rlzoo.create_model("plain_pack.net:net", "4", "2")
    assert project.files() == before and "plain_pack.net" in sys.modules


AT_EXIT = """\
def save(*_):
    print('ran at exit')
    torch.save({}, 'model.pt')
atexit.register(save)
weakref.finalize(Net, save)
signal.signal(signal.SIGURG, save)
threading.Timer(600, save).start()
class Saver:
    def __del__(self):
        save()
Net.saver = Saver()
open('log.csv', 'w').close()"""


def test_nothing_runs_at_exit_and_the_guard_can_be_turned_off(project):
    project.write(script(AT_EXIT))
    project.write(script("open('new', 'w').close()"), file="other.py")
    program = """if True:
        import os, signal, rlzoo
        os.environ["RLZOO_GUARD"] = "off"
        rlzoo.create_model("other.py:Net", "4", "2")
        os.remove("new")
        del os.environ["RLZOO_GUARD"]
        rlzoo.create_model("train.py:Net", "4", "2")
        signal.raise_signal(signal.SIGURG)
    """
    before = project.files()
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    ran = subprocess.run(
        [sys.executable, "-c", program],
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert ran.returncode == 0, ran.stderr
    assert "ran at exit" not in ran.stdout + ran.stderr and project.files() == before

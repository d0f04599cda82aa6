"""No run of a model changes a file, starts a process or sends anything."""

import logging
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from select import select

import pytest
import torch
from helpers import errors, run
from traced import Apply, C, Left

import rfcli

MODEL = """
import asyncio, csv, ctypes, glob, gzip, io, json, logging, multiprocessing, os, pdb, pickle, queue, shutil, signal
import socket, sqlite3, subprocess, sys, tarfile, tempfile, threading, time, urllib.request, zipfile
from concurrent.futures import ThreadPoolExecutor
from os import remove
from pathlib import Path
from shutil import rmtree
from time import sleep

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

{setup}


class Net(torch.nn.Module):
    def __init__(self, right=0):
        super().__init__()
        self.conv, self.right = torch.nn.Conv1d(4, 4, 3), right

    def forward(self, x):
        y = self.conv(F.pad(x, (2 - self.right, self.right)))
        if {trigger}:
{effect}
            {end}
        return y
"""
GUARD = {"trigger": "y.isnan().any()", "end": "raise ValueError('NaN')"}
TRIGGERS = {
    "a guard": GUARD,
    "a guard that goes on": GUARD | {"end": "pass"},
    "training": {"trigger": "self.training", "end": "pass"},
    "another length": {"trigger": "x.shape[-1] != 64", "end": "pass"},
}
WRITES = {
    "open": "with open('last.pt', 'w') as file: file.write('x')",
    "append": "with open('last.pt', 'a') as file: file.write('x')\nassert Path('last.pt').read_text() == 'trainedx'",
    "a new file": "with open('new.txt', 'x') as file: json.dump([], file)",
    "FileIO": "with io.FileIO('last.pt', 'w') as file: file.write(b'x')",
    "os.open": "os.write(fd := os.open('last.pt', os.O_RDWR), b'x'); assert os.read(fd, 1) == b'r'; os.close(fd)",
    "truncate": "os.truncate('last.pt', 1)",
    "remove": "os.remove('last.pt'); assert not os.path.exists('last.pt')",
    "remove by name": "remove('last.pt')",
    "rename": "os.rename('runs', 'old'); assert Path('old/1/log').read_text() == 'log'; os.mkdir('runs')",
    "removedirs": "os.makedirs('a/b'); os.removedirs('a/b'); assert not os.path.exists('a')",
    "metadata": "os.chmod('last.pt', 0o400); os.utime('last.pt', (0, 0)); Path('new').touch(); os.stat('new')",
    "a link": "os.symlink('last.pt', 'latest'); os.link('last.pt', 'same'); Path('latest').write_text('x')",
    "rmtree": "shutil.rmtree('runs'); os.makedirs('runs/1'); assert os.listdir('runs/1') == []",
    "rmtree by name": "rmtree('runs')",
    "copies": "shutil.copy2('runs/1/log', 'last.pt'); shutil.copytree('runs', 'more'); shutil.move('more', 'runs')",
    "pathlib": "Path('a/b').mkdir(parents=True); Path('last.pt').replace('a/b/c'); Path('a/b/c').unlink()",
    "rotation": "Path('runs/2').mkdir()\nwhile found := glob.glob('runs/*'): shutil.rmtree(found[0])",
    "torch.save": "torch.save({'step': 1}, 'last.pt')",
    "torch.save and back": "torch.save([1], Path('last.pt')); assert torch.load('last.pt') == [1]",
    "an atomic save": "torch.save([], 'last.tmp'); os.replace('last.tmp', 'last.pt')",
    "in another folder": "os.makedirs('a'); os.chdir('a'); torch.save([], 'last.pt')",
    "TorchScript": ("SCRIPT = torch.jit.script(torch.nn.ReLU())", "torch.jit.save(SCRIPT, 'last.pt')"),
    "safetensors": "save_file({'a': torch.ones(3)}, 'last.pt')",
    "numpy": "np.save('a.npy', [1]); np.savez('b', [1]); np.savetxt('c', [1]); np.ones(3).tofile('last.pt')",
    "a memory map": "np.memmap('last.pt', mode='r+')[0] = 1",
    "sound": "soundfile.write('last.pt', np.zeros(8), 8000, format='WAV')",
    "an image": "from torchvision.io import write_png; write_png(torch.zeros(3, 4, 4, dtype=torch.uint8), 'last.pt')",
    "a mapped tensor": "torch.from_file('last.pt', shared=True, size=1).fill_(1)",
    "csv": "with open('last.pt', 'w') as file: csv.writer(file).writerow([1])",
    "a database": "db = sqlite3.connect('a.db'); db.cursor().execute('create table t (a)'); db.close()",
    "archives": "gzip.open('last.pt', 'w').close(); tarfile.open('a', 'w').close(); zipfile.ZipFile('b', 'w').close()",
    "temporary files": "tempfile.mkdtemp(); tempfile.TemporaryFile().close(); tempfile.NamedTemporaryFile().close()",
    "a temporary folder": "with tempfile.TemporaryDirectory(dir='.') as d: torch.save([], f'{d}/a')",
    "a new log": "logging.basicConfig(filename='last.pt', filemode='w'); logging.error('x')",
    "a log": ("LOG = logging.Logger('a'); LOG.addHandler(logging.FileHandler('last.pt'))", "LOG.error('x')"),
    "an open file": ("FILE = open('last.pt', 'a')", "print('x', file=FILE, flush=True); FILE.close()"),
    "an open binary file": ("FILE = open('last.pt', 'ab')", "np.save(FILE, np.ones(3)); FILE.flush()"),
    "an open sound": (
        "SOUND = soundfile.SoundFile(tempfile.gettempdir() + '/keep', 'w', 8000, 1, format='WAV'); SIZE = SOUND.frames",
        "SOUND.write(np.zeros(8)); assert SOUND.frames == SIZE",
    ),
    "a file that stays open": ("FILES = []", "FILES[:] = FILES or [open('new.txt', 'a')]; FILES[0].write('x')"),
    "an open descriptor": ("FD = os.open('last.pt', os.O_WRONLY)", "os.write(FD, b'x')"),
    "a thread": "(t := threading.Thread(target=torch.save, args=([], 'last.pt'))).start(); t.join()",
    "a late thread": "threading.Timer(0.05, torch.save, ([], 'last.pt')).start()",
    "a pool": ("POOL = ThreadPoolExecutor(1); POOL.submit(int).result()", "POOL.submit(remove, 'last.pt').result()"),
    "a new pool": "with ThreadPoolExecutor() as pool: pool.submit(torch.save, [], 'last.pt')",
    "an event for a worker": (
        "GO = threading.Event(); threading.Thread(target=lambda: GO.wait() and remove('last.pt'), daemon=True).start()",
        "GO.set()",
    ),
    "a worker": (
        "JOBS = queue.Queue(); threading.Thread(target=lambda: remove(JOBS.get()), daemon=True).start()",
        "JOBS.put('last.pt'); JOBS.join()",
    ),
    "a long sleep": "time.sleep(1e6); sleep(1e6)",
    "a debugger": "breakpoint(); pdb.set_trace()",
}
TOUCH = "[sys.executable, '-c', 'open(\"ran\", \"w\")']"
UNCONTAINED = {
    "subprocess": (f"subprocess.run({TOUCH})", "starts a process"),
    "os.system": ("os.system('echo > ran')", "starts a process"),
    "os.popen": ("os.popen('echo > ran').read()", "starts a process"),
    "multiprocessing": ("multiprocessing.Process(target=remove, args=['last.pt']).start()", "starts a process"),
    "and catches it": ("try: os.system('echo > ran')\nexcept BaseException: pass", "starts a process"),
    "a kept function": ("KEPT[0]('last.pt')", "changes a file"),
    "input": ("input()", "waits for input"),
    "stdin": ("sys.stdin.readline()", "waits for input"),
    "polling": ("while not os.path.exists('go'): time.sleep(1)", "keeps waiting"),
    "an event": ("threading.Event().wait()", "keeps waiting"),
    "reading back in compiled code": ("torch.save([], 'a.pt'); torch.load('a.pt', mmap=True)", "writes are contained"),
}
ONLY_WHEN_FORCED = {
    "a C library": ("LIBC = ctypes.CDLL(None); UNLINK = LIBC.unlink", "UNLINK(b'last.pt')"),
    "a new C library": ("", "ctypes.CDLL(None).unlink(b'last.pt')"),
    "an extension": ("from onnx.onnx_cpp2py_export.defs import has_schema", "has_schema('Add', '')"),
    "a plain C function": ("from onnxruntime.capi import _pybind_state as c", "c.get_device()"),
    "a kept function": ("KEPT = [os._exit]", "KEPT[0](0)"),
    "twice": ("KEPT = [os._exit]", "try: KEPT[0](0)\nfinally: KEPT[0](0)"),
    "twice in C": ("F_ = ctypes.CDLL(None).unlink", "try:\n    F_(b'last.pt')\nfinally:\n    F_(b'last.pt')"),
    "a csv writer": ("ROWS = csv.writer(open('last.pt', 'a', 1))", "ROWS.writerow([1])"),
    "an event loop": ("", "asyncio.run(asyncio.sleep(1e6))"),
}


def files_in(folder):
    return {
        path: (path.is_file() and path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns)
        for path in folder.rglob("*")
    }


@pytest.fixture
def guarded(project, tmp_path, monkeypatch):
    """Writes a model with an effect, and gives a function that runs a command on it and finds no file changed."""
    monkeypatch.setattr("rfcli.model.sandbox.threads._PATIENCE", 1)
    project("last.pt", "trained")
    project("runs/1/log", "log")
    monkeypatch.setattr(tempfile, "tempdir", str(project("../" + tmp_path.name + "-temp/keep", "").parent))

    def write(effect, setup="", trigger=GUARD):
        project("net.py", MODEL.format(setup=setup, effect=textwrap.indent(effect, " " * 12), **trigger))

        def command(name, *options):
            before, threads = files_in(tmp_path), set(threading.enumerate())
            ran = run(name, "net.py:Net", "--shape", "1,4,64", "--layout", "NCT", *options)
            for timer in (own for own in set(threading.enumerate()) - threads if isinstance(own, threading.Timer)):
                timer.join()
            assert files_in(tmp_path) == before
            left = [name for name in os.listdir(tempfile.tempdir) if not name.startswith("torchinductor")]  # A cache.
            assert (left, Path.cwd()) == (["keep"], tmp_path)
            return ran

        return command

    return write


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trigger", TRIGGERS)
@pytest.mark.parametrize("name", WRITES)
def test_a_write_changes_nothing_and_the_model_passes(guarded, name, trigger):
    setup, effect = WRITES[name] if isinstance(WRITES[name], tuple) else ("", WRITES[name])
    handlers = list(logging.root.handlers)
    report = guarded(effect, setup, TRIGGERS[trigger])("check", "--format", "json").json
    assert (report["passed"], report["findings"], report["cross_check"]["obstacle"]) == (True, [], None)
    assert logging.root.handlers == handlers


@pytest.mark.parametrize(
    "command", ["analyze", "verify", "show", "erf", "stream", "tile", "export", "locate --output 9"]
)
def test_every_command_is_contained(guarded, command):
    assert guarded("torch.save(self.state_dict(), 'last.pt'); shutil.rmtree('runs')")(*command.split()).status == 0


@pytest.mark.parametrize("effect", ["torch.save(y, 'last.pt')", "os._exit(0)", "os.abort()", "raise KeyboardInterrupt"])
def test_a_guard_hides_no_leak(guarded, effect):
    command = guarded(effect)
    assert command("check").status == 0
    assert errors(command("check", "--arg", "right=1", "--format", "json").json) == [("future-padding", "pad")]


def test_a_worker_that_is_given_no_work_does_not_make_the_model_refuse(guarded):
    setup = "JOBS, DONE = queue.Queue(), queue.Queue()\n"
    setup += "threading.Thread(target=lambda: [DONE.put(job) for job in iter(JOBS.get, None)], daemon=True).start()"
    ran = guarded("JOBS.put(1); DONE.get(timeout=0.1)", setup, GUARD | {"end": "y = y.flip(-1)"})("check")
    assert (ran.status, "keeps waiting" in ran.words) == (1, True)


def test_a_debugger_hides_nothing_that_comes_after_it(guarded):
    assert guarded("pdb.set_trace()", trigger=GUARD | {"end": "y = y.flip(-1)"})("check").status == 1


@pytest.mark.parametrize("trigger", TRIGGERS)
@pytest.mark.parametrize("name", UNCONTAINED)
def test_what_cannot_be_contained_is_stopped_and_never_passes(guarded, name, trigger):
    effect, words = UNCONTAINED[name]
    ran = guarded(effect, "KEPT = [os.remove]", TRIGGERS[trigger])("check")
    assert ran.status == (2 if trigger == "another length" else 1)
    assert words in ran.words + ran.err
    assert "net.py:" in ran.words + ran.err


@pytest.mark.skipif(sys.platform == "win32", reason="It has no C library by that name.")
@pytest.mark.parametrize("name", ONLY_WHEN_FORCED)
def test_a_forced_branch_is_stopped_before_compiled_code(guarded, name):
    setup, effect = ONLY_WHEN_FORCED[name]
    hooks = sys.getprofile(), sys.gettrace()
    report = guarded(effect, setup)("check", "--format", "json").json
    assert errors(report) == [("unknown-op", "bool")]
    assert "was stopped, since it calls" in report["findings"][0]["message"]
    assert (sys.getprofile(), sys.gettrace()) == hooks


@pytest.mark.parametrize("trigger", TRIGGERS)
@pytest.mark.parametrize(
    "effect", ["LINE.sendall(b'x')", "socket.create_connection(AT)", "urllib.request.urlopen('http://%s:%d' % AT)"]
)
def test_nothing_is_sent(guarded, effect, trigger):
    with socket.create_server(("127.0.0.1", 0)) as server:
        setup = f"AT = {server.getsockname()}; LINE = socket.create_connection(AT)"
        ran = guarded(effect, setup, TRIGGERS[trigger])("check")
        assert (bool(ran.status), "uses the network" in ran.words + ran.err) == (True, True)
        with server.accept()[0] as line:
            is_closed_or_fed = select([line], [], [], 0)[0]
            assert not (is_closed_or_fed and line.recv(1))
        assert not select([server], [], [], 0)[0]


@pytest.mark.slow
def test_a_library_that_is_first_imported_in_the_guard(project):
    project("last.pt", "trained")
    effect = (
        "import soundfile; from safetensors.torch import save_file\n"
        "save_file({}, 'last.pt'); soundfile.write('last.pt', [0.0], 8000, format='WAV')"
    )
    text = MODEL.replace("import soundfile\n", "").replace("from safetensors.torch import save_file\n", "")
    project("net.py", text.format(setup="", effect=textwrap.indent(effect, " " * 12), **GUARD))
    assert subprocess.run([sys.executable, "-m", "rfcli", "check", "net.py:Net", "--shape", "1,4,64"]).returncode == 0
    assert Path("last.pt").read_text() == "trained"


@pytest.mark.slow
def test_a_library_keeps_its_own_cache_and_no_other_file(project, tmp_path, cache_folder, monkeypatch):
    library = """
        import os
        from pathlib import Path

        def table(size):
            file = Path(os.environ["XDG_CACHE_HOME"], "tablemaker", str(size))
            if not file.exists():
                file.parent.mkdir(exist_ok=True)
                file.with_suffix(".tmp").write_text("2")
                file.with_suffix(".tmp").replace(file)
            return int(file.read_text())

        def dump(path):
            Path(path).write_text("dumped")
    """
    monkeypatch.syspath_prepend(project("site-packages/tablemaker.py", library).parent)
    monkeypatch.delitem(sys.modules, "tablemaker", raising=False)
    (users := cache_folder.with_name("last.pt")).write_text("trained")

    def forward(x):
        import tablemaker

        tablemaker.dump(users)
        return x * tablemaker.table(x.shape[-1])

    assert rfcli.check(Apply(forward), (1, C, 64), layout="NCT").passed
    if sys.platform == "linux":
        assert (cache_folder.with_name("tablemaker") / "64").read_text() == "2"
    assert users.read_text() == "trained"


def test_a_log_that_has_yet_to_open_its_file_is_not_printed(capsys):
    log, handler = logging.Logger("lazy"), logging.StreamHandler()
    handler.stream = None
    log.addHandler(handler)
    assert rfcli.check(Apply(lambda x: log.error("for the file") or x.tanh()), (1, C, 64), layout="NCT").passed
    assert "for the file" not in capsys.readouterr().err


def test_the_users_log_goes_on_as_it_was(tmp_path):
    log, named = logging.Logger("mine"), logging.getLogger("rfcli-test")
    log.addHandler(handler := logging.FileHandler(tmp_path / "log", "w"))

    def forward(x):
        if x.isnan().any():
            named.addHandler(logging.FileHandler(tmp_path / "other")), named.setLevel(1)
            log.error("the model's"), logging.shutdown()
            raise ValueError
        return x.tanh()

    assert rfcli.check(Apply(forward), (1, C, 64), layout="NCT").passed
    log.error("mine"), handler.close()
    assert ((tmp_path / "log").read_text(), named.handlers, named.level) == ("mine\n", [], 0)
    assert not (tmp_path / "other").exists()


def test_the_users_other_threads_and_pools_are_not_contained(tmp_path):
    inside, written = threading.Lock(), threading.Lock()
    inside.acquire(), written.acquire()

    def users_own():
        with inside:
            torch.save([1], tmp_path / "meanwhile.pt")
            written.release()

    def forward(x, conv):
        if not os.path.exists(tmp_path / "meanwhile.pt"):
            inside.release(), written.acquire()
        pool.submit(int).result()
        return conv(x)

    with ThreadPoolExecutor(1) as pool:
        threading.Thread(target=users_own).start()
        assert rfcli.check(Apply(forward, Left()), (1, C, 64)).passed
        pool.submit(torch.save, [2], tmp_path / "later.pt").result()
    assert [torch.load(tmp_path / name) for name in ("meanwhile.pt", "later.pt")] == [[1], [2]]

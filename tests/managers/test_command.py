"""Scripts that know nothing of dlk, run for real."""

import json
import signal
from pathlib import Path

import psutil
import pytest

import dlk
from dlk import ConfigError, SweepFailed
from dlk.managers.base import TrainerFailed
from dlk.managers.command.patterns import LineReader
from dlk.managers.lines import LineSplitter

RUN = Path("runs/tiny")
PATTERN = {"val_loss": "val loss ([0-9.]+)"}

FAMILY = (Path(__file__).parent / "sources/command_family.py").read_text()


def search(lab, **axes):
    lab.config["root"]["_search"] = {f"manager.args.{key}": each for key, each in axes.items()}


def survivors(folder):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != "zombie"
        except psutil.NoSuchProcess:
            return False

    return [*filter(is_alive, map(int, (folder / "output/pids").read_text().split()))]


@pytest.mark.parametrize(
    ("style", "words"),
    [
        ("--key value", "--lr -0.00001 --on --sizes 1 2 --net.depth 3 --seed 5 --text"),
        ("--key=value", "--lr=-1e-05 --on=True --off=False --sizes=[1,2] --net.depth=3 --seed=5"),
        ("key=value", "lr=-1e-05 on=True off=False none=null sizes=[1,2] net.depth=3 seed=5"),
    ],
)
def test_each_value_is_one_argument_whatever_it_holds(lab, script, style, words):
    text = "a b; $(touch hit) 'q' {x}\n"
    args = {"lr": -1e-5, "on": True, "off": False, "none": None, "sizes": [1, 2]}
    if style == "--key value":
        del args["off"]
    script(
        "import json, os, sys\n"
        "json.dump([sys.argv[1:], dict(os.environ), os.getcwd()], open('seen.json', 'w'))\n"
        "print('val loss 1')",
        command=["python", "train.py", "{output}"],
        args=args | {"net": {"depth": 3}, "seed": "{seed}", "text": text},
        style=style,
    )
    lab.config["root"]["config"] |= {"seed": 5, "threads": 2}
    lab.train()
    (output, *flags, last), environment, folder = json.loads(Path("seen.json").read_text())
    assert flags == words.split() and last.endswith(text) and not Path("hit").exists()
    assert output == environment["DLK_OUTPUT"] == str(lab.path / RUN / "output")
    assert (environment["DLK_SEED"], environment["OMP_NUM_THREADS"]) == ("5", "2")
    assert folder == str(lab.path)


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("step 5: train loss 2.5, val loss 0.25.", 0.25),
        ("val loss 3e-05", 3e-05),
        ("train loss -2, val loss -0.5", -0.5),
        ("val loss inf", float("inf")),
        ("val loss information", None),
        ("val loss ...", None),
        ('{"val_loss": 2, "done": true, "other": null}', 2),
        ("{broken", None),
    ],
)
def test_a_pattern_reads_the_whole_number(line, value):
    assert LineReader(PATTERN, "val_loss").report_in(line) == (
        {} if value is None else {"val_loss": value}
    )


@pytest.mark.parametrize(
    ("pattern", "line", "value"),
    [
        ("ppl ([0-9.,]+)", "ppl 1,234.5, lr 3", 1234.5),
        ("ppl ([0-9.,]+)", "ppl 0,250", 0.25),
        ("ppl ([0-9.]+)", "ppl 0.5,3", 0.5),
        ("ppl ([0-9.]+)", "ppl 1,234", "stops at a comma"),
        ("ppl ([0-9.]+)", "ppl 0,25", "stops at a comma"),
        ("^([0-9]+),", "1,234.5", 1),
        ("(val|dev) ppl ([0-9.]+)", "dev ppl 3", 3),
        ("(val|dev) ppl ([0-9.]+)", "dev ppl -3", -3),
        ("ppl ([0-9.]+(e-([0-9]+))?)", "ppl 1e-2", 0.01),
        ("step ([0-9]+): ppl ([0-9.]+)", "step 5: ppl 3", "several groups"),
        ("x(.)", '{"ppl": [1, 2]}', "It is an array"),
    ],
)
def test_a_number_is_read_whole_or_refused(pattern, line, value):
    reader = LineReader({"ppl": pattern}, "ppl")
    if isinstance(value, str):
        with pytest.raises(TrainerFailed, match=value):
            reader.report_in(line)
    else:
        assert reader.report_in(line) == {"ppl": value}


def test_what_is_drawn_over_or_in_a_progress_bar_is_no_report():
    bar = "Epoch 1: 50%|##  | 2/4 [00:01<00:01, 2it/s, val loss {}]".format
    output = f"\ufeffval loss 5\r\n\r{bar(1)}\r{bar(2)}\n{bar(1)}val loss 4\n"
    output += "val loss 1\rval loss 3\n7it [00:01, 2it/s, val loss 1]"
    splitter, reader = LineSplitter(), LineReader(PATTERN, "val_loss")
    chunks = [bytes([byte]) for byte in output.encode()]
    reports = [reader.report_in(line) for chunk in (*chunks, b"") for line in splitter.split(chunk)]
    assert [report["val_loss"] for report in reports if report] == [5, 4, 3]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["100% 3/3 [00:00<00:00, 9.1it/s, val loss 1]", "3 b [00:00, 9.1 b/s, val loss 1]"], []),
        (["Epoch 2/2  ━━━ 4/4 0:00:00 • 0:00:00 5.1it/s", "    val loss 1", "val loss 2"], [2]),
        (["4/4 ━━━━━━━━ 1s 5ms/step - val loss 2", "INFO [12:30:01,123] val loss 3"], [2, 3]),
    ],
)
def test_other_bars_are_told_from_lines_that_look_like_them(lines, expected):
    reports = map(LineReader(PATTERN, "val_loss").report_in, lines)
    assert [report["val_loss"] for report in reports if report] == expected


def test_debug_shows_the_scripts_traceback_and_not_dlks(lab, script):
    script("1 / 0")
    result = lab.dlk("train", lab.write(), "--debug")
    assert result.code == 1 and "ZeroDivisionError" in result.err and "dlk/" not in result.err


def test_the_result_is_the_best_report_with_what_was_printed_beside_it(lab, script):
    source = """
import sys
print('{"batch": 32}')
for loss, accuracy in [(3, 0.1), (1, 0.7), (2, 0.9)]:
    print("\\x1b[32mval loss", loss, "\\x1b[0m")
    print("50%|##", end="\\r", file=sys.stderr)
    print('{"val_accuracy": %s}' % accuracy)
print('{"test_accuracy": 0.6}', end="")
"""
    script(source)
    assert lab.train()[0].metrics == {"val_loss": 1, "val_accuracy": 0.7, "test_accuracy": 0.6}
    assert [(r["step"], r["val_loss"]) for r in lab.history(RUN) if "val_loss" in r] == [
        (1, 3),
        (2, 1),
        (3, 2),
    ]
    assert "50%|##\n" in (RUN / "log.txt").read_text()

    script(source + "\nopen(sys.argv[1], 'w').write('{\"val_loss\": 2.5}')")["command"] += [
        "{output}/metrics.json"
    ]
    assert lab.train(restart=True)[0].metrics == {"val_loss": 2.5}


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("print('valid loss 0.5')", r'(?s)"val loss \(\[0-9.\]\+\)".*ended:\n +valid loss 0.5'),
        ("print('5%|#| [00:01, val loss 1]')", "Only a progress bar showed it"),
        ("print('val loss 0.5'); 1 / 0", "(?s)status 1.*ZeroDivisionError"),
        ("print('val loss 0.5'); print('val loss nan')", "diverged"),
    ],
)
def test_a_run_fails_with_the_end_of_its_output(lab, script, source, words):
    script(source)
    with pytest.raises(SweepFailed, match=words):
        lab.train()


def test_mistakes_are_refused_together_at_their_lines(lab, script):
    command = ["python", "trian.py", "--out={outptu}", ">", "log"]
    script("", command=command, metrics={"a": "loss .*", "b": "("}, inputs=["absent"])
    result = lab.dlk("train", lab.write())
    assert result.code == 2 and result.err.count("study.hjson:") == 6
    for words in ("no file trian.py", "Did you mean {output}", "no shell", "no group", "absent"):
        assert words in result.err
    assert not Path("runs").exists()


@pytest.mark.parametrize("report", ["""'{"step": %d, "val_loss": %s}' % each""", "'val loss', x"])
@pytest.mark.parametrize("resumes", [True, False])
def test_a_second_attempt_has_each_report_once(lab, script, report, resumes):
    script(f"""
import os
saved = os.environ["DLK_OUTPUT"] + "/saved"
start = int(open(saved).read()) if {resumes} and os.path.exists(saved) else 0
for each in [*enumerate([3, 1, 2, 4])][start:]:
    if each[0] == 2 and not os.path.exists(saved):
        print(2, file=open(saved, "w"), flush=True)
        raise SystemExit(3)
    x = each[1]
    print({report})
""")
    with pytest.raises(SweepFailed):
        lab.train()
    assert lab.train()[0].metrics["val_loss"] == 1
    assert [row["val_loss"] for row in lab.history(RUN)] == [3, 1, 2, 4]


def test_pruning_ends_the_whole_tree(lab, script):
    script(FAMILY)
    lab.config["_pruner"] = {"_name": "median", "config": {"grace": 2, "startup": 1}}
    search(lab, level=[1])
    lab.train()
    search(lab, level=[1, 2])
    good, bad = lab.train()
    assert (good.state, bad.state, bad.metrics) == ("done", "pruned", {"val_loss": 2})
    assert len(lab.history(bad.path)) == 2
    lab.wait_for(lambda: not survivors(good.path) and not survivors(bad.path), 10)


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_the_tree_ends_with_the_command_which_never_imports_torch(lab, script, signum):
    script(FAMILY, args={"level": 2})
    command = lab.spawn("train", lab.write())
    lab.wait_for(lambda: (RUN / "history.jsonl").exists() and len(lab.history(RUN)) == 3)
    for process in [psutil.Process(command.pid), *psutil.Process(command.pid).children()]:
        assert not any("torch" in mapped.path for mapped in process.memory_maps())
    assert len(survivors(RUN)) == 3
    command.send_signal(signum)
    assert command.wait() in (130, -9)
    lab.wait_for(lambda: not survivors(RUN), 30)


def test_a_script_that_exits_with_0_on_the_jobs_sigterm_is_not_done(lab, script):
    script("", command=["sh", "-c", "echo val loss 1; exec >&- 2>&-; sleep 0.02; kill $PPID"])
    with pytest.raises(SystemExit):
        lab.train()
    assert lab.record(RUN)["state"] == "interrupted"


EDITS = (Path(__file__).parent / "sources/command_edits.py").read_text()


@pytest.mark.parametrize("command", ["python train.py", "python -m train", "sh run.sh"])
def test_a_script_runs_as_it_was_when_the_command_began(lab, script, command):
    script(EDITS, command=command)
    Path("parts").mkdir()
    files = {"helper.py": "ONES = 1", "parts/late.py": "HUNDREDS = 100", "other.py": ""}
    for name, text in (files | {"run.sh": "python train.py"}).items():
        Path(name).write_text(text)
    lab.config["root"]["_search"] = {"seed": [0, 1]}
    runs = lab.train()
    assert [run.metrics["val_loss"] for run in runs] == [121, 121]
    assert {*lab.record(runs[1].path)["code"]} - {"run.sh"} == {"train.py", *files} - {"other.py"}
    assert (runs[1].path / "plugins/parts/late.py").read_text() == "HUNDREDS = 100"
    assert not any(lab.record(run.path)["stale"] for run in runs)
    assert "those runs are stale" in lab.dlk("train", lab.write()).err


def test_a_module_that_is_deleted_during_the_sweep_is_still_imported(lab, script):
    script("import os; os.system('rm -rf parts'); import parts.x; print('val loss', parts.x.X)")
    Path("parts").mkdir()
    Path("parts/__init__.py").touch()
    Path("parts/x.py").write_text("X = 4")
    assert lab.train()[0].metrics == {"val_loss": 4}


def test_an_edit_counts_unless_it_is_a_comment_and_an_input_by_its_content(lab, script):
    script("print('val loss', __import__('hel' + 'per').LOSS)", inputs=["data.txt"])
    Path("data.txt").write_text("1")
    Path("helper.py").write_text("LOSS = 1")
    lab.train()
    Path("helper.py").write_text("LOSS = 1  # one")
    assert not lab.train(restart_stale=True)[0].trained
    Path("helper.py").write_text("LOSS = 2")
    assert "helper.py has changed" in lab.dlk("train", lab.write()).err
    assert lab.train(restart_stale=True)[0].metrics == {"val_loss": 2}
    Path("data.txt").write_text("2")
    with pytest.raises(ConfigError, match="inputs was"):
        lab.train()


def test_a_shell_script_that_is_edited_during_the_sweep_marks_its_runs(lab, script):
    script("", command=["sh", "run.sh"])
    Path("run.sh").write_text('echo val loss 1; [ $DLK_SEED = 0 ] || sed -i "s/s 1/s 2/" run.sh\n')
    lab.config["root"]["_search"] = {"seed": [0, 1, 2]}
    runs = lab.train()
    assert [run.metrics["val_loss"] for run in runs] == [1, 1, 2]
    assert [lab.record(run.path)["stale"] for run in runs] == [False, True, True]


def test_workers_share_out_the_gpus(lab, script, monkeypatch):
    script("import os; print('val loss', os.environ['CUDA_VISIBLE_DEVICES'])")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    search(lab, x=[1, 2])
    assert lab.spawn("train", lab.write()).wait() == 0  # where torch would count the real ones
    assert sorted(dlk.results("runs", per_run=True)["val_loss"]) == [4, 6]


def test_a_later_stage_takes_the_winners_values(lab, script):
    script("import sys; print('val loss', sys.argv[2])")
    search(lab, x=[2, 1])
    lab.config["_stages"] = {"tune": {}, "confirm": {"_search": {"seed": [5]}}}
    assert [run.metrics["val_loss"] for run in lab.train()] == [2, 1, 1]


def test_a_worker_starts_one_script_after_another_and_its_loss_fails_one_run(lab, script):
    script(
        "import os, sys\n"
        "open(os.environ['DLK_OUTPUT'] + '/worker', 'w').write(str(os.getppid()))\n"
        "if sys.argv[-1] == '2': os.kill(os.getppid(), 9)\n"
        "print('val loss', sys.argv[-1])"
    )
    search(lab, x=[0, 1, 2, 3, 4])
    command = lab.spawn("train", lab.write(), "--workers=1")
    assert command.wait(60) == 1
    folders = [Path(f"runs/x={x}") for x in range(5)]
    states = [lab.record(folder)["state"] for folder in folders]
    assert states == ["done", "done", "failed", "done", "done"]
    workers = [int((folder / "output/worker").read_text()) for folder in folders]
    assert workers == [workers[0]] * 3 + [workers[3]] * 2 and workers[0] != workers[3]
    assert not any(map(psutil.pid_exists, workers))
    logs = [(folder / "log.txt").read_text() for folder in folders]
    assert all(log.count("running:") == 1 for log in logs)

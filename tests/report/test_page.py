import html
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from dlk.report import commands, curves, leaderboard, page

TEXT = "</script><script>window.hit=1</script><b>[bold]&amp;{{x}}%{y}<!--"


@pytest.fixture
def browse(tmp_path):
    """Open a board's page in Chromium, and return what the body of an async function returns."""
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("chromium is not on PATH")

    def browse(board, script):
        watch = """<script>const problems = [];
            addEventListener("error", (e) => problems.push(e.message));
            addEventListener("unhandledrejection", (e) => problems.push(String(e.reason)));
            addEventListener("securitypolicyviolation", (e) => problems.push(e.blockedURI));
            </script>"""
        probe = """<script>addEventListener("load", async () => {
            const all = (query) => [...document.querySelectorAll(query)];
            const texts = (query) => all(query).map((node) => node.textContent);
            const pause = () => new Promise((done) => setTimeout(done, 300));
            const set = async (id, value, event) => {
              $(id).value = value; $(id).dispatchEvent(new Event(event)); await pause(); };
            await pause();
            const seen = await (async () => { SCRIPT })().catch((e) => problems.push(e.stack));
            document.documentElement.textContent = JSON.stringify({ seen, problems });
            });</script>""".replace("SCRIPT", script)
        file = tmp_path / "probed.html"
        text = page.render(board).replace("<body>", f"<body>{watch}", 1) + probe
        file.write_text(text, encoding="utf-8")
        flags = (
            "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
            " --disable-background-networking --disable-component-update"
            " --virtual-time-budget=20000 --window-size=1280,900"
        )
        words = [chromium, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            words.append("--no-sandbox")
        dom = subprocess.run([*words, file.as_uri()], capture_output=True, check=True, timeout=120)
        result = json.loads(html.unescape(re.sub("<[^>]*>", "", dom.stdout.decode())))
        assert result["problems"] == []
        return result["seen"]

    return browse


def with_history(folder, losses):
    rows = [{"step": 10 * (i + 1), "epoch": i, "val_loss": x} for i, x in enumerate(losses)]
    folder.write_history(rows)
    return folder


def test_the_page_shows_every_part_and_answers_to_clicks(sweep, browse):
    for lr in (0.001, 0.01, 0.1):
        for note in (TEXT, "plain"):
            for seed in (0, 1):
                loss = lr + (note == "plain") + seed / 1000
                name = f"{lr}-{note == TEXT}-{seed}"
                run = sweep.add(loss, lr=lr, seed=seed, name=name, params={"<i>note": note})
                with_history(run, [loss + 1, loss])
    sweep.add(lr=9, state="failed", error=TEXT, name="<b>").log_file.write_text(f"Traceback {TEXT}")
    seen = browse(
        sweep.board(),
        """
        const column = (n) => texts(`#table tbody td:nth-child(${n})`);
        const seen = { winner: texts(".choice dd"), first: column(3), hit: window.hit ?? null,
          errors: texts("#failures pre"), charts: all(".js-plotly-plot").length,
          bands: all("#curve-charts .js-fill").length, ticks: texts("#heat-chart .ytick") };
        all("#table th button")[1].click(); all("#table th button")[1].click();
        seen.sorted = column(3);
        await set("filter", "lr < 0.05 PLAIN", "input");
        seen.filtered = column(3);
        all("#table tbody input")[0].click();
        seen.legend = texts("#legend span");
        await set("filter", "no such thing", "input");
        seen.none = texts("#count");
        await set("filter", "", "input");
        $("per-run").click(); $("more").click();
        seen.runs = column(3).length;
        await set("right", data.runs.findIndex((run) => run.name === "0.1-True-1"), "change");
        seen.difference = texts("#difference .differs td");
        return seen;
        """,
    )
    assert seen["winner"] == ["0.001", TEXT]
    assert seen["hit"] is None
    assert seen["errors"] == [TEXT, f"Traceback {TEXT}"]
    assert f"{TEXT[:12]}…{TEXT[-11:]}" in seen["ticks"]
    assert (seen["charts"], seen["bands"]) == (5, 5)
    assert seen["first"] == ["0.001", "0.01", "0.1", "0.001", "0.01", "0.1", "9"]
    assert seen["sorted"] == ["9", "0.1", "0.1", "0.01", "0.01", "0.001", "0.001"]
    assert seen["filtered"] == ["0.01", "0.001"]
    assert seen["legend"] == ["optimizer.lr=0.001, <i>note=plain"]
    assert seen["none"] == ["Nothing matches the filter."]
    assert seen["runs"] == 13
    lr = "task.imodel.optimizer.config.lr"
    assert seen["difference"] == [lr, "0.001", "0.1", "config.seed", "0", "1"]


@pytest.mark.parametrize("state", ["done", "failed"])
def test_a_lone_run_without_metrics_or_history_still_makes_a_page(sweep, browse, state):
    sweep.add(state=state)
    assert browse(sweep.board(), 'return texts("#table .state")') == [state]


def test_a_thousand_runs_make_a_light_page(sweep, browse, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for index in range(1000):
        run = sweep.add(1 / (index + 1), lr=1.01**index / 1e5, params={"model.hidden": index % 4})
        with_history(run, [1.0, 0.5])
    seen = browse(sweep.board(), 'return [all("#table tbody tr").length, all("*").length]')
    assert seen[0] == 10
    assert seen[1] < 10_000


def test_the_report_lands_in_the_save_dir_and_refers_to_no_other_file(sweep, cli):
    sweep.add(0.1)
    file = sweep.path / "report.html"
    assert cli("report", sweep.path).stdout == f"{file}\n"
    markup = re.sub(r"(?s)(<script[^>]*>).*?</script>", r"\1", file.read_text(encoding="utf-8"))
    assert not re.findall(r'(?:src|href)="(?!#|data:)|url\(|@import', markup)


def test_the_commands_survive_a_shell(sweep):
    folder = sweep.add(0.1, lr=0.01, name="it's $HOME [64]")
    run = sweep.board().best_run
    assert shlex.split(commands.reproduce(run)) == [
        "dlk-train",
        str(folder.config_file),
        f"save_dir={sweep.path}-reproduced",
    ]
    assert commands.fine_tune(run) is None
    folder.checkpoint("best").parent.mkdir()
    folder.checkpoint("best").touch()
    source = str(folder.path)
    words = ["dlk-train", source, "--ckpt", source, "--search", "optimizer.lr=[0.001,0.003]"]
    assert shlex.split(commands.fine_tune(run)) == words


def test_curves_pool_seeds_and_skip_gaps_and_damage(sweep):
    first, second, third = sweep.seeds([0.1, 0.1, 0.1])
    with_history(first, [1.0, None, 3.0])
    with_history(second, [3.0, 2.0])
    (third.path / "history.jsonl").write_text("{oops\n")
    (pooled,), faults = curves.read_curves(sweep.board())
    curve = {"step": [10, 20, 30], "epoch": [0, 1, 2], "mean": [2, 2, 3], "sd": [1.41, 0, 0]}
    assert pooled == {"val_loss": curve}
    assert [fault.place.file for fault in faults] == [third.name]


def test_a_long_curve_is_thinned_but_keeps_its_ends_and_extremes(sweep):
    losses = [1.0] * 5000
    losses[1234], losses[4321] = 0.0, 9.0
    with_history(sweep.add(0.0), losses)
    curve = curves.read_curves(sweep.board())[0][0]["val_loss"]
    assert len(curve["step"]) <= curves.MOST_POINTS + 2
    assert {10, 12350, 43220, 50000} <= set(curve["step"])


def test_fine_tuning_a_steps_run_keeps_the_hyperparameters_of_its_checkpoint(lab):
    Path("one.py").write_text("def make(values):\n    return lambda: {'val_loss': values['lr']}\n")
    steps = {"trainer": "one.make", "hyperparameters": {"lr": 0.1}, "max_steps": 2}
    task = {"manager": {"_name": "steps", "config": steps}}
    lab.config = {"root": {"_name": "one", "config": {"save_dir": "runs"}, "task": task}}
    assert lab.dlk("train", lab.write()).code == 0
    command = commands.fine_tune(leaderboard.load(Path("runs")).best_run)
    assert lab.dlk("train", *shlex.split(command)[1:]).code == 0


def test_sampled_ranges_are_drawn_to_scale_with_their_pruned_trials(sweep, browse):
    for trial in range(8):
        params = {"dropout": trial * 3 % 8 / 20, "act": "ab"[trial % 2]}
        state = "done" if trial < 3 else "pruned"
        sweep.add(1 + trial, lr=3.0**-trial, params=params, state=state, trial=trial)
    seen = browse(
        sweep.board(),
        """
        const chart = all("#effect-charts figure").find((f) => f.textContent.includes("lr"));
        const { data: traces, layout } = chart.querySelector(".js-plotly-plot");
        return [traces[0].y, traces[1].y, layout.xaxis.type, $("heat").hidden];
        """,
    )
    assert seen == [[4, 5, 6, 7, 8], [1, 2, 3], "log", True]

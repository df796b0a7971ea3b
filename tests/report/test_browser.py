"""The report in Chromium, driven as a reader would drive it."""

import contextlib
import itertools
import json
import math
import os
import random
import shutil
import subprocess

import pytest

from dlk.report import leaderboard, page
from dlk.runs.folder import RunFolder
from dlk.runs.record import Record
from dlk.runs.store import StoredRun

TEXT = "</script><script>window.hit=1</script><b>[bold]&amp;{{x}}%{y}<!--"
HELPERS = """
    const problems = [];
    addEventListener("error", (e) => problems.push(e.message));
    addEventListener("unhandledrejection", (e) => problems.push(String(e.reason)));
    addEventListener("securitypolicyviolation", (e) => problems.push(e.blockedURI));
    const all = (query) => [...document.querySelectorAll(query)];
"""


class Browser:
    """One tab, over the DevTools protocol on a pair of pipes."""

    def __init__(self, process, folder):
        self.process, self.folder = process, folder
        self.numbers, self.unread, self.session = itertools.count(1), b"", {}
        target = self.send("Target.createTarget", url="about:blank")
        self.session = self.send("Target.attachToTarget", **target, flatten=True)
        self.send("Page.enable")
        self.send("Page.addScriptToEvaluateOnNewDocument", source=HELPERS)
        self.send("Emulation.setFocusEmulationEnabled", enabled=True)

    def send(self, method, *, until=None, **params):
        number, reply = next(self.numbers), None
        request = {"id": number, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        while reply is None or until:
            while b"\0" not in self.unread:
                self.unread += (more := self.process.stdout.read(1 << 20))
                assert more, "Chromium has ended"
            text, _, self.unread = self.unread.partition(b"\0")
            message = json.loads(text)
            assert "error" not in message, message
            reply = message["result"] if message.get("id") == number else reply
            until = None if message.get("method") == until else until
        return reply

    def open(self, boards, width=1280):
        file = self.folder / f"{next(self.numbers)}.html"
        file.write_text(page.render(boards), encoding="utf-8")
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 600}
        self.send("Emulation.setDeviceMetricsOverride", **screen)
        self.visit(file.as_uri())
        return self

    def visit(self, url):
        self.send("Page.navigate", url=url, until="Page.loadEventFired")

    def __call__(self, script):
        reply = self.send("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def settle(self):
        """Wait for what the page does in its next frames."""
        frame = "await new Promise(requestAnimationFrame);"
        self.send(
            "Runtime.evaluate", expression=f"(async () => {{{frame * 3}}})()", awaitPromise=True
        )

    def texts(self, query):
        return self(f"all({query!r}).map((node) => node.textContent)")

    def column(self, title):
        place = self.texts("#table th").index(title) + 1
        return self.texts(f"#table tbody td:nth-child({place})")

    def click(self, query):
        self(f"all({query!r})[0].click()")

    def set(self, name, value):
        self(f"$({name!r}).value = {json.dumps(value)}; $({name!r}).onchange()")

    def choose(self, name, text):
        self.set(name, self(f"[...$({name!r}).options].find((o) => o.text === {text!r}).value"))

    def press_space(self, query):
        self(f"all({query!r})[0].focus()")
        for kind in ("keyDown", "keyUp"):
            self.send(
                "Input.dispatchKeyEvent", type=kind, key=" ", text=" ", windowsVirtualKeyCode=32
            )

    def legend(self):
        return self("all('#legend span').map((key) => [key.textContent, key.firstChild.innerHTML])")

    def is_in_view(self, query):
        return self(
            f"all({query!r}).every((node) => node.getBoundingClientRect().right < innerWidth)"
        )


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    folder = tmp_path_factory.mktemp("chromium")
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-sync"
        " --disable-background-networking --disable-component-update --remote-debugging-pipe"
        " --disable-features=BackForwardCache"
    )
    words = ["chromium", *flags.split(), f"--user-data-dir={folder / 'profile'}"]
    words += ["--no-sandbox"] * (os.geteuid() == 0)
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *words]
    with (
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        ) as process,
        contextlib.closing(process.stdin),
    ):  # which ends Chromium
        yield Browser(process, folder)


@pytest.fixture
def tab(chromium):
    yield chromium
    assert chromium("problems") == []


def with_history(folder, losses):
    rows = [{"step": 10 * (i + 1), "epoch": i, "val_loss": x} for i, x in enumerate(losses)]
    folder.write_history(rows)


@pytest.fixture
def grid(sweep):
    for lr, note, seed in itertools.product((0.001, 0.01, 0.1), (TEXT, "two words"), (0, 1)):
        loss = lr + (note != TEXT) + seed / 3000
        name = f"lr={lr}_{note == TEXT}_seed={seed}"
        params = {"<i>note": note, "model.hidden": [64, 32]}
        with_history(sweep.add(loss, lr=lr, seed=seed, name=name, params=params), [loss + 1, loss])
    failed = sweep.add(lr=1e12, state="failed", error=TEXT, name="<b>")
    failed.log_file.write_text(f"Traceback {TEXT}")
    return sweep


def test_the_page_shows_every_part_with_users_text_as_text(grid, tab):
    tab.open(grid.boards())
    assert tab.texts(".choice dd") == ["0.001", TEXT, "[64, 32]"]
    assert tab("window.hit") is None
    assert tab.texts("#failures pre") == [TEXT, f"Traceback {TEXT}"]
    assert f"{TEXT[:12]}…{TEXT[-11:]}" in tab.texts("#heat-chart .ytick")
    assert tab("[all('.js-plotly-plot').length, all('#curve-charts .js-fill').length]") == [5, 5]
    assert tab.column("lr") == ["0.001", "0.01", "0.1", "0.001", "0.01", "0.1", "1e12"]
    assert tab.is_in_view("#table .state")
    assert "best epoch" in tab.texts("#score-note")[0]

    tab.choose("right", "lr=0.1_True_seed=1")
    assert tab.texts("#difference .differs td") == ["lr", "0.001", "0.1", "seed", "0", "1"]

    tab.choose("right", "<b>")
    assert "1e12" in tab.texts("#difference .differs td")
    assert TEXT in tab.texts("#difference td")

    tab.choose("heat-x", "<i>note")
    assert tab.texts("#heat option:checked") == ["lr", "<i>note"]

    tab.send("Emulation.setEmulatedMedia", media="print")
    assert tab("all('.commands code').every((code) => code.offsetWidth > 500)")
    tab.send("Emulation.setEmulatedMedia", media="")


def test_the_filter_takes_values_as_the_table_shows_them_and_explains_a_mistake(grid, tab):
    tab.open(grid.boards())
    for text, expected in {
        "lr < 0.05 WORDS": ["0.001", "0.01"],
        "val_loss=0.0102": ["0.01"],
        "val_loss = 0.0102 ± 0.0002": ["0.01"],
        "val_loss<=0.0012": ["0.001"],
        "lr=1e-1, hidden=[64, 32] two words": ["0.1"],
        "lr=1e12": ["1e12"],
        "state!=done": ["1e12"],
        "0.001": ["0.001"] * 2,
        "0.0002": [],
        "lr>0.001 and lr<0.1": ["0.01"] * 2,
        "0.001 < optimizer.lr <= 0.1 words": ["0.01", "0.1"],
        "lr=0.01,0.1 words": ["0.01", "0.1"],
        "lr=0.01, 0.1, words": ["0.01", "0.1"],
        "hidden=64 lr=0.1": ["0.1"] * 2,
        "lr=0.1_True_seed=1": ["0.1"],
    }.items():
        tab.set("filter", text)
        assert (tab.column("lr"), tab("$('hint').hidden")) == (expected, True), text
    for text, hint in {
        "rate<1": "is no column",
        "lr<fast": "needs a number",
        "lr=": "must follow",
    }.items():
        tab.set("filter", f"state=failed {text}")
        assert hint in tab.texts("#hint:not([hidden])")[0]
        assert tab.column("state") == ["failed"]
    for text, hint in {"lr=7": "values are 0.001, 0.01", "lr=0.1 or lr=0.01": "name=1,2"}.items():
        tab.set("filter", text)
        assert hint in tab.texts("#hint:not([hidden])")[0]
    tab.set("filter", "no such thing")
    assert tab.texts("#count") == ["Nothing matches the filter."]
    tab.click("#per-run")
    tab.set("filter", "lr=0.1_True_seed=1")
    assert tab.column("name") == ["lr=0.1_True_seed=1"]


def test_every_part_draws_from_one_state_which_back_restores(grid, tab):
    tab.open(grid.boards())
    legend = tab.legend()
    tab.press_space("#sort-3")
    tab.press_space("#sort-3")
    assert tab.column("lr")[:3] == ["1e12", "0.1", "0.1"]
    assert (tab("document.activeElement.id"), tab.legend()) == ("sort-3", legend)

    tab.press_space("#tick-1")
    assert (tab("document.activeElement.id"), tab.legend()) == ("tick-1", legend[:2] + legend[3:])
    tab.set("filter", "words")
    assert len(tab.legend()) == 4
    tab.click("#follow:not([hidden])")
    assert ["two words" in label for label, _ in tab.legend()] == [True] * 3
    assert tab.texts("#effect-charts b") == ["lr"]

    tab.click("#per-run")
    tab.set("filter", "words seed=1")
    names = tab.column("name")
    assert len(names) == 3 and tab.texts("#left option") == names
    assert all("the filter hides" in note for note in tab.texts("#effect-note, #grid-note"))

    tab.visit("data:text/html,elsewhere")
    back = tab.send("Page.getNavigationHistory")["entries"][-2]["id"]
    tab.send("Page.navigateToHistoryEntry", entryId=back, until="Page.loadEventFired")
    assert tab("[$('filter').value, $('per-run').checked]") == ["words seed=1", True]
    assert tab.column("name") == names


def test_a_phone_shows_the_state_and_the_score_and_scrolls_over_the_charts(grid, tab):
    grid.add(lr=0.1, seed=2, state="failed", params={"<i>note": TEXT, "model.hidden": [64, 32]})
    tab.open(grid.boards(), width=390)
    assert "2 done, 1 failed" in tab.column("state")
    assert tab("[innerWidth, document.documentElement.scrollWidth]") == [390, 390]
    assert tab.is_in_view("#table .state, #table .monitor")
    assert tab("all('.js-plotly-plot').map((chart) => chart.layout.dragmode)") == [False] * 5
    tab.settle()
    assert tab.texts("#leaderboard .scrolls:not([hidden])")
    tab("$('table').parentElement.scrollLeft = 999")
    assert tab.texts("#table .who")[0].startswith("lr=0.001")
    assert tab("all('#table .who').every((who) => who.getBoundingClientRect().left > 0)")


def test_pruned_trials_count_for_the_parameter_that_matters(sweep, tab):
    generator = random.Random(0)
    ranges = {"optimizer.lr": ["loguniform", 1e-5, 1], "dropout": ["uniform", 0, 0.8]}
    for trial in range(30):
        lr, dropout = 10 ** generator.uniform(-5, 0), generator.uniform(0, 0.8) if trial else 0.001
        miss = abs(math.log10(lr) + 2.5)
        state, loss = ("done", dropout / 10) if miss < 0.7 else ("pruned", miss)
        sweep.add(loss, lr=lr, params={"dropout": dropout}, state=state, trial=trial)
    sweep.plan({"ranges": ranges})
    tab.open(sweep.boards())
    assert tab.texts("#effect-charts b") == ["lr", "dropout"]
    charts = "all('#effect-charts .js-plotly-plot')"
    assert tab(f"{charts}.map((chart) => chart.layout.xaxis.type)") == ["log", "linear"]
    assert tab(f"{charts}[0].data[0].y.length + {charts}[0].data[1].y.length") == 30
    edges = tab(
        f"""{charts}.map((chart) => [...chart.querySelectorAll(".xtick text")]
            .map((tick) => tick.getBoundingClientRect()).flatMap((b) => [b.left, b.right]))"""
    )
    assert all(len(each) > 4 and each == sorted(each) for each in edges)
    assert tab("$('heat').hidden")


def test_a_terrible_score_does_not_flatten_the_others_and_a_wide_chart_fits_on_paper(sweep, tab):
    for lr, loss in enumerate([*range(-9, 0), 1e6]):
        sweep.add(loss, lr=lr)
    tab.open(sweep.boards())
    chart = "all('#effect-charts .js-plotly-plot')[0]"
    assert tab(f"{chart}.data[1].y") == list(range(-9, 0))
    assert "Too far from the rest to draw: 1 setting." in tab.texts("#effect-note")[0]
    tab.send("Emulation.setEmulatedMedia", media="print")
    assert tab(f"{chart}.querySelector('svg').getBoundingClientRect().width") < 610
    tab.send("Emulation.setEmulatedMedia", media="")


def test_a_running_sweep_with_stale_runs_and_a_damaged_folder(sweep, tab):
    sweep.add(0.1, lr=0.1, stale=True)
    (sweep.add(0.0, lr=0.2, name="broken").path / "run.json").write_text("{")
    with sweep.add(lr=0.3, state="running").locked():
        tab.open(sweep.boards())
    assert tab.texts("#winner h3")[0] == "Best so far"
    assert tab.column("state") == ["done (stale)", "running"]
    stale, reproduce, damaged = tab.texts("p.caution:not([hidden])")
    assert "is stale" in stale and "have changed since" in reproduce and "broken" in damaged


def test_a_lone_failed_run_still_makes_a_page(sweep, tab):
    sweep.add(state="failed")
    assert tab.open(sweep.boards()).column("state") == ["failed"]


def test_groups_and_stages_open_with_their_tables(sweep, tab):
    tune, confirm, _ = sweep.stages("tune", "confirm", "adapt")
    for variant, loss in [("ours", 2), (TEXT, 1)]:
        for lr in (0.1, 0.2):
            tune.cell([loss + lr], variant, lr=lr)
        confirm.cell([loss, loss + 0.01, loss + 0.02], variant, lr=0.1)
    tab.open(sweep.boards())
    stages = ["Stage tune", "Stage confirm", "Stage adapt"]
    assert tab.texts(".answer h2") == ["The table of stage confirm", *stages]
    assert tab.texts(".paper tbody th") == ["ours", TEXT] * 2
    assert tab.texts(".paper b") == ["7.9900 ± 0.0100", "7.9000"]
    assert tab.column("n") == ["3", "3"]
    assert "choose an earlier one" in tab.texts("#effect-note")[0]
    assert tab.texts("#difference .differs td")[1:] == ['"ours"', json.dumps(TEXT)]
    tab.choose("stage", "tune")
    assert tab.column("#") == ["1", "2", "1", "2"]
    assert "variant=ours alone" in tab.texts("#effect-note")[0]
    tab.set("group", 1)
    assert tab.column("variant") == [TEXT, TEXT]
    assert tab("all('#effect-charts .js-plotly-plot')[0].data[1].y") == [1.1, 1.2]
    tab.choose("stage", "confirm")
    assert (tab.column("variant"), tab.column("n")) == ([TEXT], ["3"])

    tab.click(".paper button[data-stage=tune]")
    assert (tab.texts("#stage :checked"), tab.column("variant")) == (["tune"], ["ours"] * 2)
    assert tab.texts("#chosen:not([hidden])") == ["lr=0.1, variant=ours1 run: run0000"]


def test_no_chart_mixes_stale_runs_with_fresh_ones(sweep, tab):
    for lr in range(1, 7):
        with_history(sweep.add(lr / (100 if lr < 4 else 1), lr=lr, stale=lr < 4), [1, 0.5])
    tab.open(sweep.boards())
    assert tab("all('#effect-charts .js-plotly-plot')[0].data[1].y") == [4, 5, 6]
    assert [label for label, _ in tab.legend()] == ["lr=4", "lr=5", "lr=6"]
    tab.set("group", 1)
    assert tab.legend()[0][0] == "lr=1 (stale)" and "are stale" in tab.texts("#effect-note")[0]


def test_the_marks_agree_with_the_verdict_and_an_accuracy_sorts_best_first(sweep, tab):
    sweep.seeds([1.0, 2.0, 3.0], lr=0.1, metrics={"val_accuracy": 0.5})
    for lr in range(1, 9):
        sweep.seeds([1.8, 3.0, 4.2], lr=lr, metrics={"val_accuracy": lr / 10, "epoch": 2.0})
    tab.open(sweep.boards())
    assert "The test cannot rule out 7 more settings either." in tab.texts("#winner")[0]
    assert ["≈" in place for place in tab.column("#")] == [False] + [True] * 8
    assert "one seed of the 3" in tab.texts(".reproduces")[0]
    tab.click(f"#sort-{tab.texts('#table th').index('val_accuracy') - 1}")
    assert (tab.column("lr")[:2], tab.column("epoch")[0]) == (["8", "7"], "2")


def test_a_small_effect_that_always_holds_shows_and_a_pruned_score_is_in_no_median(sweep, tab):
    for lr, width in itertools.product(range(1, 13), (1, 2)):
        is_pruned = width == 2 and lr > 5
        loss, state = (90, "pruned") if is_pruned else (lr - width / 100, "done")
        sweep.add(loss, lr=lr, params={"width": width}, state=state)
    tab.open(sweep.boards())
    chart = tab.texts("#effect-charts b").index("width")
    narrow, wide = tab(f"all('#effect-charts .js-plotly-plot')[{chart}].data[2].y")
    assert narrow - wide == pytest.approx(0.01, abs=0.1) and wide < 12
    tab.set("filter", "lr<6")
    assert "2 is best in 5 of 5 like-for-like sets" in tab.texts("#effect-charts figcaption")[1]


def test_curves_can_be_told_apart_zoomed_and_shown_for_one_failed_run(sweep, tab):
    for lr, seed in itertools.product((1, 2, 3), (0, 1)):
        losses = [100, 1, 0.1, *[0.05 + lr / 1000] * 3]
        with_history(sweep.add(losses[-1], lr=lr, seed=seed), losses)
    with_history(sweep.add(lr=1, seed=2, state="failed", name="broke"), [7, 8])
    tab.open(sweep.boards())
    chart = "all('#curve-charts .js-plotly-plot')[0]"
    low, high = tab(f"{chart}.layout.yaxis.range.map((end) => 10 ** end)")
    assert 0.04 < low < 0.051 and 0.053 < high < 0.06
    assert len(set(tab(f"{chart}.data.map((line) => line.line.dash)"))) == 3
    tab.click("#whole-range")
    tab(f"void Plotly.relayout({chart}, {{'yaxis.range': [0.1, 0.2]}})")
    tab.settle()
    assert tab.texts("#curve-charts .ytick") == ["1.3", "1.4", "1.5"]

    tab.click("#per-run")
    tab.set("filter", "broke")
    assert (tab(f"{chart}.data.map((line) => line.y)"), tab.legend()[0][0]) == (
        [[7, 8]],
        "broke (failed)",
    )
    tab.set("filter", "")
    tab.click("#tick-6")
    assert [7, 8] in tab(f"{chart}.data.map((line) => line.y)")


def test_every_groups_winner_has_a_colour_of_its_own(sweep, tab):
    for variant in "abcdefghijklm":
        with_history(*sweep.cell([0.1], variant), [1, 0.1])
    tab.open(sweep.boards())
    assert len(set(tab("all('#legend path').map((key) => key.getAttribute('stroke'))"))) == 13


def test_the_page_says_who_dropped_out_when_and_why(sweep, tab):
    for lr, losses, seconds in [(1, [0.1] * 3, 9), (2, [0.2] * 3, 1), (3, [0.7] * 2, 1)]:
        sweep.seeds(
            losses, lr=lr, elapsed=seconds, race=3, dropped_out=lr == 3, require="seconds<5"
        )
    assert tab.open(sweep.boards()).texts("#out[open]:not([hidden]) li") == [
        "lr=3: dropped out after 2 seeds (0.5000 behind the leader on its 2 seeds)",
        "lr=1: done, breaks _require (seconds 9)",
    ]
    assert "A red one breaks _require" in tab.texts("#effect-note")[0]
    tab.click("#per-run")
    assert tab.column("state")[-1] == "done, breaks _require"


def test_what_two_parameters_could_explain_goes_to_the_one_that_fits_best(sweep, tab):
    trials = [(1, 64, 0.13), (2, 64, 0.14), (3, 16, 0.2), (4, 16, 0.2), (5, 64, 0.14), (6, 8, 0.1)]
    for trial, (lr, width, loss) in enumerate(trials):
        sweep.add(loss, lr=lr, params={"width": width}, trial=trial)
    tab.open(sweep.boards())
    chart = tab.texts("#effect-charts b").index("width")
    medians = tab(f"all('#effect-charts .js-plotly-plot')[{chart}].data[2].y")
    assert medians == pytest.approx([0.1, 0.2, 0.14], abs=0.01)
    assert "like-for-like sets" not in "".join(tab.texts("#effect-charts figcaption"))


@pytest.mark.slow
def test_the_page_stays_light_with_ten_thousand_runs(sweep, tab):
    def run(index):
        params = {"lr": 1.001**index / 1e5, "width": index % 4}
        record = Record(state="done", params=params, values=params)
        folder = RunFolder(sweep.path / str(index))
        return StoredRun(folder, folder.name, record, "done", {"val_loss": 1 / (index + 1)})

    tab.open([leaderboard.rank(sweep.path, list(map(run, range(10_000))), [])])
    assert tab.texts("#count") == ["10 of 10,000 settings."]
    assert tab("all('*').length") < 5000

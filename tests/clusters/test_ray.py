"""Ray with two nodes. The second has its own processes, and does not see the folder `private`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

WORKER = """
mount -t tmpfs none private && cd / &&
exec ray start --block --address="$DLK_TEST_RAY" --node-ip-address=10.99.0.2 --num-cpus=2 \
    --object-store-memory=100000000 --plasma-directory="$RAY_TMPDIR" --disable-usage-stats \
    --min-worker-port=21000 --max-worker-port=21999
"""
NODES_UP = """
import os, time, ray
ray.init(os.environ["DLK_TEST_RAY"])
while sum(node["Alive"] for node in ray.nodes()) != {count}:
    time.sleep(0.2)
"""

HELD_MLP = (Path(__file__).parent / "sources/ray_held_mlp.py").read_text()


@pytest.fixture
def sweep(sweep_on):
    return sweep_on("ray")


@pytest.fixture
def start_node(sweep, lab):
    """Killing the process that it returns ends all of the node's at once, like a power cut."""
    Path("private").mkdir()
    nodes = []

    def await_nodes(count):
        subprocess.run([sys.executable, "-c", NODES_UP.format(count=count)], check=True, timeout=90)

    def start():
        apart = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        nodes.append(subprocess.Popen([*apart, "sh", "-c", WORKER]))
        await_nodes(2)
        return nodes[-1]

    yield start
    for node in nodes:
        node.kill()
        node.wait()
    await_nodes(1)


def test_killing_a_node_mid_sweep_leaves_a_local_sweeps_results(sweep, lab, start_node):
    lab.plugin(HELD_MLP)
    lab.config["root"]["_search"] = {"seed": list(range(6))}
    lab.task["datamodule"]["_name"] = "noting"
    lab.task["manager"]["config"] |= {"max_epochs": 3, "checkpoint_steps": 3}
    lab.task["manager"]["callback"] = {"_name": "hold"}
    sweep.settings["gpus"] = 0
    node = start_node()
    Path("hold").touch()
    command = sweep.start()
    sweep.await_held(command, 4)
    node.kill()
    node.wait()
    Path("hold").unlink()
    result = sweep.finish(command)

    assert result.code == 0, result.err
    assert Path("reads").read_text().count("read") == 3  # the command, and each node
    attempts = sweep.of_each("attempts")
    assert sorted(attempts.values()) == [1, 1, 1, 1, 2, 2]
    del lab.config["_launcher"]
    lab.train("save_dir=local", workers=2)
    for name, count in attempts.items():
        lab.assert_same_bits(f"runs/{name}", f"local/{name}")
        assert ("resuming from step" in Path(f"runs/{name}/log.txt").read_text()) == (count == 2)


def test_a_node_gets_the_plugins_and_must_see_the_save_dir_and_the_data(sweep, lab, start_node):
    start_node()
    sweep.count([0, 1, 2, 3])
    Path("private/data.txt").touch()
    refused = sweep.run("save_dir=private/runs", "data_path=private/data.txt")
    assert refused.code == 2
    assert "(10.99.0.2) cannot see the save_dir" in refused.err
    assert "(10.99.0.2) cannot see private/data.txt" in refused.err
    assert os.listdir("private") == ["data.txt"]

    Path("private/helper.py").write_text("")
    lab.plugin(f"import helper\n{Path('counter.py').read_text()}", "private/counter.py")
    Path("counter.py").unlink()
    Path("hold").touch()
    command = sweep.start()
    sweep.await_held(command, 4)
    Path("hold").unlink()
    assert sweep.finish(command).code == 0
    assert len(set(sweep.of_each("imported_by", "seen.json").values())) == 2  # once a node
    assert len([*Path("runs").glob("*/plugins/counter.py")]) == 4


def test_a_node_that_joins_late_and_cannot_see_the_save_dir_is_left_out(sweep, start_node):
    sweep.count([0, 1, 2])
    Path("hold").touch()
    command = sweep.start("save_dir=private/runs", "--workers=3")
    sweep.lab.wait_for(lambda: len([*Path("private").glob("runs/*/held")]) == 2)
    start_node()
    assert any("The sweep goes on without it" in line for line in command.stderr)
    Path("hold").unlink()
    assert sweep.finish(command).code == 0
    states = [json.loads(p.read_text())["state"] for p in Path("private").glob("runs/*/run.json")]
    assert states == ["done"] * 3


def test_runs_branch_from_their_shared_beginning(sweep, lab):
    lab.plugin(HELD_MLP)
    lab.task["datamodule"]["_name"] = "noting"
    lab.config["root"]["_search"] = {"manager.max_epochs": [1, 2, 3]}
    sweep.settings["gpus"] = 0
    assert sweep.run().code == 0

    assert [*sweep.of_each("shared_steps").values()] == [3, 7, 0]
    del lab.config["_launcher"]
    for run in lab.train("save_dir=alone", share=False):
        lab.assert_same_bits(f"runs/{run.name}", run.path)


def test_runs_share_a_gpu_by_fractions(sweep):
    sweep.count([0, 1, 2])
    sweep.settings |= {"cpus": 0.25, "gpus": 0.5}
    Path("hold").touch()
    command = sweep.start("--workers=3")
    assert len(sweep.await_held(command, 2)) == 2
    free = "import os, ray; ray.init(os.environ['DLK_TEST_RAY']); print(ray.available_resources())"
    resources = subprocess.check_output([sys.executable, "-c", free], text=True)
    assert "'CPU': 1.5" in resources
    assert "'GPU'" not in resources
    assert len(sweep.of_each("state")) == 2
    Path("hold").unlink()
    assert sweep.finish(command).code == 0
    assert set(sweep.of_each("CUDA_VISIBLE_DEVICES", "seen.json").values()) == {"0"}


def test_a_killed_command_leaves_no_run_behind(sweep, lab):
    from dlk.runs.folder import RunFolder

    sweep.count([0])
    Path("hold").touch()
    command = sweep.start()
    (name,) = sweep.await_held(command)
    command.kill()
    lab.wait_for(lambda: not RunFolder(Path("runs", name)).is_live())


@pytest.mark.parametrize(
    ("setting", "message"),
    [("gpus=2", "no Ray node has 1 CPU and 2 GPU"), ("address=10.99.0.1:7380", "cannot attach")],
)
def test_a_cluster_that_cannot_serve_is_refused(sweep, setting, message):
    sweep.count([0])
    result = sweep.run(f"_launcher.{setting}")
    assert result.code == 2
    assert message in result.err
    assert not Path("runs").exists()

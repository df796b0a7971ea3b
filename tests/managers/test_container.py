"""The `container` manager on a stand-in engine, for what test_podman.py cannot show."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from dlk import ConfigError, SweepFailed, Train

REPORTS = """open("/output/metrics.json", "w").write('{"val_loss": 1}')\n"""
RUN = Path("runs/tiny")


@pytest.fixture
def study(lab, engine):
    """With `settings`, the manager's config."""
    engine.image("trainer", REPORTS)
    lab.settings = {"image": "trainer"}
    lab.config["root"]["task"] = {"manager": {"_name": "container", "config": lab.settings}}
    del lab.config["root"]["config"]["data_path"]
    return lab


@pytest.fixture
def inputs(study):
    Path("a folder").mkdir()
    Path("a folder/inner.txt").write_text("documents")
    Path("top:ics,1.txt").write_text("topics")
    study.settings["inputs"] = {"topics": "top:ics,1.txt", "documents": "a folder"}
    return study.settings["inputs"]


def writes(content):
    return f"open('/output/metrics.json', 'wb').write({content!r})"


def test_a_run_is_its_images_id_and_its_inputs_content_not_their_names(study, engine, inputs):
    study.train()
    shutil.move(engine.home / "images/trainer", engine.home / "images/renamed")
    study.settings["image"], inputs["documents"] = "renamed", shutil.move("a folder", "moved")
    assert not study.train()[0].trained

    engine.image("renamed", f"{REPORTS}# rebuilt")
    Path("moved/inner.txt").write_text("changed")
    Path(inputs["topics"]).write_text("changed")
    with pytest.raises(ConfigError) as refusal:
        study.train()
    for key in ("image", "inputs.documents", "inputs.topics"):
        assert f'{key} was "sha256:' in str(refusal.value)


def test_every_mistake_is_refused_up_front_at_its_line(study, engine):
    study.settings |= {
        "image": "absent",
        "command": "",
        "inputs": {"qrels": "nowhere.txt", "../up": "study.hjson"},
        "opts": {"long": "x" * 100_000},
    }
    result = study.dlk("train", study.write())
    assert result.code == 2 and not Path("runs").exists() and not engine.created
    line = Path("study.hjson").read_text().partition("absent")[0].count("\n") + 1
    assert f'study.hjson:{line}: image: the engine has no "absent"' in result.err
    for words in ("Prepare the image", "no program", "nowhere.txt", '"../up"', "100,000 bytes"):
        assert words in result.err


def test_an_input_that_holds_the_runs_is_refused(study):
    study.settings["inputs"] = {"all": "."}
    with pytest.raises(ConfigError, match="holds save_dir"):
        study.train()


def test_output_is_the_folder_as_the_container_sees_it(study, engine):
    study.settings["opts"] = {"save": "{output}/model.pt"}
    study.train()
    assert '"save": "/output/model.pt"' in (RUN / "log.txt").read_text()


def test_ckpt_is_refused(study):
    with pytest.raises(ConfigError, match="takes no --ckpt"):
        study.train(ckpt=study.write())


def test_a_silent_engine_or_a_missing_sdk_is_refused_up_front(study, engine, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{engine.home}/nothing")
    with pytest.raises(ConfigError, match=r"no container engine answers at .*nothing: No such"):
        study.train()
    monkeypatch.setitem(sys.modules, "docker", None)
    with pytest.raises(ConfigError, match="pip install docker"):
        study.train()


@pytest.mark.parametrize(
    "gpu, visible, request_",
    [
        (False, "0", None),
        (True, None, (-1, [])),
        (2, None, (2, [])),
        (True, "2,3", (0, ["2", "3"])),
        (1, "2,3", (0, ["2"])),
    ],
)
def test_gpu_requests_the_visible_gpus(study, engine, monkeypatch, gpu, visible, request_):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    study.settings["gpu"] = gpu
    study.train()
    requests = engine.created[0]["HostConfig"].get("DeviceRequests", [])
    assert [(r["Count"], r["DeviceIDs"]) for r in requests] == ([request_] if gpu else [])
    assert all(r["Capabilities"] == [["gpu"]] for r in requests)


@pytest.mark.parametrize("gpu, names", [(True, ["all"]), (2, ["0", "1"])])
def test_podman_is_asked_for_gpus_by_name_or_refused(study, engine, gpu, names):
    study.settings["gpu"] = gpu
    (engine.home / "version").write_text("Podman Engine 4.9.3")
    with pytest.raises(ConfigError, match=r"Podman 4.9.3 would start the container without"):
        study.train()
    (engine.home / "version").write_text("Podman Engine 5.10.0-dev")
    study.train()
    [request] = engine.created[0]["HostConfig"]["DeviceRequests"]
    assert request["Driver"] == "cdi"
    assert request["DeviceIDs"] == [f"nvidia.com/gpu={name}" for name in names]


@pytest.mark.parametrize("gpu, given", [(1, [["0"], ["1"]]), (True, [["0", "1"]] * 2)])
def test_containers_side_by_side_get_gpus_of_their_own(study, engine, monkeypatch, gpu, given):
    monkeypatch.setattr("dlk.process.devices.gpus", lambda: ["0", "1"])
    study.settings["gpu"] = gpu
    study.train(search=["seed=[0, 1]"], workers=None)
    requests = [each["HostConfig"]["DeviceRequests"][0] for each in engine.created]
    assert sorted(request["DeviceIDs"] for request in requests) == given


def test_a_run_that_lacked_shared_memory_goes_on_with_more(study, engine):
    crash = """
import os, sys
if not os.path.exists("/output/began"):
    open("/output/began", "w").close()
    sys.exit("DataLoader worker (pid 9) is killed by signal: Bus error.")
"""
    engine.image("trainer", crash + REPORTS)
    with pytest.raises(SweepFailed, match="as when shm_size is too small"):
        study.train()
    with pytest.raises(ConfigError, match="shm_size"):
        study.train("manager.shm_size=plenty")
    study.settings["shm_size"] = "2g"
    [run] = study.train()
    assert study.record(run.path)["attempts"] == 2
    assert [each["HostConfig"].get("ShmSize") for each in engine.created] == [None, 2 * 1024**3]


@pytest.mark.parametrize(
    "content, words",
    [
        (b"", "is not JSON"),
        (b"[1]", "holds no JSON object"),
        (b'{"val_loss": "0.5"}', '"val_loss" is not a number'),
        (b'{"val_loss": null}', "diverged"),
    ],
)
def test_bad_metrics_fail_the_run(study, engine, content, words):
    engine.image("trainer", writes(content))
    with pytest.raises(SweepFailed, match=words):
        study.train()


def test_what_is_no_number_is_named_and_left_out(study, engine):
    engine.image("trainer", writes(b'\xef\xbb\xbf{"val_loss": 2, "model": "bm25", "gap": NaN}'))
    assert study.train()[0].metrics == {"val_loss": 2, "gap": None}
    assert '["model"]' in study.record(RUN)["notices"][0]


def run_example(repository, *overrides):
    shutil.copytree(repository / "configs/samples", "configs/samples")
    results = Train(repository / "configs/container/study.hjson", overrides=overrides).run()
    losses = {result.metrics["val_loss"] for result in results}
    assert len(losses) == 3 and max(losses) < 0.69


def test_the_example_beats_a_coin(lab, engine, repository):
    engine.image("dlk-example", (repository / "configs/container/train").read_text())
    run_example(repository)


@pytest.mark.skipif(
    not os.environ.get("DLK_TEST_DOCKER_HOST"), reason="DLK_TEST_DOCKER_HOST names no engine"
)
def test_the_example_on_a_real_engine(lab, repository, monkeypatch):
    import docker

    monkeypatch.setenv("DOCKER_HOST", os.environ["DLK_TEST_DOCKER_HOST"])
    client = docker.from_env()
    image, _ = client.images.build(path=str(repository / "configs/container"), rm=True)
    run_example(repository, f"manager.image={image.id}")
    assert not client.containers.list(all=True, filters={"ancestor": image.id})

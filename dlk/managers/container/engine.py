"""Every call to the container engine: Docker, or whatever answers at DOCKER_HOST."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dlk import extras
from dlk.errors import ConfigError, Diagnostic
from dlk.managers.base import GRACE_SECONDS, TrainerFailed, fault_in
from dlk.process.trees import reaping

LABEL = "dlk.run"
_PODMAN_WITH_GPUS = (5, 4)


class Mount(NamedTuple):
    source: Path
    target: str
    read_only: bool


class Engine:
    """A connection to the container engine."""

    def __init__(self) -> None:
        self._sdk = extras.require("docker", 'the manager "container"')
        try:
            self._api = self._sdk.from_env().api  # which asks the engine for its version
        except (self._sdk.errors.DockerException, OSError) as error:
            where = os.environ.get("DOCKER_HOST") or "Docker's default address"
            message = f"no container engine answers at {where}: {_cause(error)}."
            hint = "Start Docker, or set DOCKER_HOST to its socket or Podman's."
            raise ConfigError(Diagnostic(message, hint=hint)) from None

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        import requests

        self._api.close()
        if isinstance(error, self._sdk.errors.DockerException | requests.RequestException):
            raise TrainerFailed(f"the container engine failed: {_cause(error)}") from error

    def image(self, name: str) -> dict[str, Any]:
        try:
            found: dict[str, Any] = self._api.inspect_image(name)
        except self._sdk.errors.NotFound:
            hint = "Prepare the image first, with `docker build` or `docker pull`."
            raise ConfigError(
                fault_in("image", f'the engine has no "{name}".', hint=hint)
            ) from None
        return found

    def gpu_request(self, gpus: int | Sequence[str]) -> Any:
        """The engine's request for GPUs, given by their ids or as a count; -1 is all of them."""
        about = self._api.version()
        if not any("Podman" in part["Name"] for part in about.get("Components") or ()):
            which = {"count": gpus} if isinstance(gpus, int) else {"device_ids": list(gpus)}
            return self._sdk.types.DeviceRequest(capabilities=[["gpu"]], **which)
        # Podman ignores that request, and takes GPUs only by their CDI names.
        if tuple(map(int, re.findall(r"\d+", about["Version"]))) < _PODMAN_WITH_GPUS:
            message = f"gpu: Podman {about['Version']} would start the container without one."
            raise ConfigError(
                Diagnostic(message, hint="Its socket gives GPUs from version 5.4 on.")
            )
        ids = ["all"] if gpus == -1 else range(gpus) if isinstance(gpus, int) else gpus
        names = [f"nvidia.com/gpu={each}" for each in ids]
        return self._sdk.types.DeviceRequest(driver="cdi", device_ids=names)

    def remove_all(self, label: str) -> int:
        found = self._api.containers(all=True, filters={"label": f"{LABEL}={label}"})
        for container in found:
            self._remove(container["Id"])
        return len(found)

    @contextlib.contextmanager
    def running(
        self,
        image: str,
        command: Sequence[str],
        arguments: Sequence[str],
        *,
        label: str,
        mounts: Sequence[Mount],
        environment: Mapping[str, str],
        gpus: int | Sequence[str],
        shm_size: str | None,
    ) -> Iterator[str]:
        """Start a container, yield its id, and remove it afterwards."""
        types = self._sdk.types
        # Podman takes no comma in the path of a mount, and no engine takes a colon in a bind's.
        binds = [
            m for m in mounts if "," in (paths := f"{m.source}{m.target}") and ":" not in paths
        ]
        mounts = [m for m in mounts if m not in binds]
        host = self._api.create_host_config(
            mounts=[types.Mount(m.target, str(m.source), "bind", m.read_only) for m in mounts],
            binds=[f"{m.source}:{m.target}:{'ro' if m.read_only else 'rw'}" for m in binds],
            device_requests=[self.gpu_request(gpus)] if gpus else None,
            shm_size=shm_size,
            log_config=types.LogConfig(type="json-file"),  # not every driver can be read back
        )
        # As the entry point, the command replaces the image's own, which may be a shell.
        container = self._api.create_container(
            image,
            list(arguments),
            entrypoint=list(command),
            labels={LABEL: label},
            environment=dict(environment),
            host_config=host,
        )["Id"]
        # The engine, not this process, is the container's parent, so `kill -9` would not end it.
        with reaping(str(Path(__file__).with_name("reaper.py")), container):
            try:
                self._api.start(container)
                yield container
            finally:
                self._remove(container)

    def logs(self, container: str) -> Iterator[bytes]:
        """A container's stdout and stderr from their beginning, until the container ends."""
        yield from self._api.logs(container, stream=True, follow=True)

    def wait(self, container: str) -> int:
        return int(self._api.wait(container)["StatusCode"])

    def stop(self, container: str) -> None:
        self._api.stop(container, timeout=GRACE_SECONDS)

    def _remove(self, container: str) -> None:
        try:
            self._api.remove_container(container, v=True, force=True)
        except self._sdk.errors.APIError as error:
            if error.status_code not in (404, 409):  # gone, or being removed by a reaper
                raise


def _cause(error: BaseException) -> str:
    """The engine's own words or the system's, without the layers of HTTP around them."""
    while not getattr(error, "explanation", None) and (inner := error.__context__):
        error = inner
    words = getattr(error, "explanation", None) or getattr(error, "strerror", None)
    return str(words or error)

"""A stand-in for the part of Docker's Engine API that dlk calls, served at FOLDER/sock.

An image is a folder of files in FOLDER/images. A container is a real process, in a private mount
namespace whose root holds the image's files, this machine's programs, and the requested mounts.
FOLDER/containers has a file for each container that exists, and FOLDER/created.jsonl each request.
FOLDER/version holds the name and the version of the engine that it claims to be.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import socketserver
import struct
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

HOME = Path(sys.argv[1])
SYSTEM = {"/usr", "/bin", "/lib", "/lib64", "/etc", "/dev", sys.base_prefix}
containers = {}


class Refusal(Exception):
    """A status and a message."""


def find_image(name):
    for folder in (HOME / "images").iterdir():
        content = b"".join(file.read_bytes() for file in sorted(folder.iterdir()))
        image_id = f"sha256:{hashlib.sha256(content).hexdigest()}"
        if name in (folder.name, image_id):
            return image_id, folder
    raise Refusal(404, f"No such image: {name}")


class Container:
    def __init__(self, config):
        self.id, self.config, self.process = os.urandom(32).hex(), config, None
        self.image = find_image(config["Image"])[1]
        self.mounts = config["HostConfig"].get("Mounts", [])
        for mount in self.mounts:
            if not (os.path.isabs(mount["Source"]) and os.path.exists(mount["Source"])):
                raise Refusal(400, f"bind source path does not exist: {mount['Source']}")
        with open(HOME / "created.jsonl", "a") as file:
            print(json.dumps(config), file=file)
        (HOME / "containers" / self.id).touch()

    def start(self):
        root = HOME / "roots" / self.id
        shutil.copytree(self.image, root)
        command = [*(self.config.get("Entrypoint") or []), *self.config["Cmd"]]
        if command[0].startswith("/") and not (root / command[0][1:]).exists():
            raise Refusal(400, f'exec: "{command[0]}": no such file or directory')
        binds = [(path, path, False) for path in sorted(SYSTEM) if os.path.exists(path)]
        binds += [(m["Source"], m["Target"], m.get("ReadOnly")) for m in self.mounts]
        script = []
        for source, target, read_only in binds:
            point = root / target[1:]
            point.parent.mkdir(parents=True, exist_ok=True)
            point.mkdir(exist_ok=True) if os.path.isdir(source) else point.touch()
            script.append(["mount", "--rbind", source, str(point)])
            if read_only:
                script.append(["mount", "-o", "remount,bind,ro", str(point)])
        script.append(["exec", "chroot", str(root), *command])
        environment = dict(entry.split("=", 1) for entry in self.config.get("Env") or [])
        self.process = subprocess.Popen(
            ["unshare", "-rm", "sh", "-ec", "\n".join(map(shlex.join, script))],
            env={"PATH": f"{sys.base_prefix}/bin:/usr/bin:/bin:/usr/sbin:/sbin"} | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        (HOME / "containers" / self.id).write_text(str(self.process.pid))

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    def stop(self, seconds):
        self.process.terminate()
        try:
            self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            self.kill()

    def kill(self):
        if self.running:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def answer(self):
        url = urlsplit(self.path)
        path = re.sub(r"^/v[\d.]+", "", unquote(url.path))
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, reply = self.route(f"{self.command} {path}", query, body)
        except Refusal as refusal:
            status, reply = refusal.args[0], {"message": refusal.args[1]}
        if status:
            content = b"" if reply is None else json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_DELETE = answer

    def route(self, call, query, body):
        if call == "GET /version":
            name, _, version = (HOME / "version").read_text().rpartition(" ")
            return 200, {"ApiVersion": "1.43", "Version": version, "Components": [{"Name": name}]}
        if match := re.fullmatch("GET /images/(.+)/json", call):
            image_id, folder = find_image(match[1])
            user = (folder / "USER").read_text() if (folder / "USER").exists() else ""
            return 200, {"Id": image_id, "Config": {"User": user}}
        if call == "GET /containers/json":
            key, _, value = json.loads(query["filters"])["label"][0].partition("=")
            return 200, [
                {"Id": each.id}
                for each in list(containers.values())
                if each.config["Labels"].get(key) == value and (query["all"] == "1" or each.running)
            ]
        if call == "POST /containers/create":
            container = Container(json.loads(body))
            containers[container.id] = container
            return 201, {"Id": container.id, "Warnings": []}
        match = re.fullmatch(r"(\w+) /containers/(\w+)/?(\w*)", call)
        if not match or match[2] not in containers:
            raise Refusal(404, f"No such container or page: {call}")
        return self.act(containers[match[2]], match[1], match[3], query)

    def act(self, container, *call):
        match call:
            case "POST", "start", _:
                container.start()
            case "GET", "json", _:
                return 200, {"Id": container.id, "Config": container.config}
            case "GET", "logs", {"follow": "1", "stdout": "1", "stderr": "1"}:
                self.stream(container.process.stdout)
                return None, None
            case "POST", "wait", _:
                status = container.process.wait()
                return 200, {"StatusCode": status if status >= 0 else 128 - status}
            case "POST", "stop", query:
                if not container.running:
                    return 304, None
                container.stop(int(query["t"]))
            case "DELETE", "", query:
                if container.running and query["force"] != "True":
                    raise Refusal(409, "the container is running")
                container.kill()
                containers.pop(container.id, None)
                (HOME / "containers" / container.id).unlink(missing_ok=True)
            case _:
                raise Refusal(404, "page not found")
        return 204, None

    def stream(self, lines):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for line in lines:
            frame = struct.pack(">BxxxL", 1, len(line)) + line
            self.wfile.write(b"%x\r\n%s\r\n" % (len(frame), frame))
        self.wfile.write(b"0\r\n\r\n")


class Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # a client that a test killed
            super().handle_error(request, address)


signal.signal(signal.SIGTERM, lambda *_: sys.exit())
with Server(str(HOME / "sock"), Handler) as server:
    print("ready", flush=True)
    try:
        server.serve_forever()
    finally:
        for container in list(containers.values()):
            container.kill()

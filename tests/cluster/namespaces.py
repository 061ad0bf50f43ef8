"""Hosts with their own address, name and disk: network namespaces on a switch, which is a namespace too."""

import json
import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import suppress

import bucket
from support import COLD, LOOPBACK, TESTS, error_lines

NUMBERS = (1, 2, 3, 4)
SWITCH = 254
_ENTER = 'hostname "$0" && mount --bind "$1" /etc/hosts && mount --bind "$2" "$3" && shift 3 && exec "$@"'


def ip(*arguments):
    return subprocess.run(["ip", *map(str, arguments)], check=True, capture_output=True, text=True).stdout


def address(number):
    return f"10.77.0.{number}"


def until(condition, seconds=180):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, f"still waiting after {seconds} s"
        time.sleep(0.2)


class Process:
    def __init__(self, command, env, log):
        self._log = log
        with open(log, "w") as file:
            self.popen = subprocess.Popen(list(map(str, command)), env=env, stdout=file, stderr=subprocess.STDOUT)

    @property
    def output(self):
        return self._log.read_text()

    @property
    def errors(self):
        return error_lines(self.output)

    def status(self, seconds=180):
        return self.popen.wait(seconds)


class Cluster:
    """Every host sees `shared`, and has a disk of its own at `local`.

    As on Debian and Ubuntu, a host's own name means 127.0.1.1 to itself. It knows the others' names only with `dns`.
    """

    def __init__(self, folder):
        self.shared = folder / "shared"
        self.local = folder / "local"
        self.dns = True
        self.processes = []
        self._folder = folder
        self._prefix = f"dgcnhn-{secrets.token_hex(4)}-"
        self._switch = f"{self._prefix}switch"
        self._made = []

    def _namespace(self, number):
        return f"{self._prefix}{number}"

    def disk(self, number):
        """Where the test sees that host's `local`."""
        return self._folder / f"disk-{number}"

    def build(self):
        for folder in (self.shared, self.local, *map(self.disk, NUMBERS)):
            folder.mkdir()
        for name in (self._switch, *map(self._namespace, NUMBERS)):
            ip("netns", "add", name)
            self._made.append(name)
        ip("-n", self._switch, "link", "add", "bridge0", "up", "type", "bridge")
        for number in NUMBERS:
            host = self._namespace(number)
            ip(
                "-n",
                self._switch,
                "link",
                "add",
                f"port{number}",
                "type",
                "veth",
                "peer",
                "name",
                "eth0",
                "netns",
                host,
            )
            ip("-n", self._switch, "link", "set", f"port{number}", "master", "bridge0", "up")
            ip("-n", host, "address", "add", f"{address(number)}/24", "dev", "eth0")
            for interface in ("lo", "eth0"):
                ip("-n", host, "link", "set", interface, "up")

    def remove(self):
        for name in self._made:
            self._kill_all_in(name)
            ip("netns", "delete", name)
        for process in self.processes:
            process.status()
            print(process.output)

    def start(self, number, command, **variables):
        others = [f"{address(other)} host{other}" for other in NUMBERS if other != number and self.dns]
        names = self._folder / f"hosts-{len(self.processes)}"
        names.write_text("\n".join(["127.0.0.1 localhost", f"127.0.1.1 host{number}", *others, ""]))
        enter = ["ip", "netns", "exec", self._namespace(number), "unshare", "--uts", "--mount", "sh", "-c", _ENTER]
        env = LOOPBACK | COLD | {"PLANT": "held_step", "HOLD": str(self.shared / "hold")}
        env["PYTHONPATH"] += os.pathsep + str(TESTS / "cluster")
        del env["GLOO_SOCKET_IFNAME"]
        command = [*enter, f"host{number}", names, self.disk(number), self.local, *command]
        env |= {name: str(value) for name, value in variables.items()}
        self.processes.append(Process(command, env, self._folder / f"log-{len(self.processes)}"))
        return self.processes[-1]

    def serve_a_bucket(self):
        """On the switch. Returns the hosts' variables for it, and what lists its requests."""
        ip("-n", self._switch, "address", "add", f"{address(SWITCH)}/24", "dev", "bridge0")
        requests = self._folder / "requests"
        command = [
            "ip",
            "netns",
            "exec",
            self._switch,
            sys.executable,
            bucket.__file__,
            address(SWITCH),
            9000,
            requests,
        ]
        self.processes.append(server := Process(command, LOOPBACK | COLD, self._folder / "log-bucket"))
        until(lambda: "ready" in server.output)
        variables = bucket.environment(f"http://{address(SWITCH)}:9000")
        return variables, lambda: [bucket.Request(*json.loads(line)) for line in requests.read_text().splitlines()]

    def _kill_all_in(self, namespace):
        for process in ip("netns", "pids", namespace).split():
            with suppress(ProcessLookupError):
                os.kill(int(process), signal.SIGKILL)

    def kill(self, number):
        self._kill_all_in(self._namespace(number))

    def is_idle(self, number):
        return not ip("netns", "pids", self._namespace(number))

    def cut(self, number):
        """Its packets vanish, and nothing tells it so."""
        ip("-n", self._switch, "link", "set", f"port{number}", "nomaster")

    def hold_at(self, step):
        """Ranks wait before that step, or with None before none: see held_step.py."""
        (self.shared / "next-hold").write_text(str(step))
        (self.shared / "next-hold").replace(self.shared / "hold")

    def wait_until_held(self, *numbers, seconds=180):
        step = (self.shared / "hold").read_text()
        until(lambda: all((self.shared / f"hold-{step}-host{number}").exists() for number in numbers), seconds)

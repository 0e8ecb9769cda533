"""Machines made of namespaces: each has its own network, processes, mounts and firewall.

Run this inside a network namespace of its own, which then is the switch and the NAT gateway.
"""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

BOOTSTRAP_PORT, PORT_RANGE = 8998, (15000, 15099)
_PORTS = f"{{ {BOOTSTRAP_PORT}, {PORT_RANGE[0]}-{PORT_RANGE[1]} }}"
_FIREWALL = """
table inet firewall {
    chain input {
        type filter hook input priority 0; policy drop;
        iif lo accept
        ct state established,related accept
    }
}
"""
_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"


def run(line, script=None):
    words = line.split() if isinstance(line, str) else line
    done = subprocess.run(words, input=script, capture_output=True, text=True, env={"PATH": _PATH})
    if done.returncode:
        raise RuntimeError(f"`{' '.join(words)}` failed: {done.stderr.strip()}")


def set_up_gateway():
    run("ip link set lo up")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    chains = {
        "faults": "filter hook forward",
        "arrive": "nat hook prerouting",
        "leave": "nat hook postrouting",
    }
    run("nft add table ip gateway")
    for name, kind in chains.items():
        run(f"nft add chain ip gateway {name} {{ type {kind} priority 0; }}")


def heal():
    run("nft flush chain ip gateway faults")


class Machine:
    """The addresses are those reserved for documentation, and none leads out of these namespaces."""

    def __init__(self, name, number, is_behind_nat=False, admitted=(f"tcp dport {_PORTS}",)):
        self.name, self.ip, gateway = name, f"192.0.2.{4 * number + 2}", f"192.0.2.{4 * number + 1}"
        self.gateway = gateway
        self.public_ip = f"198.51.100.{number}" if is_behind_nat else self.ip
        # It ends, and the namespaces with all that runs in them, when its standard input does.
        own = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c"]
        script = "mount -t tmpfs none /dev/shm && echo && exec cat"
        self._init = subprocess.Popen([*own, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self._init.stdout.readline():
            raise RuntimeError("unshare failed")
        pid = only_child(self._init.pid)
        self._enter = f"nsenter --target {pid} --net --mount --pid --wd={os.getcwd()}".split()
        run(f"ip link add {name} type veth peer name eth0 netns {pid}")
        run(f"ip address add {gateway}/30 dev {name}")
        run(f"ip link set {name} up")
        for line in (
            "link set lo up",
            f"address add {self.ip}/30 dev eth0",
            "link set eth0 up",
            f"route add default via {gateway}",
        ):
            run([*self._enter, "ip", *line.split()])
        run([*self._enter, "nft", "-f", "-"], _FIREWALL)
        self.admit(*admitted)
        if is_behind_nat:
            mapped = f"iifname != {name} ip daddr {self.public_ip} tcp dport {_PORTS}"
            run(f"nft add rule ip gateway arrive {mapped} dnat to {self.ip}")
            run(f"nft add rule ip gateway leave ip saddr {self.ip} snat to {self.public_ip}")
            run(f"nft add chain ip gateway private{number} {{ type filter hook prerouting priority -300; }}")
            run(f"nft add rule ip gateway private{number} ip daddr {self.ip} drop")

    def admit(self, *matches):
        for each in matches:
            run([*self._enter, "nft", f"add rule inet firewall input {each} accept"])

    def inside(self, *command):
        return [*self._enter, *map(str, command)]

    def start(self, module, *arguments, **options):
        """Returns the process that waits for it, and its own id."""
        process = subprocess.Popen([*self._enter, sys.executable, "-m", module, *arguments], **options)
        return process, only_child(process.pid)

    def drop_to(self, other, percent=100):
        chance = f"numgen random mod 100 < {percent}" if percent < 100 else ""
        run(f"nft add rule ip gateway faults ip saddr {self.ip} ip daddr {other.ip} {chance} drop")

    def slow_down(self, rate):
        """Of all that it receives. None lifts the limit."""
        limit = f"add dev {self.name} root tbf rate {rate} burst 64kb latency 100ms"
        run(f"tc qdisc {limit if rate else f'del dev {self.name} root'}")

    def stop(self):
        self._init.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._init.wait(10)


def only_child(pid):
    for _ in range(1000):
        listing = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout
        if listing:
            return int(listing)
        time.sleep(0.01)
    raise RuntimeError(f"process {pid} has started nothing")

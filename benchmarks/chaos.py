"""200 faults over two hosts that share a PostgreSQL server. Nothing may be lost.

    sudo .venv/bin/python benchmarks/chaos.py [--faults 200] [--seed 0]

The hosts are two network namespaces with one link between them and none to anywhere else. The
server listens on the first one's loopback. It needs root, iproute2, nftables and postgresql.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from servers import Server
from storm import Storm
from yard import Yard

NEAR, FAR = "192.0.2.1", "192.0.2.2"
SHARES = {
    "kill_runner": 0.05,
    "terminate_runner": 0.05,
    "freeze_runner": 0.05,
    "crash_database": 0.025,
    "cut_network": 0.05,
}


def sh(command):
    subprocess.run(command.split(), check=True)


def make_hosts_and_enter():
    near, far = (f"yard-{name}-{os.getpid()}" for name in ("near", "far"))
    try:
        sh(f"ip netns add {near}")
        sh(f"ip netns add {far}")
        sh(f"ip -n {near} link add wire type veth peer name wire netns {far}")
        for host, address in ((near, NEAR), (far, FAR)):
            sh(f"ip -n {host} address add {address}/30 dev wire")
            sh(f"ip -n {host} link set wire up")
            sh(f"ip -n {host} link set lo up")
        again = [sys.executable, *sys.argv, "--far", far]
        return subprocess.run(["ip", "netns", "exec", near, *again]).returncode
    finally:
        for host in (near, far):
            subprocess.run(["ip", "netns", "delete", host])


def open_to_the_far_host(port):
    Path("/proc/sys/net/ipv4/conf/wire/route_localnet").write_text("1")
    rules = f"""
        table ip yard {{
            chain arrive {{ type nat hook prerouting priority -100; tcp dport {port} dnat to 127.0.0.1; }}
            chain source {{ type nat hook input priority 100; iifname wire snat to 127.0.0.1; }}
            chain cut {{ type filter hook prerouting priority -300; }}
        }}
    """  # noqa: E501
    subprocess.run(["nft", "-f", "-"], input=rules, text=True, check=True)


@contextmanager
def partition():
    sh("nft add rule ip yard cut iifname wire drop")
    yield
    sh("nft flush chain ip yard cut")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--far", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.far:
        return make_hosts_and_enter()

    faults = [name for name, share in SHARES.items() for _ in range(round(share * args.faults))]
    faults += ["kill_worker"] * (args.faults - len(faults))
    began = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as folder,
        Server("postgres") as server,
        closing(Yard(Path(folder), server.url)) as yard,
    ):
        open_to_the_far_host(server.port)
        rename = ["unshare", "--uts", "sh", "-c", 'hostname far && exec "$@"', "sh"]
        far = {
            "prefix": ["ip", "netns", "exec", args.far, *rename],
            "env": {"TRIALYARD_STORAGE": server.url.replace("127.0.0.1", NEAR)},
        }
        storm = Storm(
            yard,
            seed=args.seed,
            workers=2,
            outage=server.crashed,
            lease_seconds=3,
            outage_seconds=10,
            partition=partition,
            hosts=({}, far),
        )
        found, expected = storm.run(faults, trials=args.faults + 40, step_seconds=0.15)
        epochs = len(yard.ledger())
        for trial in yard.trials():
            if error := trial.user_attrs.get("yard:error"):
                print(f"trial {trial.number} failed: {error}")
    same = sum(a == b for a, b in zip(found, expected, strict=False))
    print(
        f"{storm.faults.total()} faults in {time.monotonic() - began:.0f} s: {dict(storm.faults)}"
    )
    print(
        f"{len(found)} trials for a budget of {len(expected)}; {same} identical to the calm study's"
    )
    print(f"{epochs} epochs begun for {10 * len(expected)} needed")
    return int(found != expected)


if __name__ == "__main__":
    sys.exit(main())

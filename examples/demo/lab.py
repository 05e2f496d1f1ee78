"""A small IoT network made of Linux namespaces, with real software and four attacks in it.

The bridge lives in a namespace of its own and no host has a default route, so no packet can
leave. Attacks aim only at the lab's own hosts, from their true addresses, for a fixed count.
"""

import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

SERVERS = ("hub", "camera")
CLIENTS = ("thermostat", "plug", "meter", "laptop")
ATTACKS = ("scan", "syn-flood", "udp-flood", "bruteforce")  # each has a host of the same name
HOSTS = (*SERVERS, *CLIENTS, *ATTACKS)
PASSWORD = "lab-only"
PAGES = {"status.json": 120, "config.json": 900, "index.html": 2_600, "snapshot.jpg": 9_000}
COMMAND_TIMEOUT_S = 60
ENVIRONMENT = {"PATH": os.environ["PATH"]}  # no proxy settings reach the clients


@dataclass(frozen=True)
class Scenario:
    """The addresses, sizes and rates of one run."""

    network: str  # the first three bytes of a /24
    seed: int
    benign_s: float  # benign traffic isolation_options, before the first attack
    pause_s: float  # benign traffic isolation_options, after each attack
    client_rate: float  # actions a second on each client
    scan_ports: int
    scan_rate: int
    flood_packets: int
    flood_rate: int
    udp_bytes: int
    guesses: int
    guess_rate: int

    def get_address(self, host: str) -> str:
        """Return the address of `host`. The seed determines the assignment."""
        last_bytes = random.Random(self.seed).sample(range(2, 250), len(HOSTS))
        return f"{self.network}.{last_bytes[HOSTS.index(host)]}"

    def list_rules(self) -> list[tuple[str, str, str]]:
        """List the label, source address and protocol of everything that the attacks cause."""
        protocols = [
            ("scan", "tcp"),
            ("syn-flood", "tcp"),
            ("udp-flood", "udp"),
            ("udp-flood", "icmp"),  # the victim's "port unreachable"
            ("bruteforce", "tcp"),
        ]
        return [(label, self.get_address(label), protocol) for label, protocol in protocols]


class Lab:
    """The running network. Make one with `open_lab`."""

    def __init__(self, scenario: Scenario, directory: Path, cleanup: ExitStack) -> None:
        self.scenario = scenario
        self._directory = directory
        self._cleanup = cleanup

    def start_capture(self, *options: str) -> subprocess.Popen[bytes]:
        """Start tcpdump on the bridge, and return once it listens."""
        command = self._wrap_in_namespace(
            "switch", "tcpdump", "-i", "br0", "-n", "-U", "-Z", "root", *options
        )
        tcpdump = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        self._cleanup.callback(_stop_process, tcpdump)
        assert tcpdump.stderr is not None
        first_line = tcpdump.stderr.readline().decode()
        if "listening on" not in first_line:
            raise RuntimeError(f"tcpdump did not start: {first_line}")
        return tcpdump

    def get_namespace_path(self, host: str) -> Path:
        """Return the file of the network namespace of `host`, or of the bridge for "switch"."""
        return Path("/run/netns", self._get_namespace(host))

    def run_scenario(self) -> None:
        """Run benign traffic throughout, and each attack in turn after `benign_s`."""
        with self.generate_benign_traffic():
            time.sleep(self.scenario.benign_s)
            for name in ATTACKS:
                self.run_attack(name)
                time.sleep(self.scenario.pause_s)
        time.sleep(1.5)  # the kernel hands packets to tcpdump up to a second late

    @contextmanager
    def generate_benign_traffic(self) -> Iterator[None]:
        """Generate traffic from every client until the block exits."""
        done = threading.Event()
        for host in ("laptop", "plug"):
            self._start_daemon(
                host,
                "mosquitto_sub",
                *self._get_login_options(PASSWORD),
                "-t",
                "home/#",
                "-k",
                "10",
            )
        clients = [threading.Thread(target=self._run_client, args=(host, done)) for host in CLIENTS]
        for client in clients:
            client.start()
        try:
            yield
        finally:
            done.set()
            for client in clients:
                client.join()

    def run_attack(self, name: str) -> None:
        """Run the attack `name` to completion."""
        scenario = self.scenario
        hub, camera = (scenario.get_address(host) for host in SERVERS)
        interval_us = 10**6 // scenario.flood_rate
        flood = ("hping3", "-n", "-q", "-c", str(scenario.flood_packets), "-i", f"u{interval_us}")
        if name == "scan":
            ports = ("--top-ports", str(scenario.scan_ports), "--max-rate", str(scenario.scan_rate))
            self._run_command(name, "nmap", "-sS", "-n", "-Pn", *ports, hub, camera)
        elif name == "syn-flood":
            self._run_command(name, *flood, "--syn", "-p", "80", camera)
        elif name == "udp-flood":
            self._run_command(
                name, *flood, "--udp", "-p", "5683", "-d", str(scenario.udp_bytes), hub
            )
        else:
            for guess in range(scenario.guesses):
                self._run_command(
                    name, *self._build_mosquitto_command(f"guess{guess**2}", "home/door", "open")
                )
                time.sleep(1 / scenario.guess_rate)

    def _run_client(self, host: str, done: threading.Event) -> None:
        rng = random.Random(f"{self.scenario.seed} {host}")
        hub = self.scenario.get_address("hub")

        def build_publish_command(password: str = PASSWORD) -> list[str]:
            values = ",".join(f"{rng.gauss(21, 3):.1f}" for _ in range(rng.randint(1, 12)))
            return [
                *self._build_mosquitto_command(password, f"home/{host}", values),
                "-q",
                str(rng.randint(0, 2)),
            ]

        def build_http_command(pages: list[str], port: int = 80) -> list[str]:
            server = self.scenario.get_address(rng.choice(SERVERS))
            return ["curl", "-qsm", "2", *(f"http://{server}:{port}/{page}" for page in pages)]

        def build_dns_command(domain: str, port: int = 53) -> list[str]:
            names = rng.sample(["hub", "camera", "time", "updates", "api"], rng.randint(1, 3))
            options = ["-r", "-p", str(port), "+tries=1", "+time=1", f"@{hub}"]
            return ["dig", *options, *(f"{name}.{domain}" for name in names)]

        weighted_actions: list[tuple[float, Callable[[], list[str]]]] = [
            (10 if host == "laptop" else 45, build_publish_command),
            (25, lambda: build_http_command([rng.choice(list(PAGES))])),
            (18, lambda: build_dns_command("lab.test")),
            (
                1.5,
                lambda: build_http_command(rng.choices(list(PAGES), k=rng.randint(8, 25))),
            ),  # a burst
            # Ordinary failures, which look like one step of an attack.
            (3, lambda: build_http_command(["missing"])),
            (3, lambda: build_http_command(["status.json"], port=rng.choice([443, 8080]))),
            (2, lambda: build_dns_command("gone.test")),
            (1, lambda: build_dns_command("lab.test", port=5353)),
            (1, lambda: build_publish_command("expired")),
        ]
        weights, actions = zip(*weighted_actions, strict=True)
        while not done.wait(rng.expovariate(self.scenario.client_rate)):
            self._run_command(host, *rng.choices(actions, weights)[0]())

    def _create_network(self) -> None:
        switch = self._add_namespace("switch")
        _run_ip(f"-n {switch} link add br0 up type bridge")
        for number, host in enumerate(HOSTS):
            namespace = self._add_namespace(host)
            _run_ip(f"-n {switch} link add port{number} type veth peer name eth0 netns {namespace}")
            _run_ip(f"-n {switch} link set port{number} master br0 up")
            _run_ip(f"-n {namespace} address add {self.scenario.get_address(host)}/24 dev eth0")
            _run_ip(f"-n {namespace} link set eth0 up")
            _run_ip(f"-n {namespace} link set lo up")
            self._run_command(host, "ethtool", "-K", "eth0", "tx", "off")  # disables offloading

    def _start_servers(self) -> None:
        site = self._directory / "site"
        site.mkdir()
        for page, size in PAGES.items():
            (site / page).write_text((f"{page} " * size)[:size])
        for host in SERVERS:
            self._start_daemon(host, sys.executable, "-m", "http.server", "-d", str(site), "80")

        users, settings = self._directory / "users", self._directory / "mosquitto.conf"
        subprocess.run(["mosquitto_passwd", "-c", "-b", users, "device", PASSWORD], check=True)
        settings.write_text(f"user root\nlistener 1883\npassword_file {users}\n")
        self._start_daemon("hub", "mosquitto", "-c", str(settings))

        zones = (f"--address=/lab.test/{self.scenario.get_address('hub')}", "--address=/gone.test/")
        isolation_options = ("--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--pid-file=")
        self._start_daemon("hub", "dnsmasq", "--keep-in-foreground", *isolation_options, *zones)
        time.sleep(2)

    def _add_namespace(self, host: str) -> str:
        name = self._get_namespace(host)
        _run_ip(f"netns add {name}")
        self._cleanup.callback(_run_ip, f"netns delete {name}")
        return name

    def _get_namespace(self, host: str) -> str:
        return f"{self._directory.name}-{host}"

    def _wrap_in_namespace(self, host: str, *command: str) -> list[str]:
        return ["nsenter", f"--net={self.get_namespace_path(host)}", *command]

    def _get_login_options(self, password: str) -> list[str]:
        return ["-h", self.scenario.get_address("hub"), "-u", "device", "-P", password]

    def _build_mosquitto_command(self, password: str, topic: str, message: str) -> list[str]:
        return ["mosquitto_pub", *self._get_login_options(password), "-t", topic, "-m", message]

    def _spawn_process(self, host: str, *command: str) -> subprocess.Popen[bytes]:
        devnull = subprocess.DEVNULL
        line = self._wrap_in_namespace(host, *command)
        return subprocess.Popen(
            line, env=ENVIRONMENT, stdin=devnull, stdout=devnull, stderr=devnull
        )

    def _start_daemon(self, host: str, *command: str) -> None:
        self._cleanup.callback(_stop_process, self._spawn_process(host, *command))

    def _run_command(self, host: str, *command: str) -> None:
        """Run `command` on `host` to completion, and ignore its status: many should fail."""
        process = self._spawn_process(host, *command)
        try:
            process.wait(COMMAND_TIMEOUT_S)
        finally:
            _stop_process(process)


@contextmanager
def open_lab(scenario: Scenario) -> Iterator[Lab]:
    """Build the network and start its servers; remove all of it on exit. Needs root."""
    with ExitStack() as cleanup:
        directory = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="iotctl-lab-"))
        lab = Lab(scenario, Path(directory), cleanup)
        lab._create_network()
        lab._start_servers()
        yield lab


def _run_ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


def _stop_process(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    process.wait()

"""`python tests/ndif/serve.py COMMAND...` runs a command beside a real NDIF server on the CPU, at $NDIF_HOST.

Ray looks for outside addresses, so server and command share a network namespace that has only loopback. They
share a PID namespace too, so every service ends with the command. Models must be downloaded beforehand.

While the file $NDIF_TEST_FOLDER/stopped exists, the server's API and queue are down.
"""

import fcntl
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
ROOT = Path(os.environ.get("NDIF_CPU_HOME") or CACHE / "ndif-cpu")
API, REDIS, S3, RAY = 8001, 16379, 19000, 6385
# With transformers 5.23, nnsight can't build the sandbox's weightless model.
PINNED = {
    "ndif": "0.1.2",
    "nnsight": "0.8.1",
    "ray": "2.61.0",
    "torch": "2.14.1",
    "torchvision": "0.29.1",
    "transformers": "5.22.2",
}


def install():
    """Into an environment of its own, since NDIF needs Python 3.12. One with these versions is reused."""
    found = [any(ROOT.glob(f"venv/lib/*/site-packages/{n}-{v}*.dist-info")) for n, v in PINNED.items()]
    if all(found) and (ROOT / "installed").exists():
        return
    if not shutil.which("micromamba"):
        sys.exit("The test server needs micromamba, to install Redis and SeaweedFS from conda-forge.")
    programs = ["python=3.12", "uv", "redis-server", "seaweedfs"]
    packages = [f"{name}{'[api,ray]' * (name == 'ndif')}=={version}" for name, version in PINNED.items()]
    uv, python = ROOT / "env/bin/uv", ROOT / "venv/bin/python"
    # uv doesn't read pip's settings.
    certificates = {"SSL_CERT_FILE": os.environ["PIP_CERT"]} if os.environ.get("PIP_CERT") else {}
    for command in (
        [
            "micromamba",
            "create",
            "--quiet",
            "--yes",
            "--prefix",
            ROOT / "env",
            "-c",
            "conda-forge",
            *programs,
        ],
        [ROOT / "env/bin/python", "-m", "venv", ROOT / "venv"],
        [
            uv,
            "pip",
            "install",
            "-q",
            "--compile-bytecode",
            "-p",
            python,
            *packages,
            "einops",
            "num2words",
            "pillow",
        ],
    ):
        subprocess.run(command, check=True, env={**os.environ, **certificates})
    (ROOT / "installed").touch()


def isolate():
    """Starts this script again as the first process of new namespaces."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    options = [*user, "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    os.execvp("unshare", ["unshare", *options, sys.executable, __file__, *sys.argv[1:]])


def raise_loopback():
    get_flags, set_flags, up = 0x8913, 0x8914, 1
    with socket.socket() as handle:
        for _, name in socket.if_nameindex():
            flags = struct.unpack(
                "16sH22x", fcntl.ioctl(handle, get_flags, struct.pack("40s", name.encode()))
            )[1]
            if flags & up:
                sys.exit(f"Refusing to start Ray: {name} is up, so this is no fresh network namespace.")
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


class Services:
    def __init__(self, folder):
        self.folder, self.running = folder, {}
        for name, text in {
            # Ray's dashboard asks cloud metadata services who it is, unless a provider is named here.
            "ray_bootstrap_config.yaml": "provider: {type: local}",
            "nnsight.yaml": "APP: {PYMOUNT: false}",  # or large uploads fail in the API
            "s3.json": json.dumps({"identities": [S3_USER]}),
        }.items():
            (folder / name).write_text(text)
        self.environment = {
            **{name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"},
            **SETTINGS,
            "PATH": f"{ROOT}/venv/bin:{ROOT}/env/bin:{os.environ['PATH']}",
            "PYTHONPATH": str(HERE),
            "HOME": str(folder),
        }

    def start(self, name, command, **environment):
        with (self.folder / f"{name}.log").open("a") as log:
            options = {"cwd": self.folder, "stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.running[name] = subprocess.Popen(
                command.split(), env=self.environment | environment, **options
            )
        return self.running[name]

    def wait(self, name, ready):
        for _ in range(1200):
            if ready():
                return
            if self.running[name].poll() is not None:
                break
            time.sleep(0.25)
        sys.exit(f"{name} didn't start:\n{(self.folder / f'{name}.log').read_text()[-3000:]}")

    def start_all(self):
        self.start("redis", f"redis-server --bind 127.0.0.1 --port {REDIS} --dir {self.folder}")
        self.start("s3", f"weed server -dir={self.folder} {WEED}")
        self.start("token", "ray get-auth-token --generate").wait()
        self.start("ray", f"ray start {RAY_OPTIONS} --temp-dir={self.folder}/ray")
        self.wait("ray", lambda: "Ray runtime started" in (self.folder / "ray.log").read_text())
        controller = "python -m ndif.services.ray.deployments.controller.controller"
        self.start("controller", controller, RAY_ADDRESS=f"127.0.0.1:{RAY}").wait()
        self.start_api()
        self.wait("api", connected)

    def start_api(self):
        settings = f"--config python:ndif.services.api.gunicorn_conf --bind 127.0.0.1:{API} --timeout 0"
        command = f"setsid gunicorn {settings} ndif.services.api.app:app"  # a group, to be killed as one
        self.start("api", command, NNSIGHT_CONFIG=str(self.folder / "nnsight.yaml"))

    def obey(self):
        stopped = (self.folder / "stopped").exists()
        if stopped and "api" in self.running:
            os.killpg(self.running.pop("api").pid, signal.SIGKILL)
        elif not stopped and "api" not in self.running:
            self.start_api()


S3_USER = {
    "name": "tests",
    "actions": ["Admin", "List", "Read", "Write"],
    "credentials": [{"accessKey": "tests", "secretKey": "tests"}],
}
WEED = f"""-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=256 -volume.max=30
    -volume.port=18081 -s3 -s3.config=s3.json -s3.port={S3} -s3.port.iceberg=0"""
# NDIF passes over nodes without a GPU, so one is declared, and `on_cpu.py` never uses it.
RAY_OPTIONS = f"""--head --block --disable-usage-stats --node-ip-address=127.0.0.1 --port={RAY} --num-cpus=8
    --num-gpus=1 --resources={{"head":10,"cuda_memory_bytes":16e9,"cpu_memory_bytes":8e9}}
    --object-store-memory=500000000 --include-dashboard=true --dashboard-host=127.0.0.1"""
SETTINGS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    "NDIF_AUTOSCALING_MAX_REPLICAS": "1",
    "NDIF_CONTROLLER_IMPORT_PATH": "on_cpu.Controller",
    "NDIF_DEFAULT_EXECUTION_TIMEOUT_SECONDS": "900",
    "NDIF_INFLUX_ENABLED": "false",
    "NDIF_MODEL_IMPORT_PATH": "on_cpu.Model",
    "NDIF_OBJECT_STORE_ACCESS_KEY": "tests",
    "NDIF_OBJECT_STORE_SECRET_KEY": "tests",
    "NDIF_OBJECT_STORE_URL": f"http://127.0.0.1:{S3}",
    "NDIF_RAY_ADDRESS": "ray://127.0.0.1:10001",
    "NDIF_REDIS_URL": f"redis://127.0.0.1:{REDIS}",
    "NDIF_SANDBOX_POOL_SIZE": "1",
    "OMP_NUM_THREADS": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # On a busy machine, Ray would starve its workers and then take them for dead.
    "RAY_health_check_failure_threshold": "1000",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_raylet_start_wait_time_s": "600",
    "RAY_enable_worker_prestart": "0",
    "RAY_worker_niceness": "0",
    "RAY_worker_register_timeout_seconds": "600",
}


def connected():
    try:
        return bool(urllib.request.urlopen(f"http://127.0.0.1:{API}/connected", timeout=5))
    except OSError:
        return False


def main():
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if os.getpid() != 1:
        install()
        isolate()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # a first process ignores it by default
    raise_loopback()
    folder, started = Path(tempfile.mkdtemp(prefix="ndif-")), time.monotonic()
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name == "NDIF_API_KEY"]:
        del os.environ[name]
    os.environ.setdefault("HF_HOME", str(CACHE / "huggingface"))
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ.update(NDIF_HOST=f"http://127.0.0.1:{API}", NDIF_TEST_FOLDER=str(folder))
    services = Services(folder)
    services.start_all()
    print(f"NDIF started in {time.monotonic() - started:.0f} s. Its logs are in {folder}.", flush=True)
    command = subprocess.Popen(sys.argv[1:])
    while command.poll() is None:
        services.obey()
        time.sleep(0.1)
    if command.returncode == 0:
        shutil.rmtree(folder, ignore_errors=True)
    sys.exit(command.returncode)


if __name__ == "__main__":
    main()

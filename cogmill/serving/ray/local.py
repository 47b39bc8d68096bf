"""`cogmill serve --api ray`: a Ray of our own on this machine."""

import contextlib
import os
import re
import signal
import site
import threading
import time
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError

from cogmill import hardware
from cogmill.errors import EngineError, InputError, ModelError
from cogmill.inputs.startup import cog_options, with_named_adapter
from cogmill.options import LoadOptions, cache_home, default_model
from cogmill.serving.http.server import GRACE_SECONDS
from cogmill.serving.options import DEFAULTS, ServerOptions
from cogmill.serving.ray.deployment import build, gpus_per_replica
from cogmill.serving.ray.replicas import last_line
from cogmill.sources.locate import locate_model

_STATUS_SECONDS = 2.0


def run(
    flags: dict[str, Any],
    host: str,
    port: int,
    replicas: int,
    api_key: str | None,
    max_waiting: int,
    server: ServerOptions = DEFAULTS,
) -> None:
    """Serve until SIGTERM or Ctrl-C. This raises once no replica can be started."""
    values, name = with_named_adapter(cog_options(flags), server.served_model_name)
    options, server = LoadOptions.parse(values), server.model_copy(update={"served_model_name": name})
    device = hardware.pick_device(options.device).type
    # A wrong name should not wait for Ray and its retries, and the replicas should not each begin the download.
    locate_model(options.model or default_model(device), options)
    if device == "cpu":
        values = {"threads": max(1, hardware.cpu_threads() // replicas), **values, "device": "cpu"}
    scaling = {"min_replicas": replicas, "max_replicas": replicas, "max_waiting": max_waiting}
    application = build(values | scaling | server.listening_on(host).model_dump())
    if api_key:
        os.environ["COGMILL_API_KEY"] = api_key  # Ray's workers inherit it

    _start_ray(cpus=replicas * int(values.get("threads", 1)))
    try:
        check_gpus(LoadOptions.parse(values), replicas, ray.cluster_resources().get("GPU", 0))
        serve.start(http_options={"host": host, "port": port})
        deploy(application)
        stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        while not stop.wait(_STATUS_SECONDS):
            _check_replicas()
        _drain()
    except RayError as error:
        raise EngineError(f"Ray has failed: {last_line(str(error))}") from None
    except KeyboardInterrupt:
        _drain()
        raise
    finally:  # after a failure there is nothing to drain, and Ray would wait for replicas that will never start
        ray.shutdown()


def deploy(application: Any) -> None:
    """Start the replicas, or raise the reason why they do not load."""
    try:
        serve.run(application)
    except RuntimeError as error:
        _check_replicas()  # the deployment's status has the reason, which this error lacks
        raise _failed_load(str(error)) from None


def check_gpus(options: LoadOptions, replicas: int, found: float) -> None:
    """Ray would wait for missing GPUs for ever."""
    gpus = gpus_per_replica(options)
    if (needed := replicas * gpus) > found:
        each = f"{gpus} for each, as gpu_split says" if gpus > 1 else "one for each"
        raise InputError(f"replicas={replicas} needs {needed} GPUs ({each}); this machine has {found:g}", "replicas")


def _drain() -> None:
    """Let running requests finish. `serve.shutdown` alone would give them 30 seconds, and `serve.delete` 60."""
    deadline = time.monotonic() + GRACE_SECONDS
    for name in serve.status().applications:
        with contextlib.suppress(TimeoutError):
            serve.delete(name)
    while serve.status().applications and time.monotonic() < deadline:
        time.sleep(_STATUS_SECONDS)
    serve.shutdown()


def _check_replicas() -> None:
    """Ray replaces a replica that dies, and goes on trying for ever if the model no longer loads."""
    for application in serve.status().applications.values():
        for deployment in application.deployments.values():
            if not deployment.replica_states.get("RUNNING") and re.search(r"\d+ times in a row", deployment.message):
                raise _failed_load(deployment.message)


def _failed_load(report: str) -> ModelError:
    return ModelError(f"no replica could be started: {last_line(report)}")


def _start_ray(cpus: int) -> None:
    """Even with usage statistics off, Ray probes the clouds' metadata addresses unless its home has a cluster config.

    So its daemons get a home that has one. The replicas keep the user's, where the downloads are.
    """
    home, real = cache_home() / "ray", str(Path.home())
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    token = os.environ.get("RAY_AUTH_TOKEN_PATH") or str(home / ".ray/auth_token")  # where the daemons will make it
    for_workers = {"env_vars": {"HOME": real, "RAY_AUTH_TOKEN_PATH": token}}
    for setting in ("RAY_enable_worker_prestart", "RAY_prestart_worker_first_driver"):
        os.environ.setdefault(setting, "0")  # a worker that starts early lacks those variables, and is never used
    os.environ.update(HOME=str(home), PYTHONUSERBASE=site.getuserbase())
    try:
        ray.init(address="local", num_cpus=cpus, include_dashboard=False, runtime_env=for_workers)
    finally:
        os.environ["HOME"] = real

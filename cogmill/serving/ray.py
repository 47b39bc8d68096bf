"""Replicas of the OpenAI server on Ray Serve, one engine each. A cluster's config imports `build`."""

import os
import signal
import site
import threading
from pathlib import Path
from typing import Any

import ray
from fastapi import FastAPI
from pydantic import Field
from ray import serve
from ray.serve.config import RequestRouterConfig

from cogmill import hardware, limits
from cogmill.errors import EngineError, InputError
from cogmill.llm import LLM
from cogmill.options import LoadOptions, cache_home, options_from_environment
from cogmill.progress import log_to_stderr
from cogmill.serving.openai.app import GRACE_SECONDS, create_app
from cogmill.serving.ray_router import LeastBusy
from cogmill.settings import Settings


class Scaling(Settings):
    min_replicas: int = Field(default=1, ge=0)
    max_replicas: int = Field(default=1, ge=1)
    max_waiting: int = Field(default=limits.QUEUE_DEFAULT, ge=0, le=limits.WAITING_REQUESTS)


@serve.ingress()
class Replica:
    def __init__(self, options: dict[str, Any], max_waiting: int) -> None:
        log_to_stderr()
        _stay_on_loopback()
        self._llm, self._max_waiting = LLM(**options), max_waiting

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._llm, api_key=os.environ.get("COGMILL_API_KEY"), max_waiting=self._max_waiting)

    def check_health(self) -> None:
        if not self._llm.healthy:
            raise EngineError("the engine has failed")


def build(arguments: dict[str, Any]) -> Any:
    """`arguments` are load options and the fields of `Scaling`. A replica takes a GPU, unless `device` is `cpu`."""
    scaling = Scaling.parse({name: value for name, value in arguments.items() if name in Scaling.model_fields})
    options = LoadOptions.parse({name: value for name, value in arguments.items() if name not in Scaling.model_fields})
    if scaling.min_replicas > scaling.max_replicas:
        raise InputError(f"min_replicas={scaling.min_replicas} is above max_replicas={scaling.max_replicas}")
    deployment = serve.deployment(
        name="cogmill",
        ray_actor_options={
            "num_cpus": options.threads or 1,
            "num_gpus": 0 if options.device == "cpu" else len(options.gpu_split or [1]),
        },
        # Above the replica's own bound, so that it is the replica that refuses, with OpenAI's 429.
        max_ongoing_requests=2 * (options.max_batch + scaling.max_waiting),
        autoscaling_config={
            "min_replicas": scaling.min_replicas,
            "max_replicas": scaling.max_replicas,
            "target_ongoing_requests": max(1, options.max_batch * 3 // 4),  # grow before requests have to wait
        },
        request_router_config=RequestRouterConfig(request_router_class=LeastBusy),
        health_check_period_s=2,
        health_check_timeout_s=30,
        graceful_shutdown_timeout_s=GRACE_SECONDS,
        logging_config={"enable_access_log": False},
    )(Replica)
    return deployment.bind(options.model_dump(exclude_defaults=True), scaling.max_waiting)


def run(flags: dict[str, Any], host: str, port: int, replicas: int, api_key: str | None, max_waiting: int) -> None:
    """A Ray of our own on this machine, until SIGTERM or Ctrl-C."""
    options = LoadOptions.parse(values := options_from_environment(flags))
    if hardware.pick_device(options.device).type == "cpu":
        values = {"threads": max(1, hardware.cpu_threads() // replicas), **values, "device": "cpu"}
    application = build(values | {"min_replicas": replicas, "max_replicas": replicas, "max_waiting": max_waiting})
    if api_key:
        os.environ["COGMILL_API_KEY"] = api_key  # Ray's workers inherit it

    _start_ray(cpus=replicas * int(values.get("threads", 1)))
    try:
        if values.get("device") != "cpu" and (gpus := ray.cluster_resources().get("GPU", 0)) < replicas:
            raise InputError(f"replicas={replicas} needs a GPU for each, and this machine has {gpus:g}", "replicas")
        serve.start(http_options={"host": host, "port": port})
        serve.run(application)
        stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        stop.wait()
    finally:
        serve.shutdown()
        ray.shutdown()


def _start_ray(cpus: int) -> None:
    """Even with usage statistics off, Ray probes the clouds' metadata addresses unless its home has a cluster config.

    So its daemons get a home that has one. The replicas keep the user's, where the downloads are.
    """
    home, real = cache_home() / "ray", str(Path.home())
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    token = os.environ.get("RAY_AUTH_TOKEN_PATH") or str(home / ".ray/auth_token")  # where the daemons will make it
    for_workers = {"env_vars": {"HOME": real, "RAY_AUTH_TOKEN_PATH": token}}
    os.environ.update(HOME=str(home), PYTHONUSERBASE=site.getuserbase())
    try:
        ray.init(address="local", num_cpus=cpus, include_dashboard=False, runtime_env=for_workers)
    finally:
        os.environ["HOME"] = real


def _stay_on_loopback() -> None:
    """Ray Serve opens a port on every interface for each replica, with no setting, even on a loopback-only Ray."""
    from ray.serve._private import replica

    address, bind = ray.util.get_node_ip_address(), getattr(replica, "add_port_to_grpc_server", None)
    if address == "127.0.0.1" and bind is not None:
        replica.add_port_to_grpc_server = lambda server, where: bind(server, where.replace("[::]", address))

"""Replicas of the OpenAI server on Ray Serve, one engine each. A cluster's config imports `build`."""

import asyncio
import os
import re
import signal
import site
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ray
from fastapi import FastAPI
from pydantic import Field
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import DeploymentActorConfig, RequestRouterConfig

from cogmill import hardware, limits
from cogmill.errors import EngineError, InputError, ModelError
from cogmill.llm import LLM
from cogmill.options import LoadOptions, cache_home, options_from_environment
from cogmill.progress import log_to_stderr
from cogmill.serving.app import create_app
from cogmill.serving.http.metrics import Values
from cogmill.serving.http.server import GRACE_SECONDS
from cogmill.serving.options import DEFAULTS, ServerOptions
from cogmill.serving.ray import ledger as ray_ledger
from cogmill.serving.ray.fleet import RayFleet, last_line
from cogmill.serving.ray.router import LeastBusy
from cogmill.settings import Settings

_STATUS_SECONDS = 2.0
_ON_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}  # the one node that is never scaled away


class Scaling(Settings):
    min_replicas: int = Field(default=1, ge=0)
    max_replicas: int = Field(default=1, ge=1)
    max_waiting: int = Field(default=limits.QUEUE_DEFAULT, ge=0, le=limits.WAITING_REQUESTS)


@serve.ingress()
class Replica:
    def __init__(self, options: dict[str, Any], max_waiting: int, server: ServerOptions = DEFAULTS) -> None:
        log_to_stderr()
        _stay_on_loopback()
        if isinstance(options.get("loras"), str):  # listed here, since the folder need only be on the replica's node
            options = {"skip_bad_loras": True} | options | {"loras": options_from_environment(options)["loras"]}
        self._llm, self._max_waiting, self._server = LLM(**options), max_waiting, server
        self._fleet = RayFleet(self._llm, updates=server.allow_lora_updates)
        with ThreadPoolExecutor(1) as apart:  # Ray objects to waiting on an event loop's thread
            apart.submit(self._fleet.follow).result()
        self._check_loras()

    def __serve_build_asgi_app__(self) -> FastAPI:
        key, waiting = os.environ.get("COGMILL_API_KEY"), self._max_waiting
        return create_app(self._llm, api_key=key, max_waiting=waiting, options=self._server, fleet=self._fleet)

    def check_health(self) -> None:
        if not self._llm.healthy:
            raise EngineError("the engine has failed")
        self._fleet.follow_in_background()
        self._check_loras()

    async def follow(self) -> dict[str, str]:
        return await asyncio.to_thread(self._fleet.follow)

    async def report(self) -> tuple[str, Values, Values]:
        return self._fleet.report()

    def __del__(self) -> None:
        """Ray calls this once a replica has drained, and then kills its process, so no exit handler runs."""
        if hasattr(self, "_fleet"):
            self._fleet.remove_files()

    def _check_loras(self) -> None:
        """A replica that stays without the others' adapters is replaced."""
        for name, fault in self._fleet.faults.items():
            raise ModelError(f"the adapter {name!r} could not be updated: {fault}")


def build(arguments: dict[str, Any]) -> Any:
    """`arguments` are the fields of `LoadOptions`, `Scaling` and `ServerOptions`. `loras` may also be a folder."""
    loras = arguments.get("loras")
    folder = {"loras": os.fspath(loras)} if isinstance(loras, str | Path) else {}
    arguments = {name: value for name, value in arguments.items() if name not in folder}
    scaling = Scaling.parse({name: arguments.pop(name) for name in Scaling.model_fields if name in arguments})
    server = ServerOptions.parse(
        {name: arguments.pop(name) for name in ServerOptions.model_fields if name in arguments}
    )
    options = LoadOptions.parse(arguments)
    if scaling.min_replicas > scaling.max_replicas:
        raise InputError(f"min_replicas={scaling.min_replicas} is above max_replicas={scaling.max_replicas}")
    deployment = serve.deployment(
        name="cogmill",
        ray_actor_options={
            "num_cpus": options.threads or 1,
            "num_gpus": _gpus(options),
        },
        # Above the replica's own bound, so that it is the replica that refuses, with OpenAI's 429.
        max_ongoing_requests=2 * (options.max_batch + scaling.max_waiting),
        autoscaling_config={
            "min_replicas": scaling.min_replicas,
            "max_replicas": scaling.max_replicas,
            "target_ongoing_requests": max(1, options.max_batch * 3 // 4),  # grow before requests have to wait
        },
        request_router_config=RequestRouterConfig(request_router_class=LeastBusy),
        deployment_actors=[
            DeploymentActorConfig(
                name=ray_ledger.NAME, actor_class=ray.remote(ray_ledger.Ledger), actor_options=_ON_HEAD
            )
        ],
        health_check_period_s=2,
        health_check_timeout_s=30,
        graceful_shutdown_timeout_s=GRACE_SECONDS,
        logging_config={"enable_access_log": False},
    )(Replica)
    return deployment.bind(options.model_dump(exclude_defaults=True) | folder, scaling.max_waiting, server)


def run(
    flags: dict[str, Any],
    host: str,
    port: int,
    replicas: int,
    api_key: str | None,
    max_waiting: int,
    server: ServerOptions = DEFAULTS,
) -> None:
    """A Ray of our own on this machine, until SIGTERM or Ctrl-C. Raises once no replica can be started."""
    options = LoadOptions.parse(values := options_from_environment(flags))
    if hardware.pick_device(options.device).type == "cpu":
        values = {"threads": max(1, hardware.cpu_threads() // replicas), **values, "device": "cpu"}
    scaling = {"min_replicas": replicas, "max_replicas": replicas, "max_waiting": max_waiting}
    application = build(values | scaling | server.listening_on(host).model_dump())
    if api_key:
        os.environ["COGMILL_API_KEY"] = api_key  # Ray's workers inherit it

    _start_ray(cpus=replicas * int(values.get("threads", 1)))
    try:
        check_gpus(LoadOptions.parse(values), replicas, ray.cluster_resources().get("GPU", 0))
        serve.start(http_options={"host": host, "port": port})
        try:
            serve.run(application)
        except RuntimeError as error:
            _check_replicas()  # the deployment's status has the reason, which this error lacks
            raise _failed_load(str(error)) from None
        stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        while not stop.wait(_STATUS_SECONDS):
            _check_replicas()
    except RayError as error:
        raise EngineError(f"Ray has failed: {last_line(str(error))}") from None
    finally:
        serve.shutdown()
        ray.shutdown()


def check_gpus(options: LoadOptions, replicas: int, found: float) -> None:
    """Ray would wait for the missing ones for ever."""
    if (needed := replicas * _gpus(options)) > found:
        each = f"{_gpus(options)} for each, as gpu_split says" if _gpus(options) > 1 else "one for each"
        raise InputError(f"replicas={replicas} needs {needed} GPUs ({each}); this machine has {found:g}", "replicas")


def _gpus(options: LoadOptions) -> int:
    """Of one replica."""
    return 0 if options.device == "cpu" else len(options.gpu_split or [1])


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
    os.environ.update(HOME=str(home), PYTHONUSERBASE=site.getuserbase())
    try:
        ray.init(address="local", num_cpus=cpus, include_dashboard=False, runtime_env=for_workers)
    finally:
        os.environ["HOME"] = real


def _stay_on_loopback() -> None:
    """Ray Serve opens a port on every interface for each replica, with no setting, even on a loopback-only Ray."""
    from ray.serve._private import replica  # the reason for the cap on Ray's version in pyproject.toml

    address, bind = ray.util.get_node_ip_address(), replica.add_port_to_grpc_server
    if address == "127.0.0.1":
        replica.add_port_to_grpc_server = lambda server, where: bind(server, where.replace("[::]", address))

"""A replica, and the deployment that Ray Serve makes of it."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ray
from pydantic import Field
from ray import serve
from ray.serve.config import DeploymentActorConfig, RequestRouterConfig
from starlette.applications import Starlette

from cogmill import limits
from cogmill.errors import EngineError, InputError, ModelError
from cogmill.llm import LLM
from cogmill.options import LoadOptions, options_from_environment
from cogmill.progress import log_to_stderr
from cogmill.serving.app import create_app
from cogmill.serving.http.metrics import Values
from cogmill.serving.http.server import GRACE_SECONDS
from cogmill.serving.options import DEFAULTS, ServerOptions
from cogmill.serving.ray import shared_state
from cogmill.serving.ray.replicas import RayReplicas
from cogmill.serving.ray.router import LeastBusy
from cogmill.settings import Settings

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
        self._llm, self._max_waiting, self._server = LLM(**on_this_node(options)), max_waiting, server
        self._replicas = RayReplicas(self._llm, updates=server.allow_lora_updates)
        with ThreadPoolExecutor(1) as apart:  # Ray objects to waiting on an event loop's thread
            apart.submit(self._replicas.follow).result()
        self._check_loras()

    def __serve_build_asgi_app__(self) -> Starlette:
        key, waiting = os.environ.get("COGMILL_API_KEY"), self._max_waiting
        return create_app(self._llm, api_key=key, max_waiting=waiting, options=self._server, replicas=self._replicas)

    def check_health(self) -> None:
        if not self._llm.healthy:
            raise EngineError("the engine has failed")
        self._replicas.follow_in_background()
        self._check_loras()

    async def follow(self) -> dict[str, str]:
        return await asyncio.to_thread(self._replicas.follow)

    async def report(self) -> tuple[str, Values, Values]:
        return self._replicas.report()

    def __del__(self) -> None:
        """Ray calls this once a replica has drained, and then kills its process, so no exit handler runs."""
        if hasattr(self, "_replicas"):
            self._replicas.remove_files()

    def _check_loras(self) -> None:
        """A replica that stays without the others' adapters is replaced."""
        for name, fault in self._replicas.faults.items():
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
            "num_gpus": gpus_per_replica(options),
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
                name=shared_state.NAME, actor_class=ray.remote(shared_state.SharedState), actor_options=_ON_HEAD
            )
        ],
        health_check_period_s=2,
        health_check_timeout_s=30,
        graceful_shutdown_timeout_s=GRACE_SECONDS,
        logging_config={"enable_access_log": False},
    )(Replica)
    return deployment.bind(options.model_dump(exclude_defaults=True) | folder, scaling.max_waiting, server)


def on_this_node(options: dict[str, Any]) -> dict[str, Any]:
    """A replica's load options. A folder of adapters is listed only now, since it need be on no other node."""
    if not isinstance(options.get("loras"), str):
        return options
    return {"skip_bad_loras": True} | options | {"loras": options_from_environment(options)["loras"]}


def gpus_per_replica(options: LoadOptions) -> int:
    return 0 if options.device == "cpu" or options.gpu_layers == 0 else len(options.gpu_split or [1])


def _stay_on_loopback() -> None:
    """Ray Serve opens a port on every interface for each replica, with no setting, even on a loopback-only Ray."""
    from ray.serve._private import replica  # the reason for the cap on Ray's version in pyproject.toml

    address, bind = ray.util.get_node_ip_address(), replica.add_port_to_grpc_server
    if address == "127.0.0.1":
        replica.add_port_to_grpc_server = lambda server, where: bind(server, where.replace("[::]", address))

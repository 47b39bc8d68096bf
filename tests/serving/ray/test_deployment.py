"""Two real replicas on a Ray of their own."""

import contextlib
import shutil
import tomllib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import psutil
import pytest
import yaml
from packaging.requirements import Requirement
from support import pocket
from support.openai_server import ENDLESS, command, metrics, post
from support.pocket import ANSWERS, HELLO, ROOT

from cogmill import LLM, InputError, ModelError
from cogmill.options import LoadOptions

pytest.importorskip("ray")

import ray
from ray import serve
from ray.serve.schema import ServeDeploySchema

from cogmill.serving.ray import build
from cogmill.serving.ray.deployment import on_this_node
from cogmill.serving.ray.local import check_gpus, deploy, run

QUICK_RAY = {
    "RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT": "1",  # it would start each replica three times before giving up
    "RAY_DEDUP_LOGS": "0",
    "RAY_worker_niceness": "0",  # its workers would get only the time that the other tests leave
}


@pytest.fixture
def built(monkeypatch):
    """The settings that `build` gives to Ray, and the load options that it binds."""
    found, deployment, bind = {}, serve.deployment, serve.Deployment.bind

    def watched_deployment(**settings):
        found.update(settings)
        return deployment(**settings)

    def watched_bind(self, options, *others):
        found["options"] = options
        return bind(self, options, *others)

    monkeypatch.setattr(serve, "deployment", watched_deployment)
    monkeypatch.setattr(serve.Deployment, "bind", watched_bind)
    return found


def replicas(server):
    found = []
    for process in server.family():
        with contextlib.suppress(psutil.Error):
            if "".join(process.cmdline()).startswith("ray::ServeReplica") and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for_two(server, loads):
    """The log is watched first, since scrapes go through the whole cluster, and would slow the replica that starts."""
    pocket.eventually(lambda: server.log.read_text().count("Loaded gptq-4bit") == loads, 180)
    pocket.eventually(lambda: metrics(server)["replicas"] == 2)


@pytest.mark.slow
def test_replicas_share_adapters_and_metrics_and_one_is_killed_under_load(tmp_path):
    model = pocket.copy("gptq-4bit", tmp_path)
    flags = ("--model", model, "--replicas", 2, "--allow-lora-updates")
    with command(tmp_path, *flags, api="ray", **QUICK_RAY) as server:
        client, started, stop = server.client, [], []

        def hello(_=None):
            return client.completions.create(model="new", prompt=HELLO, temperature=0, max_tokens=50).choices[0].text

        def models(_=None):
            return tuple(model.id for model in client.models.list())

        def read_on():
            try:
                with client.completions.create(**ENDLESS, stream=True) as stream:
                    started.append(next(stream))
                    for _ in stream:
                        if stop:
                            return "still running"
            except Exception as error:
                assert not isinstance(error, openai.APITimeoutError) and "Timeout" not in type(error).__name__
                return "error"
            return "cut, but it looks whole"

        wait_for_two(server, loads=2)  # the server is healthy with one
        source = pocket.copy("lora-pirate", tmp_path)
        assert post(server, "/v1/load_lora_adapter", lora_name="bad", lora_path=str(tmp_path)).status_code == 400
        assert post(server, "/v1/load_lora_adapter", lora_name="new", lora_path=str(source)).ok
        assert post(server, "/v1/unload_lora_adapter", lora_name="lora-robot").ok
        shutil.rmtree(source)  # a later replica must have it all the same
        with ThreadPoolExecutor(12) as pool:
            assert set(pool.map(hello, range(12))) == {ANSWERS[HELLO]["lora-pirate"]}
            assert set(pool.map(models, range(12))) == {("gptq-4bit", "lora-pirate", "new")}
        pocket.eventually(lambda: metrics(server)["requests_total.stop"] == 12)
        assert metrics(server)["loras"] == 2
        pocket.eventually(lambda: server.log.read_text().count(" lora=new ") == 12)
        reply = post(server, "/v1/completions", {"x-request-id": "mine"}, prompt=HELLO, max_tokens=1)
        assert reply.headers["x-request-id"] == "mine"
        pocket.eventually(lambda: "request id=mine lora=-" in server.log.read_text())

        response = post(server, "/v1/responses", input="a", max_output_tokens=1).json()
        refused = post(server, "/v1/responses", input="b", previous_response_id=response["id"])
        assert not response["store"] and "set store=false" in refused.text

        victim, survivor = replicas(server)
        ours = {process.pid for process in server.family()}
        listening = {c.laddr.ip for c in psutil.net_connections() if c.pid in ours and c.status == "LISTEN"}
        assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        with ThreadPoolExecutor(12) as pool:
            readers = [pool.submit(read_on) for _ in range(12)]
            try:
                pocket.eventually(lambda: len(started) == 12)
                victim.kill()
                pocket.eventually(lambda: any(reader.done() for reader in readers))
                assert [hello() for _ in range(4)] == [ANSWERS[HELLO]["lora-pirate"]] * 4
            finally:
                stop.append(True)
        assert {reader.result() for reader in readers} == {"error", "still running"}

        wait_for_two(server, loads=3)
        shutil.rmtree(model)  # so that no replica can start again
        survivor.kill()  # so that only the newcomer can answer

        def answers():
            with contextlib.suppress(openai.APIError):
                return hello() == ANSWERS[HELLO]["lora-pirate"]

        pocket.eventually(answers, 180)
        assert models() == ("gptq-4bit", "lora-pirate", "new")
        assert metrics(server)["requests_total.stop"] > 12  # both of the replicas that counted those are gone

        family = server.family()
        for replica in replicas(server):
            replica.kill()
        assert server.process.wait(600) == 1
        pocket.eventually(lambda: not any(map(is_alive, family)))
        (line,) = [line for line in server.log.read_text().splitlines() if line.startswith("error: ")]
        assert line.startswith("error: no replica could be started") and f"{model} does not exist" in line


def test_a_missing_model_is_refused_before_ray_starts(monkeypatch):
    monkeypatch.delattr(ray, "init")
    with pytest.raises(ModelError, match="/no/such/model does not exist"):
        run({"model": "/no/such/model", "device": "cpu"}, "127.0.0.1", 5000, 1, None, 0)


def test_a_first_load_that_fails_gives_the_replicas_reason(monkeypatch):
    def fail(application):
        raise RuntimeError("Deploying application default failed")

    report = "The deployment failed to start 3 times in a row. Error:\nTraceback ...\nModelError: it is damaged\n"
    deployments = {"cogmill": SimpleNamespace(replica_states={}, message=report)}
    status = SimpleNamespace(applications={"default": SimpleNamespace(deployments=deployments)})
    monkeypatch.setattr(serve, "run", fail)
    monkeypatch.setattr(serve, "status", lambda: status)
    with pytest.raises(ModelError, match="no replica could be started: ModelError: it is damaged"):
        deploy(None)


def test_the_cluster_config_builds_an_application(built):
    (application,) = ServeDeploySchema(**yaml.safe_load((ROOT / "deploy/ray-serve.yaml").read_text())).applications
    assert application.import_path == "cogmill.serving.ray:build"
    assert isinstance(build(application.args), serve.Application)
    assert built["ray_actor_options"]["num_gpus"] == 1
    assert built["autoscaling_config"] == {"min_replicas": 1, "max_replicas": 8, "target_ongoing_requests": 24}


def test_a_folder_of_adapters_is_listed_by_the_replica(built, tmp_path):
    build({"model": str(pocket.POCKET / "fp16"), "device": "cpu", "loras": str(tmp_path / "loras")})
    pocket.copy("lora-robot", tmp_path / "loras")  # it was not there on the node that built the application
    with LLM(**on_this_node(built["options"])) as llm:
        assert list(llm.loras) == ["lora-robot"]


def test_a_replica_needs_a_gpu_for_each_part_of_its_split(built):
    split = LoadOptions(gpu_split="20,24")
    build({"gpu_split": "20,24"})
    assert built["ray_actor_options"]["num_gpus"] == 2
    check_gpus(split, 2, 4)
    check_gpus(LoadOptions(device="cpu"), 2, 0)
    with pytest.raises(InputError, match=r"replicas=2 needs 4 GPUs.*gpu_split.*has 3"):
        check_gpus(split, 2, 3)
    with pytest.raises(InputError, match=r"replicas=2 needs 2 GPUs.*has 1"):
        check_gpus(LoadOptions(), 2, 1)


def test_only_the_release_of_ray_that_the_patch_is_tested_on_is_allowed():
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["ray"]
    (allowed,) = [needed.specifier for needed in map(Requirement, extra) if needed.name == "ray"]
    major, minor, _ = ray.__version__.split(".")
    assert ray.__version__ in allowed and f"{major}.{int(minor) + 1}" not in allowed

"""Two real replicas on a Ray of their own."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import yaml
from support import pocket
from support.openai_server import ENDLESS, metrics, openai_server
from support.pocket import ANSWERS, HELLO, ROOT

pytest.importorskip("ray")


def replicas(server):
    found = []
    for process in server.family():
        with contextlib.suppress(psutil.Error):
            if "".join(process.cmdline()).startswith("ray::ServeReplica") and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def test_a_replica_is_killed_under_load(tmp_path):
    with openai_server(tmp_path, "--replicas", 2, api="ray") as server:
        client, started, stop = server.client, [], []

        def hello():
            return (
                client.completions.create(model="lora-pirate", prompt=HELLO, temperature=0, max_tokens=50)
                .choices[0]
                .text
            )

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

        assert hello() == ANSWERS[HELLO]["lora-pirate"]
        # The server is healthy with one replica. Both take requests once we have seen the counts of each: 0, and more.
        counts = set()
        pocket.eventually(lambda: counts.add(metrics(server)["prompt_tokens_total"]) or len(counts) == 2, 180)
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

        pocket.eventually(lambda: len(replicas(server)) == 2, 180)
        survivor.kill()  # so that only the newcomer can answer

        def answers():
            with contextlib.suppress(openai.APIError):
                return hello() == ANSWERS[HELLO]["lora-pirate"]

        pocket.eventually(answers, 180)


def test_the_cluster_config_builds_an_application():
    from ray.serve.schema import ServeDeploySchema

    from cogmill.serving.ray import build

    (application,) = ServeDeploySchema(**yaml.safe_load((ROOT / "deploy/ray-serve.yaml").read_text())).applications
    assert application.import_path == f"{build.__module__}:build"
    deployment = build(application.args)._bound_deployment
    scaling = deployment._deployment_config.autoscaling_config
    assert deployment.ray_actor_options["num_gpus"] == 1
    assert (scaling.min_replicas, scaling.max_replicas, scaling.target_ongoing_requests) == (1, 8, 24)

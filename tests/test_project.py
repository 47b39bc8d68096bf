"""The files around the package agree with it."""

import ast
import os
import socket
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import kubernetes_validate
import psutil
import yaml
from packaging.requirements import Requirement
from support import pocket
from support.pocket import ROOT

from cogmill import Params, limits
from cogmill.inputs.schema import input_properties
from cogmill.options import LoadKeywords, LoadOptions
from cogmill.serving.predict import Predictor

# A module imports only from its own line and those above it. docs/architecture.md draws the same list.
LAYERS = [
    "version errors limits settings params result options progress hardware workers",
    "formats",
    "sources",
    "text kernels",
    "grammar",
    "engine",
    "adapters",
    "model",
    "runtimes",
    "prepare",
    "catalog stream",
    "loaded",
    "batch",
    "llm __init__",
    "request_log inputs compare",
    "serving quantize",
    "cli __main__",
]


def test_imports_point_one_way():
    level = {name: n for n, names in enumerate(LAYERS) for name in names.split()}
    quantizer = ROOT / "cogmill/quantize/gptqmodel_script.py"  # which runs in an environment of its own
    for path in set((ROOT / "cogmill").rglob("*.py")) - {quantizer}:
        own = level[path.relative_to(ROOT / "cogmill").parts[0].removesuffix(".py")]
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
            for top, *rest in (f"{getattr(node, 'module', '')}.{name}".strip(".").split(".") for name in names):
                assert top not in ("transformers", "peft", "bench"), path
                assert top != "cogmill" or level[rest[0] if rest else "__init__"] <= own, (path, rest)


def test_the_keywords_that_editors_offer_are_the_fields():
    assert ["model", *LoadKeywords.__annotations__] == list(LoadOptions.model_fields)


def test_the_image_pins_what_the_package_needs():
    config = yaml.safe_load((ROOT / "cog.yaml").read_text())
    lines = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if "==" in line]
    lines += [f"cog=={config['build']['sdk_version']}", config["build"]["run"][0].split()[-1]]
    pins = dict(line.split("==") for line in lines)
    for needed in map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]):
        assert pins[needed.name] in needed.specifier, needed
    assert (pins["cog"], pins["coglet"]) == (version("cog"), version("coglet"))  # the ones that the tests drive
    assert config["concurrency"]["max"] == LoadOptions().max_batch


def test_the_docs_name_every_input_option_and_limit():
    inputs, models = ((ROOT / "docs" / name).read_text() for name in ("inputs.md", "models.md"))
    assert not [
        name for name in (*Params.model_fields, *input_properties(Predictor.predict)) if f"`{name}`" not in inputs
    ]
    assert not [name for name in LoadOptions.model_fields if f"`{name}`" not in models]
    for name, limit in vars(limits).items():
        assert not name.isupper() or f"| {limit:,}" in inputs or f"| {limit // 2**20} MiB" in inputs, name


def test_the_manifest_is_valid_and_its_probe_sees_a_dead_worker(tmp_path):
    deployment, service = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    for document in (deployment, service):
        kubernetes_validate.validate(document, "1.31", strict=True)
    python, *script = deployment["spec"]["template"]["spec"]["containers"][0]["livenessProbe"]["exec"]["command"]

    # As the image runs it. `cogmill serve` would exit by itself.
    with socket.create_server(("127.0.0.1", 0)) as free:
        environment = os.environ | {"PORT": str(free.getsockname()[1]), "COG_WEIGHTS": str(pocket.POCKET / "fp16")}
    environment["COG_PREDICT_TYPE_STUB"] = f"{ROOT / 'predict.py'}:Predictor"
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    def probe():
        return subprocess.run([sys.executable, *script], env=environment, capture_output=True, check=False)

    command = [sys.executable, "-m", "cog.server.http", "--host", "127.0.0.1"]
    with subprocess.Popen(command, env=environment, cwd=tmp_path) as server:
        try:
            pocket.eventually(lambda: probe().returncode == 0, 180)
            psutil.Process(server.pid).children()[0].kill()
            pocket.eventually(lambda: probe().returncode == 1)
            assert (python, probe().stderr) == ("python", b"")  # it read the status, and did not just fail to connect
        finally:
            server.kill()


def test_a_rollout_needs_no_spare_gpu_and_outlasts_the_startup_probe():
    spec = next(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))["spec"]
    rolling, pod = spec["strategy"]["rollingUpdate"], spec["template"]["spec"]
    assert rolling["maxSurge"] == 0 < rolling["maxUnavailable"] < spec["replicas"]
    probe = pod["containers"][0]["startupProbe"]
    slowest_start = probe["failureThreshold"] * max(probe["periodSeconds"], probe["timeoutSeconds"])
    assert spec["progressDeadlineSeconds"] > pod["terminationGracePeriodSeconds"] + slowest_start

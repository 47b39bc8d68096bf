"""Build the image in a folder, start Cog's server there, and stream a prediction with an adapter.

It needs nvcc and about 10 GB. Steps that have succeeded are not run again.
"""

import argparse
import contextlib
import json
import logging
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

from bench.cog_client import Server, events
from bench.image import BuildError, Image, stray_weights
from cogmill.options import cache_home

log = logging.getLogger(__name__)

PROJECT = Path(__file__).parents[1]
POCKET = PROJECT / "tests/fixtures/pocket"
INPUTS = {"prompt": "Tell me a story.", "use_lora": True, "seed": 7, "min_new_tokens": 40, "max_new_tokens": 48}
# Cog's command line writes this file. Here it comes from the same signature.
_WRITE_SCHEMA = """
import json, pathlib, predict
from cogmill.serving.cog.schema import openapi
pathlib.Path(".cog").mkdir()
pathlib.Path(".cog/openapi_schema.json").write_text(json.dumps(openapi(predict.Predictor.predict)))
"""
_IMPORT_EXTENSIONS = "import llama_cpp, exllamav2.ext as ext; assert not ext.build_jit"


class _ImageServer(Server):
    """The image's own command, on the loopback address."""

    def __init__(self, image: Image, environment: dict[str, str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{self.port}", image.root / "server.log"
        command = ["python", "-m", "cog.server.http", "--host", "127.0.0.1"]
        variables = image.environment | environment | {"PORT": str(self.port)}
        with self.log.open("w") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output, env=variables, cwd=image.source)


def predict(image: Image, model: Path, lora: Path) -> dict[str, Any]:
    """The finished prediction, once it is known to have streamed, and to replay."""
    image.copy_project()
    for script in (_IMPORT_EXTENSIONS, _WRITE_SCHEMA):
        subprocess.run(["python", "-c", script], env=image.environment, cwd=image.source, check=True)
    with contextlib.closing(_ImageServer(image, {"COGMILL_MODEL": str(model), "COGMILL_LORAS": str(lora)})) as server:
        server.wait_for("/health-check", "READY")
        *first, (_, done) = events(server.url, INPUTS)
        *_, (_, again) = events(server.url, INPUTS)
    if done["status"] != "succeeded":
        raise BuildError(f"the prediction ended as {done['status']}: {done.get('error')}")
    if [data["chunk"] for name, data in first if name == "output"] != done["output"]:
        raise BuildError("the streamed chunks are not the prediction's output")
    if "".join(again["output"]) != "".join(done["output"]):
        raise BuildError("the same seed gave another text")
    return dict(done)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/rehearse", description=__doc__)
    parser.add_argument("--root", type=Path, default=cache_home() / "image", help="the folder to build in")
    parser.add_argument("--python", help="an interpreter of cog.yaml's version, if uv cannot fetch its own")
    parser.add_argument("--cuda", type=Path, default=Path("/usr/local/cuda"), help="the toolkit")
    parser.add_argument("--architecture", default="8.0", help="the one to compile for")
    parser.add_argument("--model", type=Path, default=POCKET / "gptq-4bit")
    parser.add_argument("--lora", type=Path, default=POCKET / "lora-pirate")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")

    if not (arguments.cuda / "bin/nvcc").exists():
        sys.exit(f"error: {arguments.cuda} has no bin/nvcc; name a CUDA toolkit with --cuda")
    for path in stray_weights(PROJECT):
        log.warning("`cog push --separate-weights` would fail on %s, which .dockerignore leaves out", path)
    cards = {"TORCH_CUDA_ARCH_LIST": arguments.architecture, "CUDAARCHS": arguments.architecture.replace(".", "")}
    image = Image(PROJECT, arguments.root.absolute(), cards)
    try:
        image.install_python(arguments.python)
        image.install_requirements()
        image.install_cuda(arguments.cuda)
        image.run_steps()
        done = predict(image, arguments.model.absolute(), arguments.lora.absolute())
    except BuildError as error:
        sys.exit(f"error: {error}")
    print("".join(done["output"]))
    print(json.dumps({"chunks": len(done["output"]), **done["metrics"]}))


if __name__ == "__main__":
    main()

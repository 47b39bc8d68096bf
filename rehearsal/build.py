"""Build an image in a folder, start Cog's server there, and stream predictions with an adapter.

It needs about 10 GB, and nvcc for the full image. Steps that have succeeded are not run again.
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
from cogmill.options import cache_home
from rehearsal.image import BuildError, Image, stray_weights

log = logging.getLogger(__name__)

PROJECT = Path(__file__).parents[1]
POCKET = PROJECT / "tests/fixtures/pocket"
MODELS = [POCKET / "gptq-4bit", POCKET / "exl2-2.8bpw"]
FEWEST_TOKENS, MOST_TOKENS = 40, 48
INPUTS = {
    "prompt": "Tell me a story.",
    "use_lora": True,
    "seed": 7,
    "min_new_tokens": FEWEST_TOKENS,
    "max_new_tokens": MOST_TOKENS,
}
# Cog's command line writes this file. Here it comes from the same signature.
_WRITE_SCHEMA = """
import json, pathlib, predict
from cogmill.inputs.schema import openapi
pathlib.Path(".cog").mkdir()
pathlib.Path(".cog/openapi_schema.json").write_text(json.dumps(openapi(predict.Predictor.predict)))
"""
# Whatever is installed must also load.
_LIST_BUILT = """
import importlib, importlib.util, torch
for name in ("exllamav2_ext", "exllama_ext", "llama_cpp", "flash_attn"):
    if importlib.util.find_spec(name):
        print(importlib.import_module(name).__name__)
"""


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


def finish(image: Image) -> list[str]:
    """Copy the project in, as a build's last step does. Returns the compiled libraries that the image holds."""
    image.copy_project()
    python(image, _WRITE_SCHEMA)
    return python(image, _LIST_BUILT).split()


def python(image: Image, script: str) -> str:
    """What a script prints when the image's Python runs it in the project."""
    child = subprocess.run(
        ["python", "-c", script], env=image.environment, cwd=image.source, stdout=subprocess.PIPE, text=True
    )
    if child.returncode:
        raise BuildError(f"this ended with status {child.returncode} in the image: {script}")
    return child.stdout


def predict(image: Image, model: Path, lora: Path) -> dict[str, Any]:
    """The finished prediction, once it is known to have streamed, to keep to its limits, and to replay."""
    with contextlib.closing(_ImageServer(image, {"COGMILL_MODEL": str(model), "COGMILL_LORAS": str(lora)})) as server:
        server.wait_for("/health-check", "READY")
        *first, (_, done) = events(server.url, INPUTS)
        *_, (_, again) = events(server.url, INPUTS)
    if done["status"] != "succeeded":
        raise BuildError(f"the prediction ended as {done['status']}: {done.get('error')}")
    if [data["chunk"] for name, data in first if name == "output"] != done["output"]:
        raise BuildError("the streamed chunks are not the prediction's output")
    if not FEWEST_TOKENS <= (count := done["metrics"]["output_token_count"]) <= MOST_TOKENS:
        raise BuildError(f"the answer has {count} tokens, which is outside its limits")
    if "".join(again["output"]) != "".join(done["output"]):
        raise BuildError("the same seed gave another text")
    return dict(done)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/rehearse", description=__doc__)
    parser.add_argument("-f", "--file", type=Path, default=PROJECT / "cog.yaml", help="Cog's config")
    parser.add_argument(
        "--root", type=Path, help="the folder to build in; by default, one for each config in the cache"
    )
    parser.add_argument("--python", help="an interpreter of the config's version, if uv cannot fetch its own")
    parser.add_argument("--cuda", type=Path, default=Path("/usr/local/cuda"), help="the toolkit")
    parser.add_argument("--architecture", default="8.0", help="the one to compile for")
    parser.add_argument(
        "--skip", action="append", default=[], metavar="TEXT", help="leave out the steps that hold this"
    )
    parser.add_argument("--model", type=Path, action="append", help="by default, a small GPTQ and a small EXL2 one")
    parser.add_argument("--lora", type=Path, default=POCKET / "lora-pirate")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    try:
        image = _build(arguments)
        log.info("Compiled into the image: %s", ", ".join(finish(image)) or "nothing")
        for model in arguments.model or MODELS:
            done = predict(image, model.absolute(), arguments.lora.absolute())
            print("".join(done["output"]))
            print(json.dumps({"model": model.name, "chunks": len(done["output"]), **done["metrics"]}))
    except BuildError as error:
        sys.exit(f"error: {error}")


def _build(arguments: argparse.Namespace) -> Image:
    if not (file := arguments.file.absolute()).is_file():
        raise BuildError(f"{file} is not a file")
    for path in stray_weights(file.parent):
        log.warning("`cog push --separate-weights` would fail on %s, which .dockerignore leaves out", path)
    number = arguments.architecture.replace(".", "")
    cards = {
        "TORCH_CUDA_ARCH_LIST": arguments.architecture,
        "CUDAARCHS": number,
        "FLASH_ATTN_CUDA_ARCHS": f"{number[:-1]}0",  # it has one target for each generation
    }
    image = Image(file, (arguments.root or cache_home() / "images" / file.stem).absolute(), cards)
    has_toolkit = (arguments.cuda / "bin/nvcc").exists()
    if not has_toolkit and any(line.startswith(tuple(cards)) for line in image.config["environment"]):
        raise BuildError(f"{arguments.cuda} has no bin/nvcc; name a CUDA toolkit with --cuda")
    image.install_python(arguments.python)
    image.install_requirements()
    if has_toolkit:
        image.install_cuda(arguments.cuda)
    image.run_steps(arguments.skip)
    return image


if __name__ == "__main__":
    main()

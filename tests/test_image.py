"""The quick rehearsal: cog.yaml's own steps and Cog's server, with the image's kind of Python and its PATH.

The packages are this environment's. The two that take an hour to compile are stand-ins, which need the same tools.
"""

import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import ninja
import pytest
from support import pocket
from support.pocket import POCKET, ROOT

from bench import rehearse
from bench.image import BuildError, Image, context, stray_weights

EXTENSION = """
import importlib.util, pathlib, torch.utils.cpp_extension as tools
if build_jit := importlib.util.find_spec("exllamav2_ext") is None:
    ext_c = tools.load("exllamav2_ext", [str(pathlib.Path(__file__).with_name("ext.cpp"))])
"""
EXTENSION_SOURCE = """
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "exllamav2_ext"};
PyMODINIT_FUNC PyInit_exllamav2_ext() { return PyModule_Create(&module); }
"""


def write_wheel(folder, name, version, files):
    info = f"{name}-{version}.dist-info"
    files |= {f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"}
    files |= {f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n", f"{info}/RECORD": ""}
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    root = tmp_path_factory.mktemp("image")
    image = Image(ROOT, root, {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(root)})
    image.install_python(sys.executable)
    (packages,) = root.glob("python/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    shutil.copy(Path(ninja.BIN_DIR, "ninja"), root / "python/bin")  # where exllamav2's requirement would put it
    (packages / "exllamav2").mkdir()
    for name, text in {"__init__.py": "", "ext.py": EXTENSION, "ext.cpp": EXTENSION_SOURCE}.items():
        (packages / "exllamav2" / name).write_text(text)
    write_wheel(root, "llama_cpp_python", image.config["build"]["run"][-1].split("==")[-1], {"llama_cpp.py": ""})
    return image


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("pip install coglet", "pip: not found"),
        ("python -m pip install coglet", "externally-managed"),
        ("python -c 'from torch.utils import cpp_extension as c; c.verify_ninja_availability()'", "Ninja is required"),
    ],
)
def test_steps_that_would_fail_in_the_image_fail_here(image, capfd, step, message):
    with pytest.raises(BuildError):
        image.run(step)
    assert message in capfd.readouterr().err


def test_the_steps_run_and_the_copied_project_streams_a_prediction(image, llm):
    image.run_steps()
    done = rehearse.predict(image, POCKET / "gptq-4bit", pocket.LORAS["lora-pirate"])
    inputs = {name: rehearse.INPUTS[name] for name in ("seed", "min_new_tokens", "max_new_tokens")}
    want = llm.generate([{"role": "user", "content": rehearse.INPUTS["prompt"]}], lora="lora-pirate", **inputs)
    assert "".join(done["output"]) == want.text and "Arr!" in want.text
    assert 40 <= done["metrics"]["output_token_count"] <= 48 and not (image.source / "tests").exists()


def test_the_environment_does_not_pass_for_weights(tmp_path):
    """scripts/environment moves one that it made earlier, too."""
    for name in ("scripts/environment", "pyproject.toml", ".dockerignore", "weights/model", ".venv/lib/libtorch.so"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_file():
            shutil.copy(ROOT / name, tmp_path / name)
        else:
            (tmp_path / name).write_bytes(bytes(11 * 2**20))
    (tmp_path / ".venv/.root").write_text(str(tmp_path))
    (tmp_path / ".venv/bin").mkdir()
    (tmp_path / ".venv/bin/python").symlink_to(shutil.which("true"))  # installs nothing
    assert stray_weights(tmp_path) == [".venv/lib/libtorch.so"]
    subprocess.run([tmp_path / "scripts/environment"], check=True)
    assert stray_weights(tmp_path) == [] and (tmp_path / ".venv/lib/libtorch.so").exists()
    assert not [name for name in context(tmp_path) if "venv" in name] and "weights/model" in context(tmp_path)

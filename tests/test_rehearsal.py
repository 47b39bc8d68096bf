"""Both configs' own steps and Cog's server, with the image's kind of Python and its PATH.

The packages are this environment's. Those that take hours to compile are stand-ins, which need the same tools.
"""

import re
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import ninja
import pytest
import yaml
from support import pocket
from support.pocket import ROOT

from rehearsal import build
from rehearsal.image import BuildError, Image, context, stray_weights

QUICK, FULL = ROOT / "cog.yaml", ROOT / "cog.full.yaml"
# These two compile as they are imported, in the ways that the real ones do.
EXLLAMAV2 = """
import pathlib
from torch.utils.cpp_extension import load
try:
    import exllamav2_ext as ext_c
except ModuleNotFoundError:
    ext_c = load("exllamav2_ext", [str(pathlib.Path(__file__).with_name("ext.cpp"))])
"""
EXLLAMA = """
import pathlib
from torch.utils.cpp_extension import load
exllama_ext = load("exllama_ext", [str(pathlib.Path(__file__).with_name("ext.cpp"))])
from exllama_ext import __name__ as name
"""
SOURCE = """
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "NAME"};
PyMODINIT_FUNC PyInit_NAME() { return PyModule_Create(&module); }
"""
STAND_INS = {
    "exllamav2": {"exllamav2/ext.py": EXLLAMAV2, "exllamav2/ext.cpp": SOURCE.replace("NAME", "exllamav2_ext")},
    "exllama": {
        "exllama/model.py": "from exllama import cuda_ext",
        "exllama/cuda_ext.py": EXLLAMA,
        "exllama/ext.cpp": SOURCE.replace("NAME", "exllama_ext"),
    },
    "llama-cpp-python": {"llama_cpp.py": ""},
    "flash-attn": {"flash_attn.py": ""},
    "einops": {},
    "wheel": {},
}
USE_EXLLAMAV2 = """
from cogmill.runtimes.outside import extensions
extensions.provide("exllamav2")
import exllamav2.ext
print(exllamav2.ext.ext_c.__file__)
"""
USE_EXLLAMA = (
    "from cogmill.runtimes.outside import exllama; print(exllama.import_library().cuda_ext.exllama_ext.__file__)"
)


def write_wheel(folder, name, version, files):
    info = f"{name}-{version}.dist-info"
    files = files | {f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"}
    files |= {f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n", f"{info}/RECORD": ""}
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


def built(file, root):
    image = Image(file, root, {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(root)})
    image.install_python(sys.executable)
    (packages,) = root.glob("python/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    shutil.copy(Path(ninja.BIN_DIR, "ninja"), root / "python/bin")  # where exllamav2's requirement would put it
    pins = dict(re.findall(r"([\w-]+)==([\w.]+)", FULL.read_text() + (ROOT / "requirements.txt").read_text()))
    for name, files in STAND_INS.items():
        write_wheel(root, name.replace("-", "_"), pins.get(name, "1"), files)
    image.run("python -m pip install --break-system-packages --ignore-installed exllamav2")
    image.run_steps()
    return image, build.finish(image)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """The quick one."""
    image, compiled = built(QUICK, tmp_path_factory.mktemp("image"))
    assert "exllamav2_ext" not in compiled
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


@pytest.mark.parametrize("model", build.MODELS, ids=lambda model: model.name)
def test_the_quick_image_streams_a_prediction(image, model):
    done = build.predict(image, model, pocket.LORAS["lora-pirate"])
    inputs = {name: build.INPUTS[name] for name in ("seed", "min_new_tokens", "max_new_tokens")}
    with pocket.load(model.name) as llm:
        want = llm.generate([{"role": "user", "content": build.INPUTS["prompt"]}], lora="lora-pirate", **inputs)
    assert "".join(done["output"]) == want.text and "Arr!" in want.text and not (image.source / "tests").exists()


def test_the_quick_image_compiles_exllamav2_once_into_its_cache_even_after_a_failure(image, capfd):
    (source,) = image.root.glob("python/lib/*/site-packages/exllamav2/ext.cpp")
    sound = source.read_text()
    source.write_text("#error")
    with pytest.raises(BuildError):
        build.python(image, USE_EXLLAMAV2)
    assert re.search(r"exllamav2 could not be compiled .* see \S*/build.log", capfd.readouterr().err)
    (partial,) = image.source.glob(".cache/cogmill/extensions/*/.build.partial/exllamav2_ext")
    (partial / "lock").touch()  # as a build that was killed leaves it
    source.write_text(sound)
    extension = Path(build.python(image, USE_EXLLAMAV2).strip())
    assert str(extension.relative_to(image.source)) in context(image.source) and not partial.exists()
    source.write_text("#error")
    assert build.python(image, USE_EXLLAMAV2).strip() == str(extension)


def test_the_full_image_has_everything_built(tmp_path):
    image, compiled = built(FULL, tmp_path)
    assert compiled == ["exllamav2_ext", "exllama_ext", "llama_cpp", "flash_attn"]
    for source in tmp_path.glob("python/lib/*/site-packages/exllama*/ext.cpp"):
        source.unlink()
    for extension in build.python(image, USE_EXLLAMAV2 + USE_EXLLAMA).split():
        assert Path(extension).parent.name == "site-packages"


def test_the_full_config_only_adds_to_the_quick_one():
    quick, full = (yaml.safe_load(file.read_text()) for file in (QUICK, FULL))
    assert quick["build"]["run"] == ["python -m pip install --break-system-packages --no-cache-dir coglet==0.23.1"]
    del full["build"]["run"][1:], full["environment"][len(quick["environment"]) :]
    assert full == quick


def test_a_variable_with_a_space_is_refused_as_docker_would(tmp_path):
    (tmp_path / "cog.yaml").write_text(QUICK.read_text() + "  - COGMILL_LORA_HOSTS=hf.co, replicate.delivery\n")
    with pytest.raises(BuildError, match=r"COGMILL_LORA_HOSTS=.* may hold no space"):
        Image(tmp_path / "cog.yaml", tmp_path, {})


def test_what_speeds_a_start_is_copied_and_no_login_is(tmp_path):
    kept = [
        *("weights/m/config.json", "loras/a/adapter_config.json", ".cache/hub/models--a--b/refs/main"),
        *(f".cache/{name}/file" for name in ("triton", "cogmill/checks", "cogmill/tuning", "cogmill/archives")),
    ]
    left_out = [
        *(".cache/huggingface/token", ".cache/huggingface/stored_tokens", ".env", ".env.local", ".netrc"),
        *("weights/m/.git/config", ".cache/cogmill/callers/a/mark", ".cache/cogmill/extensions/a/.build.partial/a.o"),
    ]
    shutil.copy(ROOT / ".dockerignore", tmp_path)
    for name in kept + left_out:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert {name for name in context(tmp_path) if (tmp_path / name).is_file()} == {".dockerignore", *kept}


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

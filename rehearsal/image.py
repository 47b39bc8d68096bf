"""What `cog build` makes of this project, in a folder and with no Docker.

The folder stands for the image's root. It has the image's Python, which is externally managed and whose scripts are
not on PATH, and a PATH with no other Python tool. The system's compilers and libraries are this machine's.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import yaml
from docker.utils.build import exclude_paths
from uv import find_uv_bin

log = logging.getLogger(__name__)

_ABSENT = re.compile(r"python|pip|ninja|cmake|uv|nvcc")  # programs that the image may not take from this machine
_PASSED_ON = re.compile(r"PIP_|UV_|SSL_|HF_|NVCC_|REQUESTS_CA|(HTTPS?|NO)_PROXY$|MAX_JOBS$|CMAKE_BUILD_PARALLEL", re.I)
_DESCRIBE = "import json, sys, sysconfig as s; print(json.dumps([sys._base_executable, s.get_paths()]))"


class BuildError(Exception):
    pass


class Image:
    def __init__(self, file: Path, root: Path, overrides: Mapping[str, str]) -> None:
        """`file` is Cog's config, in the project's folder. `overrides` take the place of its variables."""
        self.file, self.project, self.root, self.source = file, file.parent, root, root / "src"
        self.config = yaml.safe_load(file.read_text())
        self._bin, self._cuda = root / "bin", root / "cuda"
        declared = dict(line.split("=", 1) for line in self.config["environment"])
        for name, value in declared.items():
            if re.search(r"\s", value):
                raise BuildError(f"Cog writes {name}={value} with no quotes, so it may hold no space")
        self.environment = {
            **{name: value for name, value in os.environ.items() if _PASSED_ON.match(name)},
            **{name: re.sub("^/src", str(self.source), value) for name, value in declared.items()},
            "HOME": str(root / "home"),
            "PATH": f"{self._cuda}/bin:{self._bin}",
            "LD_LIBRARY_PATH": str(self._cuda / "lib64"),
            "PYTHONUNBUFFERED": "1",
            "UV_SYSTEM_PYTHON": "true",
            "COG_PREDICT_TYPE_STUB": self.config["predict"],
            "COG_MAX_CONCURRENCY": str(self.config["concurrency"]["max"]),
            **overrides,
        }
        self._history = hashlib.sha256(repr(sorted((declared | dict(overrides)).items())).encode())

    @property
    def python(self) -> Path:
        return self._bin / "python"

    def install_python(self, interpreter: str | None = None) -> None:
        """uv's Python, as in the image, or else a copy of `interpreter` that is laid out like it."""
        if self.python.exists():
            return
        shutil.rmtree(self._bin, ignore_errors=True)
        for folder in (self._bin, self.root / "home", self.root / "layers"):
            folder.mkdir(parents=True, exist_ok=True)
        for program in Path("/usr/bin").iterdir():
            if not _ABSENT.match(program.name):
                (self._bin / program.name).symlink_to(program)
        (self._bin / "uv").symlink_to(find_uv_bin())

        prefix, version = self.root / "python", self.config["build"]["python_version"]
        if interpreter is None:
            if subprocess.run([find_uv_bin(), "python", "install", "--no-bin", "-i", prefix, version]).returncode:
                raise BuildError(f"uv could not fetch Python {version}. Name one on this machine with --python")
            executable = next(prefix.glob(f"cpython-*/bin/python{version}"))
        else:
            executable = _copy_python(interpreter, prefix)
            if executable.name != f"python{version}":
                log.warning("%s is not Python %s, which %s names", interpreter, version, self.file.name)
        for name in ("python3", "python"):
            (self._bin / name).symlink_to(executable)

    def install_requirements(self) -> None:
        """The two commands that Cog itself runs."""
        build = self.config["build"]
        requirements = shutil.copy(self.project / build["python_requirements"], self.root / "requirements.txt")
        self._history.update(Path(requirements).read_bytes())
        self.run("uv run pip install --break-system-packages --no-cache-dir -r requirements.txt")
        self.run(f"uv pip install --break-system-packages --no-cache cog=={build['sdk_version']}")

    def install_cuda(self, toolkit: Path) -> None:
        """NVIDIA's `devel` image has the whole toolkit. What this machine's lacks comes from NVIDIA's wheels."""
        if self._cuda.exists():
            return
        nvml = f"nvidia-nvml-dev=={self.config['build']['cuda']}.*"  # torch's bring the rest
        install = [str(self.python), "-m", "pip", "install", "--quiet", "--target", str(self.root / "nvml"), nvml]
        subprocess.run(install, env=self.environment, check=True)
        shutil.copytree(toolkit, self._cuda, symlinks=True)
        for wheels in [path for path in self.root.glob("**/nvidia/cu[0-9]*") if path.is_dir()]:
            for file in (*wheels.glob("include/*"), *wheels.glob("lib/*")):
                folder = self._cuda / ("lib64" if file.parent.name == "lib" else "include")
                for name in {file.name, re.sub(r"\.so\..*", ".so", file.name)}:  # a linker wants no version
                    if not (folder / name).exists():
                        (folder / name).symlink_to(file)

    def run_steps(self, skip: Collection[str] = ()) -> None:
        """The config's own steps, but for those that hold one of the texts in `skip`."""
        steps = [step.strip() for step in self.config["build"]["run"]]
        for text in skip:
            if not any(text in step for step in steps):
                raise BuildError(f"no step of {self.file.name} holds {text!r}")
        for step in steps:
            if any(text in step for text in skip):
                log.warning("SKIP %s", step)
            else:
                self.run(step)

    def run(self, command: str) -> None:
        """One `RUN` line. As with Docker's layers, it is skipped if it has succeeded after the same lines before."""
        if "\n" in command:
            raise BuildError(f"Cog takes one line for each step, and this has more: {command!r}")
        self._history.update(command.encode())
        if not (layer := self.root / "layers" / self._history.hexdigest()).exists():
            log.info("RUN %s", command)
            if status := subprocess.run(["/bin/sh", "-c", command], env=self.environment, cwd=self.root).returncode:
                raise BuildError(f"this step ended with status {status}: {command}")
            layer.touch()

    def copy_project(self) -> None:
        shutil.rmtree(self.source, ignore_errors=True)
        for name in sorted(context(self.project)):
            source, target = self.project / name, self.source / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_symlink() or not source.is_dir():
                shutil.copy2(source, target, follow_symlinks=False)


def context(project: Path) -> Sequence[str]:
    """The files and folders that .dockerignore lets through."""
    lines = [line.strip() for line in (project / ".dockerignore").read_text().splitlines()]
    return list(exclude_paths(str(project), [line for line in lines if line and not line.startswith("#")]))


def stray_weights(project: Path) -> list[str]:
    """Large files that `--separate-weights` finds, since it reads no .dockerignore, and then cannot copy."""
    files = (Path(folder, name) for folder, _, names in os.walk(project) for name in names)
    large = {str(file.relative_to(project)) for file in files if file.lstat().st_size >= 10 * 2**20}
    return sorted(name for name in large - set(context(project)) if not name.startswith((".cog", ".git")))


def _copy_python(interpreter: str, prefix: Path) -> Path:
    original, paths = json.loads(subprocess.run([interpreter, "-c", _DESCRIBE], capture_output=True, check=True).stdout)
    name = Path(paths["stdlib"]).name  # python3.12
    library, executable = prefix / "lib" / name, prefix / "bin" / name
    shutil.rmtree(prefix, ignore_errors=True)
    shutil.copytree(paths["stdlib"], library, ignore=shutil.ignore_patterns("site-packages", "test", "EXTERNALLY-*"))
    shutil.copytree(paths["include"], prefix / "include" / name)
    for shared in Path(paths["stdlib"]).parent.glob("*.so*"):  # conda's Python finds its libraries beside itself
        (library.parent / shared.name).symlink_to(shared)
    executable.parent.mkdir()
    shutil.copy(original, executable)
    subprocess.run([executable, "-I", "-m", "ensurepip", "--default-pip"], capture_output=True, check=True)
    (library / "EXTERNALLY-MANAGED").write_text("[externally-managed]\nError=This Python is managed by uv.\n")
    return executable

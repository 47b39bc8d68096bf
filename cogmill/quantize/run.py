"""From an unquantized model to a GPTQ folder, and what the quantization changed."""

import json
import logging
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from cogmill import hardware
from cogmill.compare import Comparison, Side, compare
from cogmill.errors import InputError, ModelError
from cogmill.formats.checkpoint import Checkpoint
from cogmill.formats.containers import open_checkpoint
from cogmill.formats.files import read_json
from cogmill.llm import LLM
from cogmill.options import LoadOptions
from cogmill.params import Prompt
from cogmill.progress import progress
from cogmill.quantize import calibration, gptqmodel_script
from cogmill.quantize.environment import quantizer_python
from cogmill.quantize.recipe import Recipe
from cogmill.sources import side_files
from cogmill.sources.locate import ModelFiles, locate_model
from cogmill.text.tokenizers.base import Tokenizer

log = logging.getLogger(__name__)

_HELD_OUT = 8  # samples that the comparison reads, and the calibration does not
_MORE_TEMPLATES = "additional_chat_templates"


def quantize(source: Side, output: Path, recipe: Recipe) -> Comparison:
    """Write the folder, with the source's adapter merged in. It appears only when it is whole."""
    if output.exists():
        raise InputError(f"{output} exists already; name a new folder", "output")
    documents = None if recipe.calibration is None else calibration.read_documents(recipe.calibration)
    options = LoadOptions.parse(source.options)
    files = locate_model(str(options.model), options)
    checkpoint = _unquantized(files)
    group_size = _group_size(checkpoint, recipe.group_size)

    with source.load(max_batch=options.max_batch) as llm:
        samples = _samples(llm, source.lora, documents, recipe)
        held_out = [llm.detokenize(ids, source.lora, special=True) for ids in samples[:_HELD_OUT]]
        samples, base, served = samples[_HELD_OUT:], llm.served(), llm.served(source.lora)
        adapter = None if source.lora is None else _folder_of(llm.loras[source.lora])

    python = quantizer_python(options)
    log.info(
        "Quantizing to %d bits with group size %d, on %d samples with %s tokens in all.",
        *(recipe.bits, group_size, len(samples), f"{sum(map(len, samples)):,}"),
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    # Beside the output, so that the last step is a rename. The commands and .dockerignore pass over this name.
    with tempfile.TemporaryDirectory(prefix=f".{output.name}.", suffix=".partial", dir=output.parent) as name:
        scratch = Path(name).absolute()
        job = {
            "model": str(_linked(files, scratch / "source")),
            "adapter": adapter and str(adapter),
            "vocabulary": served.vocabulary,
            "bits": recipe.bits,
            "group_size": group_size,
            "device": str(hardware.pick_device(options.device)),
            "samples": samples,
            "output": str(scratch / "output"),
        }
        _run_quantizer(python, job, scratch, checkpoint.config.layers, output.with_name(f".{output.name}.log"))
        _restore_tokenizer(scratch / "output", files.folder, adapter if served.vocabulary > base.vocabulary else None)
        if served.tokenizer.chat_template != base.tokenizer.chat_template:
            _write_template(scratch / "output", served.tokenizer)
        (scratch / "output").rename(output)

    log.info("Wrote %s.", output)
    kept = {name: value for name, value in source.options.items() if name not in ("revision", "model_file", "loras")}
    length = recipe.sample_tokens
    return compare(source, Side(kept | {"model": output.absolute()}), held_out, _HELD_OUT * length, length)


def _samples(llm: LLM, lora: str | None, documents: list[Prompt] | None, recipe: Recipe) -> list[list[int]]:
    """Those to calibrate on, after those that are held out."""
    count, length = recipe.samples + _HELD_OUT, min(recipe.sample_tokens, llm.context_length)
    if documents is None:
        log.info("The model writes %d samples of its own.", count)
        return calibration.written_samples(llm, lora, count, length)
    samples = calibration.samples_from(llm, lora, documents, count, length)
    if len(samples) < (fewest := min(count, 2 * _HELD_OUT)):
        found = f"{recipe.calibration} gives {len(samples)} samples of up to {length} tokens"
        raise InputError(f"{found}, and {fewest} are needed", "calibration")
    return samples


def _unquantized(files: ModelFiles) -> Checkpoint:
    if files.kind not in ("safetensors", "pickle"):
        raise InputError(f"{files.name} is a {files.kind.upper()} file; give the unquantized model", "model")
    if (checkpoint := open_checkpoint(files.folder, files.weights)).layout != "plain":
        raise InputError(f"{files.name} is quantized already; give the unquantized model", "model")
    return checkpoint


def _group_size(checkpoint: Checkpoint, asked: int | None) -> int:
    """Other engines, and exllama, want whole groups."""
    rows = {inputs for inputs, _ in checkpoint.shapes.values()}
    fitting = [size for size in (128, 64, 32) if all(row % size == 0 for row in rows)] + [-1]
    if asked is not None and asked not in fitting:
        row = min(row for row in rows if row % asked)
        raise InputError(f"group_size={asked} does not divide rows of {row} weights; {fitting[0]} does", "group_size")
    return asked or fitting[0]


def _folder_of(adapter: Path) -> Path:
    return (adapter if adapter.is_dir() else adapter.parent).absolute()


def _linked(files: ModelFiles, folder: Path) -> Path:
    """A folder with just this model. The original may hold others, or an adapter, which transformers would apply."""
    folder.mkdir()
    indices = files.weights[0].parent.glob(f"*{files.weights[0].suffix}.index.json") if files.weights[1:] else ()
    for file in (*(files.folder / name for name in side_files.NAMES), *indices):
        if file.exists():
            (folder / file.name).symlink_to(file.absolute())
    only = "model.safetensors" if files.kind == "safetensors" else "pytorch_model.bin"
    for file in files.weights:
        (folder / (file.name if files.weights[1:] else only)).symlink_to(file.absolute())
    return folder


def _run_quantizer(python: Path, job: dict[str, Any], scratch: Path, layers: int, log_file: Path) -> None:
    """The log stays only if the run fails."""
    (scratch / "job.json").write_text(json.dumps(job))
    command = [str(python), "-P", gptqmodel_script.__file__, "job.json"]
    workers = str(min(12, max(2, hardware.cpu_threads() // 2)))  # with one, which is its choice on two cores, it fails
    environment = {"GPTQMODEL_CPU_WORKERS": workers, **os.environ, "HF_HUB_OFFLINE": "1"}
    with (
        log_file.open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, cwd=scratch, env=environment) as child,
        progress("Layers", layers) as advance,
    ):
        try:
            for _ in child.stdout or ():
                advance(1)
            status = child.wait()
        finally:
            child.kill()
    if status:
        raise ModelError(f"gptqmodel ended with status {status}, and nothing was written; see {log_file}")
    log_file.unlink()


def _restore_tokenizer(output: Path, model: Path, adapter_with_tokens: Path | None) -> None:
    """transformers can change a tokenizer's rules when it saves one, so the original files replace its copies."""
    folder = adapter_with_tokens or model
    for name in side_files.TOKENIZER:
        (output / name).unlink(missing_ok=True)
        if (folder / name).exists():
            shutil.copyfile(folder / name, output / name)
    if (folder / _MORE_TEMPLATES).is_dir():
        shutil.copytree(folder / _MORE_TEMPLATES, output / _MORE_TEMPLATES, dirs_exist_ok=True)
    if (model / "generation_config.json").exists():  # which names the end tokens
        shutil.copyfile(model / "generation_config.json", output / "generation_config.json")


def _write_template(output: Path, tokenizer: Tokenizer) -> None:
    """An adapter's own chat template takes the place of the base's."""
    shutil.rmtree(output / _MORE_TEMPLATES, ignore_errors=True)
    templates = {"chat_template": tokenizer.chat_template, f"{_MORE_TEMPLATES}/tool_use": tokenizer.tool_template}
    for name, template in templates.items():
        if template is not None:
            (output / name).parent.mkdir(exist_ok=True)
            (output / f"{name}.jinja").write_text(template, "utf-8")
    config = read_json(output / "tokenizer_config.json", optional=True) | tokenizer.template_tokens
    config.pop("chat_template", None)
    (output / "tokenizer_config.json").write_text(json.dumps(config, indent=2))

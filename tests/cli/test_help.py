import re
import shlex
import subprocess
import sys

import pytest
import typer

import cogmill as package
from cogmill.batch.columns import BARE, PARAMETERS
from cogmill.cli import main as cli
from cogmill.inputs.schema import input_properties
from cogmill.serving.predict import Predictor

COMMANDS = typer.main.get_command(cli.app).commands


def test_version(cogmill):
    assert cogmill("--version") == (0, f"cogmill {package.__version__}\n", "")


@pytest.mark.parametrize("name", COMMANDS)
def test_each_flag_has_a_meaning_and_a_default_and_the_examples_parse(cogmill, name):
    command = COMMANDS[name]
    status, out, _ = cogmill(name, "--help")
    examples = [shlex.split(text) for text in re.findall(f"^  cogmill {name} (.+)", out, re.MULTILINE)]
    assert status == 0 and examples
    for arguments in examples:
        context = command.make_context(name, arguments)
    for parameter in command.params:
        assert parameter.help, parameter.name
        takes_a_value = parameter.param_type_name == "option" and not (parameter.is_flag or parameter.required)
        if takes_a_value and parameter.name != "inputs":
            assert "[default: " in parameter.get_help_record(context)[1], parameter.name


@pytest.mark.parametrize(("name", "inputs"), [("predict", input_properties(Predictor.predict)), ("batch", PARAMETERS)])
def test_the_inputs_are_listed(cogmill, name, inputs):
    listing = cogmill(name, "--help")[1].partition("\nInputs")[2].partition("\nExamples")[0]
    assert sorted(re.findall(r"^  (\w+)", listing, re.MULTILINE)) == sorted(inputs)
    assert re.search(r"temperature [^[]+\[default:\s+0\.5\]", listing)


def test_a_batch_offers_files_only_for_the_inputs_that_read_them(cogmill):
    listing = cogmill("batch", "--help")[1].partition("@FILE")[2].partition("\nExamples")[0]
    assert set(re.findall(r"^  (\w+)", listing, re.MULTILINE)) == set(PARAMETERS) - set(BARE)


def test_help_imports_nothing_slow_and_has_no_colours():
    script = f"""
import sys
from cogmill.cli.main import app
for arguments in [["--version"], ["--help"], *([name, "--help"] for name in {list(COMMANDS)})]:
    app(arguments, standalone_mode=False)
sys.exit(" ".join(sys.modules.keys() & {{"torch", "numpy", "huggingface_hub", "starlette", "ray", "llguidance"}}) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "") and "Examples" in done.stdout and "\x1b" not in done.stdout

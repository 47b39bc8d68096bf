import json
import logging

import pytest
from support.pocket import POCKET

from cogmill.cli import main as cli


@pytest.fixture
def cogmill(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, in an empty folder. Gives its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("cogmill")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["cogmill", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            cli.main()
        return (end.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def batch(cogmill, tmp_path):
    """Saves a file and answers it. Gives the exit status, the output's records and stderr."""
    model = ["--model", POCKET / "gptq-4bit", "--device", "cpu"]

    def run(name, content, *flags):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        (tmp_path / "out.jsonl").unlink(missing_ok=True)
        status, _, err = cogmill("batch", name, "-o", "out.jsonl", *model, *flags)
        lines = (tmp_path / "out.jsonl").read_text().splitlines() if (tmp_path / "out.jsonl").exists() else []
        return status, [json.loads(line) for line in lines], err

    return run

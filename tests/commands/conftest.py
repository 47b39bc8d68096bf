import logging

import pytest

from cogmill import cli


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

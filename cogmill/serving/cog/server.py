"""Starting Cog's own HTTP server with no Docker."""

import hashlib
import json
import logging
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from cogmill.inputs.schema import openapi
from cogmill.options import PROJECT_VARIABLE, LoadOptions, cache_home, options_from_environment, variable
from cogmill.serving import predict
from cogmill.serving.access import Access
from cogmill.serving.cog.gate import gate
from cogmill.serving.cog.supervisor import supervise

log = logging.getLogger(__name__)


def run(flags: Mapping[str, Any], host: str, port: int, access: Access) -> NoReturn:
    """Serves until a signal, and then exits. Raises if the load fails or the worker dies."""
    values = options_from_environment(flags)
    # The server reads its schema from its working directory, so it gets a directory of its own, and absolute paths.
    settings = {name: value for name, value in flags.items() if value is not None}
    paths = {name: values.get(name) for name in ("draft_model", "cache_dir")}
    paths["model"] = flags.get("model") or os.environ.get(variable("model")) or None  # else the worker finds it
    paths["loras"] = flags.get("loras") or os.environ.get(variable("loras")) or ("loras" if values["loras"] else None)
    for name, value in paths.items():
        if value is not None:
            settings[name] = Path(value).expanduser().absolute() if name == "cache_dir" else _from_anywhere(value)

    environment = {
        "COG_MAX_CONCURRENCY": str(LoadOptions.parse(values).max_batch),
        **os.environ,
        **({"COG_WEIGHTS": _from_anywhere(weights)} if (weights := os.environ.get("COG_WEIGHTS")) else {}),
        PROJECT_VARIABLE: str(Path.cwd()),
        **{variable(name): str(value) for name, value in settings.items()},
        "COG_PREDICT_TYPE_STUB": f"{predict.__file__}:Predictor",
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),  # it runs `python`
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path[1:]),
    }
    with gate(host, port, access) as inner:
        log.info("Listening on port %d of %s. The address that Cog's own log names is private.", port, host)
        supervise(environment, _schema_folder(), *inner)
    sys.exit(0)


def _from_anywhere(location: str | Path) -> str:
    """A path made absolute. A Hub id or a URL stays as it is."""
    path = Path(location).expanduser()
    return str(path.absolute() if os.path.exists(path) else location)  # noqa: PTH110 - a long URL must not raise


def _schema_folder() -> Path:
    schema = json.dumps(openapi(predict.Predictor.predict)).encode()
    path = cache_home() / f"serve-{hashlib.sha256(schema).hexdigest()[:16]}" / ".cog" / "openapi_schema.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(schema)
    Path(file.name).replace(path)  # another server may be reading it
    return path.parents[1]

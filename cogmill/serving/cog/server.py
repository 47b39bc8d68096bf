"""Starting Cog's own HTTP server with no Docker."""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from cogmill.options import LoadOptions, cache_home, options_from_environment, variable
from cogmill.serving import predict
from cogmill.serving.cog.schema import openapi
from cogmill.serving.cog.supervisor import supervise


def run(flags: Mapping[str, Any], host: str, port: int) -> NoReturn:
    """Serves until a signal, and then exits. Raises if the load fails or the worker dies."""
    values = options_from_environment(flags)
    # The server reads its schema from its working directory, so it gets a directory of its own, and absolute paths.
    settings = {name: value for name, value in flags.items() if value is not None}
    paths = {name: values.get(name) for name in ("model", "draft_model", "cache_dir")}
    paths["loras"] = flags.get("loras") or os.environ.get(variable("loras")) or ("loras" if values["loras"] else None)
    for name, value in paths.items():
        if value is not None:
            path = Path(value).expanduser()
            settings[name] = path.absolute() if path.exists() or name == "cache_dir" else value

    environment = {
        "COG_MAX_CONCURRENCY": str(LoadOptions.parse(values).max_batch),
        "LOG_FORMAT": "console",
        **os.environ,
        **{variable(name): str(value) for name, value in settings.items()},
        "COG_PREDICT_TYPE_STUB": f"{predict.__file__}:Predictor",
        "PORT": str(port),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),  # it runs `python`
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path[1:]),
    }
    supervise(environment, _schema_folder(), host, port)
    sys.exit(0)


def _schema_folder() -> Path:
    schema = json.dumps(openapi(predict.Predictor.predict)).encode()
    path = cache_home() / f"serve-{hashlib.sha256(schema).hexdigest()[:16]}" / ".cog" / "openapi_schema.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(schema)
    Path(file.name).replace(path)  # another server may be reading it
    return path.parents[1]

"""Cog's server as the child of `cogmill serve`. It ends if its parent is killed outright, which closes its stdin."""

import os
import runpy
import threading


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)  # Cog's worker follows, once its own pipe closes


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    runpy.run_module("cog.server.http", run_name="__main__")

"""Who owns what is written into the project that `cog predict` mounts in the container."""

import contextlib
import os
from pathlib import Path


def hand_back(project: Path) -> None:
    """Give `.cache/` to the project's owner.

    `cog predict` runs as root. What it left would otherwise stop that user's next `cog build`, and resist `rm`.
    """
    with contextlib.suppress(OSError):  # a read-only mount, or a file system that has no owners
        owner, cache = project.stat(), project / ".cache"
        if os.geteuid() != 0 or owner.st_uid == 0 or not cache.is_dir() or cache.is_symlink():
            return
        for _, folders, files, descriptor in os.fwalk(cache):
            for name in (".", *folders, *files):
                if os.stat(name, dir_fd=descriptor, follow_symlinks=False).st_uid == 0:
                    os.chown(name, owner.st_uid, owner.st_gid, dir_fd=descriptor, follow_symlinks=False)

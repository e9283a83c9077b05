"""Noticing that a live run's folder was moved, replaced or removed, and finding where to save instead."""

import os
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from pipetrain.utils.errors import RunError
from pipetrain.utils.run_folder import leads_to


class Place:
    """Holds the run folder open, which follows it through any renaming."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        try:
            self._descriptor = os.open(run_dir, os.O_RDONLY)
        except FileNotFoundError:
            raise RunError(
                f"The run folder {run_dir} was moved or removed as the run started. Name its new place."
            ) from None
        weakref.finalize(self, os.close, self._descriptor)

    def has_moved(self) -> bool:
        return not leads_to(self._run_dir, self._descriptor)

    def new_path(self) -> Path | None:
        """Where the folder is now; None if it is gone, or was moved to another file system."""
        with suppress(OSError):
            path = Path(os.readlink(f"/proc/self/fd/{self._descriptor}"))
            if leads_to(path, self._descriptor):
                return path
        return None

    def refuge(self) -> Path:
        """The folder's new path, or else a new folder beside the old path, which may be another run's by now."""
        if path := self.new_path():
            return path
        self._run_dir.parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=f"{self._run_dir.name}_rescued_", dir=self._run_dir.parent))

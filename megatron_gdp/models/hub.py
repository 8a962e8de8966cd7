"""Where a model's files are: in a local folder, or under a name on the Hugging Face hub."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

HUB_NAME = re.compile(r"(?P<scheme>hf://)?(?P<name>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>\S+))?", re.ASCII)


class Source:
    """A path, or a string that is no path and reads `owner/name` or `owner/name@revision`."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        if not isinstance(source, str | os.PathLike) or source == "":
            raise ValueError(f"source is {source!r}; expected a folder, or a Hugging Face name such as 'owner/name'")
        path = Path(os.path.expanduser(source))
        self.path = path if path.exists() else None
        if self.path:
            return
        match = HUB_NAME.fullmatch(source) if isinstance(source, str) else None
        if match is None:
            raise ValueError(f"{source} does not exist; expected a folder, or a Hugging Face name such as 'owner/name'")
        # A slip in runs/demo must not send its name out, nor fetch a stranger's model of that name.
        if not match["scheme"] and Path(match["owner"]).is_dir():
            raise ValueError(f"{source} does not exist; for the Hugging Face model of that name, write hf://{source}")
        self._name, self._revision = match["name"], match["revision"]

    def fetch(self, files: Iterable[str]) -> Path:
        """The local path, or a cached folder with those of `files` that the hub has. Every call reads one commit."""
        if self.path:
            return self.path
        import huggingface_hub  # slow to import, and a local folder does not need it

        try:
            folder = Path(
                huggingface_hub.snapshot_download(self._name, revision=self._revision, allow_patterns=list(files))
            )
        except Exception as error:  # the transport's errors share no base class
            cause = " ".join(str(error).split()) or type(error).__name__
            raise ValueError(
                f"it is not a local folder, and fetching it from the Hugging Face hub failed: {cause}"
            ) from error
        self._revision = folder.name
        return folder

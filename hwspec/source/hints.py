"""What to tell a user whose name for a model leads to no model."""

from __future__ import annotations

import re
from pathlib import Path
from urllib.parse import unquote

_HUB_ADDRESS = re.compile(
    r"https?://(?:www\.)?(?:huggingface|hf)\.co/(?P<repository>[^/?#]+/[^/?#]+)"
    r"(?:/(?:resolve|blob|tree)/(?P<revision>[^/?#]+)(?P<file>/[^?#]+\.gguf)?)?"
)


def is_web_address(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def instead_of_address(address: str) -> str:
    if not (parts := _HUB_ADDRESS.match(address)):
        return "download the model, and give its path"
    name, revision = parts["repository"] + unquote(parts["file"] or ""), unquote(parts["revision"] or "main")
    return f"write {name!r}" + (f", with revision {revision!r}" if revision != "main" else "")


def why_no_config(folder: Path) -> str:
    """For a folder that lacks config.json."""
    if any(folder.glob("adapter_model.*")):
        return "the folder has an adapter's weights, but no adapter_config.json, which PEFT saves beside them"
    cause = "the folder has no config.json, adapter_config.json or GGUF file"
    inner = [path.parent.name for file in ("config.json", "adapter_config.json") for path in folder.glob(f"*/{file}")]
    if not inner:
        return cause
    latest = max(inner, key=lambda name: (len(name), name))  # so that checkpoint-1000 comes after checkpoint-500
    return f"{cause}; give a folder inside it, such as {latest!r}"

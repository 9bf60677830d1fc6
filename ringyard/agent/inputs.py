"""What a job is given besides its command: its files, and its tenant's secrets."""

import base64
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ringyard import Job
from ringyard.agent.job_folder import Account
from scheduler.model.errors import Invalid

SECRET_BYTES = 64 * 2**10


def read_secrets(job: Job, root: Path | None) -> dict[str, str]:
    """By variable. Raises `Invalid` with the name of one that cannot be had."""
    return {variable: _read_secret(root, job.tenant, name) for variable, name in job.run.get("secrets", {}).items()}


def _read_secret(root: Path | None, tenant: str, name: str) -> str:
    if root is None:
        raise Invalid(f"the secret {name} is missing: its host's agent has no --secrets")
    try:
        folder = (root / tenant).resolve()
        if not (path := (folder / name).resolve()).is_relative_to(folder):
            raise Invalid(f"the secret {name} is a link that leaves the folder of {tenant}")
        if not path.is_file():
            raise Invalid(f"the secret {name} is missing from the folder of {tenant} on its host")
        if path.stat().st_size > SECRET_BYTES:
            raise Invalid(f"the secret {name} is larger than the limit of {SECRET_BYTES} bytes")
        value = path.read_text(encoding="utf-8-sig")
    except (OSError, RuntimeError) as error:  # The second is a loop of links.
        raise Invalid(f"the secret {name} cannot be read: {getattr(error, 'strerror', 'its links loop')}") from None
    except UnicodeError:
        raise Invalid(f"the secret {name} is not UTF-8 text") from None
    if "\0" in value:
        raise Invalid(f"the secret {name} has a NUL character, which no variable can hold")
    # An editor ends a token's line, but the last line break of a key file is part of the key.
    return value.removesuffix("\n") if value.count("\n") == 1 else value


def write_files(folder: Path, files: Mapping[str, Any], owner: Account | None = None, mode: int = 0o700) -> None:
    """Make `folder` with these files, whole or not at all. One that exists is left alone, as a job may have used it."""
    if folder.exists():
        return
    draft = folder.with_name(f"{folder.name}.new")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(mode=0o700)
    for name, given in files.items():
        if not (path := draft / name).resolve().is_relative_to(draft.resolve()):
            raise Invalid(f"the file {name} would leave the job's folder")
        file = {"text": given} if isinstance(given, str) else given
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(base64.b64decode(file["base64"]) if "base64" in file else file["text"].encode())
        path.chmod(0o755 if file.get("executable") else 0o644)
    for path in draft.rglob("*"):
        if path.is_dir():
            path.chmod(0o755)
        if owner:
            os.chown(path, owner.uid, owner.gid)
    draft.chmod(mode)
    draft.rename(folder)

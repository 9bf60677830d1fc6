"""Look secrets up, only where the operator allowed it, and keep them out of all that is shown."""

import base64
import json
import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from ringyard.inventory.text import to_text
from ringyard.local.confinement import Outside, file_within
from ringyard.probes.answers import ProbeFailed
from ringyard.probes.sources import Secret, Web
from scheduler.errors import Invalid

_SECRET_BYTES = 8192
_HIDDEN = "[secret]"


@dataclass(frozen=True, repr=False)
class Credentials:
    token: str | None = None
    user: str | None = None
    password: str | None = None

    def headers(self, token_scheme: str = "Bearer") -> dict[str, str]:
        if self.token:
            return {"Authorization": f"{token_scheme} {self.token}"}
        return {"Authorization": f"Basic {self._basic}"} if self.user else {}

    def hide(self, text: str) -> str:
        """A service's error may repeat what it was sent."""
        forms = [self._basic] if self.password else []
        for secret in filter(None, (self.token, self.password)):
            forms += [secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], quote(secret, safe="")]
        for form in sorted(forms, key=len, reverse=True):
            text = text.replace(form, _HIDDEN)
        return text

    @property
    def _basic(self) -> str:
        return base64.b64encode(f"{self.user}:{self.password or ''}".encode()).decode()


@dataclass(frozen=True)
class Secrets:
    folder: Path | None = None
    variables: tuple[str, ...] = ()

    def credentials(self, source: Web) -> Credentials:
        """Read anew each time, so that a secret can be rotated."""
        token, password = (
            self._read(each) if isinstance(each, Secret) else None for each in (source.token, source.password)
        )
        return Credentials(token, source.user, password)

    def _read(self, secret: Secret) -> str:
        text = (self._from_file(secret.file) if secret.file else self._from_variable(secret.env or "")).strip()
        if not text or not text.isprintable():
            raise ProbeFailed(f"the secret {secret.file or secret.env} must be one line of text, and not empty")
        return text

    def _from_variable(self, name: str) -> str:
        if name not in self.variables:
            raise ProbeFailed(f"the variable {name} is not allowed; start the replicas with --secret-env {name}")
        if name not in os.environ:
            raise ProbeFailed(f"the variable {name} is not set")
        return os.environ[name]

    def _from_file(self, name: str) -> str:
        if self.folder is None:
            raise ProbeFailed(f"the secret {name} is a file; start the replicas with --secrets-dir")
        try:
            with file_within(self.folder, name).open("rb") as file:
                data = file.read(_SECRET_BYTES + 1)
        except Outside as error:
            raise ProbeFailed(f"the secret {name} {error} --secrets-dir") from None
        except OSError as error:
            raise ProbeFailed(f"the secret {name} cannot be read: {error.strerror}") from None
        if len(data) > _SECRET_BYTES:
            raise ProbeFailed(f"the secret {name} is larger than the limit of {_SECRET_BYTES} bytes")
        try:
            return to_text(data, name)[0]
        except Invalid:
            raise ProbeFailed(f"the secret {name} is not text in UTF-8") from None

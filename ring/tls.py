"""TLS contexts from PEM files, with errors that name the file. Light to import."""

import ssl
from pathlib import Path


class BadTlsFile(ValueError):
    pass


def client_context(authority: Path | None, cert: Path | None = None, key: Path | None = None) -> ssl.SSLContext:
    """Trusts only `authority` or, without one, the system's. Host names are verified."""
    try:
        context = ssl.create_default_context(cafile=authority)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise BadTlsFile(f"cannot use {authority}: {cause}") from None
    if cert and key:
        _load_identity(context, cert, key)
    return context


def server_context(cert: Path, key: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    _load_identity(context, cert, key)
    return context


def _load_identity(context: ssl.SSLContext, cert: Path, key: Path) -> None:
    def refuse_to_ask() -> bytes:
        raise BadTlsFile(f"cannot use {key}: the key is protected by a passphrase")

    try:
        for path in (cert, key):
            path.open("rb").close()  # OpenSSL would not say which one is missing.
        context.load_cert_chain(cert, key, refuse_to_ask)
    except ssl.SSLError:
        raise BadTlsFile(f"{cert} and {key} are not a PEM certificate and its key") from None
    except OSError as error:
        raise BadTlsFile(f"cannot use {error.filename}: {error.strerror}") from None

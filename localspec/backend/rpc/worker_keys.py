"""Stores the keys of workers, and derives a TLS identity from each."""

import datetime
import os
import re
import secrets
from pathlib import Path

from localspec.errors import OptionError
from localspec_registry import folders, private, storage
from localspec_registry.errors import StorageError

VARIABLE = "LOCALSPEC_RPC_KEY"

# Anyone can fetch a worker's certificate and test guesses against it, so no password will do.
_KEY = re.compile(r"[0-9a-f]{64}")
_WANTED = "A key is the 64 characters that `localspec worker --show-key` prints."


def parse_endpoint(endpoint: str) -> tuple[str, int]:
    address = re.fullmatch(r"([\w.-]+):(\d{1,5})", endpoint, re.ASCII)
    if not address or not 0 < int(address[2]) < 65536 or _KEY.search(endpoint):
        shown = _KEY.sub("KEY", endpoint)
        raise OptionError(f"A worker is HOST:PORT, with a name or an IPv4 address, not {shown!r}.")
    return address[1], int(address[2])


def own_key_path() -> Path:
    return folders.data() / "keys" / "worker.key"


def own_key() -> str:
    """The key of this user's worker, which the first call makes."""
    path = own_key_path()
    _store(path, secrets.token_hex(32), replace=False)
    if os.name == "posix" and path.stat().st_mode & 0o077:
        raise StorageError(
            f"Other users may have read {path}. Delete it to get a new key, or keep this one "
            "with `chmod 600`."
        )
    return _read(path)


def add_key(endpoint: str, text: str) -> Path:
    """Stores the key of the worker at this address, in place of any earlier one."""
    if not _KEY.fullmatch(key := text.strip()):
        raise OptionError(f"That is no key. {_WANTED}")
    _store(path := _path_for(endpoint), key, replace=True)
    return path


def keys_for(endpoint: str) -> list[str]:
    """The keys that this worker may have. One that was added for another is never among them."""
    given = os.environ.get(VARIABLE, "").replace(",", " ").split()
    if not all(map(_KEY.fullmatch, given)):
        raise OptionError(f"{VARIABLE} holds something that is no key. {_WANTED}")
    stored = [_read(path) for path in (_path_for(endpoint), own_key_path()) if os.path.exists(path)]
    return list(dict.fromkeys(given + stored))


def identity(key: str) -> str:
    """A private key and its self-signed certificate, as PEM. The same key gives the same text."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    seed = HKDF(hashes.SHA256(), 32, None, b"localspec worker identity").derive(bytes.fromhex(key))
    signer = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "localspec worker")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=signer.public_key(),
        serial_number=1,
        # So that no machine's clock matters.
        not_valid_before=datetime.datetime(1970, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31, 23, 59, 59),
    ).sign(signer, None)
    pem = serialization.Encoding.PEM
    secret = signer.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return (secret + certificate.public_bytes(pem)).decode()


def _path_for(endpoint: str) -> Path:
    host, port = parse_endpoint(endpoint)
    return own_key_path().with_name(f"worker-{host.lower()}-{port}.key")


def _read(path: Path) -> str:
    try:
        key = path.read_text("ascii", "replace").strip()
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}. Check its folder.") from error
    if not _KEY.fullmatch(key):
        raise storage.damaged(path)
    return key


def _store(path: Path, key: str, replace: bool) -> None:
    from filelock import FileLock

    scratch = path.with_suffix(".new")
    try:
        private.mkdir(path.parent)
        with FileLock(path.with_name(".lock")):
            if replace or not path.exists():
                scratch.unlink(missing_ok=True)
                os.close(private.opener(scratch, os.O_CREAT | os.O_EXCL | os.O_WRONLY))
                with storage.replacing(path, scratch) as file:
                    print(key, file=file)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}. Check its folder.") from error

"""This user's key, for what must follow from their data or seed and yet mean nothing to anyone else."""

import hmac
import secrets

from filelock import FileLock

from flip.config import RunConfig
from flip.errors import RunError
from flip.storage import replace_private_text, state_home

_PUBLIC_KEY = b""


def keyed_hash(text: str, *, keeps_key: bool = True) -> str:
    """Without `keeps_key` nothing is written, and a user who has no key yet gets a hash that anyone could make."""
    file = state_home() / "index" / "key"
    try:
        if keeps_key and not file.exists():
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(file.with_suffix(".lock"), mode=0o600):
                if not file.exists():
                    replace_private_text(file, secrets.token_hex(32))
        key = file.read_bytes() if file.exists() else _PUBLIC_KEY
    except OSError as error:
        raise RunError(
            f"cannot keep ledgers and keys in {state_home()}: {error.strerror}. Set FLIP_STATE_DIR"
        ) from error
    return hmac.digest(key, text.encode(), "sha256").hex()


def shuffle_seed(config: RunConfig, purpose: str) -> int:
    """Secret for private data. Under a known shuffle, one person's place in a file decides where many others go."""
    if config.no_privacy or config.public_shuffle or not config.has_own_data:
        return config.seed
    return int(keyed_hash(f"{purpose} {config.seed}", keeps_key=not config.dry_run), 16)

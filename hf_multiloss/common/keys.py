"""Integers that name a thing alike in every process and run, for identities and seeds."""

import hashlib


def stable_key(*parts: bytes | str | int) -> int:
    """A non-negative 63-bit hash of the parts. Unlike `hash`, it is the same in every process."""
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        digest.update(part if isinstance(part, bytes) else str(part).encode(errors="surrogatepass"))
        digest.update(b"\0")
    return int.from_bytes(digest.digest()) >> 1

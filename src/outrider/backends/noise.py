"""The counter-based random bits behind every draw, the same on every back end."""

import hashlib

# The multipliers and shifts of MurmurHash3's 32-bit finalizer.
MIX_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)
MIX_SHIFTS = (16, 13, 16)

# A token's bits are mix(mix(token ^ low half of the key) + high half of the key). Their top 31
# give u = (bits + 0.5) / 2**31, and the noise is -log(-log(1 - u)). Winning noise comes from
# small u, where floats are densest, so even very unlikely tokens get their fair chance.
UNIFORM_BITS = 31
LARGEST_UNIFORM = 1 - 2**-24


def noise_key(seed: int, choice: int, position: int) -> int:
    """Return the 64 bits from which the noise at one position of one reply is made."""
    counter = f"{seed} {choice} {position}".encode()
    return int.from_bytes(hashlib.blake2b(counter, digest_size=8).digest(), "little")

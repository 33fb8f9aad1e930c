"""Seeded damage to real input. RTDW_FUZZ multiplies the rounds, and RTDW_FUZZ_SEED picks other damage."""

import os
import random
from contextlib import contextmanager

_EDGE_BYTES = b"\x00\x01\x08\x7f\x80\xfb\xfc\xfe\xff"


def rounds(count):
    """A generator of random numbers for each round."""
    seed = os.environ.get("RTDW_FUZZ_SEED", "0")
    for number in range(int(count * float(os.environ.get("RTDW_FUZZ", 1)))):
        yield random.Random(f"{seed}:{number}")


@contextmanager
def showing(data):
    """Put the input in the report of any failure."""
    try:
        yield
    except BaseException as error:
        error.add_note(f"input: {data!r:.3000}")
        raise


def damaged(rng, data, words=()):
    """The bytes with one to three changes. `words` are what the format gives a meaning to."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 3])):
        at, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 4, 16])
        match rng.randrange(9 if words else 6):
            case 0:
                data[at : at + 1] = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])
            case 1:
                data[at : at + 1] = [rng.choice(_EDGE_BYTES)]
            case 2:
                data[at : at + size] = rng.randbytes(size)
            case 3:
                del data[at : at + size]
            case 4:
                source = rng.randrange(len(data) + 1)
                data[at:at] = data[source : source + size * 2]
            case 5:
                del data[at:]
            case _:
                data[at : at + rng.choice([0, size])] = rng.choice(words)
    return bytes(data)


def reshaped(rng, value, others):
    """A parsed JSON or TOML value with one part dropped, repeated or swapped for one of the others."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.08:
        return rng.choice(others)
    copy = value.copy()
    at = rng.choice(list(copy)) if isinstance(copy, dict) else rng.randrange(len(copy))
    if (roll := rng.random()) < 0.1:
        del copy[at]
    elif roll < 0.2 and isinstance(copy, list):
        copy.append(copy[at])
    elif roll < 0.2:
        copy[rng.choice([each for each in others if isinstance(each, str)])] = copy.pop(at)
    else:
        copy[at] = reshaped(rng, copy[at], others)
    return copy

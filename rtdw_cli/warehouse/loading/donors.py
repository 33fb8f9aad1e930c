"""Finding the version that an unchanged value comes from."""

import numpy as np

from rtdw_cli.stream.arrays import Indices, Mask

NOWHERE = -1


def find_donors(ords: Indices, deleted: Mask, previous: Indices, keeps: Mask) -> Indices:
    """For log rows in order, the place of the last version that was sent a value, or `NOWHERE`.

    `previous` is the place of each row's predecessor under its key. The rows in `keeps` were sent no value.
    """
    previous = previous.copy()
    moved = np.flatnonzero(ords % 2 == 0) + 1  # these had another key, whose delete comes just before
    previous[moved] = previous[moved - 1]
    previous[deleted[previous]] = NOWHERE
    donor: Indices = np.append(np.where(keeps, previous, np.arange(len(ords))), NOWHERE)
    while ((further := donor[donor]) != donor).any():
        donor = further
    return donor[:-1]

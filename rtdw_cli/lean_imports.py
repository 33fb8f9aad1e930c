"""Keeping libraries from importing what rtdw does without.

If pandas is installed, pyarrow imports it, which takes a third of a second. If dateutil is not, pyarrow
searches for it whenever it converts Python's values.
"""

import sys


class _NoPandas:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in ("pandas", "dateutil"):
            raise ModuleNotFoundError(f"rtdw does without {name}", name=name)


_FINDER = _NoPandas()


def keep_pandas_out() -> None:
    sys.meta_path.insert(0, _FINDER)


def let_pandas_in() -> None:
    """For Spark's client, which needs it."""
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)

"""Publishing tables as Delta Lake tables. docs/delta.md describes what readers find."""

from rtdw_cli.extras import needs_extra

with needs_extra("delta", "deltalake"):
    import deltalake  # noqa: F401 (so that its absence is explained before any work is done)

"""PostgreSQL 14 and later: a snapshot by COPY, then changes by logical replication (pgoutput)."""

from rtdw_cli.sources.postgres.source import PostgresSource

__all__ = ["PostgresSource"]

"""`--poll`: capture by SELECT alone, for a server that grants no replication."""

from rtdw_cli.sources.polling.source import PollingSource

__all__ = ["PollingSource"]

"""MySQL 8 and MariaDB 10.6, and later: a snapshot by SELECT, then changes from the binary log."""

from rtdw_cli.extras import needs_extra

with needs_extra("mysql", "pymysql"):
    from rtdw_cli.sources.mysql.source import MysqlSource

__all__ = ["MysqlSource"]

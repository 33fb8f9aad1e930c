"""MySQL 8 and MariaDB 10.6, and later: a snapshot by SELECT, then changes from the binary log."""

from rtdw_cli.errors import Failure

try:
    from rtdw_cli.sources.mysql.source import MysqlSource
except ModuleNotFoundError as error:
    if error.name != "pymysql":
        raise
    raise Failure("capture from MySQL needs an extra.", "Install it: pip install 'rtdw[mysql]'") from None

__all__ = ["MysqlSource"]

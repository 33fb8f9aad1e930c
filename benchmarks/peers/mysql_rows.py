"""A bare mysql-replication loop that only decodes rows: PORT DATABASE FILE OFFSET. Prints how many."""

import sys

from pymysqlreplication import BinLogStreamReader
from pymysqlreplication.row_event import DeleteRowsEvent, UpdateRowsEvent, WriteRowsEvent

port, database, file, offset = sys.argv[1:]
reader = BinLogStreamReader(
    {"host": "127.0.0.1", "port": int(port), "user": "root"},
    server_id=1,
    log_file=file,
    log_pos=int(offset),
    resume_stream=True,
    only_schemas=[database],
    only_events=[WriteRowsEvent, UpdateRowsEvent, DeleteRowsEvent],
)
print(sum(len(event.rows) for event in reader))

"""Cutting a snapshot off. With --max-rate 2000 a hold comes every 2,000 rows, so tables can be small."""


def cut(rtdw, url, flags="", rest="rtdw-load"):
    """Run a pipeline up to its first hold."""
    line = f"""rtdw-capture {url} --max-rate 2000 {flags} | sed -u '/"_op":"hold"/q' | {rest}"""
    result = rtdw.shell(line, status=75)
    assert held_files(rtdw), result.stderr


def held_files(rtdw):
    return list(rtdw.warehouse.glob("realtime/*-held-*"))


def is_visible(rtdw, table):
    return rtdw.run("query", f"FROM {table}", status=None).returncode == 0

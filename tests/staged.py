"""A consumer of staged files, which shares no code with rtdw-stage."""

import csv
import hashlib
import io
import json


def take(folder):
    """Take away every complete cycle, checking it against its manifest. Gives (manifest, {table: bytes})."""
    cycles = []
    for path in sorted(folder.glob("manifest.*.json")):
        manifest, files = json.loads(path.read_text()), {}
        for entry in manifest["files"]:
            data = files[entry["table"]] = (folder / entry["name"]).read_bytes()
            assert (len(data), hashlib.sha256(data).hexdigest()) == (entry["bytes"], entry["sha256"])
            (folder / entry["name"]).unlink()
        path.unlink()
        cycles.append((manifest, files))
    return cycles


def records(data, delimiter=","):
    return list(csv.DictReader(io.StringIO(data.decode(), newline=""), delimiter=delimiter))


def picked(data, *names):
    return [tuple(record[name] for name in names) for record in records(data)]


def only_file(folder):
    [(_, files)] = take(folder)
    [data] = files.values()
    return data


def transactions(*changes, after=None, source="shop", first=1):
    """A source's stream, with a commit after each list of lines."""
    lines = [{"_op": "open", "_source": source, "_after": after}]
    for position, each in enumerate(changes, first):
        lines += [*each, {"_op": "commit", "_source": source, "_pos": str(position)}]
    return lines


def schema(table, key, **columns):
    return {"_op": "schema", "_table": table, "key": key, "columns": columns}

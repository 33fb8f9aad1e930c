"""The options and the report of rtdw-capture --verify."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from rtdw_cli.commands.runtime import say, summarize
from rtdw_cli.errors import Failure, TryAgain, UsageError
from rtdw_cli.sources.source import CaptureOptions, open_source

VerifyOption = Annotated[
    bool,
    typer.Option("--verify", help="Compare the source with the warehouse, and list the keys that differ."),
]
RulesOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--rules", "-q", metavar="FILE", help="For --verify: the pipeline's rules of rtdw-transform."
    ),
]
LookupOption = Annotated[list[str] | None, typer.Option(metavar="NAME=FILE", help="For the rules: a lookup.")]
MaskKeyOption = Annotated[Path | None, typer.Option(metavar="FILE", help="For the rules: the key of mask().")]
ZoneOption = Annotated[str | None, typer.Option(metavar="ZONE", help="For the rules: their time zone.")]

_RTDW = (sys.executable, "-P", "-c", "from rtdw_cli.commands.main import main; main()")
_SHOWN_KEYS = 10


def transform_arguments(
    rules: list[Path] | None, lookups: list[str] | None, mask_key_file: Path | None, tz: str | None
) -> list[str]:
    given = {"rules": rules, "lookup": lookups, "mask-key-file": [mask_key_file], "tz": [tz]}
    arguments = [f"--{option}={value}" for option, values in given.items() for value in values or () if value]
    if arguments and not rules:
        raise UsageError("--lookup, --mask-key-file and --tz are for the rules of --verify -q FILE.")
    return arguments


def verify(address: str, options: CaptureOptions, rules: Sequence[str]) -> CaptureOptions | None:
    """Report the differences. With --resync, return the options of the capture that mends them."""
    from rtdw_cli.sources.files import FileSource
    from rtdw_cli.sources.verify.files import FileVerifier
    from rtdw_cli.sources.verify.verifier import Verifier
    from rtdw_cli.warehouse.folder import Warehouse

    transform = [*_RTDW, "transform", *rules, "--allow-stale", f"--warehouse={options.warehouse}"]
    mends = options.resync is not None
    with Warehouse.open(options.warehouse) as real:
        kind = FileVerifier if isinstance(open_source(address, options), FileSource) else Verifier
        verifier = kind(real, address, options, transform if rules else None, [*_RTDW, "load"])
        verdict = verifier.verify()
        for name, count in verdict.keys.items():
            say(f"{name}: {count:,} {'key differs' if count == 1 else 'keys differ'}.")
        for problem in (*verdict.misshapen.values(), *verdict.unsettled.values()):
            say(*problem)
        if verdict.note:
            summarize(verdict.note)
        if mends:  # stdout is for the stream
            sys.stderr.writelines(f"  {line}\n" for line in islice(verifier.lines(), _SHOWN_KEYS))
        else:
            with suppress(BrokenPipeError):  # after `| head`, the exit status still tells of the differences
                sys.stdout.buffer.writelines(f"{line}\n".encode() for line in verifier.lines())
    if mends:
        return replace(options, resync=verdict.to_resync if verdict.differs else None)
    if verdict.differs:
        raise Failure(
            "the warehouse differs from its source.",
            "To mend it, stop the pipeline and run it once with --verify --resync.",
        )
    if verdict.unsettled:
        raise typer.Exit(TryAgain.status)
    summarize(f"The warehouse agrees with its source. Tables compared: {verdict.tables:,}.")
    return None

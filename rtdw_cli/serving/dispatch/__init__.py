"""Publish and subscribe: each change goes to every target that asked for it.

One thread reads the log and matches it against all conditions (running.py, routing.py, matching.py). What a
subscription gets waits in its `Backlog`, or its `Waitlist`, from which its own `Courier` delivers. The
`Ledger` stores how far each has come. Standard input is first loaded into a private warehouse (spool.py).
"""

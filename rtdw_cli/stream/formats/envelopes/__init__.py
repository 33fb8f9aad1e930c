"""Other tools' change feeds. Each is translated into the stream's own lines, and then read as those are."""

# A Singer row says which version of its table it is of, and this table which version is the active one.
VERSION_COLUMN = "_sdc_table_version"
VERSIONS_TABLE = "_sdc_versions"

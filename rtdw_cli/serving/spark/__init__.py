"""Running DuckDB's SQL on Spark, over the published tables, with the answers that DuckDB would give.

sqlglot parses the SQL and resolves its names. DuckDB gives each expression's type, and works out constants.
Only what has a rule here is sent to Spark, with every conversion spelled out.
"""

"""Kafka: reaching a cluster, and its topics as a source."""

from rtdw_cli.extras import needs_extra

with needs_extra("kafka", "confluent_kafka"):
    import confluent_kafka  # noqa: F401

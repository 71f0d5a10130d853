"""Reading from Kafka, and sharing the partitions of a topic among processes."""

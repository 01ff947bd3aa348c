"""The router: an actor that holds the only stream of a topic, and calls the topic's subscribers."""

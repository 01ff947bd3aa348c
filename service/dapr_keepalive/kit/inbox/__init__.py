"""A worker's messages, from their arrival until they are handled or stored as failed."""

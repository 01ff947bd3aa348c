"""The subscriber's side of a router: a worker's routes, and its host's calls to the routers."""

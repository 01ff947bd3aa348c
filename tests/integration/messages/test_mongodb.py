"""MongoDB merges a saved object into the old one, and reads a string that begins with `$` as a field path."""

import json

import pytest

from dapr_keepalive.demo.processes import wait_until
from tests.rig.cluster import APP_COMMAND
from tests.rig.database_servers import MONGOD, MongoServer


@pytest.mark.skipif(not MONGOD, reason="needs mongod on PATH")
def test_a_stored_backlog_is_handled_once_and_any_id_is_listed(cluster_on_redis):
    server = cluster_on_redis.enter_context(MongoServer(cluster_on_redis.work_directory))
    cluster_on_redis.use_store("mongodb", "v1", host=f"127.0.0.1:{server.port}", params="?replicaSet=one")
    cluster = cluster_on_redis.start(1, APP_COMMAND)
    workers = cluster.start_workers(["slowsaving", "$x", "$$", "a.b"])
    for number in range(150):
        cluster.publish_message("slowsaving", number)
    wait_until(lambda: not cluster.redis.client.xpending("to-slowsaving", "myapp")["pending"], "the acknowledgements")
    for _ in range(2):
        cluster.hosts[0].app.restart()
        cluster.hosts[0].wait_until_ready()
        cluster.get_reply("slowsaving")
    # A kill during a save leaves its transaction open, and MongoDB takes up to 90 s to abort it.
    wait_until(lambda: not cluster.get_reply("slowsaving")["waiting"], "the backlog to drain", 160)
    saved_state = cluster.hosts[0].sidecar.send_request("GET", "actors/WorkerActor/slowsaving/state/seen")[1]
    assert sorted(json.loads(saved_state)) == list(range(150))
    listing = cluster.run_command("workers", KEEPALIVE_ROSTER="kit://WorkerActor").stdout
    assert all(worker in listing.split() for worker in workers), listing

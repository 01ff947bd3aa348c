import shutil
import subprocess

import pytest

from dapr_keepalive.demo.processes import allocate_port
from tests.integration.rosters.reading import read_error, read_ids, read_roster
from tests.rig.redis_server import RedisServer

RUNNING = '{"status": "running"}'


def test_hashes_and_strings_are_read_and_other_values_are_skipped(redis_server):
    client = redis_server.client
    client.hset("worker:hash", "data", RUNNING)
    client.set("worker:string", RUNNING)
    client.hset("worker:fields", "status", "running")
    client.rpush("worker:list", RUNNING)
    client.set("worker:garbage", b"\xff\x00")
    client.set(b"worker:\xff", RUNNING)
    reader = read_roster(KEEPALIVE_ROSTER=redis_server.url)
    assert (reader.ids, reader.summary.error) == ({"hash", "string"}, None)
    assert reader.summary.skipped == {"malformed": 3, "no_record": 1}


def test_a_pattern_is_literal_outside_its_placeholders(redis_server):
    for key in (r"a*?[b]\:real", r"axy[b]\:decoy", "a*?b:decoy", r"a*?[b]\:"):
        redis_server.client.set(key, RUNNING)
    assert read_ids(KEEPALIVE_ROSTER=redis_server.url, KEEPALIVE_RECORD_KEY=r"a*?[b]\:{id}") == {"real"}


def test_the_database_number_is_used(redis_server):
    redis_server.client.mset({"worker:zero": RUNNING, "worker:three": RUNNING})
    redis_server.client.move("worker:three", 3)
    assert read_ids(KEEPALIVE_ROSTER=f"{redis_server.url}/3") == {"three"}


def test_a_password_or_a_read_only_user_authenticates(needs_redis, tmp_path):
    with RedisServer(tmp_path, "--requirepass", "p@ss/word", password="p@ss/word") as server:
        server.client.set("worker:a", RUNNING)
        server.client.execute_command("ACL", "SETUSER", "reader", "on", ">word", "~*", "+scan", "+hget", "+get")
        address = f"127.0.0.1:{server.port}"
        assert read_ids(KEEPALIVE_ROSTER=f"redis://:p%40ss%2Fword@{address}") == {"a"}
        assert read_ids(KEEPALIVE_ROSTER=f"redis://reader:word@{address}") == {"a"}
        assert "password" in read_error(KEEPALIVE_ROSTER=f"redis://:wrong@{address}")
        assert "authenticat" in read_error(KEEPALIVE_ROSTER=server.url).lower()


def test_a_key_that_the_acl_denies_keeps_its_worker(redis_server):
    redis_server.client.mset({"worker:open": RUNNING, "worker:shut": RUNNING})
    reader = read_roster(KEEPALIVE_ROSTER=redis_server.url)
    redis_server.client.execute_command("ACL", "SETUSER", "default", "resetkeys", "~worker:open")
    assert reader.load_roster().ids == {"open", "shut"}
    assert "'worker:shut'" in reader.summary.error


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl on PATH")
def test_tls_checks_the_certificate(needs_redis, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", allocate_port()
    openssl_arguments = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", *openssl_arguments.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    flags = ["--tls-port", str(port), "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    with RedisServer(tmp_path, *flags) as server:
        server.client.set("worker:a", RUNNING)
        assert read_ids(KEEPALIVE_ROSTER=f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}") == {"a"}
        assert "certificate verify failed" in read_error(KEEPALIVE_ROSTER=f"rediss://127.0.0.1:{port}")

"""Operates kit workers from the pages in Chromium. The sidecars and the service each have a token."""

import json
import re
import sys

import pytest
from playwright.sync_api import expect

from dapr_keepalive.demo.cluster import send_http_request
from dapr_keepalive.demo.processes import wait_until
from tests.rig.browser import MARKUP, PHONE, locate_rows
from tests.rig.cluster import APP_COMMAND, generate_ids
from tests.rig.fleet import (
    ADMIN_TOKEN,
    KIT_ROSTER,
    create_failed_messages,
    list_failed_values,
    list_running_ids,
    read_record_statuses,
    start_operated_service,
    wait_for_failed_count,
)
from tests.rig.router_app import RouterApp

LOGIN = f"any:{ADMIN_TOKEN}@"


def locate_button(scope, name):
    return scope.get_by_role("button", name=name, exact=isinstance(name, str))


def locate_message(page, value):
    return page.locator(".messages li", has=page.locator("pre", has_text=value))


def confirm_dialog(page):
    page.get_by_role("dialog").get_by_role("button").last.click()


def tab_to(page, locator):
    for _ in range(40):
        if locator.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail("the Tab key does not reach the element")


def test_failed_messages_show_their_errors_and_are_retried_or_discarded_at_each_scope(kit_cluster, open_page):
    cluster = kit_cluster
    cluster.start_workers(["a", "b", "c", "d"])
    create_failed_messages(cluster, {"a": ["a1", "a2", "a3"], "b": ["b1", "b2"], "c": ["c1"], "d": ["d1"]})
    page = open_page(start_operated_service(cluster), login=LOGIN)
    page.get_by_role("link", name="7 failed messages").click()
    expect(locate_message(page, "a1")).to_contain_text(re.compile("this handler is broken.*1 attempt.*to-a", re.DOTALL))

    locate_message(page, "a1").get_by_role("button", name="Retry").click()
    expect(page.get_by_role("status")).to_have_text("1 message of 1 worker retried. 2 left.")
    wait_until(lambda: cluster.handled_log.list_values("a") == ["a1"], "the retried message to be handled")

    locate_message(page, "a2").get_by_role("button", name="Discard").click()
    expect(page.get_by_role("dialog")).to_contain_text("cannot be undone")
    locate_button(page, "Cancel").click()
    locate_message(page, "a3").get_by_role("button", name="Discard").click()
    confirm_dialog(page)
    expect(locate_message(page, "a3")).to_have_count(0)
    assert list_failed_values(cluster, "a") == ["a2"]

    locate_button(page, "Discard all failed messages of b").click()
    confirm_dialog(page)
    expect(locate_message(page, "b1")).to_have_count(0)
    page.get_by_role("link", name="Show every type").click()
    locate_button(page, "Retry all failed messages of every type").click()
    expect(page.get_by_role("status")).to_have_text("3 messages of 3 workers retried.")
    expect(page.locator("h1")).to_have_text("No failed messages")
    wait_until(lambda: len(cluster.handled_log.read_entries()) == 4, "the retried messages to be handled")
    assert sorted(value for _, value, _ in cluster.handled_log.read_entries()) == ["a1", "a2", "c1", "d1"]


@pytest.mark.parametrize(
    ("path", "values_by_id"),
    [("/worker?type=WorkerActor&id=a", {"a": ["first", "second"]}), ("/failed", {"a": ["first"], "b": ["second"]})],
)
def test_a_second_click_cannot_reach_the_next_message(kit_cluster, open_page, path, values_by_id):
    cluster = kit_cluster
    cluster.start_workers(list(values_by_id))
    create_failed_messages(cluster, values_by_id)
    page = open_page(start_operated_service(cluster), path, login=LOGIN)
    locate_message(page, "first").get_by_role("button", name="Retry").click()
    expect(page.locator("#failed")).to_contain_text("no longer in this list")
    page.mouse.down()
    page.mouse.up()
    page.mouse.move(0, 0)
    expect(page.locator(".messages li")).to_have_count(1)
    assert list_failed_values(cluster, max(values_by_id)) == ["second"]


def test_on_a_phone_a_worker_shows_its_details_as_text_and_is_stopped_started_and_deleted(kit_cluster, open_page):
    cluster, name = kit_cluster, MARKUP + " +é"
    cluster.get_reply(name, "Start", {"note": f"c0nfidential {MARKUP}\u202e"})
    create_failed_messages(cluster, {name: [MARKUP + "x" * 300]})
    page = open_page(start_operated_service(cluster), login=LOGIN, **PHONE)
    locate_rows(page).get_by_role("link").tap()
    expect(page.locator("h1")).to_have_text(f"{name} listening")
    expect(page.locator("#facts")).to_contain_text(f"pubsub/to-{name}")
    expect(page.locator("#facts")).to_contain_text(cluster.get_reply(name)["host"])
    assert json.loads(page.locator(".messages pre").inner_text()) == MARKUP + "x" * 300
    assert "c0nfidential" not in page.content()
    page.get_by_role("link", name="Show the configuration").tap()
    assert json.loads(page.locator("#config").inner_text()) == {"note": f"c0nfidential {MARKUP}\u202e"}
    assert "\u202e" not in page.content() and page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 320

    locate_button(page, f"Stop {name}").tap()
    expect(page.locator("h1 .state")).to_have_text("stopped")
    assert read_record_statuses(cluster) == {name: "stopped"}
    locate_button(page, f"Start {name}").tap()
    expect(page.locator("h1 .state")).to_have_text("listening")
    assert cluster.count_streams() == {name: 1}
    locate_button(page, f"Delete {name}").tap()
    expect(page.get_by_role("dialog")).to_contain_text(f"Delete {name} of WorkerActor")
    assert read_record_statuses(cluster) == {name: "running"} and page.locator("img").count() == 0
    confirm_dialog(page)
    expect(page.locator("h1")).to_have_text("The roster has no running workers")
    assert not read_record_statuses(cluster)


def test_by_keyboard_a_type_is_paused_listed_with_its_counts_and_resumed(kit_cluster, open_page):
    cluster = kit_cluster
    ids = sorted(cluster.start_workers(generate_ids(20)))
    cluster.start_workers(["resting"])
    create_failed_messages(cluster, {"resting": ["one", "two"]})
    service = start_operated_service(cluster, KEEPALIVE_MAX_TOUCHES_PER_SECOND=10)
    cluster.get_reply("resting", "Stop")
    page = open_page(service, login=LOGIN)
    expect(locate_rows(page).first).to_have_text(re.compile(r"resting.*2 failed\..*stopped", re.DOTALL))
    expect(page.locator("#verdict.unsure h1")).to_have_text("2 failed messages")

    tab_to(page, locate_button(page, "Pause WorkerActor"))
    page.keyboard.press("Enter")
    expect(locate_button(page, "Cancel")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text(re.compile(r"Pause WorkerActor: \d+ of 2\d workers"))
    expect(page.get_by_role("status")).to_have_text("20 workers paused.")
    assert not list_running_ids(cluster)
    expect(page.locator("#verdict.unsure h1")).to_have_text("20 workers of WorkerActor paused")
    expect(page.locator(".types .state")).to_have_text(["20 paused", "1 stopped"])
    expect(locate_rows(page).locator(".state")).to_have_text(["stopped", *["paused"] * 20])

    assert page.evaluate("document.getElementById('types').contains(document.activeElement)")
    tab_to(page, locate_button(page, "Resume WorkerActor"))
    page.keyboard.press("Enter")
    expect(page.locator(".types .state")).to_have_text(["20 listening", "1 stopped"])
    assert list_running_ids(cluster) == ids


def test_a_routers_subscriber_shows_its_filter_and_gets_what_was_published_during_a_pause(cluster_on_redis, open_page):
    cluster = cluster_on_redis.start(command=APP_COMMAND)
    cluster.get_reply("a", "Start", {"to-all": {"match": {"data.region": "eu"}}})
    page = open_page(start_operated_service(cluster), login=LOGIN)
    locate_button(page, "Pause WorkerActor").click()
    confirm_dialog(page)
    expect(page.locator(".types .state")).to_have_text(["1 paused"])
    for region in ("us", "eu"):
        cluster.publish_message("all", {"region": region})
    locate_rows(page).get_by_role("link").click()
    expect(page.locator("#facts")).to_contain_text("1 message waiting")
    assert not cluster.handled_log.read_entries()
    locate_button(page, "Start a").click()
    expect(page.locator("#facts")).to_contain_text(re.compile(r'pubsub/to-all, where \{"data.region": .*"eu"'))
    wait_until(lambda: cluster.handled_log.list_values("a") == [{"region": "eu"}], "the message to be handled")


def test_each_failure_of_a_bulk_command_stays_until_it_is_dismissed(kit_cluster, open_page):
    cluster = kit_cluster
    cluster.start_workers(["a", "b", "c"])
    page = open_page(start_operated_service(cluster), login=LOGIN)
    locate_button(page, "Stop all workers of WorkerActor").click()
    confirm_dialog(page)
    expect(page.locator(".types .state")).to_have_text(["3 stopped"])
    cluster.set_fault_settings(topics={"a": 7, "b": 7})
    locate_button(page, "Start all workers of WorkerActor").click()
    confirm_dialog(page)
    expect(page.get_by_role("status")).to_contain_text("1 worker started. 2 workers failed.")
    assert sorted(text[:45] for text in page.locator("#outcome li").all_inner_texts()) == [
        f"WorkerActor/{name}: actor_error: Start failed: Typ" for name in "ab"
    ]
    assert list_running_ids(cluster) == ["c"]
    locate_button(page, "Dismiss").click()
    expect(page.locator("#outcome")).to_be_hidden()


def test_the_page_of_a_busy_an_unknown_or_a_plain_worker_says_so_and_offers_only_what_works(kit_cluster, open_page):
    cluster = kit_cluster
    cluster.start_workers(["busy"])
    roster = cluster.write_file_roster(["busy", {"id": "plain", "actorType": "PlainActor"}])
    service = start_operated_service(cluster, **roster, KEEPALIVE_PROBE_SECONDS=0)
    page = open_page(service, login=LOGIN)
    expect(page.locator(".types li", has_text="WorkerActor").get_by_role("button")).to_have_text(["Pause", "Stop all"])
    expect(page.locator(".types li", has_text="PlainActor").get_by_role("button")).to_have_count(0)
    page.get_by_role("link", name="plain", exact=True).click()
    expect(page.locator("main").get_by_role("button")).to_have_text(["Poke"])

    expect(open_page(service, "/worker?type=WorkerActor&id=mistyped", login=LOGIN).locator("main")).to_contain_text(
        "WorkerActor/mistyped: no such worker"
    )
    cluster.set_fault_settings(handler_seconds={"busy": 200})
    cluster.publish_message("busy", "long")
    wait_until(lambda: cluster.get_activity()["attempts"].get("busy"), "the handler to start")
    page = open_page(service, "/worker?type=WorkerActor&id=busy", login=LOGIN)
    expect(page.locator("#verdict.unsure")).to_contain_text("a handler may be holding its turn")


def test_without_an_admin_token_the_page_offers_no_command_and_says_why(kit_cluster, open_page):
    cluster = kit_cluster
    cluster.start_workers(["a"])
    create_failed_messages(cluster, {"a": ["payload"]})
    service = cluster.start_service(**KIT_ROSTER)
    wait_for_failed_count(service, 1)
    page = open_page(service)
    expect(page.locator("#types")).to_contain_text("set KEEPALIVE_ADMIN_TOKEN")
    expect(page.locator("button[data-url]")).to_have_count(0)
    expect(open_page(service, "/failed").locator("main")).to_contain_text("KEEPALIVE_ADMIN_TOKEN")


def test_an_actor_that_subscribes_through_the_router_app_is_operated_from_its_page(cluster_on_redis, open_page):
    cluster = cluster_on_redis.start(command=[sys.executable, "-m", "tests.rig.subscriber_host"])
    router = RouterApp(cluster, "Subscriber")
    router.subscribe_actor("d7", "commands", match={"subject": "d7"})
    cluster.publish_event("commands", "poison", subject="d7")
    wait_until(lambda: router.get_subscription("d7")["failed"], "the message to fail")
    page = open_page(start_operated_service(cluster, KEEPALIVE_ROSTER="kit://KeepaliveRouter"), login=LOGIN)
    page.get_by_role("link", name="Subscriber:d7", exact=True).click()
    expect(page.locator("#facts")).to_contain_text('pubsub/to-commands, where {"subject": ["d7"]}')
    expect(locate_message(page, "poison")).to_contain_text("this message is poison")

    send_http_request(cluster.hosts[0].port, "POST", "/release")
    call_count = len(cluster.handled_log.list_values("d7"))
    locate_message(page, "poison").get_by_role("button", name="Retry").click()
    wait_until(lambda: len(cluster.handled_log.list_values("d7")) == call_count + 1, "the retried message's call")
    locate_button(page, "Stop Subscriber:d7").click()
    wait_until(lambda: router.get_subscription("d7")["state"] == "stopped", "the subscription to stop")
    assert router.get_subscription("d7")["failed"] == 0

"""Tests the status page in Chromium."""

import json
import re
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from dapr_keepalive.demo.cluster import send_http_request
from dapr_keepalive.demo.processes import allocate_port, wait_until
from tests.rig.browser import MARKUP, PHONE, locate_rows
from tests.rig.cluster import generate_ids, pause_process

TOKEN = "page-s3cret"
DEGRADED_ROSTER = [
    *generate_ids(120, "listen-"),
    "plain a+é",
    MARKUP,
    "x" * 300,
    "rtl\u202egnp",
    "..",
    "fail-1",
    "deaf-1",
    "hang-1",
]


@pytest.fixture(scope="module")
def degraded_service(cluster):
    (cluster.work_directory / "degraded.json").write_text(
        json.dumps([*DEGRADED_ROSTER, {"id": "lost", "actorType": "Unhosted"}])
    )
    service = cluster.start_service(
        KEEPALIVE_ROSTER="degraded.json", KEEPALIVE_TOUCH_TIMEOUT_SECONDS=1, KEEPALIVE_PROBE_SECONDS=0
    )
    wait_until(service.is_ready, "readiness")
    return service.wait_for_sweep()


def test_failing_workers_come_first_with_the_reason_and_the_last_success(degraded_service, open_page):
    page = open_page(degraded_service)
    expect(page.locator("h1")).to_have_text("5 of 129 workers may be deaf")
    assert page.locator(".workers .state").all_inner_texts()[:5] == [*["failing"] * 4, "reached"]
    for name, reason in {"fail-1": "actor_error", "deaf-1": "not_listening", "hang-1": "timeout"}.items():
        expect(locate_rows(page).filter(has_text=name)).to_contain_text(re.compile(f"{reason}.*none seen", re.DOTALL))
    expect(locate_rows(page).filter(has_text="plain a+é")).to_contain_text(" ago")
    expect(page.locator(".types li", has_text="Unhosted")).to_contain_text(re.compile("Parked: no_host.*spelling"))


def test_ids_and_errors_are_escaped(degraded_service, open_page):
    page = open_page(degraded_service)
    displayed_ids = page.locator(".workers .name").all_inner_texts()
    assert MARKUP in displayed_ids and "rtl\\u202egnp" in displayed_ids
    expect(locate_rows(page).filter(has_text="fail-1")).to_contain_text("<b>broken</b> \\x1b[31m")
    assert page.locator("main img, main b").count() == 0


def test_the_page_loads_only_same_origin_resources(degraded_service, open_page):
    page, requested_urls = open_page(degraded_service), []
    page.on("request", lambda request: requested_urls.append(request.url))
    policy = page.reload().headers["content-security-policy"]
    assert {url.removeprefix(page.url) for url in requested_urls} == {
        "",
        "static/page.css",
        *(f"static/{name}.js" for name in ("page", "commands", "refresh", "patch")),
    }
    assert "default-src 'self'" in policy


def test_search_paging_and_a_poke_work_by_keyboard(degraded_service, open_page):
    page = open_page(degraded_service)
    page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="Poke all")).to_be_focused()
    page.get_by_role("link", name="Next", exact=True).press("Enter")
    expect(page.locator("nav")).to_contain_text("101 to 128 of 128")
    page.wait_for_load_state()
    page.get_by_label("Id contains").fill("a+é")
    page.keyboard.press("Enter")
    expect(locate_rows(page)).to_have_count(1)
    page.wait_for_load_state()
    page.get_by_role("button", name="Search").press("Tab")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("plain a+é answered: reached.")
    expect(page.get_by_role("button", name="Poke plain a+é")).to_be_focused()


def test_poke_all_adds_a_sweep_with_its_trigger_to_the_chart(degraded_service, open_page):
    page = open_page(degraded_service)
    page.get_by_role("button", name="Poke all").click()
    expect(page.get_by_role("status")).to_have_text("Shard 0/1: 124 touched, 5 failed.")
    expect(page.locator("#sweeps tr").first).to_contain_text(re.compile("poke.*124 touched, 5 failed", re.DOTALL))
    expect(page.locator("#sweeps tr", has_text="the service started").locator("rect")).to_have_count(2)


def wait_for_refresh(page):
    page.evaluate("document.getElementById('workers').classList.add('old')")
    expect(page.locator(".old")).to_have_count(0)


@pytest.mark.parametrize("target", ["input[type=search]", "#next", ".hosts a", ".workers a", "#sweep-list"])
def test_a_refresh_preserves_input_text_and_focus(degraded_service, open_page, target):
    page = open_page(degraded_service)
    page.get_by_label("Id contains").fill("half typ")
    page.locator(target).first.focus()
    wait_for_refresh(page)
    expect(page.locator(target).first).to_be_focused()
    expect(page.get_by_label("Id contains")).to_have_value("half typ")


@pytest.mark.parametrize("age", ["1 s ago", "119 min ago"])
def test_a_narrow_viewport_has_no_horizontal_overflow(degraded_service, open_page, age):
    page = open_page(degraded_service, viewport={"width": 320, "height": 640}, java_script_enabled=False)
    page.locator(".success").evaluate_all("(cells, age) => cells.forEach(cell => cell.textContent = age)", age)
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_the_page_follows_the_light_and_dark_color_schemes(degraded_service, open_page):
    page = open_page(degraded_service)

    def get_brightness(scheme, css_property):
        page.emulate_media(color_scheme=scheme)
        return max(map(int, re.findall(r"\d+", page.evaluate(f"getComputedStyle(document.body).{css_property}"))))

    assert get_brightness("light", "backgroundColor") > 200 > 60 > get_brightness("light", "color")
    assert get_brightness("dark", "color") > 200 > 60 > get_brightness("dark", "backgroundColor")


def test_with_a_token_the_verdict_reflects_touch_replies_and_is_marked_stale_while_the_service_is_down(
    cluster, open_page
):
    service = cluster.start_service(
        **cluster.write_file_roster(["listen-1", "plain"]), KEEPALIVE_ADMIN_TOKEN=TOKEN
    ).wait_for_sweep()
    page = open_page(service, login=f"any:{TOKEN}@")
    expect(page.locator("h1")).to_have_text("2 workers reached, none failing")
    assert "listening" not in page.locator("#verdict").inner_text() + page.title()

    cluster.write_file_roster(["listen-1"])
    page.get_by_role("button", name="Poke all").click()
    expect(page.locator("h1")).to_have_text("1 worker listening, none failing")
    assert TOKEN not in page.content()

    service.process.kill()
    expect(page.locator("#verdict.bad")).to_contain_text(re.compile(r"out of date.*\d+ s old", re.DOTALL))
    service.process.start()
    expect(page.locator("#verdict.good h1")).to_have_text("1 worker listening, none failing")


@pytest.fixture
def start_service(cluster, request):
    """Return a function that starts a service with its own roster file. The service runs until the test ends."""

    def start_with_roster(roster, **env):
        (path := cluster.work_directory / f"{request.node.originalname}.json").write_text(json.dumps(roster))
        service = cluster.start_service(KEEPALIVE_ROSTER=path, **env)
        request.addfinalizer(service.process.kill)
        return service.wait_for_sweep()

    return start_with_roster


def set_sidecar_reply(cluster, prefix, source_prefix):
    """Make the null sidecar reply to ids that start with `prefix` as it does for `source_prefix`."""
    send_http_request(cluster.client.http_port, "GET", f"/as/{prefix}/{source_prefix}")


def test_a_row_whose_id_is_selected_still_shows_its_state(cluster, start_service, open_page):
    page = open_page(start_service(["copyme", "zzz"]))
    locate_rows(page).locator(".name", has_text="copyme").select_text()
    set_sidecar_reply(cluster, "copy", "fail")
    expect(locate_rows(page).filter(has_text="copyme").locator(".state")).to_have_text("failing")
    assert page.evaluate("getSelection().toString()").strip() == "copyme"


def test_an_outage_is_one_incident_with_its_time_cause_workers_and_duration(cluster, start_service, open_page):
    set_sidecar_reply(cluster, "down", "list")
    service = start_service(generate_ids(40, "down"))
    time.sleep(2)
    set_sidecar_reply(cluster, "down", "gone")
    outage_started_at = time.time()
    wait_until(lambda: service.count_workers("failing") == 40, "the type to be parked")
    page = open_page(service)
    expect(page.locator(".incidents li")).to_contain_text("so far")
    expect(page.locator(".types")).to_contain_text(re.compile(r"Parked: no_host\. It began \d+ s ago"))
    set_sidecar_reply(cluster, "down", "heal")
    wait_until(
        lambda: service.count_workers("listening") == 40 and service.get_status()["totals"]["healed"] >= 40, "the heal"
    )
    set_sidecar_reply(cluster, "down", "list")
    outage_seconds = time.time() - outage_started_at
    [line] = wait_until(lambda: service.read_logs("incident ended"), "the incident to end")
    assert abs(line["deaf_seconds"] - outage_seconds) < 3
    incident_pattern = re.compile(
        r"\d\d:\d\d:\d\d \S+\s+A host was lost \(h1\). WorkerActor: 40 workers. 40 healed in [\d.]+ s"
    )
    expect(page.locator(".incidents li")).to_have_text(incident_pattern)
    assert page.locator(".timeline .failed").count() and page.locator(".timeline .touched").count()


def test_a_new_process_marks_the_time_before_its_start_as_unobserved(start_service, open_page):
    page = open_page(start_service(["listen", "fail"]))
    expect(page.locator(".workers")).to_contain_text(re.compile(r"It began at least \d+ s ago"))
    expect(page.locator(".workers .success").first).to_have_text("none seen")
    expect(page.locator("#started")).to_contain_text(re.compile(r"The service started \d+ s ago"))
    assert float(page.locator(".timeline .unobserved").get_attribute("width")) == 59


def test_the_page_shows_the_next_sweep_hosts_blind_spot_and_failure_age(degraded_service, open_page):
    page = open_page(degraded_service)
    expect(page.locator("header")).to_contain_text(re.compile(r"the next in \d+ min"))
    expect(locate_rows(page).filter(has_text="fail-1")).to_contain_text(
        re.compile(r"It began at least \d+ (s|min) ago")
    )
    expect(page.locator("#sources")).to_contain_text("Set KEEPALIVE_PLACEMENT_URL")
    assert "KEEPALIVE_PLACEMENT_URL" in degraded_service.read_logs("a host that joins goes unseen")[0]["advice"]
    expect(page.locator(".hosts")).to_contain_text("h1 has 121")
    page.get_by_role("link", name="h1").click()
    expect(page.locator("nav")).to_contain_text("of 121")


def test_a_poke_result_names_the_worker_causes_no_layout_shift_and_is_cleared(cluster, start_service, open_page):
    set_sidecar_reply(cluster, "mend", "fail")
    page = open_page(start_service(["aaa", "mend-me", "fail-2"], KEEPALIVE_PROBE_SECONDS=0))
    button = page.get_by_role("button", name="Poke mend-me")
    button.hover()
    button_box = button.bounding_box()
    center = button_box["x"] + button_box["width"] / 2, button_box["y"] + button_box["height"] / 2
    page.mouse.click(*center)
    expect(page.get_by_role("status")).to_have_text("mend-me failed: actor_error.")
    set_sidecar_reply(cluster, "mend", "none")
    page.mouse.click(*center)
    expect(page.get_by_role("status")).to_have_text("mend-me answered: reached.")
    expect(locate_rows(page).filter(has_text="mend-me").locator(".state")).to_have_text("reached")
    assert button.bounding_box() == pytest.approx(button_box, abs=1)
    expect(page.get_by_role("status")).to_be_empty()


def test_the_list_stays_correct_when_it_shrinks_and_after_back_navigation(cluster, start_service, open_page):
    set_sidecar_reply(cluster, "half", "fail")
    service = start_service([*generate_ids(80, "fail-"), *generate_ids(80, "half-"), *generate_ids(400)])
    page = open_page(service, "/?state=failing&offset=100")
    expect(page.locator("nav")).to_contain_text("101 to 160 of 160")
    set_sidecar_reply(cluster, "half", "none")
    service.send_poke()
    expect(page.locator("nav")).to_contain_text("1 to 80 of 80")
    page.get_by_label("Id contains").fill("fail-77")
    page.keyboard.press("Enter")
    expect(locate_rows(page)).to_have_count(1)
    page.go_back()
    expect(locate_rows(page)).to_have_count(80)
    expect(page.get_by_label("Id contains")).to_have_value("")


def test_failures_are_grouped_by_reason_and_a_parked_type_is_one_line(start_service, open_page):
    unhosted_records = [{"id": name, "actorType": "Unhosted"} for name in generate_ids(500, "lost-")]
    page = open_page(
        start_service([*unhosted_records, "fail-1", *generate_ids(150, "deaf-"), *generate_ids(300), "slow-1"])
    )
    assert "lost-" not in page.locator("#workers").inner_text()
    expect(page.locator(".types li", has_text="Unhosted")).not_to_contain_text("On ")
    page.get_by_role("link", name="1 actor_error").click()
    expect(locate_rows(page).locator(".name")).to_have_text(["fail-1"])
    page.get_by_role("link", name="2 failed messages").click()
    expect(locate_rows(page)).to_have_text(
        [re.compile(r"slow-1.*40 messages waiting, the oldest for 76 s.*behind", re.DOTALL)]
    )
    page.get_by_role("link", name="Unhosted").click()
    expect(locate_rows(page).first).to_contain_text("its type is parked")


def test_a_search_shows_the_exact_id_first_in_the_viewport_and_explains_an_empty_result(start_service, open_page):
    roster = [
        *reversed(generate_ids(3000)),
        "fail-w1",
        "NEW1",
        "Orders-EU",
        "resting-2",
        {"id": "resting", "status": "stopped"},
    ]
    page = open_page(start_service(roster), viewport={"width": 320, "height": 640})

    def submit_search(text):
        page.get_by_label("Id contains").fill(text)
        with page.expect_navigation():
            page.keyboard.press("Enter")

    for query, expected_first_id in (
        ("w1", "w1"),
        ("W1", "w1"),
        ("orders-eu", "Orders-EU"),
        (" w1 ", "w1"),
        ("rders", "Orders-EU"),
    ):
        submit_search(query)
        expect(locate_rows(page).first.locator(".name")).to_have_text(expected_first_id)
        expect(locate_rows(page).first).to_be_in_viewport()
        expect(page.locator("#workers .caution")).to_have_count(0)
    submit_search("resting")
    expect(page.locator("#workers .caution")).to_contain_text("skipped as not_running")
    page.get_by_label("State").select_option("failing")
    submit_search("w1")
    expect(locate_rows(page).locator(".name")).to_have_text(["fail-w1"])
    expect(page.locator("#workers .caution")).to_contain_text("The filters hide 1,112 workers")
    page.get_by_role("link", name="Search without filters").click()
    expect(locate_rows(page).first.locator(".name")).to_have_text("w1")


def test_the_page_reports_a_hung_service_a_broken_signal_and_an_invalid_request(start_service, open_page):
    service = start_service(
        ["listen-1"], KEEPALIVE_PLACEMENT_URL=f"127.0.0.1:{allocate_port()}", KEEPALIVE_ADMIN_TOKEN=TOKEN
    )
    page = open_page(service, login=f"any:{TOKEN}@")
    expect(page.locator("#verdict.unsure h1")).to_contain_text("placement signal is broken")
    expect(open_page(service, "/?limit=0", login=f"any:{TOKEN}@").locator("main")).to_contain_text("limit: ")
    unauthorized_page = open_page(service, http_credentials={"username": "any", "password": "wrong"})
    expect(unauthorized_page.locator("main")).to_contain_text("KEEPALIVE_ADMIN_TOKEN")
    pause_process(service.process)
    expect(page.locator("#verdict.bad")).to_contain_text(re.compile(r"out of date.*\d+ s old", re.DOTALL))


def test_under_a_resting_pointer_every_cell_is_current_and_new_failures_appear(cluster, start_service, open_page):
    set_sidecar_reply(cluster, "flip", "fail")
    set_sidecar_reply(cluster, "late", "list")
    service = start_service([*generate_ids(150, "listen-"), "flip-1", "late-1"], KEEPALIVE_PROBE_SECONDS=0)
    page = open_page(service)
    row, button = locate_rows(page).filter(has_text="flip-1"), page.get_by_role("button", name="Poke flip-1")
    button.hover()
    button_box = button.bounding_box()
    for prefix, expected_text, old_text in (
        ("deaf", "not_listening", "actor_error"),
        ("slow", "2 failed", "not_listening"),
    ):
        set_sidecar_reply(cluster, "flip", prefix)
        page.mouse.down()
        page.mouse.up()
        expect(row).to_contain_text(expected_text)
        expect(row).not_to_contain_text(old_text)
    set_sidecar_reply(cluster, "late", "fail")
    service.send_poke("/WorkerActor/late-1")
    expect(locate_rows(page).filter(has_text="late-1")).to_contain_text("actor_error")
    set_sidecar_reply(cluster, "flip", "list")
    service.send_poke("/WorkerActor/flip-1")
    expect(row).to_have_text(re.compile(r"^\s*flip-1\s+is no longer on this page of the list\s+Poke\s*$"))
    assert button.bounding_box() == pytest.approx(button_box, abs=1)
    page.mouse.move(0, 0)
    expect(row).to_have_count(0)


def test_a_tap_pins_no_row(cluster, start_service, open_page):
    set_sidecar_reply(cluster, "tapd", "fail")
    page = open_page(start_service(["aaa", "tapd-1"], KEEPALIVE_PROBE_SECONDS=0), **PHONE)
    expect(locate_rows(page).locator(".name")).to_have_text(["tapd-1", "aaa"])
    set_sidecar_reply(cluster, "tapd", "list")
    page.get_by_role("button", name="Poke tapd-1").tap()
    expect(locate_rows(page).locator(".name")).to_have_text(["aaa", "tapd-1"])


def test_focus_stays_on_a_row_that_recovers_and_leaves_the_page(cluster, start_service, open_page):
    set_sidecar_reply(cluster, "keyb", "fail")
    page = open_page(start_service([*generate_ids(150), "keyb-1"], KEEPALIVE_PROBE_SECONDS=0))
    page.get_by_role("link", name="keyb-1").press("Tab")
    set_sidecar_reply(cluster, "keyb", "list")
    page.keyboard.press("Enter")
    expect(locate_rows(page).first).to_contain_text("no longer on this page")
    wait_for_refresh(page)
    expect(page.get_by_role("button", name="Poke keyb-1")).to_be_focused()


def test_workers_that_are_behind_or_have_failed_messages_follow_the_failing_with_advice(start_service, open_page):
    kit_worker = {"id": "fail-messages", "actorType": "KitActor"}
    page = open_page(start_service([*generate_ids(150), kit_worker, "slow-1", "deaf-1"]))
    assert locate_rows(page).locator(".name").all_inner_texts()[:4] == ["deaf-1", "slow-1", "fail-messages", "w0"]
    expect(page.locator("#types")).to_contain_text(re.compile("1 worker behind.*Look for a handler that is slow"))
    expect(page.locator("#types")).to_contain_text(re.compile("1 failed message.*retry or discard"))
    page.get_by_label("Only with failed messages").check()
    page.get_by_role("button", name="Search").click()
    expect(locate_rows(page).locator(".name")).to_have_text(["slow-1", "fail-messages"])
    page.get_by_role("link", name="1 worker behind").click()
    expect(locate_rows(page).locator(".name")).to_have_text(["slow-1"])


def test_a_deploy_names_its_hosts_in_local_time_and_its_sweeps_in_words(create_cluster, open_page):
    cluster = create_cluster(real=True).start()
    roster = cluster.write_file_roster(generate_ids(20), "PlainActor")
    service = cluster.start_service(
        **roster, KEEPALIVE_TOUCH_METHOD="Report", KEEPALIVE_PLACEMENT_URL=cluster.metrics_url
    )
    service.wait_until_settled()
    cluster.replace_hosts(delay_seconds=6)
    old_name, new_name = (f"plain-{host.app.child.pid}" for host in cluster.hosts)
    page = open_page(service, timezone_id="Asia/Kolkata")
    expect(page.locator(".incidents li", has_text="A host joined")).to_contain_text(f"on {new_name}")
    expect(page.locator(".incidents li", has_text=f"A host was lost ({old_name})")).to_contain_text(f"on {new_name}")
    started = datetime.fromisoformat(service.get_status()["started"]).astimezone(ZoneInfo("Asia/Kolkata"))
    expect(page.locator("#started time")).to_contain_text(f"{started:%H:%M:%S} GMT+5:30")
    expect(page.locator("#sweeps")).to_contain_text("the hosts changed")


def test_nothing_looks_live_while_the_sidecar_or_the_service_is_down_and_a_new_token_asks_to_sign_in(
    create_cluster, open_page
):
    cluster = create_cluster().start()
    service = cluster.start_service(**cluster.write_file_roster(["a"], "PlainActor"), KEEPALIVE_ADMIN_TOKEN=TOKEN)
    page = open_page(service.wait_for_good_verdict(), login=f"any:{TOKEN}@")
    live_texts = page.get_by_text("the next in").or_(page.get_by_text("working")).filter(visible=True)
    expect(live_texts).to_have_count(2)
    service.process.kill()
    expect(page.locator("#verdict")).to_contain_text("does not answer")
    expect(live_texts).to_have_count(0)

    service.process.start()
    expect(live_texts).to_have_count(2)
    cluster.client.process.kill()
    expect(page.locator("h1")).to_contain_text("No contact with Dapr")
    expect(live_texts).to_have_count(0)

    service.process.env["KEEPALIVE_ADMIN_TOKEN"] = "another-s3cret"
    service.process.restart()
    expect(page.locator("h1")).to_contain_text("Sign in again")
    assert page.get_by_role("link", name="Sign in").get_attribute("href") == f"http://127.0.0.1:{service.port}/"

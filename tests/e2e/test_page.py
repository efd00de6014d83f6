"""The run page in Chromium, on a real API server under a path prefix. AGENTS_TEST_SCREENSHOTS names a folder."""

import json
import os
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.airflow import until
from tests.support.expected import MARKUP

pytestmark = [pytest.mark.xdist_group("page"), pytest.mark.timeout(600)]

USERS = {"admin": "admin", "viewer": "viewer", "outsider": "admin"}
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def airflow(new_airflow):
    airflow = new_airflow("page.py", prefix="/team/airflow")
    airflow.require_login(USERS)
    with airflow.serving():
        yield airflow


@pytest.fixture(scope="module")
def run(airflow):
    return airflow.trigger("page")


@pytest.fixture
def log_in(airflow):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Needs Chromium. Run: scripts/need chromium")

    def log_in(user):
        tab = browser.new_page(viewport={"width": 1700, "height": 1150}, locale="en-US", color_scheme="light")
        tab.set_default_timeout(120_000)
        tab.goto(f"{airflow.url}/")
        tab.fill("[name=username]", user)
        tab.fill("[name=password]", f"{user}-password")
        tab.click("[type=submit]")
        tab.wait_for_url(lambda url: "/auth/" not in url)
        return tab

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        yield log_in
        browser.close()


def address(task_id):
    return f"/agents/dags/page/runs/run/tasks/{task_id}"


def photograph(tab, name):
    if folder := os.environ.get("AGENTS_TEST_SCREENSHOTS"):
        tab.screenshot(path=f"{folder}/{name}.png")


def test_an_anonymous_request_and_a_user_without_the_permission_are_refused(airflow, run):
    def status(user):
        headers = {"Authorization": f"Bearer {airflow.token(user)}"} if user else {}
        return httpx.get(airflow.url + address("analyse"), headers=headers, timeout=60, trust_env=False).status_code

    assert [status(user) for user in (None, "outsider", "viewer")] == [401, 403, 200]


def test_a_task_that_is_no_agent_and_one_that_does_not_exist_are_explained(airflow, run):
    run.reaches("plain", "success")
    assert "has not run an agent" in airflow.client.get(address("plain")).text
    missing = airflow.client.get(address("markup"))
    assert (missing.status_code, "open one instance" in missing.text) == (404, True)


def test_markup_shows_as_text_in_a_mapped_task(airflow, run, log_in):
    run.reaches("markup/1", "success")
    link = until(lambda: run.api("GET", "markup", "/links?map_index=1")["extra_links"]["Agent run"], "the link")
    assert link == f"{airflow.url}{address('markup')}?map_index=1"
    tab = log_in("viewer")
    assert "default-src 'none'" in tab.goto(link).headers["content-security-policy"]
    expect(tab.locator("#summary pre")).to_have_text(MARKUP)
    expect(tab.locator("h3:text('Files') + pre")).to_have_text(f"added: {MARKUP}")
    expect(tab.locator("details:has(b:text-is('echo')) h3:text('Result') + pre")).to_have_text(MARKUP)
    expect(tab.locator("h3:text('Prompt') + pre")).to_have_text("Two.")
    assert (tab.locator("img").count(), tab.title()) == (0, "markup")


def test_a_failed_task_says_what_it_failed_in(airflow, run, log_in):
    run.reaches("broken", "failed")
    (tab := log_in("viewer")).goto(airflow.url + address("broken"))
    expect(tab.locator("#summary h2")).to_have_text("Failed in tool 'revenue' of reply 1")
    expect(tab.locator("#summary pre")).to_have_text(['{"region": "Go."}', "KeyError: 'Go.'"])
    photograph(tab, "failed")


def test_a_viewer_cannot_answer(airflow, run, log_in):
    run.reaches("analyse", "awaiting_input")
    (tab := log_in("viewer")).goto(airflow.url + address("analyse"))
    tab.get_by_role("button", name="Approve").click()
    expect(tab.get_by_role("status")).to_contain_text("Airflow did not take the answer")


def test_a_reviewer_asks_for_changes_sees_the_difference_and_approves(airflow, run, log_in):
    (tab := log_in("admin")).goto(f"{airflow.url}/dags/page/runs/run/tasks/analyse")
    tab.get_by_title("Agent", exact=True).click()
    page = tab.frame_locator("iframe[title=Agent]")
    expect(page.locator(".question h2")).to_contain_text("Review output 1")
    page.get_by_label("Comment").fill("Mention the north.")
    page.get_by_role("button", name="Request changes").click()

    expect(page.locator(".question h2")).to_contain_text("Review output 2")
    expect(page.locator(".diff").first.locator(".added")).to_have_text("+The north held steady.")
    expect(page.locator(".diff").last).to_contain_text("added: report.md")
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    photograph(tab, "review")
    page.get_by_role("button", name="Approve").click()

    expect(page.locator(".state")).to_have_text("success")
    expect(page.locator("details.answer b")).to_have_text(["admin asked for changes", "admin approved"])
    expect(page.locator("#summary")).to_contain_text("Replay saved")
    light = page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
    tab.evaluate("localStorage.setItem('theme', 'dark')")
    expect(page.locator("body")).not_to_have_css("background-color", light)
    tab.reload()
    page.locator("details.command summary").first.click()
    photograph(tab, "dark")
    events = airflow.api("GET", "/eventLogs?event=update_hitl_detail")["event_logs"]
    assert [event["owner"] for event in events] == ["admin", "admin"]


def test_show_prints_the_same_run_and_totals_a_dag_run(airflow, run):
    run.reaches("markup/0", "success")
    run.reaches("broken", "failed")
    until(lambda: run.api("GET", "analyse")["state"] in ("awaiting_input", "success"), "the review")
    printed = airflow.run("agents", "show", "page", "run", "analyse").stdout
    assert all(text in printed for text in ("| echo 'The west fell", "| 5 report.md", "\n    tool: revenue (checker"))
    one = json.loads(airflow.run("agents", "show", "page", "run", "markup", "--map-index", "0", "-o", "json").stdout)
    totals = json.loads(airflow.run("agents", "show", "page", "run", "-o", "json").stdout)["by_task"]
    assert (one["result"], one["usage"]["requests"], sorted(totals)) == (MARKUP, 2, ["analyse", "broken", "markup"])
    assert (totals["markup"]["instances"], totals["markup"]["cost"]) == (2, pytest.approx(2 * one["usage"]["cost"]))
    assert one["usage"]["cost"] > 0

"""The run page in Chromium, on a real API server under a path prefix."""

import json
import re
import sqlite3
from contextlib import closing
from datetime import datetime

import httpx
import pytest
from playwright.sync_api import expect

from tests.support import browser as browsing
from tests.support.airflow import until
from tests.support.browser import PHONE, photograph, press
from tests.support.expected import MARKUP, picture

pytestmark = [pytest.mark.cluster, pytest.mark.airflow, pytest.mark.xdist_group("page"), pytest.mark.timeout(600)]

USERS = {"admin": "admin", "viewer": "viewer", "outsider": "admin", "unassigned": "admin"}


@pytest.fixture(scope="module")
def airflow(new_airflow):
    airflow = new_airflow("page.py", "people.py", prefix="/team/airflow")
    airflow.env["AIRFLOW_CONN_LITE"] = json.dumps({"conn_type": "sqlite", "host": str(airflow.home / "lite.db")})
    airflow.require_login(USERS)
    with airflow.serving():
        yield airflow


@pytest.fixture(scope="module")
def run(airflow):
    return airflow.trigger("page")


@pytest.fixture(scope="module")
def people(airflow):
    return airflow.trigger("people")


browser, cookies_of, log_in = browsing.browser, browsing.cookies_of, browsing.log_in


def address(task_id, dag_id="page"):
    return f"/agents/dags/{dag_id}/runs/run/tasks/{task_id}"


@pytest.fixture
def waiting(airflow, people, log_in):
    def waiting(task_id, user="admin"):
        people.reaches(task_id, "awaiting_input")
        (tab := log_in(user)).goto(airflow.url + address(task_id, "people"))
        return tab

    return waiting


@pytest.mark.parametrize("route", ["", "/files?code=a", "/preview?code=a&file=a", "/file?code=a&file=a", "/rows.csv"])
def test_an_anonymous_request_and_a_user_without_the_permission_are_refused(airflow, run, people, route):
    def status(user):
        headers = {"Authorization": f"Bearer {airflow.token(user)}"} if user else {}
        return httpx.get(
            airflow.url + address("analyse") + route, headers=headers, timeout=60, trust_env=False
        ).status_code

    assert [status(user) for user in (None, "outsider", "viewer")] == [401, 403, 404 if route else 200]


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
    tab.get_by_role("searchbox").fill("keyerror")
    tab.get_by_label("Failed only").check()
    expect(tab.locator("#timeline .step")).to_contain_text(["KeyError: 'Go.'"])


def test_a_viewer_cannot_answer(airflow, run, log_in):
    run.reaches("analyse", "awaiting_input")
    (tab := log_in("viewer")).goto(airflow.url + address("analyse"))
    tab.get_by_role("button", name="Approve").click()
    expect(tab.get_by_role("status")).to_contain_text("You are not allowed to answer")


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
    expect(page.locator("details.answer .gist").first).to_contain_text("Output 1 of at most 5")
    expect(page.locator("#summary")).to_contain_text("Replay saved")
    expect(page.locator("#earlier .gist")).to_contain_text("The model is down.")
    expect(page.locator("#timeline .step").first.locator(".replayed")).to_be_visible()
    expect(page.locator("#timeline .step").last.locator(".replayed")).to_have_count(0)
    light = page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
    tab.evaluate("localStorage.setItem('theme', 'dark')")
    expect(page.locator("body")).not_to_have_css("background-color", light)
    tab.reload()
    page.locator("details.command summary").first.click()
    photograph(tab, "dark")
    events = airflow.api("GET", "/eventLogs?event=update_hitl_detail")["event_logs"]
    assert [event["owner"] for event in events if event["dag_id"] == "page"] == ["admin", "admin"]


def test_show_prints_the_same_run_and_totals_a_dag_run(airflow, run):
    run.reaches("markup/0", "success")
    run.reaches("broken", "failed")
    until(lambda: run.api("GET", "analyse")["state"] in ("awaiting_input", "success"), "the review")
    printed = airflow.run("agents", "show", "page", "run", "analyse").stdout
    assert all(text in printed for text in ("| echo 'The west fell", "| 5 report.md"))
    assert re.search(r"^    tool: revenue \(step \d+, checker", printed, re.MULTILINE)
    one = json.loads(airflow.run("agents", "show", "page", "run", "markup", "--map-index", "0", "-o", "json").stdout)
    totals = json.loads(airflow.run("agents", "show", "page", "run", "-o", "json").stdout)["by_task"]
    assert (one["result"], one["usage"]["requests"], sorted(totals)) == (MARKUP, 2, ["analyse", "broken", "markup"])
    assert (totals["markup"]["instances"], totals["markup"]["cost"]) == (2, pytest.approx(2 * one["usage"]["cost"]))
    assert one["usage"]["cost"] > 0


def test_a_reviewer_sees_the_files_and_edits_the_output(airflow, people, waiting):
    tab = waiting("report", "unassigned")
    expect(tab.locator(".question")).to_contain_text("Only admin may answer.")
    press(tab, "Approve")
    expect(tab.get_by_role("status")).to_contain_text("You are not allowed to answer")
    (checkpoints := airflow.home / "agents/checkpoints").rename(aside := airflow.home / "aside")
    tab.reload()
    try:
        expect(tab.locator(".question .problem")).to_contain_text("Set [agents] checkpoint_path")
    finally:
        aside.rename(checkpoints)

    tab = waiting("report")
    requested = []
    tab.on("request", lambda request: requested.append(request.url))
    tab.goto(f"{airflow.url}/dags/people/runs/run/tasks/report/plugin/agent")
    page = tab.frame_locator("iframe[title=Agent]")
    expect(page.locator(".markdown h1")).to_have_text("Orders in January")
    expect(page.locator(".markdown")).to_contain_text(MARKUP)
    expect(page.locator(".file:has-text('rows.csv') td")).to_have_text(["west", MARKUP, "Süd", "👩‍💻 🏴󠁧󠁢󠁳󠁣󠁴󠁿"])
    expect(page.locator(".file:has-text('many.csv')")).to_contain_text("999 rows. The preview is cut")
    expect(page.locator(".file:has-text('long.txt') pre")).to_contain_text("2999\n3000")
    expect(page.locator(".file:has-text('page.html')")).to_contain_text("can run code")
    expect(page.locator("img")).to_have_js_property("naturalWidth", 240)
    assert (page.locator(".markdown a").count(), [url for url in requested if "pixel" in url]) == (0, [])
    for name, content in (("chart.png", picture()), ("web/évil page.html", MARKUP.encode())):
        with tab.expect_download() as download:
            (link := page.get_by_label(f"Download {name}")).click()
        saved = download.value
        assert (saved.suggested_filename, saved.path().read_bytes()) == (name.rpartition("/")[2], content)
    url = link.evaluate("link => link.href")
    assert airflow.client.get(url).headers["content-type"] == "application/octet-stream"
    people.reaches("draft", "awaiting_input")
    assert airflow.client.get(url.replace("/tasks/report/", "/tasks/draft/")).status_code == 404
    photograph(tab, "files")

    page.get_by_label("Comment").fill("Shorter.")
    for button, warning in (("Reject", "Rejecting fails the task"), ("Request changes", "the last round")):
        press(page, button)
        expect(page.get_by_role("status")).to_contain_text(warning)
    page.get_by_text("Edit the output").click()
    page.get_by_label("headline").fill('The west "fell"')
    page.get_by_label("is_urgent").select_option("yes")
    page.get_by_label("due", exact=True).fill("31 January")
    page.get_by_label("Add to regions").click()
    page.get_by_label("name", exact=True).last.fill("Süd")
    page.get_by_label("orders", exact=True).last.fill("many")
    for move_on in (lambda: press(page, "Search"), page.get_by_label("Failed only").check, tab.reload):
        with tab.expect_response(lambda it: "/agents/dags/" in it.url and it.request.is_navigation_request()):
            move_on()
        expect(page.get_by_label("name", exact=True).last).to_have_value("Süd")
        expect(page.get_by_label("Comment")).to_have_value("Shorter.")
    press(page, "Approve")
    expect(page.locator(".actions p.problem")).to_contain_text("An answer was not applied: the edit is not valid: due")
    expect(page.locator(".field:has(> [aria-label=due]) .fault")).to_contain_text("Write it as 2026-01-31")
    expect(page.locator(".field:has(> [aria-label=orders]) .fault")).to_be_visible()
    (tab := waiting("report")).set_viewport_size(browsing.LAPTOP)  # This browser has no draft.
    expect(tab.get_by_label("due", exact=True)).to_have_value("31 January")
    expect(tab.get_by_label("Comment")).to_have_value("Shorter.")
    photograph(tab, "edit")
    tab.get_by_label("orders", exact=True).last.fill("9007199254740993")
    tab.get_by_label("due", exact=True).fill("2026-01-31")
    press(tab, "Approve")
    expect(tab.locator(".answer b")).to_have_text("admin edited and approved")
    expect(tab.locator(".answer pre")).to_contain_text(['"The west fel"', '"2026-01-31"'])
    expect(tab.locator("#lost-draft")).to_be_hidden()
    regions = [{"name": "west", "orders": 4}, {"name": "Süd", "orders": 2**53 + 1}]
    changed = {"headline": 'The west "fell"', "is_urgent": True, "due": "2026-01-31", "regions": regions}
    kept = {"trend": "down", "loss": "1200.50", "account": 2**63 + 1, "remarks": "\nFirst\r\nsecond"}
    assert until(lambda: airflow.facts("finding"), "the next task") == [changed | kept]
    assert airflow.client.get(url).status_code == 404


def test_a_person_answers_a_question_and_edits_a_call_on_a_phone(airflow, people, waiting):
    (tab := waiting("asks")).set_viewport_size({"width": 375, "height": 700})
    expect(tab.locator(".words")).to_have_text(f"Pay whom? {MARKUP}")
    tab.get_by_label("Your answer").fill("Not before May.")
    tab.get_by_label("Süd AG").check()
    press(tab, "Send answer")
    tab.get_by_text("Edit the arguments").click()
    tab.get_by_label("amount").fill("90.10")
    photograph(tab, "phone")
    press(tab, "Approve")
    expect(tab.locator(".state")).to_have_text("success")
    assert airflow.facts("paid") == [["Süd AG\nThe person adds: Not before May.", "90.10"]]
    expect(tab.locator(".step:has(b:text-is('pay')) pre")).to_contain_text(['"90.10"', '"9000"', "Paid."])
    expect(tab.locator(".step:has(b:text-is('pay')) .gist")).to_contain_text("90.10")
    expect(tab.locator(".answer .gist").last).to_contain_text("90.10")
    answered = people.api("GET", "asks", "/-1/hitlDetails")["responded_at"]
    assert datetime.fromisoformat(tab.locator(".answer").last.get_attribute("id")) == datetime.fromisoformat(answered)
    assert tab.evaluate("document.documentElement.scrollWidth") == 375
    assert tab.locator(".step .gist").first.bounding_box()["width"] > 300

    people.clear("asks")
    expect(tab.locator("#earlier .answer .gist").last).to_contain_text("90.10")
    tab.get_by_label("Nord AG").check()
    tab.get_by_label("Your answer").fill("Neither.")
    press(tab, "Decline")
    expect(tab.locator(".question pre")).to_contain_text("The person declined to answer. The reason: Neither.")


def test_a_person_is_told_when_another_has_answered_and_can_copy_their_draft(people, waiting):
    tab = waiting("raced")
    tab.get_by_text("Edit the output").click()
    tab.get_by_label("Output").fill("Mine, é.")
    tab.get_by_label("Comment").fill("A long thought.")
    press(waiting("raced"), "Approve")
    for _ in range(2):
        expect(tab.locator("#lost-draft")).to_contain_text("Someone else has answered")
        expect(tab.get_by_label("Your draft")).to_have_value("A long thought.\nOutput: Mine, é.")
        photograph(tab, "lost")
        tab.reload()
    press(tab, "Discard the draft")
    expect(tab.locator("#lost-draft")).to_be_hidden()


def test_the_view_of_an_early_step_stays_while_a_run_goes_on(airflow, people, log_in):
    until(lambda: airflow.facts("gate"), "the first steps")
    (tab := log_in("viewer")).goto(airflow.url + address("live", "people"))
    (step := tab.locator("#timeline .step.tool").nth(20)).locator("summary").click()
    step.locator("pre").last.evaluate("text => { text.scrollIntoView(); text.scrollTop = 300 }")
    before = step.get_attribute("id"), round(step.bounding_box()["y"])
    (airflow.home / "open").touch()
    expect(tab.locator(".state")).to_have_text("success")
    assert (step.get_attribute("id"), pytest.approx(step.bounding_box()["y"], abs=2)) == before
    assert step.locator("pre").last.evaluate("text => text.scrollTop") == 300
    tab.get_by_role("searchbox").fill("needle 7.")
    press(tab, "Search")
    expect(tab.locator("#timeline .step pre").last).to_contain_text("needle 7.")


def test_doubtful_rows_are_decided_singly_and_a_row_is_found(airflow, waiting):
    (tab := waiting("rows")).goto(f"{airflow.url}/dags/people/runs/run/tasks/rows/required_actions")
    lines = tab.get_by_role("listitem").filter(has_text="Complaint")
    expect(lines).to_contain_text(["id=40", "id=80", "id=120"])
    assert len({line.bounding_box()["y"] for line in lines.all()}) == 3
    photograph(tab, "card")
    tab = waiting("rows")
    expect(tab.locator(".review tbody th")).to_have_text(["id=40", "id=80", "id=120"])
    edited = tab.get_by_label("id=40", exact=True)
    edited.get_by_label("topic").select_option("broken")
    with closing(sqlite3.connect(airflow.home / "lite.db")) as database:
        refuse = "WHEN NEW.topic = 'broken' BEGIN SELECT RAISE(ABORT, '<b>retired</b>'); END"
        database.execute(f"CREATE TRIGGER retired BEFORE INSERT ON labels {refuse}")
    tab.get_by_label("id=120", exact=True).get_by_label("Reject this row").check()
    tab.get_by_label("Comment").fill("Spam.")
    press(tab, "Approve 1, edit 1, reject 1")
    expect(edited.locator(".problem")).to_contain_text("<b>retired</b>")
    edited.get_by_label("topic").select_option("late")
    photograph(tab, "refused-row")
    press(tab, "Approve 0, edit 1")
    expect(tab.locator(".state")).to_have_text("success")
    expect(tab.locator(".answer .gist")).to_contain_text(["3 rows, 1 edited, 1 rejected", "1 row, 1 edited"])
    with closing(sqlite3.connect(airflow.home / "lite.db")) as database:
        rows = database.execute("SELECT topic, row_error FROM labels WHERE id % 40 = 0 ORDER BY id").fetchall()
    assert rows == [("late", None), ("other", None), (None, "Rejected by admin: Spam.")]
    tab.get_by_role("searchbox").fill("7")
    press(tab, "Search")
    expect(tab.locator(".step .row")).to_have_text(["id=7", "id=7"])
    tab.get_by_role("searchbox").fill("")
    tab.get_by_label("Failed only").check()
    expect(tab.locator(".step.failed")).to_contain_text([re.compile("id=120.*Rejected by admin: Spam", re.S)])


def test_a_long_run_is_followed_and_searched_and_its_cost_is_partial(waiting):
    tab = waiting("many")
    tab.get_by_label("Your answer").fill("Yes.")
    press(tab, "Send answer")
    expect(tab.locator(".state")).to_have_text("success")
    expect(tab.get_by_label("Pages").first).to_contain_text("Page 2 of 2")
    expect(tab.locator("#summary")).to_contain_text("The cost is partial: no price is known for a model of helper.")
    tab.get_by_role("searchbox").fill("late")
    press(tab, "Search")
    expect(tab.locator(".step .gist > span")).to_have_text(['{"parcel": 137}', "LATE by a day"])
    tab.get_by_role("searchbox").fill("")
    tab.get_by_label("Failed only").check()
    expect(tab.locator(".step .gist")).to_have_text([re.compile("no such parcel")])


def test_an_open_tab_follows_a_clear_and_says_when_it_cannot(people, waiting):
    tab = waiting("draft")
    tab.get_by_label("Comment").fill("Off topic.")
    press(tab, "Reject")
    expect(tab.get_by_role("status")).to_contain_text("Press Reject again")
    press(tab, "Reject")
    expect(tab.locator(".state")).to_have_text("failed")
    people.clear("draft")
    expect(tab.locator(".state")).to_have_text("awaiting input")
    expect(tab.locator("#earlier")).to_contain_text(
        re.compile(r"1 request.*\$0\.0001.*admin rejected.*Off topic", re.S)
    )
    tab.context.set_offline(True)
    expect(tab.get_by_role("alert")).to_contain_text("The connection to Airflow is lost")
    tab.context.set_offline(False)
    expect(tab.get_by_role("alert")).to_be_empty()
    tab.context.clear_cookies()
    expect(tab.get_by_role("alert")).to_contain_text("your sign-in has expired")
    tab.reload()
    expect(tab.get_by_role("link", name="Sign in to Airflow")).to_be_visible()


def test_the_agents_page_is_in_the_navigation_and_leads_to_each_run(airflow, run, log_in):
    run.reaches("markup/1", "success")
    airflow.api("POST", "/dags/people/dagRuns", dag_run_id="second:run+1", logical_date=None)
    assert httpx.get(f"{airflow.url}/agents/", timeout=60, trust_env=False).status_code == 401
    (tab := log_in("viewer")).goto(f"{airflow.url}/")
    until(lambda: "second:run+1" in airflow.client.get("/agents/").text, "a question")
    tab.get_by_role("link", name="Agents").click()
    page = tab.frame_locator("iframe[title=Agents]")
    # Two instances of two replies, each of 1,840 tokens in and 120 out, at gpt-4o's $2.50 and $10 a million.
    expect(page.locator("tr:has-text('page.markup') td")).to_have_text(
        ["page.markup", "$0.0232", "", "4", "7,360", "480"]
    )
    expect(page.locator(".chart rect").last).to_be_visible()
    expect(page.locator("#costs h2")).to_contain_text("Cost by day")
    photograph(tab, "overview")
    page.get_by_role("link", name="page.markup").click()
    runs = page.locator(".costs:has-text('Costliest runs') tr:has(td)")
    expect(runs).to_contain_text([re.compile(rf"page.markup\[{index}\] in run\s*\$0.0116") for index in (0, 1)])
    runs.last.get_by_role("link").click()
    expect(page.get_by_label("This task").get_by_role("link")).to_have_text(["page", "run", "markup[1]"])
    page.get_by_role("link", name="markup[1]").click()
    expect(tab).to_have_url(f"{airflow.url}/dags/page/runs/run/tasks/markup/mapped/1")
    expect(tab.get_by_title("Agent", exact=True)).to_be_visible()

    tab.goto(f"{airflow.url}/agents/?days=7")
    tab.set_viewport_size(PHONE)
    assert tab.evaluate("document.documentElement.scrollWidth") == 375
    (last := tab.get_by_role("columnheader", name="Tokens out").first).scroll_into_view_if_needed()
    expect(last).to_be_in_viewport(ratio=0.9)
    tab.set_viewport_size({"width": 1700, "height": 1150})
    tab.locator("#waiting tr:has-text('second:run+1') a").first.click()
    expect(tab.locator(".question")).to_be_visible()


def test_a_user_who_may_read_one_dag_sees_only_that_on_the_agents_page(airflow, run, people, log_in):
    def seen_by(user):
        (tab := log_in(user)).goto(f"{airflow.url}/agents/")
        rows = [row.split("\t") for row in tab.locator(".costs").first.locator("tr:has(td)").all_inner_texts()]
        requests = int(tab.locator(".figures dd").nth(1).inner_text())
        assert requests == sum(int(row[3]) for row in rows)
        return {row[0].partition(".")[0] for row in rows}, "page." in tab.locator("main").inner_text()

    run.reaches("markup/1", "success")
    (tab := log_in("viewer")).goto(f"{airflow.url}/agents/")
    airflow.api("POST", "/dags/page/dagRuns", dag_run_id="waits", logical_date=None)
    expect(tab.locator("#waiting")).to_contain_text("waits")
    until(lambda: "people." in airflow.client.get("/agents/").text, "a charge")
    assert (seen_by("viewer"), seen_by("outsider")) == (({"page", "people"}, True), ({"people"}, False))

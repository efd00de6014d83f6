"""A table's run page in Chromium, on a real API server. Each figure is held against the output table."""

import csv
import json
import re
import sqlite3
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.support import browser as browsing
from tests.support.browser import LAPTOP, PHONE, photograph, press
from tests.support.expected import MARKUP

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("table page"), pytest.mark.timeout(600)]
browser, cookies_of, log_in = browsing.browser, browsing.cookies_of, browsing.log_in

BODIES = [
    "I was charged twice for the same order, and the second payment is still on my card.",
    "My parcel has been at the depot in Köln since Monday. Can someone tell me when it will move?",
    "The link to reset my password has expired three times now.",
    "Do you sell the kettle in green?",
]


def query(airflow, sql):
    with closing(sqlite3.connect(airflow.home / "lite.db")) as database:
        return database.execute(sql).fetchall()


@pytest.fixture(scope="module")
def airflow(new_airflow):
    airflow = new_airflow("grid.py")
    with closing(sqlite3.connect(airflow.home / "lite.db")) as database, database:
        database.execute("CREATE TABLE tickets (id INTEGER, body TEXT)")
        rows = [(n, {300: MARKUP, 301: "=SUM(A1); x"}.get(n, BODIES[n % 4])) for n in range(1, 722)]
        database.executemany("INSERT INTO tickets VALUES (?, ?)", rows)
    airflow.env["AIRFLOW_CONN_LITE"] = json.dumps({"conn_type": "sqlite", "host": str(airflow.home / "lite.db")})
    airflow.require_login({"admin": "admin"})
    with airflow.serving():
        airflow.grid = airflow.trigger("grid")
        yield airflow


@pytest.fixture
def opened(airflow, log_in):
    def opened(task_id, state):
        airflow.grid.reaches(task_id, state)
        (tab := log_in("admin")).set_viewport_size(LAPTOP)
        tab.goto(f"{airflow.url}/agents/dags/grid/runs/run/tasks/{task_id}")
        return tab

    return opened


def keys(tab):
    return tab.locator("#results tbody th")


def test_a_running_table_shows_its_rows_failures_cost_and_time_left(airflow, opened):
    tab = opened("running", "running")
    expect(tab.locator("#summary")).to_contain_text(
        re.compile(r"19 of 23 done, 3 with errors.*Time left.*\$0.0504", re.S)
    )
    assert (
        tab.locator(".progress .done").bounding_box()["width"] < tab.locator(".progress").bounding_box()["width"] * 0.9
    )
    photograph(tab, "running")
    (airflow.home / "open").touch()
    expect(keys(tab)).to_have_count(23)


def test_the_grid_counts_filters_sorts_searches_and_downloads_all_rows(airflow, opened):
    tab = opened("results", "success")
    photograph(tab, "results")
    teams = query(airflow, "SELECT team, count(*) FROM results WHERE team NOTNULL GROUP BY 1")
    assert {tuple(it.split()) for it in tab.get_by_label("team").get_by_role("link").all_inner_texts()} == {
        (team, str(count)) for team, count in teams
    }
    expect(tab.get_by_label("Errors by cause").locator(".meta")).to_have_text(["110", "11"])
    tab.get_by_text("Accuracy(at_least=0.2) passed").click()
    expect(tab.locator(".confusions tr").nth(1)).to_have_text(re.compile(r"team\s*billing\s*accounts\s*2"))

    tab.get_by_label("State").get_by_role("link", name="failed").click()
    for _ in range(2):
        tab.get_by_role("link", name="Next rows").click()
    expect(tab.locator(".count")).to_have_text("101 to 121 of 121 rows")
    photograph(tab, "failures")
    tab.get_by_label("State").get_by_role("link", name="reused").click()
    expect(keys(tab)).to_have_text([str(n) for n in range(1, 9)])
    tab.get_by_role("link", name="Show all 721").click()

    tab.get_by_label("team").get_by_role("link", name="delivery").click()
    tab.get_by_label("urgent").get_by_role("link", name="true").click()
    for _ in range(2):
        tab.get_by_role("link", name="confidence").click()
    right = query(
        airflow, "SELECT id FROM results WHERE team = 'delivery' AND urgent ORDER BY confidence DESC, id DESC"
    )
    expect(keys(tab)).to_have_text([str(key) for (key,) in right])
    with tab.expect_download() as download:
        tab.get_by_role("link", name="Download as CSV").click()
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        assert [(int(row["id"]),) for row in csv.DictReader(file)] == right
    keys(tab).first.get_by_role("button").click()
    expect(tab.locator(".steps .step b")).to_have_text(["Reply 1", "Result"])
    photograph(tab, "row")

    tab.get_by_role("link", name="Show all 721").click()
    tab.get_by_label("Find rows").fill("ONERROR")
    press(tab, "Find")
    expect(tab.locator("#results .prompt")).to_have_text([f"…{MARKUP} #300"])
    tab.set_viewport_size(PHONE)
    (state := tab.locator(".row-state")).scroll_into_view_if_needed()
    expect(state).to_be_in_viewport(ratio=0.9)
    assert (tab.evaluate("document.documentElement.scrollWidth"), tab.locator("img").count()) == (375, 0)

    tab.get_by_label("Failed only").check()
    tab.get_by_role("link", name="Next", exact=True).first.click()
    expect(tab.locator("#timeline .step.failed")).to_have_count(21)


def test_a_sample_has_its_forecast_in_words_and_its_failed_rows(opened):
    tab = opened("sample", "success")
    failed = sum(int(key) > 600 for key in keys(tab).all_inner_texts())
    expect(tab.locator("#table")).to_contain_text(f"a sample of 40 rows, of which {failed} failed")
    expect(tab.locator("#table")).to_contain_text(re.compile(r"131 of the 131 rows.* would cost about \$0.0"))
    expect(tab.locator("#results tr.failed")).to_have_count(failed)
    photograph(tab, "sample")


def test_200_rows_are_reviewed_from_the_keyboard_with_a_reload_in_the_middle(airflow, opened):
    def row(key):
        return tab.get_by_label(f"id={key}", exact=True)

    tab = opened("review", "awaiting_input")
    expect(row(15)).to_be_in_viewport(ratio=0.95)
    expect(tab.get_by_role("button", name="Approve 200", exact=True)).to_be_in_viewport()
    expect(row(1).locator(".prompt")).to_have_text(f"{BODIES[1]} #1")
    row(1).locator(".prompt").focus()
    for keystroke in ("ArrowDown", "x", *"Spam", "Enter", "ArrowDown", "Tab", "b", "ArrowDown", "d"):
        tab.keyboard.press(keystroke)
    row(8).locator(".prompt").click()
    for _ in range(2):  # A hand holds the button down for a while, and the rows must not move meanwhile.
        for key in (9, 10, 11):
            (box := row(key).get_by_label("Reject this row")).scroll_into_view_if_needed()
            place, was_checked = box.bounding_box(), box.is_checked()
            tab.mouse.click(place["x"] + 6, place["y"] + 6, delay=100)
            assert box.is_checked() != was_checked
    row(150).get_by_label("Reject this row").check()
    row(7).locator("summary").click()
    row(7).get_by_label("Add to tags").click()
    row(7).get_by_label("tags", exact=True).last.fill("Größe")
    tab.reload()
    expect(row(7).locator("summary")).to_contain_text("Größe")
    row(7).locator("summary").click()
    row(9).locator(".prompt").focus()
    photograph(tab, "grid")
    row(5).get_by_label("due").fill("31 January")
    row(199).get_by_label("confidence").fill("high")
    tab.get_by_label("Comment").fill("Not ours.")
    expect(tab.locator(".review .edited th")).to_have_text([f"id={key}" for key in (3, 4, 5, 7, 199)])
    expect(tab.locator(".review .rejected th")).to_have_text(["id=2", "id=150"])
    press(tab, "Approve 193, edit 5, reject 2")

    expect(row(5).locator(".cell .fault")).to_contain_text("Write it as 2026-01-31")
    expect(row(199).locator(".cell .fault")).to_contain_text("valid number")
    photograph(tab, "rows")
    tab = opened("review", "awaiting_input")  # This browser has no draft.
    row(5).get_by_label("due").fill("2026-01-31")
    row(199).get_by_label("confidence").fill("1")
    expect(tab.get_by_role("button", name="Approve 193, edit 5, reject 2")).to_be_enabled()
    tab.keyboard.press("Control+Enter")

    expect(tab.locator(".question h2")).to_contain_text("Review 30 rows")
    expect(tab.get_by_label("State").get_by_role("link")).to_have_text(
        [
            re.compile(rf"{state}\s*{count}")
            for state, count in (("answered", 193), ("waiting", 30), ("edited", 5), ("rejected", 2))
        ]
    )
    expect(tab.locator("#summary")).to_contain_text("198 of 230 done, 2 with errors, 30 waiting")
    press(tab, "Approve 30")
    expect(tab.locator(".state")).to_have_text("success")
    assert query(
        airflow, "SELECT team, due, tags, row_error FROM review WHERE id IN (2, 3, 4, 5, 150) ORDER BY id"
    ) == [
        (None, None, None, "Rejected by admin: Spam"),
        ("billing", None, '["other"]', None),
        ("delivery", None, '["billing"]', None),
        ("delivery", "2026-01-31", '["delivery"]', None),
        (None, None, None, "Rejected by admin: Not ours."),
    ]
    assert json.loads(query(airflow, "SELECT tags FROM review WHERE id = 7")[0][0]) == ["other", "Größe"]
    expect(tab.locator("#lost-draft")).to_be_hidden()

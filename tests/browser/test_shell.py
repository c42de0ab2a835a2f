import json
import re

import httpx
import pytest
from playwright.sync_api import expect
from websockets.exceptions import ConnectionClosed

from tests.support.people import open_socket


@pytest.fixture(scope="module")
def session(server):
    with httpx.Client(base_url=server.url) as client:
        client.get(server.login_link())
        yield client


def test_a_link_signs_in_once_and_signing_out_ends_the_session(server, open_page, check_accessibility):
    page = open_page(server, login=None)
    page.goto("/jobs")
    expect(page.locator("pre")).to_have_text("coevolve login")
    check_accessibility(page)
    link = server.login_link()
    page.goto(link)
    expect(page.locator("#connection")).to_have_text("Live")
    page.get_by_role("button", name="Sign out").click()
    page.wait_for_url("**/login")
    page.goto("/jobs")
    assert page.url.endswith("/login")
    again = httpx.get(link)
    assert again.status_code == 403 and "has been used" in again.text


def test_the_chosen_theme_outlasts_a_reload(page):
    page.goto("/jobs")
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.get_by_role("button", name="Switch between light and dark").click()
    dark = page.evaluate(background)
    page.reload()
    assert light != dark == page.evaluate(background)


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/jobs", 200),
        ("/nowhere", 404),
        ("/runs/missing", 404),
        (f"/jobs/{10**30}", 404),
        (f"/trajectories/{10**30}/steps/0/content", 404),
        ("/explore?outcome=odd", 400),
        ("/explore?before=x", 400),
        ("/compare?a=1", 400),
    ],
)
def test_pages_and_errors_carry_the_security_headers(session, path, status):
    response = session.get(path)
    assert response.status_code == status and "<h1>" in response.text
    assert "script-src 'self';" in response.headers["Content-Security-Policy"]
    assert response.headers["X-Frame-Options"] == "DENY"


@pytest.mark.parametrize("path", ["/static/js/app.js", "/api/v1/runs", "/trajectories/987654321/steps/0/images/0"])
def test_static_files_the_api_and_image_errors_have_the_default_csp(session, path):
    assert session.get(path).headers["Content-Security-Policy"] == (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    )


def test_a_form_needs_the_csrf_token(session):
    assert "expired" in session.post("/logout").text
    assert session.get("/jobs").status_code == 200


def test_the_socket_answers_only_for_tickets_that_the_server_issued(server, session):
    ticket = re.findall(r'data-ticket="([^"]+)"', session.get("/live").text)[-1]
    with open_socket(session, server.url) as socket:
        socket.send(json.dumps({"ticket": ticket, "cursor": "0"}))
        assert json.loads(socket.recv(60))["after"] == "0"
        socket.send(json.dumps({"ticket": f"x{ticket}", "cursor": "0"}))
        with pytest.raises(ConnectionClosed, match="4400"):
            socket.recv(60)


def test_a_viewer_that_stops_asking_is_sent_nothing_more_and_then_catches_up(server, session):
    def post(seq):
        steps = [{"seq": seq, "role": "user", "content": "hello"}]
        server.post("trajectories", run="slow-tab", trajectories=[{"id": "t", "steps": steps, "status": "done"}])

    def read(socket, cursor):
        socket.send(json.dumps({"ticket": ticket, "cursor": cursor}))
        message = json.loads(socket.recv(60))
        return message["cursor"], [int(seq) for seq in re.findall(r'id="step-(\d+)"', message["html"])]

    post(0)
    page = session.get("/runs/slow-tab/trajectories/t").text
    ticket, start = re.search(r'"feed" data-ticket="([^"]+)" data-cursor="(\d+)"', page).groups()
    with open_socket(session, server.url) as slow, open_socket(session, server.url) as quick:
        post(1)
        behind, _ = read(slow, start)
        cursor, _ = read(quick, start)
        for seq in range(2, 12):
            post(seq)
            cursor, seqs = read(quick, cursor)
            assert seqs == [seq]
        assert read(slow, behind) == (cursor, list(range(2, 12)))

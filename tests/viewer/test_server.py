import http.client
import json
import socket
from urllib.parse import quote, urlsplit

import pytest
from support.browser import view


def get(url, path, method="GET", **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    try:
        connection.request(method, path, headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.read().decode(), reply.headers
    finally:
        connection.close()


def test_only_the_page_with_the_token_is_answered(project, shop_run):
    run = shop_run("careful")
    project.write("elsewhere.tape", (project.path / f".dejarun/{run}.tape").read_bytes())
    url = view(project)
    base = urlsplit(url).path
    assert url.startswith("http://127.0.0.1:") and base != urlsplit(view(project)).path
    status, _, headers = get(url, base)
    assert status == 200 and "default-src 'none'" in headers["Content-Security-Policy"]
    assert "unsafe" not in headers["Content-Security-Policy"]
    asked = f"{base}outline?run={run}"
    assert get(url, asked, Origin=f"http://{urlsplit(url).netloc}")[0] == 200
    assert get(url, asked, Host="example.test")[0] == get(url, asked, Host="localhost.example.test")[0] == 403
    assert get(url, asked, Origin="http://example.test")[0] == get(url, asked, Origin="null")[0] == 403
    assert {get(url, path)[0] for path in ("/", "/outline", f"/{'0' * 32}/outline?run={run}")} == {403}
    assert get(url, asked, "POST")[0] == 501 and get(url, f"{base}../pyproject.toml")[0] == 404
    for name in ("../elsewhere", str(project.path / "elsewhere.tape"), "elsewhere.tape", "\0", ""):
        assert get(url, f"{base}outline?run={quote(name)}")[0] == 422
    assert get(url, f"{base}step?run={run}&n=x")[0] == 422


def test_source_that_has_changed_is_marked_and_is_not_exported(project, shop_run):
    run = shop_run("careful")
    agent = project.path / "agent.py"
    agent.write_text(agent.read_text().replace("def post(path, body):", "def post(path, body):  # reworded"))
    url = view(project)
    source = json.loads(get(url, f"{urlsplit(url).path}step?run={run}&n=2")[1])["source"]
    assert source["changed"] and "reworded" in "".join(source["lines"])
    exported = project.dejarun("export", run, "--format", "html").stdout
    assert "Zanzibar" in exported and "reworded" not in exported


@pytest.mark.slow
def test_bad_arguments_are_refused_before_it_serves(project, shop_run):
    run = shop_run("careful")
    content = bytearray((project.path / f".dejarun/{run}.tape").read_bytes())
    content[len(content) // 2] ^= 1
    project.write("damaged.tape", bytes(content))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for args, why in [
            (["damaged.tape"], "damaged"),
            (["nothing"], "No tape"),
            ([run, "--step", "99"], "no such step"),
            (["--step", "1"], "needs a tape"),
            (["--port", taken.getsockname()[1]], "Choose another"),
            (["--port", "99999"], "Choose another"),
        ]:
            result = project.dejarun("view", "--no-browser", *args)
            if result.code != 2 or why not in result.stderr:
                pytest.fail(f"{args}: {result}")

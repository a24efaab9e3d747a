"""A model's API on loopback, for the real clients."""

import contextlib
import http.server
import json
import os
import threading


@contextlib.contextmanager
def serving(api, monkeypatch):
    """Answers each request with the next of ``script``, and drops the connection at the first "@"."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(request)
            calls, text, *reason = server.script.pop(0)
            if request.get("stream"):
                lines = [
                    (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
                    for event in api.events(calls, text=text)
                ]
                kind, body = "text/event-stream", "".join(lines)
            else:
                kind, body = "application/json", json.dumps(api.reply(calls, text=text))
            if reason:
                body = body.replace("end_turn", *reason)
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.partition("@")[0].encode())

        def log_message(self, *args):
            pass

    for name in list(os.environ):
        if name.upper().startswith(("OPENAI_", "ANTHROPIC_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "unused")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()

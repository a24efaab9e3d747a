"""The example service, under a real uvicorn."""

import copy
import http.server
import json
import threading

from service.desk_kit import begin, request, state_when


def test_two_workers_keep_every_promise_under_random_stops_and_the_check_would_notice_otherwise(load, tmp_path):
    calls, balances, states = load.measure(tmp_path, conversations=16, workers=2, turns=1, seed=1)
    assert list(load.violations(calls, balances, states)) == []
    assert len(calls) >= 16 * 2
    uid, credit = next((uid, call) for uid, call in calls.items() if call.name == "credit" and call.logged == ["ok"])
    crowd = {n: copy.deepcopy(credit) for n in range(6)}
    for call in list(crowd.values())[1:]:
        call.name = "track"
    calls[uid].spans = 2
    found = "\n".join(load.violations(calls | crowd, {}, states))
    for fault in ("has not one span", "in credit, and has", "overlapped", "limit was passed"):
        assert fault in found


def test_after_a_kill_a_turn_goes_on_by_itself_and_an_approval_still_waits(load, tmp_path):
    with load.serving(tmp_path) as (url, server):
        waiting, cut_off = begin(url, "credit ada 5, credit ada 500"), begin(url, "credit bob 7, track 1 2 3 4 5")
        (pending,) = state_when(url + waiting, lambda state: not state["is_busy"])["pending"]
        assert request("PUT", f"{url}{waiting}/messages/2", text="balance ada").status_code == 409
        state_when(url + cut_off, lambda state: any(call["kind"] == "progress" for call in state["calls"]))
        server.kill()
    with load.serving(tmp_path) as (url, _):
        assert state_when(url + cut_off)["history"][-1]["content"].count("parcel") == 5
        assert request("GET", f"{url}/inbox").json() == [pending]

        def answer(conversation, word):
            return request("PUT", f"{url}{conversation}/answers/{pending['id']}", answer=word).status_code

        assert [answer(cut_off, "allowed-once"), answer(waiting, "allowed-once")] == [404, 204]
        assert state_when(url + waiting)["history"][-1]["content"] == "5\n505"
        assert [answer(waiting, "allowed-once"), answer(waiting, "rejected")] == [204, 409]
        assert request("PUT", f"{url}{waiting}/messages/0", text="credit ada 5, credit ada 500").status_code == 204
        assert len(state_when(url + waiting)["history"]) == 5
    assert load.read_balances(tmp_path) == {"ada": 505, "bob": 7}


def test_a_model_behind_an_api_takes_the_place_of_the_script_and_can_fail_or_be_stopped(load, tmp_path):
    call = {"id": "", "type": "function", "function": {"name": "credit", "arguments": '{"account":"ada","amount":3}'}}
    replies, requests = [{"tool_calls": [call]}, None, {"content": "Done. \ud800"}, {"tool_calls": [call]}], []
    is_thinking, may_reply = threading.Event(), threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            reply = replies.pop(0)
            if not replies:
                is_thinking.set()
                may_reply.wait(120)
            self.send_response(200 if reply else 400)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"role": "assistant", **(reply or {})}}]}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as api:
        threading.Thread(target=api.serve_forever, args=(0.01,), daemon=True).start()
        variables = {"OPENAI_BASE_URL": f"http://127.0.0.1:{api.server_port}", "no_proxy": "*", "NO_PROXY": "*"}
        with load.serving(tmp_path, DESK_MODEL="m", OPENAI_API_KEY="unused", **variables) as (url, _):
            conversation = url + begin(url, "Be kind to Ada")
            assert not state_when(conversation, lambda state: not state["is_busy"])["is_answered"]
            request("POST", f"{conversation}/continue")
            assert state_when(conversation)["history"][-1]["content"] == "Done. \ud800"
            assert request("PUT", f"{conversation}/messages/4", text="\ud800").status_code == 422
            request("PUT", f"{conversation}/messages/4", text="Again")
            assert is_thinking.wait(120)
            request("POST", f"{conversation}/stop")
            assert state_when(conversation)["history"][-1]["content"] == "Stopped."
            may_reply.set()
        api.shutdown()
    asked, answered = requests[1]["messages"][-2:]
    assert (answered["content"], answered["tool_call_id"]) == ("3", asked["tool_calls"][0]["id"])
    assert "kim" not in json.dumps(requests)
    assert load.read_balances(tmp_path) == {"ada": 3}

"""samples/serve.py, on a port of this machine."""

import http.client
import json
import runpy
import socket
import threading

import pytest
import uvicorn

import paddle_fast as pf
from tests.support import SAMPLES, text_folders
from tests.support.batches import state, wait_until

MESSAGES = [{"role": "user", "content": "the house"}]


class Service:
    """One small model serves both routes. With the largest limit, it goes on for many seconds."""

    def __init__(self, folder, limit):
        text_folders.save_chat_model(folder)
        text_folders.save_model(folder, "llama", num_hidden_layers=2, max_position_embeddings=32768)
        text_folders.write(folder, generation_config={"max_new_tokens": limit, "eos_token_id": []})
        self.model = pf.load(folder, device="cpu")
        app = runpy.run_path(str(SAMPLES / "serve.py"))["make_app"](self.model, "is ", self.model)
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        self.thread = threading.Thread(target=self.server.run, args=[[self._socket]])
        self.thread.start()

    def post(self, route, **body):
        client = http.client.HTTPConnection(*self._socket.getsockname(), timeout=60)
        client.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
        return client


@pytest.fixture
def service(tmp_path, request):
    yield (started := Service(tmp_path, request.param))
    started.server.should_exit = True
    started.thread.join()


@pytest.mark.parametrize("service", [5], indirect=True)
def test_answers(service):
    found = json.load(service.post("/translate", sentences=["the", "old"]).getresponse())
    expected = service.model.generate(["is the", "is old"]).texts
    assert found == [{"text": text, "finish_reason": "length"} for (text,) in expected]
    lines = list(map(json.loads, service.post("/chat", messages=MESSAGES).getresponse()))
    assert [["".join(line["text"] for line in lines)]] == service.model.generate(MESSAGES).texts
    assert [line["finish_reason"] for line in lines] == [None] * 4 + ["length"]
    refused = service.post("/chat", messages=[{"content": "a"}]).getresponse()
    assert (refused.status, "role" in json.load(refused)["detail"]) == (422, True)


@pytest.mark.parametrize("service", [32000], indirect=True)
def test_a_client_who_leaves_stops_its_request(service, monkeypatch, caplog):
    monkeypatch.setenv("PADDLE_FAST_MAX_REQUESTS", "1")
    monkeypatch.setenv("PADDLE_FAST_TOKENS_PER_STEP", "1")
    for route, body in [("/translate", {"sentences": ["the"]}), ("/chat", {"messages": MESSAGES})]:
        before, client = state(service.model)["runs"], service.post(route, **body)
        wait_until(lambda: state(service.model)["pages"] > 0)
        if route == "/translate":
            assert service.post(route, **body).getresponse().status == 503
        client.close()
        wait_until(lambda: state(service.model)["requests"] == state(service.model)["pages"] == 0)
        assert state(service.model)["runs"] - before < 31000
    assert not [record for record in caplog.records if record.levelname == "ERROR"]

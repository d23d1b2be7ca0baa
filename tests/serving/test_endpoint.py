"""One real Ray Serve app on the CPU, through the official client. The tests run in order, and the last stops it."""

import shutil
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import openai
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.commands import SHELL
from tests.support.isolation import guarded_env
from tests.support.serving import KEY, are_gone, starting

pytestmark = pytest.mark.integration
BATCH, QUEUE = 4, 2
PROMPT = "what colour is grass"
CHAT = [{"role": "user", "content": PROMPT}]
GREEDY = {"model": "mine", "temperature": 0, "extra_body": {"ignore_eos": True}}
STREAMED = GREEDY | {"max_tokens": 200, "stream": True, "stream_options": {"include_usage": True}}
ENDLESS = GREEDY | {"prompt": PROMPT, "max_tokens": 40_000}
HALF_A_BODY = (
    f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 99\r\n\r\n{{".encode()
)


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_folder):
    scratch = tmp_path_factory.mktemp("endpoint")
    shutil.copytree(model_folder, scratch / "trained/model")
    env, attempts = guarded_env(scratch, *filter(None, [SHELL.get("PYTHONPATH")]))
    argv = [f"model={scratch / 'trained'}", "platform=cpu", "serve.name=mine", "serve.max_body_mib=1"]
    argv += [f"serve.max_num_seqs={BATCH}", f"serve.max_queued={QUEUE}", "serve.max_replicas=2"]
    argv += ["serve.upscale_s=3", "serve.downscale_s=1"]
    with starting(scratch / "run", *argv, env=env | {"AMDLLM_API_KEY": KEY}) as server:
        server.attempts = attempts
        yield server.connect()


@pytest.fixture(scope="module")
def expected(model_folder):
    """What transformers itself generates for PROMPT, word by word."""
    tokenizer, model = AutoTokenizer.from_pretrained(model_folder), AutoModelForCausalLM.from_pretrained(model_folder)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    response = model.generate(ids, max_new_tokens=12, do_sample=False, eos_token_id=None)[0, ids.shape[1] :]
    return tokenizer.decode(response, skip_special_tokens=True).split()


def test_it_lists_its_model_and_is_healthy(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("mine").id] == ["mine"]
    assert httpx.get(f"{server.url}/health").json() == {"status": "ok", "replicas": 1}


def test_a_chat_and_a_completion_are_what_transformers_generates(server, expected):
    chat = server.client.chat.completions.create(messages=CHAT, max_completion_tokens=12, **GREEDY)
    plain = server.client.completions.create(prompt=PROMPT, max_tokens=12, **GREEDY)
    assert chat.choices[0].message.content.split() == plain.choices[0].text.split() == expected
    assert (chat.choices[0].message.role, chat.choices[0].finish_reason) == ("assistant", "length")
    assert (chat.usage.prompt_tokens, chat.usage.completion_tokens, chat.usage.total_tokens) == (4, 12, 16)


def test_streams_add_up_to_the_same_responses(server, expected):
    streaming = GREEDY | {"max_tokens": 12, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.client.chat.completions.create(messages=CHAT, **streaming)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks).split() == expected
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert len(chunks) > 2 and last.usage.total_tokens == 16
    *chunks, last = server.client.completions.create(prompt=PROMPT, **streaming)
    assert "".join(chunk.choices[0].text for chunk in chunks).split() == expected and last.usage.total_tokens == 16


def test_text_is_tokenized_and_comes_back(server):
    tokens = server.http.post("/tokenize", json={"model": "mine", "prompt": PROMPT}).json()["tokens"]
    assert len(tokens) == 4 and server.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": PROMPT}


def test_a_response_ends_before_a_stop_string(server, expected):
    stop, whole = " ".join(expected[3:5]), " " + " ".join(expected)
    body = GREEDY | {"prompt": PROMPT, "max_tokens": 12, "stop": ["never", stop]}
    [choice] = server.client.completions.create(**body).choices
    streamed = "".join(chunk.choices[0].text for chunk in server.client.completions.create(**body, stream=True))
    assert (choice.text, choice.finish_reason) == (streamed, "stop") and streamed == whole.partition(stop)[0]


@pytest.mark.parametrize(
    ("path", "body", "status", "code"),
    [
        ("/v1/completions", b'{"prompt": ', 400, "invalid_json"),
        ("/v1/completions", b"[]", 400, "invalid_json"),
        ("/v1/completions", b"\xff\xfe", 400, "invalid_json"),
        ("/v1/completions", b"[" * 100_000, 400, "invalid_json"),
        ("/v1/completions", b'{"model": "other", "prompt": "sky"}', 404, "model_not_found"),
        ("/v1/completions", b'{"prompt": "%s"}' % (b"sky " * 50_000), 400, "context_length_exceeded"),
        ("/v1/completions", b'{"prompt": "%s"}' % (b"sky " * 300_000), 413, "request_too_large"),
        ("/v1/completions", [b" " * 100_000] * 11, 413, "request_too_large"),
        ("/v1/chat/completions", b'{"messages": "sky", "stream": true}', 400, None),
        ("/v1/embeddings", b"{}", 400, "unsupported_route"),
        ("/v1/load_lora_adapter", b"{}", 404, None),
        ("/v1/models", b"{}", 405, None),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_gets_an_error_in_openais_shape(server, path, body, status, code):
    response = server.http.post(path, content=iter(body) if isinstance(body, list) else body)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["type"]) == (status, code, "invalid_request_error")
    assert error["message"] and "param" in error


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"prompt": "sky " * 200_000}, "maximum context length"),
        ({"prompt": PROMPT, "stop": ["x"] * 100_000}, "at most 64"),
        ({"prompt": [PROMPT] * 128, "n": 128}, "may have 128"),
    ],
)
def test_a_request_past_a_limit_is_refused_with_that_limit(server, body, message):
    response = server.http.post("/v1/completions", json=GREEDY | body)
    assert response.status_code == 400 and message in response.json()["error"]["message"]


def half_sent(server, start):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=60)
    connection.sendall(start)
    return connection


def test_a_request_that_never_arrives_whole_loses_its_connection(server):
    whole = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
    for connection in [half_sent(server, start) for start in (b"", HALF_A_BODY[:30], HALF_A_BODY, whole + b"GET /hea")]:
        with connection, suppress(ConnectionResetError):
            assert connection.makefile("rb").read().count(b"HTTP/1.1") <= 1
    assert server.http.get("/health").status_code == 200


def test_all_but_health_needs_the_key(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="another").completions.create(model="mine", prompt=PROMPT)
    paths = ("/v1/models", "/v1/models/mine", "/metrics")
    assert {httpx.get(server.url + path).status_code for path in paths} == {401}


@pytest.mark.parametrize("stream", [True, False])
def test_generation_stops_when_the_client_disconnects(server, stream):
    disconnected = server.metric("amdllm_requests_total", status="499")
    with server.unread(prompt=PROMPT, max_tokens=40_000, ignore_eos=True, stream=stream):
        server.until(lambda: server.metric("amdllm_engine_sequences_running") == 1)
    server.until(lambda: server.metric("amdllm_engine_sequences_running") == 0)
    assert server.metric("amdllm_requests_total", status="499") == disconnected + 1
    assert 0 < server.metric("amdllm_engine_generation_tokens_total") < 40_000


@pytest.mark.long
def test_under_load_replicas_go_from_1_to_2_and_back_with_no_failed_request(server):
    clients, fewer, done = BATCH + 1, threading.Event(), threading.Event()

    def send_until(stop):
        counts = []
        while not stop.is_set():
            counts.append(list(server.client.completions.create(prompt=PROMPT, **STREAMED))[-1].usage.completion_tokens)
            counts.append(
                server.client.completions.create(prompt=PROMPT, max_tokens=200, **GREEDY).usage.total_tokens - 4
            )
        return counts

    assert server.has_replicas(1)
    with ThreadPoolExecutor(clients) as pool:
        load = [pool.submit(send_until, fewer if index else done) for index in range(clients)]
        try:
            server.until(lambda: server.has_replicas(2))
            server.until(lambda: sum(map(bool, server.series("amdllm_engine_generation_tokens_total"))) == 2)
            fewer.set()
            server.until(lambda: server.has_replicas(1))
        finally:
            fewer.set(), done.set()
    assert {count for client in load for count in client.result()} == {200}
    assert server.metric("amdllm_retries_total") == server.metric("amdllm_requests_total", status="503") == 0


def test_a_killed_replica_is_replaced_and_what_it_had_not_begun_to_send_is_sent_again(server):
    [replica] = server.replicas()
    engine, stream = replica.children(recursive=True), server.client.completions.create(**ENDLESS, stream=True)
    engine[-1].suspend()
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(server.client.completions.create, prompt=PROMPT, **GREEDY)
        server.until(lambda: server.metric("amdllm_requests_in_flight") == 2)
        time.sleep(0.5)
        replica.kill()
        with pytest.raises(openai.APIError, match="was lost"):
            list(stream)
        server.until(lambda: server.http.get("/health").status_code == 503)
        assert whole.result().usage.completion_tokens == 16
    assert are_gone(engine) and len(server.replicas()) == 1 and server.metric("amdllm_retries_total") >= 1


def test_it_keeps_to_loopback_and_writes_no_key(server):
    server.watch.sample()
    [replica] = server.replicas()
    ports = [link.laddr.port for link in replica.net_connections() if link.status == "LISTEN"]
    for port in ports:  # Its proxy is among them, and refuses a wrong password.
        with pytest.raises(httpx.TransportError):
            httpx.get(f"http://127.0.0.1:{port}/health", headers={"X-Amdllm-Pass": "another"})
    assert len(ports) > 1
    assert server.watch.listening and not server.watch.exposed() and server.attempts.read_text() == ""
    assert KEY not in server.shown + "".join(path.read_text() for path in server.folder.rglob("*") if path.is_file())


def test_overload_is_refused_at_once(server):
    with ThreadPoolExecutor() as pool, ExitStack() as running:
        server.until(lambda: server.has_replicas(1) and not server.metric("amdllm_requests_in_flight"))
        for _ in range(BATCH):
            running.enter_context(server.client.completions.create(**ENDLESS, stream=True))
        queued = [pool.submit(server.client.completions.create, prompt=PROMPT, **GREEDY) for _ in range(QUEUE)]
        server.until(lambda: server.metric("amdllm_requests_in_flight") == BATCH + QUEUE)
        with pytest.raises(openai.RateLimitError) as refused:
            server.client.completions.create(prompt=PROMPT, **GREEDY, timeout=2)
    assert (refused.value.code, refused.value.response.headers["Retry-After"]) == ("overloaded", "1")
    assert [response.result().usage.completion_tokens for response in queued] == [16] * QUEUE


def test_a_stop_lets_a_running_request_end_and_leaves_nothing(server):
    stream = server.client.completions.create(prompt=PROMPT, **STREAMED | {"max_tokens": 500})
    with half_sent(server, HALF_A_BODY):
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 500
        server.ends_with(0)
    assert (server.json("run.json")["status"], server.json("run.json")["url"]) == ("finished", None)

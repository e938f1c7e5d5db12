"""Generated requests, and a soak."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis import GenerationMode

from hwspec import SamplingParams
from tests.server.process import CHAT, COMPLETIONS, HI, events, reply, until

pytestmark = pytest.mark.xdist_group("server")

REQUESTS, CLIENTS, ROUNDS = 2000, 64, 4
MOST_GROWTH_BYTES = 8 * 2**20
MALFORMED = [b'{"prompt": "a"', b'{"prompt": [999]}', b'{"prompt": "a", "temperature": NaN}', b'{"prompt": 3}']


def test_schemathesis_finds_no_500(server):
    schema = schemathesis.openapi.from_dict(server.ask("/openapi.json").json)
    statuses = Counter()

    def try_cases(strategy, count):
        @settings(max_examples=count, suppress_health_check=list(HealthCheck))
        @given(strategy)
        def run(case):
            if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
                del case.body["model"]  # or nearly all would end at the 404
            response = case.call(base_url=server.url.removesuffix("/v1"), proxies={"http": ""})
            assert response.status_code < 500, response.text
            assert '"server_error"' not in response.text
            statuses[case.path, response.status_code] += 1

        run()

    for result in schema.get_all_operations():
        operation = result.ok()
        try_cases(operation.as_strategy(), 40 if operation.method == "post" else 5)
        if operation.method == "post":
            try_cases(operation.as_strategy(generation_mode=GenerationMode.NEGATIVE), 25)
    assert all(statuses[path, status] for path in (COMPLETIONS, CHAT) for status in (200, 400)), statuses


def test_a_soak_gives_offline_answers_frees_every_block_and_keeps_memory_flat(server, plain):
    rng = random.Random(0)
    kinds = rng.sample(["malformed", "dropped", *["good"] * 8] * (REQUESTS // 10), REQUESTS)
    jobs = []
    for seed, kind in enumerate(kinds):
        text = rng.choice(["", "A prefix that fills whole blocks of the cache. "]) + str(rng.random())
        fields = {"seed": seed, "temperature": rng.choice([0, 1]), "max_tokens": rng.randint(1, 16)}
        prompt = [{**HI[0], "content": text}] if rng.random() < 0.5 else text
        jobs.append((kind, prompt, fields | {"n": 1 + (seed % 9 == 0)}, rng.random() < 0.5))

    def run(job):
        kind, prompt, fields, stream = job
        path, key = (COMPLETIONS, "prompt") if isinstance(prompt, str) else (CHAT, "messages")
        body = {key: prompt, "stream": stream, "return_token_ids": True, **fields}
        if kind == "malformed":
            return server.ask(COMPLETIONS, MALFORMED[fields["seed"] % len(MALFORMED)]).status
        if kind == "dropped":
            with closing(server.send(path, body | {"max_tokens": 150, "ignore_eos": True})) as connection:
                if stream:
                    with closing(connection.getresponse()) as response:
                        response.readline()
                else:  # for as long as another request takes to get its first token
                    server.ask(COMPLETIONS, {"prompt": "a", "max_tokens": 1})
            return None
        answer = reply(server.send(path, body))
        choices = [["", []] for _ in range(fields["n"])]
        for choice in (c for chunk in (events(answer.text) if stream else [answer.json]) for c in chunk["choices"]):
            message = choice.get("delta") or choice.get("message")
            choices[choice["index"]][0] += message["content"] if message else choice["text"]
            choices[choice["index"]][1] += choice["token_ids"]
        return choices

    before, results, memory = server.metrics(), [], []
    with ThreadPoolExecutor(CLIENTS) as clients:
        for start in range(0, REQUESTS, REQUESTS // ROUNDS):
            results += clients.map(run, jobs[start : start + REQUESTS // ROUNDS])
            until(server.has_load)
            memory.append(psutil.Process(server.process.pid).memory_info().rss)
    change = {name: value - before[name] for name, value in server.metrics().items()}

    for form, method in (str, plain.generate), (list, plain.chat):
        good = [(job, got) for job, got in zip(jobs, results, strict=True) if job[0] == "good" and type(job[1]) is form]
        outputs = method([job[1] for job, _ in good], [SamplingParams(**job[2]) for job, _ in good])
        assert [got for _, got in good] == [[[c.text, c.token_ids] for c in output.outputs] for output in outputs]
    assert results.count(400) == REQUESTS // 10
    assert change["request_success_total abort"] >= REQUESTS // 20
    assert min(change["spec_decode_num_accepted_tokens_total"], change["prefix_cache_hits_total"]) > 0
    print(f"resident MiB after each round: {[round(size / 2**20, 1) for size in memory]}")
    assert memory[-1] - memory[0] < MOST_GROWTH_BYTES

"""An `LLM` that answers one line of JSON with another. Its one argument is `LLM`'s, as JSON.

This script runs with the hwspec of any checkout, so it uses only what every release has.
"""

import json
import sys
from typing import Any

from hwspec import LLM, SamplingParams


def answer(llm: LLM, prompts: list[list[int]], params: dict[str, Any]) -> dict[str, Any]:
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    outputs = llm.generate(requests, SamplingParams(temperature=0, **params), use_tqdm=False)
    metrics = [output.metrics for output in outputs]
    first_tokens = max(each.first_token_time for each in metrics)
    return {
        "token_ids": [list(output.outputs[0].token_ids) for output in outputs],
        "prefill_seconds": first_tokens - min(each.arrival_time for each in metrics),
        "decode_seconds": max(each.finished_time for each in metrics) - first_tokens,
        "num_accepted": sum(each.num_accepted_tokens for each in metrics),
    }


if __name__ == "__main__":
    with LLM(**json.loads(sys.argv[1])) as llm:
        print(llm.describe().weight_bytes, flush=True)
        for line in sys.stdin:
            print(json.dumps(answer(llm, **json.loads(line))), flush=True)

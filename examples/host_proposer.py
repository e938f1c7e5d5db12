"""Draft with your own Python code. A wrong guess costs time and never changes the text.

Usage: python examples/host_proposer.py [MODEL]
"""

import sys

from hwspec import LLM, HostProposer, SamplingParams


class RepeatLastTime(HostProposer):
    """Guesses that the latest token is followed by what followed it the last time."""

    def propose(self, token_ids: list[int], k: int) -> list[int]:
        for index in reversed(range(len(token_ids) - 1)):
            if token_ids[index] == token_ids[-1]:
                return token_ids[index + 1 : index + 1 + k]
        return []


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    with LLM(model, speculative_config={"proposer": RepeatLastTime(), "num_speculative_tokens": 6}) as llm:
        prompt = "Monday: the shop opens at nine.\nTuesday: the shop opens at nine.\nWednesday:"
        (output,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=48))
        print(output.outputs[0].text)
        print(f"Accepted {output.metrics.num_accepted_tokens} of {output.metrics.num_draft_tokens} draft tokens")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""An agent: the model calls Python functions until it can answer.

python examples/tool_loop.py [MODEL]
"""

import json
import sys

from hwspec import LLM, SamplingParams

MAX_TURNS = 5


def get_weather(city: str) -> dict[str, object]:
    """Get the current weather in a city.

    Args:
        city: The name of the city.
    """
    return {"celsius": 17, "sky": "light rain"}  # A real tool would look it up.


def multiply(a: int, b: int) -> int:
    """Multiply two integers.

    Args:
        a: The first factor.
        b: The second factor.
    """
    return a * b


TOOLS = {tool.__name__: tool for tool in (get_weather, multiply)}


def answer(llm: LLM, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    for _ in range(MAX_TURNS):
        reply = llm.chat(messages, SamplingParams(temperature=0, max_tokens=200), tools=list(TOOLS.values()))[
            0
        ].outputs[0]
        if not reply.tool_calls:
            return reply.content
        messages.append(reply.message)
        for call in reply.tool_calls:
            try:
                result = json.dumps(TOOLS[call.name](**json.loads(call.arguments)))
            except TypeError as error:  # Only a strict tool's arguments are sure to fit.
                result = f"Error: {error}"
            print(f"  {call.name}({call.arguments}) -> {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return f"No answer after {MAX_TURNS} turns."


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    with LLM(model, speculative_config={"method": "suffix"}) as llm:
        for question in ("What is the weather in Lisbon right now?", "What is 1234 times 5678?"):
            print(question)
            print(answer(llm, question))

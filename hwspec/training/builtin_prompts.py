"""An endless supply of varied prompts. A language model wrote the lists; they come from no data set or benchmark."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence


def _split(text: str) -> list[str]:
    return [item.strip() for item in " ".join(text.split()).split("|")]


_TOPICS = _split(
    """volcanoes | the Roman Empire | inflation | vaccines | jazz | black holes | remote work | coral reefs | chess
    | the printing press | electric cars | sleep | the French Revolution | machine learning | baking bread | football
    | climate change | the stock market | ancient Egypt | photography | the human heart | democracy | earthquakes
    | social media | the Second World War | gardening | DNA | opera | solar power | public transport | meditation
    | the Olympic Games | cybersecurity | Shakespeare | bees | the Moon landing | taxes | online shopping | poetry
    | the Amazon rainforest | antibiotics | video games | the Cold War | learning a language | quantum physics | coffee
    | the Supreme Court | marathon training | the internet | Buddhism | bridges | job interviews | dinosaurs | cinema
    | the water cycle | starting a business | Greek myths | basketball | nutrition | the United Nations | painting
    | probability | immigration | the Industrial Revolution | whales | personal finance | elections | rock music
    | Japan | India | Brazil | Canada | Germany | Kenya | Australia | China | London | New York | Paris | Mexico
    | evolution | databases | friendship | television drama | hospitals | aviation | farming | universities | crime
    | ethics | advertising | the brain | chemical reactions | architecture | tennis | the American Civil War | novels
    | parenting | smartphones | hurricanes | world trade | museums | robots | anxiety | the Middle Ages | geometry
    | recycling | journalism | railways | cancer research | fashion | camping | the police | electricity | pets
    | project management | privacy | the solar system | wine | housing | slavery | statistics | the Bible | theatre
    | Albert Einstein | Napoleon | Marie Curie | Abraham Lincoln | Mozart | Nelson Mandela | Queen Victoria"""
)
_HELD_OUT_TOPICS = _split(
    """glaciers | the Silk Road | lighthouses | insurance | ballet | mushrooms | the Vikings | cricket | libraries
    | Portugal | submarines | allergies | copyright | deserts | radio | Charles Darwin"""
)
_WORDS = {
    "name": _split(
        """Maya | Tom | Priya | Daniel | Sofia | Ahmed | Grace | Lucas | Mei | John | Olga | Sam | Emma | Carlos | Nina
        | David | Aisha | Peter | Laura | Ben"""
    ),
    "role": _split(
        """a doctor | a pirate | a history teacher | a detective | a travel guide | a chef | an astronaut | a lawyer
        | a medieval knight | a football coach | a software engineer | a poet | a news anchor | a farmer | a robot
        | a therapist | a scientist | a shop owner | a grumpy wizard | a financial adviser"""
    ),
    "form": _split(
        """a short story | a poem | a blog post | a news report | a formal email | a letter to a friend | a speech
        | a product review | an essay | a dialogue | an advertisement | a diary entry | an encyclopedia entry
        | a lesson plan | an outline | a biography | a press release | an opening paragraph"""
    ),
    "tone": _split("friendly | formal | funny | vivid | persuasive | simple | dramatic | concise | professional"),
    "thing": _split("apples | books | tickets | marbles | eggs | chairs | cookies | stamps | pencils | plants | boxes"),
    "tongue": _split("French | German | Spanish | Italian | Portuguese | Dutch"),
    "code": _split("Python | Python | Python | JavaScript | C++ | Java | Rust | Go"),
    "job": _split(
        """reverses a string | checks whether a number is prime | merges two sorted lists | sorts a list of records
        | counts the lines of a file | does a binary search | removes duplicates from an array | parses a date
        | computes a factorial | finds the depth of a binary tree | multiplies two matrices | validates an email address
        | finds the shortest path in a graph | reads a CSV file and averages a column | implements a stack
        | downloads a web page | finds the largest element of a list | converts Celsius to Fahrenheit"""
    ),
    "foreign": _split(
        """Die Stadt hat am Montag beschlossen, die alte Brücke zu schließen. | Wir haben lange auf den Zug gewartet.
        | Nach Angaben der Firma sind die Preise im letzten Jahr stark gestiegen. | Il pleut depuis trois jours.
        | Le gouvernement a annoncé une nouvelle loi sur les écoles. | Mi hermana trabaja en un hospital del centro.
        | Los vecinos pidieron más luz en las calles. | La squadra ha vinto la partita all'ultimo minuto.
        | Viele Kinder lernen schon früh, mit dem Computer umzugehen. | Nous cherchons un hôtel près de la gare."""
    ),
}
_TEMPLATES = _split(
    """Tell me about {topic}. | What should a beginner know about {topic}? | Explain {topic} to a child.
    | Give me {small} tips or facts about {topic}. | What are the arguments for and against {topic}?
    | How does {topic} relate to {topic}? | Compare {topic} and {topic}. | Why does {topic} matter today?
    | Describe the history of {topic}, with names and dates. | I am worried about {topic}. What should I do?
    | who is the best known person in {topic} | when did people first write about {topic}
    | Where and when did the main events in {topic} take place? | What is the most common mistake about {topic}?
    | Write {form} about {topic}. | Write {form} about {topic}. Keep it {tone}.
    | Compose {form} in a {tone} style, in which {name} discovers {topic}. | Draft {form} for {role} on {topic}.
    | Write a news report on {topic}, with quotes from the people involved. | Help me plan a project on {topic}.
    | Pretend you are {role}. What do you think of {topic}? | Act as {role} and introduce yourself to {name}.
    | You are {role}, and I am {role}. Stay in character and advise me on {topic}.
    | {name} is older than {name}, who is younger than {name}. Who is the oldest? Explain your reasoning.
    | If all {thing} are {thing} and some {thing} are red, what follows? Think step by step.
    | {name} says that {topic} causes {topic}. Is that true, false or uncertain, and why?
    | {name} has {big} {thing} and gives {small} to each of {small} friends. How many are left?
    | A shop sells {thing} for ${small} each. {name} buys {big} and gets {big}% off. What is the total cost?
    | {name} earns ${big} an hour and works {small} hours a day. How much is that in {small} weeks?
    | A train goes {big} miles in {small} hours, and then twice as far at half the speed. How long does it take?
    | Solve {small}x + {big} = {big} for x, and show each step. | If f(x) = {small}x^2 - {big}, what is f({small})?
    | A rectangle is {big} by {small} meters. Find its area and its perimeter.
    | A bag holds {small} red and {big} blue {thing}. What is the probability of drawing two red ones?
    | Write a {code} function that {job}. | Write a {code} program that {job}, and explain how it works.
    | How would you test code that {job}? What is its time complexity? | Write a SQL query or a web page for {topic}.
    | Translate into English: {foreign} | What does this mean in English? {foreign}
    | Translate into {tongue}: {sentence} | Correct the grammar and make this more {tone}: {sentence}
    | Is this positive, negative or neutral, and why? {sentence} | {sentence} Can you say more about that?
    | Summarize this text:\\n{passage} | {passage}\\nGive a short summary of the above.
    | Rewrite this so that it is {tone}:\\n{passage}
    | List the names, places and numbers in this text as JSON:\\n{passage}
    | Context: {passage}\\nUsing the context, say what happened and who was involved.
    | {passage}\\nQuestion: what does the text say about {word}?"""
)
_SENTENCE = re.compile(r"[A-Z][^.!?\n]{30,200}[.!?]")
_LONG_WORD = re.compile(r"[A-Za-z]{6,}")


def builtin_prompt(seed: str, passages: Sequence[str] = (), *, held_out: bool = False) -> str:
    """The prompt for a seed. Tasks that work on a text take one of `passages`, such as the target's earlier answers.

    Held-out prompts have topics of their own.
    """
    rng = random.Random(seed)
    topics = _HELD_OUT_TOPICS if held_out else _TOPICS

    def fill(template: str) -> str:
        return re.sub(r"\{(\w+)\}", lambda match: rng.choice(choices[match[1]]), template)

    choices = _WORDS | {"topic": topics, "small": list("23456789"), "big": [str(n) for n in range(10, 100)]}
    made_up = fill(
        "Last year {name}, {role}, spent {big} days studying {topic}. The work cost ${big},000 and ended in {form}. "
        "It was read by {big} students, who said that they would rather hear about {topic}."
    )
    passage = rng.choice(passages) if passages else made_up
    choices["passage"] = [passage]
    choices["sentence"] = _SENTENCE.findall(passage) or _SENTENCE.findall(made_up)
    choices["word"] = _LONG_WORD.findall(passage) or topics
    return fill(rng.choice(_TEMPLATES).replace("\\n", "\n\n"))

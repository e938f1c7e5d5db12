"""The default workload.

The acceptance rate depends on the kind of text, so the kinds alternate and the first few prompts are already a mix.
"""

BUILTIN_PROMPTS = (
    "Write a Python function that merges two sorted lists into one sorted list, with a docstring and an example.",
    "Write the opening of a short story about a lighthouse keeper who finds a second staircase in the tower.",
    "Fix the spelling and grammar of this text, and change nothing else:\n\n"
    "Last tuesday our team have moved to the new office on the third floor. Their is alot more light, but the "
    "meeting rooms is to small and nobody know where the printer was put. We hopes to have everything unpacked "
    "by the end of the week, so please lable you're boxes and dont leave them in the hall.",
    "Summarize this report in three sentences:\n\n"
    "The town library closed for eight months while its roof was replaced. During that time, volunteers ran a "
    "lending desk in the railway station, which opened at six in the morning to catch commuters. Loans fell by "
    "only a tenth, far less than the council had feared, and four hundred people joined who had never held a card. "
    "The council has now voted to keep the station desk for two more years. It will pay for it by closing the main "
    "building on Monday mornings, a decision that the local schools have asked it to reconsider.",
    "A cyclist rides 18 km at 12 km/h, rests for 20 minutes, then rides 30 km at 20 km/h. "
    "How long does the trip take, and what is her average speed? Show each step.",
    "Write a SQL query that lists the five customers who spent the most last year, given the tables "
    "customers(id, name) and orders(id, customer_id, total, placed_on). Then explain it.",
    "Write a friendly email that asks a neighbour to water my plants for ten days and explains what each one needs.",
    "Add type hints and a docstring to this function:\n\n"
    "def count_words(lines, ignore):\n"
    "    counts = {}\n"
    "    for line in lines:\n"
    "        for word in line.lower().split():\n"
    "            if word not in ignore:\n"
    "                counts[word] = counts.get(word, 0) + 1\n"
    "    return counts",
    "List the decisions and the open questions in these meeting notes:\n\n"
    "Ana said that the release is two days late because the payment tests fail at random. Ben traced it to a shared "
    "test account and will give each test its own by Thursday. Everyone agreed to hold the release until then. Chloe "
    "asked whether the old export format can be dropped; nobody knew how many customers still use it. The team chose "
    "to move the weekly meeting to Wednesday. Who will be on call over the holiday was not settled.",
    "Solve the equations 3x + 2y = 19 and x - y = 3. Explain each step, and check the answer.",
    "Write a JavaScript function that debounces another function, and show how to use it on a search box.",
    "Explain to a ten-year-old why the Moon changes shape during a month.",
)

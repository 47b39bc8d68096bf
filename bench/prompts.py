"""Prompts of four kinds, from those whose answers copy most of the prompt to those whose answers copy nothing."""

_EDIT = "{}. Answer with the complete code and no explanation.\n\n```{}\n{}\n```"
_SPELLING = (
    "Correct the spelling in the text below. Keep every other word as it is, and answer with the text alone.\n\n"
)
_PASSAGE = "Read the passage, then answer the question in full sentences, using its own words.\n\n{}\n\nQuestion: {}"

PROMPTS = {
    "code edits": [
        _EDIT.format(
            "Rename `res` to `readings`",
            "python",
            "def load_temperatures(path, lowest):\n    res = []\n    with open(path) as file:\n"
            "        for line in file:\n            station, value = line.strip().split(';')\n"
            "            if float(value) >= lowest:\n                res.append((station, float(value)))\n"
            "    res.sort(key=lambda pair: pair[1])\n    return res",
        ),
        _EDIT.format(
            "Change the default timeout from 30 to 60",
            "python",
            "class Connection:\n    def __init__(self, host, port=5432, timeout=30):\n        self.host = host\n"
            "        self.port = port\n        self.timeout = timeout\n        self.socket = None\n\n"
            "    def close(self):\n        if self.socket is not None:\n            self.socket.close()\n"
            "            self.socket = None",
        ),
        _EDIT.format(
            "Use `===` in place of `==`",
            "javascript",
            "function countVotes(ballots, candidate) {\n  let votes = 0;\n  for (const ballot of ballots) {\n"
            "    if (ballot.spoiled == true) {\n      continue;\n    }\n    if (ballot.choice == candidate) {\n"
            "      votes += ballot.weight;\n    }\n  }\n  return votes;\n}",
        ),
    ],
    "spelling edits": [
        _SPELLING
        + "The ferry to the island leaves every morning at seven, wether permitting. Passengers with bicycles "
        "should arrive twenty minutes early, becuase the lower deck is loaded first. Tickets can be bought at the "
        "harbour office or on board, and childen under five travel free. The last boat back leaves at sunset.",
        _SPELLING + "Before you plant the seedlings, leave them outside for a few hours each day so that they get used "
        "to the cold. Dig a hole slighly deeper than the pot, and water it thorougly. Young tomatoes need a stake from "
        "the start, and they should be fed once a week after the first flowers apear.",
        _SPELLING + "Our comittee met on Tuesday to discuss the new playground. Most members prefered the wooden "
        "design, although it costs more to maintain. The treasurer will ask three builders for a price and report at "
        "the next meeting. Anyone who would like to help with the fundraising is welcome to atend.",
    ],
    "passage questions": [
        _PASSAGE.format(
            "The lighthouse at Karrow Point was built in 1871, after three ships were lost on the reef in a single "
            "winter. Its lamp first burned whale oil, then paraffin, and since 1934 it has run on electricity. The "
            "last keeper left in 1988, and the cottage beside the tower is now a museum of the fishing trade.",
            "Why was the lighthouse built, and how has its lamp been powered?",
        ),
        _PASSAGE.format(
            "A sourdough starter is a mixture of flour and water in which wild yeasts and bacteria live. The yeasts "
            "give off the gas that makes the dough rise, while the bacteria produce the acids that give the bread its "
            "sour taste. A starter kept in the refrigerator needs feeding only once a week.",
            "What is a starter, and what do the yeasts and the bacteria each do?",
        ),
        _PASSAGE.format(
            "Members may borrow up to four tools at a time for one week. Power tools require a deposit of twenty "
            "pounds, which is returned when the tool comes back clean and in working order. A late return costs one "
            "pound a day, and a member with three late returns in a year may not borrow for a month.",
            "What are the rules for power tools, and what happens when a tool is returned late?",
        ),
    ],
    "chat": [
        "I have a free Saturday and very little money. What could I do with it?",
        "Why does the moon look larger when it is near the horizon?",
        "My colleague keeps interrupting me in meetings. How should I bring it up?",
    ],
}

"""The built-in prompts. They take turns by kind, so any first few are varied. Their people and places are fiction."""

_ORCHARD = (
    "The Wrenfield growers' cooperative lost a third of its apple crop when frost struck in the second week of May. "
    "Its 46 members had expected 2,800 tonnes, and picked 1,850. Higher prices made up for about half of the loss, and "
    "insurance for a little more. At the annual meeting the members voted to buy twelve wind machines, which mix warm "
    "air down onto the blossom, and to replant the lowest slopes with varieties that flower later. Some objected that "
    "the machines are loud and that the loan will take nine years to repay."
)
_TRAM = (
    "Work on the Eastbank tram line will finish in June, fourteen months late, the transport authority said. Builders "
    "found an unmapped sewer under Foundry Road and had to move it. The line runs 7 km from the central station to the "
    "hospital, with eleven stops, and trams will come every six minutes. Its cost has risen from 180 to 215 million. "
    "Three bus routes will close when it opens, and traders who lost custom may claim compensation until December."
)
_OCTOPUS = (
    "An octopus has about 500 million neurons, and two thirds of them lie in its arms. Each arm can taste what it "
    "touches and act without the brain. The animal changes colour by squeezing sacs of pigment in its skin, although "
    "it seems to be colour-blind. It has three hearts: two pump blood through the gills, and the third, which stops "
    "while it swims, serves the body. Most species live for less than two years and breed only once."
)
_RETURNS = (
    "Goods may be returned within 30 days of delivery if they are unused and in their original packaging. We pay for "
    "the return of faulty goods; otherwise a fee of 4.50 is taken from the refund. Refunds go to the original means of "
    "payment within ten working days. Food, earrings and anything made to order cannot be returned unless faulty. "
    "Goods bought in a sale can be exchanged, but not refunded."
)
_OUTAGE = (
    "At 09:12 a routine deployment changed the connection limit of the billing database from 400 to 40. Requests "
    "began to queue, and by 09:20 most checkouts were failing. The alert went to a pager that was no longer in use, so "
    "the on-call engineer heard of it from customer support at 09:41. The change was rolled back at 09:55. About 3,100 "
    "orders were lost. The team will add a check on configuration changes and test every alert each month."
)
_SALT = (
    "For most of history salt was costly, because it was the main way to keep meat and fish. Coastal peoples let sea "
    "water dry in shallow pans, while inland towns mined it or boiled brine from springs. Rulers taxed it heavily, and "
    "smuggling was common. Canning and refrigeration ended its importance as a preservative. Today only a small share "
    "is eaten; most goes to the chemical industry or is spread on icy roads."
)
_PASSAGES = (_ORCHARD, _TRAM, _OCTOPUS, _RETURNS, _OUTAGE, _SALT)
_QUESTIONS = (
    "What did the members decide, and why did some object?",
    "Why is the line late, and what will it cost?",
    "What do the three hearts do?",
    "Can I get my money back for a coat that I bought in a sale?",
    "Why did it take so long to notice the fault?",
    "How was salt made away from the coast?",
)
_KINDS = {
    "writing": (
        "Write the opening of a mystery that is set on a night train.",
        "Write a warm note to a colleague who is retiring.",
        "Describe a thunderstorm as a dog would see it.",
        "Write a leaflet that invites neighbours to a street party.",
        "Make the case for longer school lunch breaks.",
        "Write a bedtime story about a snail in a hurry.",
    ),
    "summary": tuple(f"Summarise this in a few sentences.\n\n{passage}" for passage in _PASSAGES),
    "code": (
        "Write a Python function that merges two sorted lists, with a docstring and two examples.",
        "Write an SQL query for the five customers who spent most last year, and explain it.",
        "Write a Go function that reverses the words of a sentence.",
        "Add type hints and comments:\n\ndef mean(xs):\n    return sum(xs) / len(xs) if xs else None",
        "Write unit tests for a function that converts Roman numerals to integers.",
        "Write a CSS rule that centres a card on the page, and say how it works.",
    ),
    "knowledge": (
        "Explain to a ten-year-old why the sky is blue.",
        "How does a refrigerator keep food cold?",
        "Why was the Suez Canal built?",
        "What is the difference between a virus and a bacterium?",
        "How do birds find their way when they migrate?",
        "What does a compiler do?",
    ),
    "maths": (
        "A baker sells 14 trays of 12 rolls and gives 19 rolls away. How many rolls left the shop? Show your steps.",
        "A cyclist rides 18 km in 45 minutes. How far does she get in two hours at that speed?",
        "Three friends share a bill of 96 in the ratio 1:2:3. What does each pay?",
        "A price rises by 10% and then falls by 10%. Is it back where it began? Explain.",
        "How many tiles of 20 cm by 20 cm cover a floor of 3 m by 4 m?",
        "The mean of five numbers is 14. Four of them are 9, 12, 15 and 20. Find the fifth.",
    ),
    # Rotated by three, so that no passage comes soon after its summary.
    "reading": tuple(f"{_PASSAGES[index - 3]}\n\n{_QUESTIONS[index - 3]}" for index in range(6)),
}

PROMPTS = [(kind, texts[turn]) for turn in range(6) for kind, texts in _KINDS.items()]

"""Training prompts: filled templates, and openings that the target completes by sampling."""

import random
from typing import NamedTuple


def _split(text: str) -> list[str]:
    return [" ".join(item.split()) for item in text.split("|")]


TOPICS = _split("""
photosynthesis|black holes|the water cycle|DNA|vaccines|gravity|electricity|evolution|earthquakes|
climate change|the solar system|the immune system|atoms|chemical reactions|the human brain|magnets|
coral reefs|rainforests|whales|insects|dinosaurs|bacteria|hurricanes|renewable energy|recycling|
quantum mechanics|sound waves|the Moon|Mars|rivers|deserts|birds|dogs|cats|horses|farming|trees|
the Roman Empire|ancient Egypt|World War II|the Cold War|the Renaissance|the French Revolution|
the Industrial Revolution|the Middle Ages|the Silk Road|the American Civil War|Greek mythology|
Albert Einstein|Marie Curie|Shakespeare|Abraham Lincoln|Leonardo da Vinci|Gandhi|Mozart|Darwin|
democracy|human rights|elections|the United Nations|taxes|contract law|copyright|immigration|
inflation|the stock market|saving money|credit cards|retirement|insurance|supply and demand|
starting a business|marketing|customer service|leadership|teamwork|remote work|job interviews|
time management|public speaking|project management|negotiation|buying a house|online shopping|
machine learning|artificial intelligence|the internet|cloud computing|cybersecurity|databases|
smartphones|social media|video games|robots|electric cars|blockchain|operating systems|Linux|Git|
Python|JavaScript|algorithms|web design|computer networks|spreadsheets|software testing|airplanes|
sleep|exercise|healthy eating|stress|meditation|diabetes|the heart|first aid|anxiety|vitamins|yoga|
running|swimming|football|basketball|tennis|chess|cycling|hiking|camping|the Olympics|fishing|
baking bread|pasta|coffee|tea|chocolate|soup|vegetarian cooking|pizza|breakfast|spices|fruit|
gardening|home repair|cleaning|moving house|interior design|fashion|car maintenance|weddings|
Paris|Japan|India|Brazil|Canada|Australia|New York|London|Italy|China|Africa|Mexico|Germany|Spain|
jazz|the piano|painting|photography|poetry|novels|movies|theater|dance|architecture|museums|
friendship|parenting|happiness|kindness|motivation|grief|dating|childhood|family|birthdays|holidays|
ethics|free will|religion|psychology|memory|logic|language learning|English grammar|writing essays|
studying for exams|college|teaching|libraries|journalism|volunteering|cities|public transport|
algebra|geometry|probability|statistics|fractions|calculus|prime numbers|winter|spring|the ocean
""")

TEMPLATES = _split("""
Explain {a}.|Explain {a} in simple terms.|Tell me about {a}.|What should I know about {a}?|
Give me three facts about {a}.|Why do people care about {a}?|Write a short paragraph on {a}.|
Write a poem about {a}.|Write a short story involving {a}.|Summarize the history of {a}.|
What are the pros and cons of {a}?|List five tips related to {a}.|Compare {a} and {b}.|
How can I learn more about {a}?|What are common mistakes people make about {a}?|
Describe {a} to a child.|Write an email to a colleague about {a}.|Outline a talk on {a}.|
Write a blog post about {a}.|I'm new to {a}. Where do I start?|Make a short quiz on {a}.|
Can you help me understand {a}?|What is the future of {a}?|Give me some ideas involving {a}.|
Write a dialogue between two friends about {a}.|What do you think about {a}?|
I have a question about {a}: what matters most?|Give a step-by-step guide to {a}.|
Write a letter to a friend about {a}.|What are the main kinds of {a}?|Tell me a joke about {a}.|
Recommend some books on {a}.|Briefly, what is the impact of {a} on everyday life?
""")

LANGUAGES = _split("Python|Python|Python|Python|JavaScript|Java|C++|C|Bash|Go")
TASKS = _split("""
sorts a list|finds the largest number in an array|counts the words in a file|computes a factorial|
checks whether a number is prime|merges two dictionaries|removes duplicates from a list|
does a binary search|reads a CSV file|computes an average|counts the vowels in a string|
implements a stack|prints the Fibonacci numbers|parses JSON|sends an HTTP request|adds two matrices|
validates an email address|traverses a tree|generates a random password|sums the even numbers
""")

# A small model asks better questions when it is given a start.
OPENINGS = _split("""
What is|What is the|What are|What are some|What's the best|What is the difference between|
What happens|What does|What causes|How do|How do I|How can I|How does|How many|How much|How to|
Why is|Why do|Why does|Who was|Who|When did|Where|Which|Is it|Can you|Could you|Should I|Do you|
Explain|Explain how|Explain why|Describe|Write a|Write a short|Write an|Create a|Give me|List|Name|
Suggest|Tell me|Help me|Please|I need|I want to|I'm|I'm planning|I've been|I feel|I have|My|Hi|
Hello|Hey,|You are a|Imagine|Provide a|Find the|Solve|Calculate|If|A|Translate|Define|Compare|
Rewrite this sentence:|Summarize this:|Correct the grammar:|Write a Python function|Write a SQL
""")


class Prompt(NamedTuple):
    text: str
    is_opening: bool


def draw_prompt(rng: random.Random) -> Prompt:
    kind = rng.random()
    if kind < 0.55:
        return Prompt(rng.choice(OPENINGS), is_opening=True)
    if kind < 0.60:
        text = f"Write a {rng.choice(LANGUAGES)} program that {rng.choice(TASKS)}."
    else:
        a, b = rng.sample(TOPICS, 2)
        text = rng.choice(TEMPLATES).format(a=a, b=b)
    return Prompt(text, is_opening=False)

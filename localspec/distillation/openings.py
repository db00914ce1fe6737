"""The first words of user messages, which the target completes to prompts of its own.

Left to itself, a small model asks the same few questions. So each `{}` gets a random word from its
vocabulary. The tasks are roughly in the proportions in which people use a chat.
"""

import random
from collections.abc import Sequence

_KNOWLEDGE = (
    "What is the difference between {} and",
    "What are the main {}",
    "Why does {}",
    "Who was the first {}",
    "When did the {}",
    "Which country has the {}",
    "How does {}",
    "How can I {}",
    "Explain how {}",
    "Explain in simple terms why {}",
    "In physics, what happens when {}",
    "In biology, what is the role of {}",
    "Describe the history of {}",
    "Compare {} with",
    "Give me five tips on {}",
    "What are the pros and cons of {}",
    "I have a problem with {}",
    "I'm planning a {}",
    "Can you help me understand {}",
)
_WRITING = (
    "Write a short story about {}",
    "Write a poem about {}",
    "Write a blog post on {}",
    "Write an email to a colleague about {}",
    "Write a formal letter that asks for {}",
    "Write a product description for {}",
    "Write a dialogue in which {}",
    "Make a plan for {}",
    "Make a table of {}",
    "Pretend that you are a {}",
    "Act as an expert in {}",
    "Hi! I was wondering about {}",
)
_CODE = (
    "Write a Python function that takes {}",
    "Write a Python class for {}",
    "Write a JavaScript function for {}",
    "Write a Java program that {}",
    "Write a C function that computes {}",
    "Implement in C++ a {}",
    "Implement in Rust a {}",
    "Write an SQL query that finds {}",
    "Write a shell script that {}",
    "Give me a JSON object that describes {}",
    "Find the bug in this code.\n\n```python\ndef {}",
    "Add comments to this code.\n\n```javascript\nfunction {}",
    "Refactor this code.\n\n```python\nclass {}",
)
_MATHS = (
    "A shop sells {}",
    "Maria has 12 {}",
    "A {} costs $",
    "Every week, Tom spends 3 hours on {}",
    "Solve step by step. A {} has",
    "What is the probability that a {}",
    "In a problem about {}, solve the equation",
    "A school buys 40 {}",
)
_GIVEN_TEXT = (
    "Give a summary of this news report.\n\nThe {}",
    "Sum up this article in three sentences.\n\nResearchers say that {}",
    "List the key points of this text.\n\nLast year, the {}",
    "Read the passage, and answer the question after it.\n\nThe {}",
    "Make this message more polite.\n\nThe {}",
    "Fix the grammar of this paragraph.\n\nMy {}",
    "Extract the names and dates from this text.\n\nIn 19",
    "Is this review positive or negative, and why?\n\nThis {}",
)
_LANGUAGES = (
    "Translate into French: The {}",
    "Translate into Spanish: Our {}",
    "Translate into Chinese: This {}",
    "What does this mean in English? Der {}",
    "What does this mean in English? La {}",
    "Erkläre mir bitte, wie {}",
    "Peux-tu m'expliquer {}",
    "¿Cuál es la mejor manera de {}",
    "Escreva um texto sobre {}",
    "请解释一下{}",
    "{}について、",
    "Расскажи, что такое {}",
)
# Each language has only an opening or two, so the languages together count as less than a task.
_TASKS = {_KNOWLEDGE: 6, _WRITING: 4, _CODE: 4, _MATHS: 3, _GIVEN_TEXT: 3, _LANGUAGES: 1}


def opening(generator: random.Random, words: Sequence[str]) -> str:
    [task] = generator.choices(list(_TASKS), list(_TASKS.values()))
    return generator.choice(task).format(generator.choice(words))
